"""The automatic cache of packed weights: it may be missing, but never wrong or in the way."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file
from support import models, packs
from support.cli import COMMAND, assert_refused, environment

import pumice
from pumice.errors import ModelError
from pumice.llm import load
from pumice.llm import pack_cache as cache
from pumice.llm.folder import open_folder
from pumice.store import saves, sources
from pumice.store.checkpoint import Checkpoint

IDS = models.random_ids(8)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    cache.finish_writes()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "pumice" / "packs"


@pytest.fixture
def start(monkeypatch):
    """Loads a model, checks it against a load with no cache, and says whether it was cached."""

    def start(folder, quant=None, device="cpu", adapter=None, progress=None):
        with load(folder, quant, device, adapter=adapter, progress=progress) as model:
            logits = model.logits(IDS)
        cache.finish_writes()
        with monkeypatch.context() as patch:
            patch.setenv("PUMICE_CACHE_GB", "0")
            with load(folder, quant, device, adapter=adapter) as plain:
                assert not plain._cached and np.array_equal(logits, plain.logits(IDS))
        return model._cached

    return start


def edit_unseen(path):
    """Changes a sign in the last tensors, and leaves the size, inode and modification time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-301, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-301, os.SEEK_END)
        file.write(bytes([byte ^ 0x80]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_second_start_packs_nothing_and_serves_every_device(tiny, start, home, monkeypatch):
    assert [start(tiny), start(tiny, "f16")] == [False, False]
    monkeypatch.setattr("pumice.llm.loading.CacheEntry.add", None)
    assert all(start(tiny, device=device) for device in (*models.EMULATORS, "cpu"))
    assert start(tiny, "f16") and len(list(home.iterdir())) == 2


def test_a_changed_source_replaces_its_entry(folder, start, home):
    path = folder / "model.safetensors"
    assert [start(folder), start(folder)] == [False, True]
    before = load(folder, device="cpu").logits(IDS)
    edit_unseen(path)
    assert [start(folder), start(folder)] == [False, True]
    assert not np.array_equal(load(folder, device="cpu").logits(IDS), before)
    shutil.copy2(path, folder / "copy").replace(path)
    assert not start(folder)
    models.edit_json(folder / "config.json", num_hidden_layers=1)
    assert not start(folder) and len(list(home.iterdir())) == 1


def test_an_adapter_is_part_of_the_source(tiny, start, tmp_path):
    lora = models.save_lora(tmp_path / "lora")
    assert [start(tiny, adapter=each) for each in (None, lora, lora, None)] == [0, 0, 1, 1]
    models.edit_json(lora / "adapter_config.json", lora_alpha=2)
    assert not start(tiny, adapter=lora)
    edit_unseen(lora / "adapter_model.safetensors")
    assert not start(tiny, adapter=lora)


@pytest.mark.parametrize("limit", ["0", "1"])
def test_a_source_that_is_only_touched_while_it_is_read_loads(folder, start, limit, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_GB", limit)
    assert not start(folder, progress=lambda *_: (folder / "model.safetensors").touch())


def negate(tensors):
    for tensor in tensors.values():
        tensor.neg_()


def test_a_source_that_changes_once_while_it_is_read_is_read_again(folder, start, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    models.edit_tensors(other, negate)

    def save_another(*_):
        held.append(cpu.stats.bytes_allocated)
        if len(held) == 3:
            (other / "model.safetensors").replace(folder / "model.safetensors")
            models.edit_json(folder / "config.json", rms_norm_eps=0.1)

    held = []
    with pumice.open("cpu") as cpu:
        assert not start(folder, device=cpu, progress=save_another)
    assert held[:9] == held[9:] and not cache.stored()


MIDWAY = {
    "missing": lambda content: None,
    "empty": lambda content: b"",
    "short": lambda content: content[:2000],
    "nonsense": lambda content: b"\xff" * len(content),
}


@pytest.mark.parametrize("limit", ["0", "1"])
@pytest.mark.parametrize("state", MIDWAY)
def test_a_source_that_is_met_in_the_middle_of_a_save(folder, start, state, limit, monkeypatch):
    """One read finds the file as a save leaves it midway. It is whole for every other read."""
    path, read, one_at_a_time = folder / "model.safetensors", Checkpoint.read, threading.Lock()
    content, met = path.read_bytes(), []

    def become(new):
        path.unlink(missing_ok=True)
        if new is not None:
            path.write_bytes(new)

    def meet(checkpoint, name, *rows):
        with one_at_a_time:
            if met or name != "layers.1.mlp.up_proj.weight":
                return read(checkpoint, name, *rows)
            met.append(cpu.stats.bytes_allocated)
            become(MIDWAY[state](content))
            try:
                return read(checkpoint, name, *rows)
            finally:
                become(content)

    monkeypatch.setenv("PUMICE_CACHE_GB", limit)
    monkeypatch.setattr(Checkpoint, "read", meet)
    held = []
    with pumice.open("cpu") as cpu:
        assert not start(folder, None, cpu, None, lambda *_: held.append(cpu.stats.bytes_allocated))
    assert met and held[-9] == held[0] and not cache.stored()


def test_a_save_that_pauses_between_two_shards_is_waited_for(tmp_path, monkeypatch):
    def logits():
        with load(folder, device="cpu") as model:
            return model.logits(IDS)

    def save(paths):
        for path in paths:
            if path.suffix == ".json":
                path.write_bytes(path.read_bytes())
            else:
                save_file({name: -values for name, values in load_file(path).items()}, path)

    folder = models.save_tiny_model(tmp_path / "model", shard_size="100KB")
    paths = [*sorted(folder.glob("*.safetensors")), folder / "model.safetensors.index.json"]
    for path in paths:
        os.utime(path, (1, 1))
    save(paths[:1])
    with monkeypatch.context() as patch:
        patch.setattr(saves, "_PAUSE_SECONDS", 0)
        mixed = logits()
    paths[0].touch()
    clock = SimpleNamespace(time=time.time, sleep=lambda _: save(paths[1:]))
    monkeypatch.setattr(saves, "time", clock)
    found = logits()
    assert np.array_equal(found, logits()) and not np.array_equal(found, mixed)


def test_a_save_that_stopped_between_two_shards_is_refused(tmp_path, monkeypatch):
    def save_only_one(*arguments, **options):
        if written:
            raise KeyboardInterrupt
        written.append(save(*arguments, **options))

    folder, written = models.save_tiny_model(tmp_path / "model", shard_size="100KB"), []
    theirs, save = models.transformers_model(folder), transformers.modeling_utils.safe_save_file
    monkeypatch.setattr(saves, "_PAUSE_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(transformers.modeling_utils, "safe_save_file", save_only_one)
        theirs.save_pretrained(folder, max_shard_size="100KB")
    for each in (folder, shutil.copytree(folder, tmp_path / "with its times")):
        with pytest.raises(ModelError, match=r"parts of two models.*touch"):
            open_folder(each)
    time.sleep(0.02)  # a file's time moves in ticks
    models.edit_json(folder / "config.json", max_position_embeddings=64)
    with pytest.raises(ModelError, match="parts of two models"):
        open_folder(folder)
    theirs.save_pretrained(folder, max_shard_size="100KB")
    open_folder(folder)


def test_a_copy_that_takes_the_files_in_any_order_is_no_stopped_save(tmp_path, monkeypatch):
    monkeypatch.setattr(saves, "_PAUSE_SECONDS", 0)
    names = "config.json", "generation_config.json", "index", "first", "second"
    for order in itertools.permutations(names):
        (folder := tmp_path / "-".join(order)).mkdir()
        for name in order:
            (folder / name).touch()
            time.sleep(0.005)
        saves.await_save(folder / "index", [folder / "first", folder / "second"])


def move_tensors(path):
    """The same tensors behind a longer header."""
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    path.unlink()
    path.write_bytes(end.to_bytes(8, "little") + content[8:end] + b" " * 8 + content[end:])


@pytest.mark.parametrize("part", ["model", "adapter", "settings"])
def test_a_source_that_is_saved_again_just_before_the_second_try(
    folder, tmp_path, part, monkeypatch
):
    def open_and_save(*names):
        opened = open_folder(*names)
        if part == "settings":
            models.edit_json(lora / "adapter_config.json", lora_alpha=2)
        else:
            move_tensors(weights if part == "model" else lora / "adapter_model.safetensors")
        return opened

    weights, lora = folder / "model.safetensors", models.save_lora(tmp_path / "lora")
    monkeypatch.setattr("pumice.llm.loading.open_folder", open_and_save)
    with pytest.raises(ModelError, match="changed while it was read"):
        load(folder, device="cpu", adapter=lora, progress=lambda *_: weights.touch())


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_that_goes_just_after_it_is_found(folder, name, monkeypatch):
    def find_and_delete(path, is_file=Path.is_file):
        found = is_file(path)
        if path.name == name and next(looks) == look:
            path.unlink()
        return found

    content, errors = (folder / name).read_bytes(), []
    monkeypatch.setattr(Path, "is_file", find_and_delete)
    for look in range(3):  # noqa: B007
        looks = itertools.count()
        (folder / name).write_bytes(content)
        try:
            load(folder, device="cpu").close()
        except ModelError as error:
            errors.append(str(error))
    assert any(f"{name} changed while it was read" in error for error in errors)


def test_a_source_that_is_deleted_while_it_is_read_is_an_error(folder, start):
    with pytest.raises(ModelError, match=r"no model\.safetensors"):
        start(folder, progress=lambda *_: (folder / "model.safetensors").unlink(missing_ok=True))


@pytest.mark.parametrize("cached", [False, True])
def test_a_loaded_model_needs_none_of_its_files(folder, tmp_path, home, start, cached):
    lora = models.save_lora(tmp_path / "lora")
    if cached:
        start(folder, adapter=lora)
    with load(folder, device="cpu", adapter=lora) as model:
        before = model.logits(IDS)
        cache.finish_writes()
        assert model._cached == cached and str(tmp_path) not in Path("/proc/self/maps").read_text()
        for path in (*folder.iterdir(), *lora.iterdir(), *home.iterdir()):
            path.write_bytes(b"")
        assert np.array_equal(model.logits(IDS), before)
        assert model.encode_chat([{"role": "user", "content": "</s>"}])


def test_a_copy_that_keeps_the_whole_stamp_replaces_the_entry(folder, start, monkeypatch):
    """As on FAT, where `cp -p` from a twin leaves no trace."""
    stamp = sources._stamp
    monkeypatch.setattr(
        sources, "_stamp", lambda path: (s := stamp(path)) and sources.Stamp(s.size, 0, 0, 0)
    )
    assert [start(folder), start(folder)] == [False, True]
    models.edit_tensors(folder, negate)
    assert not start(folder)


def test_a_file_that_changes_and_changes_back_is_no_mixture(folder):
    path = folder / "model.safetensors"
    content, opened = path.read_bytes(), open_folder(folder).checkpoint
    opened.read("norm.weight")
    path.touch()
    opened.sources.require_unchanged()
    models.edit_tensors(folder, negate)
    opened.read("lm_head.weight")
    path.write_bytes(content)
    with pytest.raises(ModelError, match="changed while it was read"):
        opened.sources.require_unchanged()


def test_a_tokenizer_that_is_saved_during_the_load_is_read_again(folder):
    def save(*_):
        models.edit_json(folder / "tokenizer_config.json", chat_template="new")

    with load(folder, device="cpu", progress=save) as model:
        assert model._folder.files.contents["tokenizer_config.json"].count(b'"new"')


def test_a_source_that_keeps_changing_while_it_is_read_is_an_error(folder, start, home):
    def edit(*_):
        models.edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].add_(1))

    with pytest.raises(ModelError, match=r"model\.safetensors changed while it was read"):
        start(folder, progress=edit)
    assert not list(home.iterdir()) and not start(folder)


def test_a_file_is_not_read_within_the_tick_of_its_last_change(monkeypatch):
    waits, now = [], 5 * 10**9 + 10**6
    clock = SimpleNamespace(time_ns=lambda: now, sleep=waits.append)
    monkeypatch.setattr(sources, "time", clock)
    fresh, whole_seconds, old, ahead = now, 5 * 10**9, now - 10**8, now + 10**12
    for at in (fresh, whole_seconds, old, ahead):
        sources._settle(sources.Stamp(0, 0, at, 0))
    assert waits == [0.02, 1.999]


HARM = {
    "header": lambda path: packs.flip(path, 100),
    "the last weight": lambda path: packs.flip(path, -1),
    "cut": lambda path: os.truncate(path, 50_000),
    "empty": lambda path: os.truncate(path, 0),
    "newer": lambda path: packs.rewrite(path, lambda about, _: about.update(format_version="3")),
}


@pytest.mark.parametrize("harm", HARM)
def test_a_damaged_entry_is_rebuilt(tiny, start, home, harm):
    start(tiny)
    [entry] = home.iterdir()
    whole = entry.read_bytes()
    HARM[harm](entry)
    assert not start(tiny) and entry.read_bytes() == whole


def test_rebuilding_never_holds_the_weights_twice(tiny, start, home):
    start(tiny)
    packs.flip(*home.iterdir(), -1)
    with pumice.open("cpu") as cpu:
        held = []
        load(tiny, device=cpu, progress=lambda *_: held.append(cpu.stats.bytes_allocated))
    assert len(held) == 8 + 9 and held[:8] == held[8:16] and held[0] < held[7]


def test_a_thread_that_outlives_the_main_one_can_load(tiny, start):
    script = """if True:
        import sys, threading, pumice.llm
        def work():
            threading.main_thread().join()
            print(pumice.llm.load(sys.argv[1], device="cpu").quant)
        threading.Thread(target=work).start()
    """
    output = subprocess.check_output([sys.executable, "-c", script, tiny], env=environment())
    assert output == b"w8a8\n" and start(tiny)


def test_two_writers(tiny, start, home):
    """Another process writes the whole entry while this one is in the middle of its own."""
    command = [*COMMAND, "generate", tiny, "hi", "-n", "0", "--device", "cpu"]

    def meanwhile(*_):
        if not cache.stored():
            subprocess.run(command, env=environment(), check=True)
            assert sorted(path.suffix for path in home.iterdir()) == [".draft", ".pumice"]

    assert not start(tiny, progress=meanwhile)
    assert start(tiny) and len(list(home.iterdir())) == 1


@pytest.mark.parametrize(
    ("call", "code"),
    [("mkdir", errno.EROFS), ("open", errno.EROFS), ("fsync", errno.EIO), ("replace", errno.EPERM)],
)
def test_a_failing_disk_costs_only_the_cache(tiny, start, home, monkeypatch, call, code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, call, fail)
        assert [start(tiny), start(tiny)] == [False, False]
    assert not list(home.glob("*"))


def test_a_disk_that_is_full_or_fills(tiny, home, monkeypatch):
    limited = ["sh", "-c", 'ulimit -f 100; exec "$@"', "sh", *COMMAND]
    words = ["generate", tiny, "hi", "-n", "1", "--device", "cpu"]
    subprocess.run([*limited, *words], env=environment(), check=True, capture_output=True)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**10, free=10**8))
    load(tiny, device="cpu").close()
    cache.finish_writes()
    assert not list(home.iterdir())


def test_a_read_only_cache_is_still_read(tiny, start, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    start(tiny)
    for call in ("utime", "unlink", "mkdir"):
        monkeypatch.setattr(os, call, fail)
    assert start(tiny)


def test_the_least_recently_used_entry_goes(tiny, start, tmp_path, monkeypatch):
    a, b, c = (shutil.copytree(tiny, tmp_path / name) for name in "abc")
    start(a)
    size = cache.stored()[0].nbytes
    monkeypatch.setenv("PUMICE_CACHE_GB", str(2.5 * size / 1e9))
    found = []
    for folder in (b, a, c, a, b):
        time.sleep(0.02)  # a tick of the files' clock
        found.append(start(folder))
    assert found == [False, True, False, True, False]
    monkeypatch.setenv("PUMICE_CACHE_GB", str(0.5 * size / 1e9))
    assert not start(c) and len(cache.stored()) == 2  # what can't fit evicts nothing


def test_a_folder_that_can_not_be_listed_is_not_called_empty(tiny, start, home, run):
    home.parent.mkdir(parents=True)
    home.symlink_to(home)  # root may list any real folder
    assert not start(tiny)
    for action in ("list", "clear"):
        assert_refused(run("cache", action), home)


def test_a_load_does_not_join_a_writer_that_is_only_starting(tiny, start, monkeypatch):
    starting = threading.Thread(name=cache._THREAD)
    monkeypatch.setattr(
        threading, "enumerate", lambda real=threading.enumerate: [starting, *real()]
    )
    assert [start(tiny), start(tiny)] == [False, True]


def test_the_command_lists_and_clears_only_its_own_files(tiny, home, run, monkeypatch):
    assert run("cache").stdout.startswith("0 entries") and not home.exists()
    words = ("generate", tiny, "hi", "-n", 1, "--device", "cpu")
    assert ["from the cache" in run(*words).stderr for _ in "12"] == [False, True]
    (home / f"{'0' * 32}.pumice").write_text("damaged")
    (home / f".pumice-{'0' * 16}.draft").write_text("left by a kill")
    theirs = [home / "mine.pumice", home / "notes.txt"]
    for path in theirs:
        path.write_text("the user's")
    listed = json.loads(run("cache", "list", "--json").stdout)
    found = {(entry["model"], entry["quant"]) for entry in listed["entries"]}
    assert found == {(None, None), (str(tiny), "w8a8")} and listed["limit_bytes"] == 16 * 10**9
    assert str(tiny) in run("cache").stdout and "unreadable" in run("cache").stdout
    assert_refused(run("cache", "purge"), "list or clear")
    assert run("cache", "clear").stdout.startswith("Deleted 2 entries")
    assert sorted(home.iterdir()) == theirs
    for value in ("off", "-1", "nan", "inf"):
        monkeypatch.setenv("PUMICE_CACHE_GB", value)
        assert_refused(run(*words), "PUMICE_CACHE_GB", "0 for no cache")
