"""`save_weights` and `load_weights`, and the container beneath every pack."""

import errno
import json
import os
import resource
from contextlib import closing

import numpy as np
import pytest
from support import packs
from support.numbers import BFLOAT16, INT4, error, random

import pumice
from pumice.host.draft import Draft

KINDS = {
    "int8": (np.int8, None),
    "int4": (INT4, None),
    "float16": (np.float16, None),
    "bfloat16": (BFLOAT16, None),
    "float32": (np.float32, None),
    "f16": (BFLOAT16, "f16"),
    "w8a8 / 東京": (np.float32, "w8a8"),
}


@pytest.fixture
def cpu():
    with pumice.open("cpu") as device:
        yield device


@pytest.fixture
def path(cpu, tmp_path):
    pumice.save_weights(tmp_path / "w", {"w": cpu.pack(random((40, 20)), "w8a8")})
    return tmp_path / "w"


def test_weights_move_to_any_device_unchanged(npu, device, tmp_path):
    matrices = {name: random((70, 100), dtype) for name, (dtype, _) in KINDS.items()}
    saved = {name: npu.pack(matrices[name], quant) for name, (_, quant) in KINDS.items()}
    pumice.save_weights(tmp_path / "w", saved | {"": npu.pack(np.ones((0, 3), np.int8))})
    loaded = pumice.load_weights(str(tmp_path / "w"), device)
    assert list(loaded) == [*KINDS, ""] and loaded[""].shape == (0, 3)
    for name, (dtype, quant) in KINDS.items():
        a, direct = random((3, 70), dtype), device.pack(matrices[name], quant)
        assert repr(loaded[name]) == repr(direct)
        assert np.array_equal(device.matmul(a, loaded[name]), device.matmul(a, direct))


@pytest.mark.parametrize("kind", KINDS)
def test_the_safetensors_library_and_the_manual_are_enough_to_read_one(path, cpu, kind):
    safetensors = pytest.importorskip("safetensors")
    dtype, quant = KINDS[kind]
    matrix = random((120, 100), dtype)
    pumice.save_weights(path, {"w": cpu.pack(matrix, quant)})
    with safetensors.safe_open(path, "numpy") as file:
        about, tiles, scales = file.metadata(), *map(file.get_tensor, ["tiles/w", "scales/w"])
    assert about == packs.parse(path)[0]
    assert (about["format_version"], about["layout"]) == ("2", "rk3588-tiles")
    read = packs.matrix(json.loads(about["weights"])["w"], tiles, scales)
    expected = matrix.astype(float)
    assert error(read, expected) < {"w8a8 / 東京": 0.01, "float32": 1e-3}.get(kind, 1e-7)
    assert error(read[::-1], expected) > 0.5


def test_every_byte_is_covered(path, cpu):
    content = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for at in range(len(content)):
            os.pwrite(file.fileno(), bytes([content[at] ^ 1 << at % 8]), at)
            with pytest.raises(pumice.PackError, match=str(path)):
                pumice.load_weights(path, cpu)
            os.pwrite(file.fileno(), content[at : at + 1], at)
    assert pumice.load_weights(path, cpu)


def edit_weight(**changes):
    def change(about, _):
        about["weights"] = json.dumps({"w": json.loads(about["weights"])["w"] | changes})

    return change


REFUSED = [
    ("format version 3, .* Upgrade", lambda a, t: (a.update(format_version="3"), t.clear())),
    ("layout 'next', .* Upgrade", lambda about, _: about.update(layout="next")),
    ("quant='w2a8', .* Upgrade", edit_weight(quant="w2a8")),
    ("header is not valid", lambda about, _: about.update(format_version="0")),
    ("header is not valid", lambda about, _: about.update(format_version=float("inf"))),
    ("lacks 'scales/w'", lambda _, tensors: tensors.pop("scales/w")),
    ("don't agree", lambda _, tensors: tensors["tiles/w"][1].append(1 << 40)),
    ("list of weights", lambda about, _: about.update(weights="[" * 10**5)),
    ("list of weights", edit_weight(dtype="int8")),
    *(
        ("list of weights", edit_weight(shape=shape))
        for shape in ([40], [40, 21], [-1, 20], [40.0, 20], [1 << 30, 1 << 30], None)
    ),
]


@pytest.mark.parametrize(("message", "change"), REFUSED)
def test_sound_checksums_excuse_nothing(path, cpu, message, change):
    packs.rewrite(path, change)
    with pytest.raises(pumice.PackError, match=message):
        pumice.load_weights(path, cpu)


def test_what_a_later_release_adds_is_passed_over(path, cpu):
    before = cpu.matmul(random((2, 40)), pumice.load_weights(path, cpu)["w"])
    packs.rewrite(path, edit_weight(name="later"))
    packs.rewrite(path, lambda a, t: (a.update(note="later"), t.update(x=["F8_E5M2", [1], b"x"])))
    assert np.array_equal(cpu.matmul(random((2, 40)), pumice.load_weights(path, cpu)["w"]), before)


def test_other_files_are_refused(path, cpu, tmp_path):
    content = path.read_bytes()
    cases = {"truncated, with": content[:-1], "tensors end at": content + b"\n", "not a pack": b""}
    for message, changed in cases.items():
        path.write_bytes(changed)
        with pytest.raises(pumice.PackError, match=message):
            pumice.load_weights(path, cpu)
    os.mkfifo(tmp_path / "pipe")
    for name, message in {"pipe": "not a pack", ".": "not a pack", "gone": "No such"}.items():
        with pytest.raises(pumice.PackError, match=message):
            pumice.load_weights(tmp_path / name, cpu)
        with pytest.raises(pumice.PackError, match="Can't write"):
            pumice.save_weights(tmp_path / name.replace("gone", "gone/w"), {})


def test_wrong_arguments(path, cpu):
    for weights in ({"w": np.ones((2, 2))}, {1: cpu.pack(np.ones((2, 2)))}, []):
        with pytest.raises(TypeError):
            pumice.save_weights(path, weights)
    with pytest.raises(TypeError, match=r"pumice\.open"):
        pumice.load_weights(path, "cpu")


@pytest.mark.parametrize("call", ["pwrite", "fsync", "replace"])
def test_a_failed_save_keeps_the_old_file(path, monkeypatch, call):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, call, fail)
    with pytest.raises(pumice.PackError, match="No space"):
        pumice.save_weights(path, {})
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


def test_a_save_syncs_around_the_rename_and_keeps_links_and_modes(path, cpu, monkeypatch):
    calls, link = [], path.with_name("link")
    for name, real in {"fsync": os.fsync, "replace": os.replace}.items():
        monkeypatch.setattr(os, name, lambda *a, n=name, f=real: (calls.append(n), f(*a)))
    link.symlink_to(path)
    path.chmod(0o600)
    pumice.save_weights(link, {})
    assert calls == ["fsync", "replace", "fsync"]
    assert pumice.load_weights(path, cpu) == {} and path.stat().st_mode & 0o777 == 0o600


def test_a_live_draft_is_not_swept_and_does_not_replace_unasked(tmp_path):
    with closing(Draft(tmp_path / "w", replace=False)) as slower:
        pumice.save_weights(tmp_path / "w", {})
        assert len(list(tmp_path.iterdir())) == 2
        with pytest.raises(FileExistsError):
            slower.commit()
    assert [path.stat().st_size > 0 for path in tmp_path.iterdir()] == [True]


def test_more_weights_than_descriptors(cpu, tmp_path):
    weights = dict.fromkeys(map(str, range(1100)), cpu.pack(np.ones((1, 1), np.int8)))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        pumice.save_weights(tmp_path / "w", weights)
        assert len(pumice.load_weights(tmp_path / "w", cpu)) == 1100
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_path_that_ends_in_a_slash_is_no_file(tmp_path):
    with pytest.raises(pumice.PackError, match="names a folder"):
        pumice.save_weights(f"{tmp_path}/new/", {})
    assert not list(tmp_path.iterdir())
