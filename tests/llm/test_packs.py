"""Models in one file: `pumice pack`, and every command that takes its result."""

import hashlib
import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from support import models, packs
from support.cli import assert_refused
from support.numbers import random
from support.processes import open_files

import pumice
from pumice.compiler.tiles import Tiles
from pumice.errors import ModelError, PackError
from pumice.llm import footprint, load
from pumice.llm.folder import open_folder
from pumice.llm.packer import write_pack
from pumice.llm.packs.matrices import matrix_of
from pumice.store.checkpoint import row_blocks

IDS = models.random_ids(8)
CHAT = [{"role": "user", "content": "東京"}]
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 40,
}


@pytest.fixture(autouse=True)
def no_cache(monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_GB", "0")


def packed(folder, path, quant="w8a8", adapter=None):
    write_pack(open_folder(folder, adapter), quant, path, replace=False)
    return path


@pytest.fixture
def pack(tiny, tmp_path):
    return packed(tiny, tmp_path / "tiny.gguf", "f16")  # the suffix doesn't matter


def logits(name, quant=None, device="cpu", **options):
    with load(name, quant, device, **options) as model:
        return model.logits(IDS)


@pytest.mark.parametrize(
    ("kind", "quant", "config"),
    [
        ("llama", "f16", {"shard_size": "100KB", "intermediate_size": 90}),
        ("qwen2", "w8a8", {"tie_word_embeddings": True, "dtype": "bfloat16"}),
        ("qwen3_5_text", "w8a8", HYBRID),
    ],
)
def test_a_pack_gives_its_folders_logits_on_every_device(kind, quant, config, tmp_path):
    folder = models.save_tiny_model(tmp_path / "model", kind, **config)
    path = packed(folder, tmp_path / "pack", quant)
    for name in (*models.EMULATORS, "cpu"):
        with pumice.open(name, strict=True) as device:
            assert np.array_equal(logits(path, None, device), logits(folder, quant, device))
    other = "f16" if quant == "w8a8" else "w8a8"
    assert not np.array_equal(logits(path), logits(folder, other))


def test_a_pack_runs_through_a_daemon(pack, tiny, strict_daemon):
    with strict_daemon("emulator").open() as npu:
        assert np.array_equal(logits(pack, None, npu), logits(tiny, "f16", "emulator"))


@pytest.mark.parametrize("quant", ["w8a8", "f16"])
@pytest.mark.parametrize("widths", [[32, 64, 5], [7, 50, 1], [16, 16]])
def test_any_matrices_can_be_fused_after_packing(quant, widths):
    parts = [random((70, width), seed=index) for index, width in enumerate(widths)]
    whole = Tiles.joined([Tiles.of([part], quant) for part in parts])
    np.testing.assert_equal(vars(whole), vars(Tiles.of(parts, quant)))


def test_a_pack_needs_nothing_else(folder, tmp_path, run):
    (folder / "chat_template.jinja").write_text("<|turn|>{{ messages[0].content }}!", "utf-16")
    models.edit_json(folder / "generation_config.json", do_sample=True, top_k=7, eos_token_id=[5])
    expected = [*load(folder, device="cpu").chat(CHAT, max_new_tokens=9, seed=1)]
    digest = hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
    facts = json.loads(run("pack", folder, "-o", tmp_path / "p", "--json").stdout)
    assert (facts["quant"], facts["bytes"]) == ("w8a8", (tmp_path / "p").stat().st_size)
    shutil.rmtree(folder)
    assert [*load(tmp_path / "p", device="cpu").chat(CHAT, max_new_tokens=9, seed=1)] == expected
    assert open_folder(tmp_path / "p").end_ids == {5}
    with pytest.importorskip("safetensors").safe_open(tmp_path / "p", "pt") as file:
        source = json.loads(file.metadata()["source"])
        assert source == {"name": "model", "adapter": None, "sha256": {"model.safetensors": digest}}
        assert file.get_tensor("tensors/embed_tokens.weight").shape == (models.VOCABULARY, 64)


def test_an_adapter_is_merged_when_packing_and_refused_after(tiny, pack, tmp_path, run):
    lora, path = models.save_lora(tmp_path / "lora"), tmp_path / "p"
    assert run("pack", tiny, "--adapter", lora, "-o", path).returncode == 0
    assert np.array_equal(logits(path), logits(tiny, adapter=lora))
    assert not np.array_equal(logits(path), logits(tiny))
    assert_refused(run("generate", pack, "hi", "--adapter", lora), pack, "pumice pack")
    verify = ("verify", path, "--max-tokens", 8, "--device", "cpu", "--original", tiny)
    assert_refused(run(*verify), "other weights", "--adapter lora")
    assert json.loads(run(*verify, "--adapter", lora, "--json").stdout)["mean_kl"] < 0.01


def test_the_model_commands_take_a_pack_at_its_own_precision(pack, tiny, run, monkeypatch):
    monkeypatch.setattr("pumice.cli.keyboard.piped_turns", lambda _: ["hi"])
    short = ("--prompt", 8, "--context", 8)
    for words, same in {
        ("generate", "hi", "-n", 5): "token_ids",
        ("chat", "-n", 5): "token_ids",
        ("plan", *short): "decode",
        ("bench", *short): "error",
    }.items():
        command, rest = words[0], (*words[1:], "--json", "--device", "emulator")
        ours = json.loads(run(command, pack, *rest).stdout)
        theirs = json.loads(run(command, tiny, *rest, "--quant", "f16").stdout)
        assert (ours["quant"], ours[same]) == ("f16", theirs[same])
        assert_refused(run(command, pack, *rest, "--quant", "w8a8"), "packed as f16", tiny.name)


def test_the_server_takes_one_too(pack):
    pytest.importorskip("openai")
    from support.serving import in_process

    expected = "".join(token.text for token in load(pack, device="cpu").generate("the", 5))
    with in_process(pack, "--device", "cpu") as client:
        assert client.complete("the", max_tokens=5, temperature=0).choices[0].text == expected


def test_fine_tuning_asks_for_the_original(pack, tmp_path, run):
    (tmp_path / "data.txt").write_text("the island")
    result = run("finetune", pack, tmp_path / "data.txt", "-o", tmp_path / "out")
    assert_refused(result, "is a pack", "packed from")


def test_verify_says_which_weights_it_compares_with(tiny, folder, tmp_path, run):
    path, options = packed(tiny, tmp_path / "p"), ("--max-tokens", 32, "--device", "cpu")
    models.edit_json(folder / "config.json", rms_norm_eps=0.5)  # which is not the pack's doing
    alone, both, plain = (
        json.loads(run("verify", *words, *options, "--json").stdout)
        for words in ([path], [path, "--original", folder], [tiny])
    )
    assert (alone["reference_weights"], both["reference_weights"]) == ("packed", "original")
    assert 0 < alone["mean_kl"] < both["mean_kl"] == plain["mean_kl"]
    assert "rounding is left out" in run("verify", path, *options).stdout
    packs.flip(folder / "model.safetensors", -4)
    assert_refused(run("verify", path, "--original", folder), "other weights")
    assert_refused(run("verify", tiny, "--original", folder), "is not one")


def test_packing_loses_nothing(pack, folder, tmp_path, run, monkeypatch):
    before, weights = pack.read_bytes(), folder / "model.safetensors"

    def append(*_):
        weights.write_bytes(weights.read_bytes() + b" ")

    assert_refused(run("pack", folder, "-o", pack), "--force")
    assert_refused(run("pack", folder, "-o", weights, "--force"), "part of the model")
    monkeypatch.chdir(tmp_path)
    for output in ("no/p", "new/", "-", folder, os.devnull):
        assert_refused(run("pack", folder, "-o", output), "regular file in a folder that exists")
    assert_refused(run("pack", pack, "-o", pack, "--force"), "a pack already")
    assert_refused(run("pack", folder, "-o", pack, "--force", "--quant", "q4"), "w8a8, w4a8 or f16")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=1000))
        patch.setattr("pumice.store.sources.Sources.digests", None)  # which would take minutes
        assert_refused(run("pack", folder, "-o", pack, "--force"), "MB are free")
    with pytest.raises(ModelError, match="changed while it was read"):
        write_pack(open_folder(folder), "f16", pack, replace=True, progress=append)
    assert pack.read_bytes() == before and sorted(tmp_path.iterdir()) == [folder, pack]


def test_a_pack_beyond_the_memory_is_not_told_to_use_quant_alone(pack, monkeypatch):
    room = footprint.needed_memory(open_folder(pack), "w8a8")
    monkeypatch.setattr(footprint, "available_memory", lambda *_: (room, "machine"))
    with pytest.raises(pumice.OutOfMemoryError, match="Packed again as w8a8"):
        load(pack, device="cpu")


def test_a_loaded_model_outlives_its_file(pack, tiny, run):
    model, expected = load(pack, device="cpu"), logits(pack)
    assert run("pack", tiny, "-o", pack, "--force").returncode == 0
    assert np.array_equal(model.logits(IDS), expected) and load(pack, device="cpu").quant == "w8a8"


def test_a_pack_may_be_overwritten_in_use(pack):
    model, expected = load(pack, device="cpu"), logits(pack)
    pack.write_bytes(b"")
    assert np.array_equal(model.logits(IDS), expected)


def test_a_matrix_packed_in_blocks_is_the_matrix_packed_whole(tiny, monkeypatch):
    monkeypatch.setattr("pumice.store.checkpoint._BLOCK_VALUES", 1)
    checkpoint = open_folder(tiny).checkpoint
    assert len(row_blocks(checkpoint.shape("lm_head.weight"))) > 1
    whole = Tiles.of([checkpoint.read("lm_head.weight").T], "w8a8")
    np.testing.assert_equal(
        vars(matrix_of(checkpoint, "lm_head.weight", "w8a8", None).tiles), vars(whole)
    )


def edit_config(**changes):
    def change(_, tensors):
        text = json.dumps(json.loads(tensors["files/config.json"][2]) | changes).encode()
        tensors["files/config.json"] = ["U8", [len(text)], text]

    return change


REFUSED = {
    "format version 3": lambda about, _: about.update(format_version="3"),
    "quant='w4'": lambda about, _: about.update(quant="w4"),
    "aren't all w8a8": lambda about, _: about.update(quant="w8a8"),
    "packed from": lambda about, _: about.update(source="3"),
    "weights, but no model": lambda about, _: about.update(kind="weights"),
    "kind 'next', .* Upgrade": lambda about, _: about.update(kind="next"),
    "lacks config.json": lambda _, tensors: tensors.pop("files/config.json"),
    "lacks 'layers.2": edit_config(num_hidden_layers=3),
    "limit of 4096": edit_config(num_hidden_layers=1 << 30),
    "isn't of the shape": edit_config(intermediate_size=64),
    "config.json in .*: model type 'next'": edit_config(model_type="next"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_inconsistent_or_newer_pack_is_refused_by_name(pack, message):
    packs.rewrite(pack, REFUSED[message])
    with pytest.raises((PackError, ModelError), match=message) as refusal:
        load(pack, device="cpu")
    assert str(pack) in str(refusal.value)


def test_failed_downloads_of_a_pack_are_named(pack, run):
    pack = pack.rename(pack.with_suffix(""))
    os.truncate(pack, pack.stat().st_size // 2)
    assert_refused(run("generate", pack, "hi"), pack, "truncated")
    pack.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(run("generate", pack, "hi"), pack, "git lfs pull")


@pytest.mark.parametrize("source", ["pack", "cache"])
def test_descriptors_do_not_grow_with_tensors(tiny, tmp_path, source, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_GB", "1")
    name = packed(tiny, tmp_path / "p") if source == "pack" else tiny
    counts = []

    def count(*_):
        """Another thread reads the tokenizer's files, sooner or later."""
        counts.append(sum(path.suffix != ".json" for path in open_files("/")))

    for _ in range(2):
        counts.clear()
        load(name, device="cpu", progress=count)
        assert len(counts) == 9 and counts[-1] <= counts[0]
