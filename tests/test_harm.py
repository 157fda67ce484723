"""Damaged files give an error or the right result, and killed writers leave no broken file."""

import hashlib
import shutil
from pathlib import Path

import pytest
from support import harm, models
from support.cli import run_pumice
from support.marks import slow

V1 = Path(__file__).parent / "stored" / "v1"


@pytest.mark.parametrize("share", [0.2, slow(1)])
@pytest.mark.parametrize(
    ("kind", "name", "most"),
    [
        ("weights", "weights.pumice", 1500),
        ("model", "model.pumice", 600),
        ("trace", "rknpu.npz", 500),
        ("trace", "rocket.npz", 500),
    ],
)
def test_flipped_and_cut_bytes_under_a_memory_cap(kind, name, most, share, tmp_path):
    count = int(most * share)
    outcomes = harm.run("damage", kind, V1 / name, tmp_path, count)
    assert outcomes["capped"] and outcomes["whole"] and outcomes["refused"] > count / 2
    assert kind == "trace" or "harmless" not in outcomes


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.save_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def digests(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}


def assert_old_then_new(states, old, new):
    seen = [state["files"] for state in states if state["killed"]]
    assert len(seen) > 20 and seen == [old] * seen.count(old) + [new] * seen.count(new)
    assert old in seen and new in seen and old != new
    assert max(state["drafts"] for state in states) == 1  # each run clears the last one's
    assert states[-1] == {"killed": False, "files": new, "drafts": 0}


@pytest.mark.parametrize("force", [True, slow(False)])
def test_a_kill_at_any_point_of_packing_leaves_the_old_file_or_the_new(model, tmp_path, force):
    old, new, out = (tmp_path / name for name in ("old", "new", "out"))
    old.mkdir(), new.mkdir()
    if force:
        shutil.copy(V1 / "model.pumice", old / "m")
    assert run_pumice("pack", model, "-o", new / "m").returncode == 0
    states = harm.run("kill", out, old, "pack", model, "-o", out / "m", *["--force"] * force)
    assert_old_then_new(states, digests(old), digests(new))


def test_a_kill_at_any_point_of_caching_leaves_no_entry_or_a_whole_one(model, tmp_path):
    words = ("generate", model, "hi", "-n", 0, "--device", "cpu")
    assert run_pumice(*words, env={"XDG_CACHE_HOME": str(tmp_path / "a")}).returncode == 0
    (tmp_path / "empty").mkdir()
    cache = tmp_path / "b/pumice/packs"
    states = harm.run("kill", cache, tmp_path / "empty", *words, XDG_CACHE_HOME=str(tmp_path / "b"))
    # A thread commits the entry, so a later point may come before it, and an earlier one after.
    states[:-1] = sorted(states[:-1], key=lambda state: bool(state["files"]))
    assert_old_then_new(states, {}, digests(tmp_path / "a/pumice/packs"))
