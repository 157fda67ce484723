"""Folders that can't be used are refused by name, before any weight is packed."""

import contextlib
import json
import shutil
import socket

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import edit_json, edit_tensors, save_tiny_model, transformers_model

import pumice
from pumice.errors import ModelError
from pumice.llm import Model, load
from pumice.llm.folder import open_folder
from pumice.models import read_config
from pumice.store.checkpoint import Checkpoint
from pumice.store.sources import Sources

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
HTML = "\n<!DOCTYPE html>\n<html><body>config.json at main</body></html>"
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


def assert_refused(folder, *words):
    with pytest.raises(ModelError) as caught:
        open_folder(folder)
    message = str(caught.value).replace(str(folder), "FOLDER")
    assert all(word in message for word in words), message


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("content", "cure"), [(LFS_POINTER, "git lfs pull"), (HTML, "raw file")])
def test_a_stand_in_for_a_file(name, content, cure, folder):
    (folder / name).write_text(content)
    assert_refused(folder, name, cure)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("keep", [0, 5, 100, -3])
def test_a_truncated_file(name, keep, folder):
    (folder / name).write_bytes((folder / name).read_bytes()[:keep])
    assert_refused(folder, name, "Download it again")


def test_a_damaged_tokenizer_ends_a_load_that_has_begun(folder):
    (folder / "tokenizer.json").write_text("{}")
    opened, steps = open_folder(folder, wait=False), []
    assert opened.coming_tokenizer.exception()
    with pumice.open("cpu") as cpu, pytest.raises(ModelError, match="not a valid tokenizer"):
        Model(opened, None, cpu, lambda *step: steps.append(step))
    assert not steps
    with pytest.raises(ModelError, match="not a valid tokenizer"):
        pumice.llm.load(folder, device="cpu")


@pytest.mark.parametrize("name", [*FILES, "generation_config.json"])
def test_a_link_that_leads_nowhere(name, folder):
    (folder / name).unlink()
    (folder / name).symlink_to("../blobs/4d7a")
    assert_refused(folder, name, "../blobs/4d7a")


def test_a_missing_shard(tmp_path):
    shard = sorted(save_tiny_model(tmp_path, shard_size="60KB").glob("*.safetensors"))[1]
    shard.unlink()
    assert_refused(tmp_path, shard.name, "Download it again")


def test_of_several_sets_of_weights_it_takes_the_one_that_transformers_takes(tiny, tmp_path):
    def chosen():
        ours = open_folder(tmp_path).checkpoint.read("norm.weight")
        assert (ours == transformers_model(tmp_path).model.norm.weight.numpy()).all()
        return ours[0]

    save_tiny_model(tmp_path, shard_size="60KB")
    sharded = chosen()
    shutil.copy(tiny / "model.safetensors", tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors["model.norm.weight"].add_(1))
    assert chosen() != sharded
    edit_json(tmp_path / "config.json", transformers_weights="model.safetensors.index.json")
    assert chosen() == sharded


def test_an_index_stays_inside_its_folder(folder):
    (folder / "model.safetensors").unlink()
    edit_json(folder / "model.safetensors.index.json", weight_map={"a": "../model.safetensors"})
    assert_refused(folder, "index.json", "in its folder")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2"}, ["'gpt2'", "llama, qwen2, qwen3"]),
        ({"quantization_config": {"quant_method": "hqq"}}, ["quantization_config", "hqq", "gptq"]),
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, ["auto_map", "never runs"]),
        ({"rope_scaling": {"type": "axial", "factor": 2}}, ["'axial'", "yarn"]),
        ({"rope_parameters": {"rope_type": "longrope"}}, ["'short_factor'", "8 positive"]),
        ({"rope_scaling": {"type": "linear"}}, ["'factor'", "missing"]),
        ({"partial_rotary_factor": 0.5}, ["whole head"]),
        ({"hidden_act": "gelu"}, ["gelu"]),
        ({"hidden_size": "64"}, ["'hidden_size'", "whole number"]),
        ({"num_key_value_heads": 3}, ["4 heads", "3 key-value"]),
        ({"intermediate_size": 128}, ["gate_proj", "[96, 64]", "[128, 64]"]),
        ({"num_hidden_layers": 3}, ["layers.2."]),
        ({"num_hidden_layers": 10**9}, ["num_hidden_layers", "limit of 4096"]),
        ({"hidden_size": 2**30}, ["'norm.weight'", "limit"]),
    ],
)
def test_an_unsupported_config(changes, words, folder):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, "config.json", *words)


def test_integer_tensors(folder):
    name = "lm_head.weight"
    edit_tensors(folder, lambda tensors: tensors.update({name: tensors[name].to(torch.int8)}))
    assert_refused(folder, name, "I8", "BF16")


@pytest.mark.parametrize(
    ("files", "word"),
    [
        (["config.json", "pytorch_model.bin"], ".bin"),
        (["config.json", "model.onnx"], "pumice.onnx"),
        (["config.json", "model-Q8_0.gguf"], "GGUF"),
        (["model-Q8_0.gguf"], "GGUF"),
        (["adapter_config.json", "adapter_model.safetensors"], "adapter"),
        ([], "no config.json"),
    ],
)
def test_other_formats(files, word, tiny, tmp_path):
    for name in files:
        (tmp_path / name).write_bytes((tiny / "config.json").read_bytes())
    also = {"GGUF": "model-Q8_0.gguf", "adapter": "names no base model"}
    assert_refused(tmp_path, word, also.get(word, "safetensors"))


def test_what_is_not_a_folder(tiny):
    assert_refused(tiny / "config.json", "is a file", "folder")
    assert_refused(tiny / "absent", "no folder")
    with pytest.raises(ModelError, match="GGUF"):
        open_folder("model.Q4_K_M.gguf")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_a_windows_editor(encoding, folder, tiny):
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent=2, ensure_ascii=False)
        path.write_text(text, encoding, newline="\r\n")
    ours, original = open_folder(folder), open_folder(tiny)
    assert ours.tokenizer.encode("the café") == original.tokenizer.encode("the café")
    assert ours.config.tensors == original.config.tensors


def test_a_local_folder_tries_no_connection(tiny, monkeypatch):
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments: attempts.append(arguments))
    monkeypatch.setattr(socket.socket, "connect", lambda *arguments: attempts.append(arguments))
    monkeypatch.chdir(tiny.parents[1])
    # This relative path has the form of a Hub name.
    with load(f"{tiny.parent.name}/{tiny.name}", device="emulator") as model:
        assert len(list(model.generate("the", 2, ignore_eos=True))) == 2
    assert attempts == []


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "yarn", "qwen3"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "factor", "rope_theta"]), inner)
    ),
    max_leaves=3,
)


def test_any_config_value_loads_or_is_refused(folder):
    config = json.loads((folder / "config.json").read_text())
    keys = st.sampled_from([*config, "rope_scaling", "text_config", "quantization_config"])

    @settings(derandomize=True, max_examples=150, deadline=None, database=None)
    @given(keys, JSON_VALUES)
    def check(key, value):
        (folder / "config.json").write_text(json.dumps(config | {key: value}))
        with contextlib.suppress(ModelError):
            read = read_config(folder)
            assert read.context_length > 0 and read.tensors.matrices

    check()


def test_any_header_byte_loads_or_is_refused(folder):
    path = folder / "model.safetensors"
    content = path.read_bytes()
    tensors = read_config(folder).tensors.shapes

    @settings(derandomize=True, max_examples=150, deadline=None, database=None)
    @given(
        st.integers(0, 7 + int.from_bytes(content[:8], "little")), st.sampled_from(b'019-."[\xff')
    )
    def check(offset, byte):
        path.write_bytes(content[:offset] + bytes([byte]) + content[offset + 1 :])
        with contextlib.suppress(ModelError):
            checkpoint = Checkpoint(folder, Sources())
            checkpoint.require(tensors.items())
            assert {name: checkpoint.read(name).shape for name in tensors} == tensors

    check()
