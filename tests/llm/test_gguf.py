"""GGUF files, against the folders that they are written from."""

import json
import os
import random
import struct

import gguf
import numpy as np
import pytest
import torch
from support import gguf_files, models
from support.families import FAMILIES, ORIGINAL, save_family
from support.gguf_files import Type, write
from support.models import relative_error

from pumice.errors import ModelError
from pumice.llm import load
from pumice.llm.folder import open_folder
from pumice.llm.measure.quality import reference_logits
from pumice.llm.pack_cache import finish_writes
from pumice.llm.text.chat import Chat
from pumice.nn.decoder import EMBEDDING, HEAD

IDS = models.random_ids(12)
QUESTION = [{"role": "user", "content": "the capital of </s> Ísland, 1234"}]
HELLO = [{"role": "user", "content": "Hi"}]
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}


@pytest.fixture
def parts(tiny):
    return gguf_files.read_folder(tiny)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def logits(name, **options):
    return reference_logits(open_folder(name, **options), IDS)


def join(tensors, whole, *modules):
    for name in [name for name in tensors if f".{modules[0]}." in name]:
        each = [tensors.pop(name.replace(modules[0], module)) for module in modules]
        tensors[name.replace(modules[0], whole)] = np.concatenate(each)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 32}),
        ("qwen3_5_text", DELTA),
    ],
)
def test_each_architecture_gives_its_folder_s_logits(model_type, config, path):
    folder = models.save_tiny_model(path.parent / "folder", model_type, **config)
    metadata, tensors = gguf_files.read_folder(folder)
    expected = logits(folder)
    assert relative_error(logits(write(path, metadata, tensors)), expected) < 1e-5
    join(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
    join(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    join(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
    assert relative_error(logits(write(path, metadata, tensors)), expected) < 1e-5


OLLAMA = {
    "gemma3": (
        {"num_hidden_layers": 6, "layer_types": None, "max_position_embeddings": 131072},
        {"attention.sliding_window": 9, "rope.local.freq_base": 100.0}
        | {"attention.layer_norm_rms_epsilon": None},
    ),
    "ministral3": (
        {},
        {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling_beta": 0.3}
        | {"rope.scaling.mscale_all_dim": 1.0, "rope.scaling.original_context_length": ORIGINAL},
    ),
    "qwen3.5": ({}, {"attention.head_count_kv": [0, 2], "attention.recurrent_layers": None}),
}


@pytest.mark.parametrize("name", OLLAMA)
def test_a_file_as_ollama_s_converter_writes_it(name, path):
    changes, own = OLLAMA[name]
    if name in FAMILIES:
        folder = save_family(path.parent / "folder", name, **changes)
    else:
        folder = models.save_tiny_model(path.parent / "folder", "qwen3_5_text", **DELTA)
        own = own | {"full_attention_interval": 2}
    metadata, tensors = gguf_files.read_folder(folder)
    metadata |= {f"{metadata['general.architecture']}.{key}": own[key] for key in own}
    tensors = {key.replace("ssm_dt.bias", "ssm_dt"): tensor for key, tensor in tensors.items()}
    tensors["v.post_ln.weight"] = np.ones(8, np.float32)
    if name == "gemma3":
        metadata["tokenizer.ggml.tokens"].append("<image_soft_token>")
        del metadata["tokenizer.chat_template"]
    opened, ids = open_folder(write(path, metadata, tensors)), models.random_ids(ORIGINAL + 9)
    expected = reference_logits(open_folder(folder), ids)
    assert relative_error(reference_logits(opened, ids), expected) < 1e-5
    if name == "gemma3":
        rules = {"role": "system", "content": "Be brief."}
        assert Chat(opened.template, opened.tokenizer).conversation([rules, *HELLO]).text == (
            "<s><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\n"
        )


def test_a_file_that_names_a_pooling_is_an_embedder(path):
    folder = models.save_tiny_model(path.parent / "folder", "qwen3")
    metadata, tensors = gguf_files.read_folder(folder)
    metadata |= {"qwen3.pooling_type": 3, "tokenizer.ggml.add_eos_token": True}
    with load(write(path, metadata, tensors), device="cpu") as model:
        found, ids = model.embed("the capital"), model.encode("the capital")
        with pytest.raises(ModelError, match="pumice embed"):
            model.generate("the")
    theirs = models.transformers_model(folder).model(torch.tensor([ids])).last_hidden_state[0]
    first, *_, last = torch.nn.functional.normalize(theirs).detach().numpy()
    assert ids[-1] == models.END
    assert relative_error(found, last) < 1e-2 < relative_error(found, first)
    with pytest.raises(ModelError, match="reranker"):
        open_folder(write(path, metadata | {"qwen3.pooling_type": 4}, tensors))


def test_queries_in_the_folder_s_order_would_be_noticed(tiny, parts, path):
    parts[1]["blk.0.attn_q.weight"] = open_folder(tiny).checkpoint.read(
        "layers.0.self_attn.q_proj.weight"
    )
    assert relative_error(logits(write(path, *parts)), logits(tiny)) > 0.1


@pytest.mark.filterwarnings("ignore:overflow")
def test_every_block_type_is_expanded(tmp_path, path):
    wide = models.save_tiny_model(tmp_path / "wide", hidden_size=256, num_hidden_layers=1)
    metadata, tensors = gguf_files.read_folder(wide)
    del tensors["output.weight"]
    rng, refused = np.random.default_rng(0), set()
    for kind, (values, size) in gguf.GGML_QUANT_SIZES.items():
        # With these bits clear, whatever is a block's scale is finite.
        blocks = rng.integers(0, 256, (models.VOCABULARY, 256 // values * size), np.uint8) & 0xB3
        write(path, metadata, tensors | {"token_embd.weight": (blocks, kind)})
        try:
            expected = gguf.dequantize(blocks, kind)
        except NotImplementedError:
            with pytest.raises(ModelError, match=f"token_embd.weight.*block type {kind.name},"):
                open_folder(path)
            refused.add(kind.name)
            continue
        checkpoint = open_folder(path).checkpoint
        assert np.array_equal(checkpoint.read(HEAD, range(3, 70)), expected[3:70]), kind
        assert checkpoint.table_bytes(EMBEDDING) == blocks.nbytes
        rows = checkpoint.table(EMBEDDING)[[9, 2]]
        assert np.array_equal(rows, expected[[9, 2]].astype(rows.dtype)), kind
    assert "I32" in refused and not refused & {"BF16", "Q4_K", "Q6_K", "IQ2_XXS", "TQ1_0", "MXFP4"}


def test_a_tensor_s_own_scale_is_applied(tiny, parts, path):
    parts[1]["blk.1.ffn_up.weight"] /= 4
    parts[1]["blk.1.ffn_up.scale"] = parts[1]["blk.1.ffn_up.input_scale"] = np.float32([4])
    assert relative_error(logits(write(path, *parts)), logits(tiny)) < 1e-5


LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("rope", "settings"),
    [
        ({"rope_type": "linear"}, {"scaling.factor": 4.0}),
        ({"rope_type": "linear"}, {"scale_linear": 4.0}),
        ({"rope_type": "default"}, {"scaling.type": "none", "scaling.factor": 4.0}),
        (
            {"rope_type": "yarn", "beta_fast": 4},
            {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.yarn_beta_fast": 4.0},
        ),
        (LLAMA3, None),
    ],
)
def test_rope_settings(rope, settings, folder, parts, path):
    (metadata, tensors), plain = parts, open_folder(folder).config.rope
    rope = rope | {"factor": 4.0, "original_max_position_embeddings": 64}
    models.edit_json(folder / "config.json", rope_parameters=rope)
    expected = open_folder(folder).config.rope
    if settings is None:
        tensors["rope_freqs.weight"] = plain.frequencies / expected.frequencies
    settings = {"scaling.original_context_length": 64, **(settings or {})}
    metadata |= {f"llama.rope.{key}": value for key, value in settings.items()}
    found = open_folder(write(path, metadata, tensors)).config.rope
    assert np.allclose(found.frequencies, expected.frequencies, rtol=1e-6, atol=0)
    assert found.magnitude == expected.magnitude


def test_text_is_treated_as_in_the_folder(tiny, parts, path):
    parts[0]["general.sampling.temp"], parts[0]["general.sampling.top_k"] = 0.5, 20
    write(path, *parts)
    with load(path, "f16", "cpu") as model, load(tiny, "f16", "cpu") as original:
        for text in (QUESTION[0]["content"], "<s>  x\n", ""):
            assert model.encode(text) == original.encode(text)
        assert (ids := model.encode_chat(QUESTION)) == original.encode_chat(QUESTION)
        assert model.decode(ids) == original.decode(ids)
    folder = open_folder(path)
    assert folder.end_ids == {models.END}
    assert (folder.sampling.temperature, folder.sampling.top_k) == (0.5, 20)
    assert folder.tokenizer.missing_ids(models.VOCABULARY) == [*range(300, models.VOCABULARY)]


def test_a_sentencepiece_vocabulary_merges_by_score(parts, path):
    pieces = {
        "ab": -2,
        "bc": -1,
        "▁a": -3,
        "▁▁": -9,
        "▁▁▁": -9,
        "▁": -20,
        "a": -20,
        "b": -20,
        "c": -20,
    }
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    tokens += ["<|im_end|>", "<think>"]
    padding = [f"[PAD{id}]" for id in range(len(tokens), models.VOCABULARY)]
    vocabulary = {
        "model": "llama",
        "tokens": tokens + padding,
        "token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces) + [3, 4] + [5] * len(padding),
        "scores": [float(pieces.get(token, 0)) for token in tokens + padding],
    }
    metadata = {key: value for key, value in parts[0].items() if "tokenizer" not in key}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    folder = open_folder(write(path, metadata, parts[1]))
    ids = folder.tokenizer.encode("abc    é<think>ab")
    names = "<s> ▁a bc ▁▁▁ ▁ <0xC3> <0xA9> <think> ▁ ab".split()  # noqa: SIM905
    assert [tokens[id] for id in ids] == names
    assert folder.tokenizer.decode(ids) == "abc    é<think> ab"
    assert {tokens[id] for id in folder.end_ids} == {"</s>", "<|im_end|>"}


def test_a_split_file_opens_by_any_part(tiny, parts, path):
    write(path, *parts, split_max_tensors=8)
    first, second, third = sorted(path.parent.glob("*.gguf"))
    assert all(relative_error(logits(each), logits(tiny)) < 1e-5 for each in (first, third))
    second.rename(path)
    with pytest.raises(ModelError, match=f"{second.name} is missing"):
        open_folder(first)
    with pytest.raises(ModelError, match="one of 3 parts"):
        open_folder(path)
    second.write_bytes(third.read_bytes())
    with pytest.raises(ModelError, match="doesn't hold part 2"):
        open_folder(first)


def test_the_cache_a_pack_and_an_adapter(tiny, parts, path, run):
    write(path, *parts, Type.Q8_0)
    with load(path, device="emulator") as model:
        expected = model.logits(IDS)
    assert relative_error(expected, logits(path)) < 0.06
    finish_writes()
    said = run("generate", path, "Hi", "-n", 1, "--device", "cpu").stderr
    assert "from the cache" in said and "Q8_0 blocks" in said and "MB of memory" in said
    pack = path.with_suffix(".pumice")
    assert not run("pack", path, "-o", pack).returncode
    for each in (path, pack):
        with load(each, device="emulator") as model:
            assert np.array_equal(model.logits(IDS), expected)
    adapter = models.save_lora(path.parent / "adapter")
    assert relative_error(logits(path, adapter=adapter), logits(tiny, adapter=adapter)) < 0.06
    assert relative_error(logits(path, adapter=adapter), expected) > 0.3


def test_a_loaded_model_needs_its_file_no_more(parts, path):
    blob = write(path, *parts, Type.Q4_0).rename(path.with_name("sha256-0123"))  # as Ollama's are
    with load(blob, device="cpu") as model:
        before = model.logits(IDS)
        os.truncate(blob, 0)
        assert np.array_equal(model.logits(IDS), before)


def test_a_file_that_is_cut_while_it_loads_is_an_error(parts, path):
    write(path, *parts)
    with pytest.raises(ModelError, match="truncated"):
        load(path, device="cpu", progress=lambda *_: os.truncate(path, 20000))


def test_plan_needs_no_tokenizer(tiny, parts, path, run):
    parts[0]["tokenizer.ggml.model"] = "rwkv"
    plans = [json.loads(run("plan", x, "--json").stdout) for x in (write(path, *parts), tiny)]
    assert plans[0] | {"model": ""} == plans[1] | {"model": ""}


def test_verify_gives_the_loss_of_the_file_itself(tiny, parts, path, run):
    def verify(kind):
        options = ["--original", tiny, "--max-tokens", 24, "--device", "cpu", "--json"]
        return json.loads(run("verify", write(path, *parts, kind), *options).stdout)

    exact, rough = verify(Type.F32), verify(Type.Q4_0)
    assert exact["file"]["mean_kl"] < 1e-9 < 1e-5 < exact["mean_kl"] < 0.01
    assert 0.01 < rough["file"]["mean_kl"] == pytest.approx(rough["mean_kl"], rel=0.3)
    assert rough["file"]["bytes"] == path.stat().st_size
    other = models.save_tiny_model(path.parent / "other", num_hidden_layers=1)
    assert "other tensors" in run("verify", path, "--original", other).stderr


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' is not supported"),
        ({"general.type": "adapter"}, {}, "'adapter', not a model"),
        ({"llama.expert_count": 8}, {}, "expert_count"),
        ({"llama.attention.causal": False}, {}, "attention.causal"),
        ({"prism.hadamard.version": 1}, {}, "rotation"),
        ({"llama.block_count": None}, {}, "'block_count' must be"),
        ({"llama.block_count": 2**30}, {}, "limit of 4096"),
        ({"llama.block_count": 3}, {}, "lacks 'blk.2.attn"),
        ({"llama.block_count": 1}, {}, "'blk.1.*has no place"),
        ({"llama.feed_forward_length": 2**30}, {}, "ffn_gate.weight' of shape"),
        ({"llama.rope.dimension_count": 8}, {}, "whole head"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "short_factor"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "tokenizer 'rwkv'"),
        ({"tokenizer.ggml.pre": None}, {}, "pre-tokenizer 'default'"),
        ({"tokenizer.ggml.tokens": ["a"]}, {}, "1 tokens"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "token_type"),
        ({}, {"output.bias": np.ones(328, np.float32)}, "'output.bias'.*has no place"),
        ({}, {"rope_freqs.weight": np.zeros(8, np.float32)}, "8 positive factors"),
    ],
)
def test_what_can_t_be_run_is_refused_by_name(metadata, tensors, cause, parts, path):
    with pytest.raises(ModelError, match=f"model.gguf.*{cause}"):
        open_folder(write(path, parts[0] | metadata, parts[1] | tensors))


def test_layers_that_only_draft_tokens_are_left_out(tiny, parts, path):
    metadata = parts[0] | {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    tensors = parts[1] | {"blk.2.nextn.enorm.weight": np.ones(64, np.float32)}
    assert relative_error(logits(write(path, metadata, tensors)), logits(tiny)) < 1e-5


@pytest.mark.parametrize(
    ("mark", "skip", "change", "cause"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), f"claims {2**60} tensors"),
        (b"GGUF", 12, struct.pack("<Q", 2**40), "claims .* settings"),
        (b"GGUF", 20, struct.pack("<Q", 2**63), "claims over 128 MiB"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**33), "claims .* values"),
        (b"ggml.tokens", 4, struct.pack("<I", 9), "type 9"),
        (b"token_embd.weight", 0, struct.pack("<I", 2**31), "axes"),
        (b"token_embd.weight", 4, struct.pack("<Q", 2**62), "values along an axis"),
        (b"token_embd.weight", 4, struct.pack("<Q", 65), "whole blocks"),
        (b"token_embd.weight", 20, struct.pack("<I", 200), "block type 200"),
        (b"token_embd.weight", 20, struct.pack("<I", Type.Q4_0), "out of place"),
    ],
)
def test_a_damaged_header_is_refused(mark, skip, change, cause, parts, path):
    content = bytearray(write(path, *parts, Type.Q8_0).read_bytes())
    at = content.index(mark) + len(mark) + skip
    content[at : at + len(change)] = change
    path.write_bytes(content)
    with pytest.raises(ModelError, match=f"model.gguf.*{cause}"):
        open_folder(path)


def test_failed_downloads_are_named(parts, path, run):
    whole = write(path, *parts, Type.Q8_0).read_bytes()
    cases = {whole[:size]: "is truncated" for size in (0, 3, 30, 3000, 20000, len(whole) - 40)}
    cases[b"version https://git-lfs.github.com/spec/v1\n"] = "Git LFS pointer"
    cases[b"<!DOCTYPE html>\n"] = "HTML page"
    for content, cause in cases.items():
        path.write_bytes(content)
        done = run("generate", path, "Hi", "--device", "cpu")
        assert done.returncode and cause in done.stderr and done.stderr.count("\n") == 1


def test_any_damage_to_the_header_is_a_model_error(parts, path):
    whole, rng, refused = write(path, *parts, Type.Q8_0).read_bytes(), random.Random(0), 0
    tokens, rest = whole.index(b"ggml.tokens"), whole.index(b"bos_token_id")
    for at in rng.sample([*range(tokens + 40), *range(rest, rest + 1500)], 60):
        path.write_bytes(whole[:at] + bytes([rng.choice([0, 1, 7, 128, 255])]) + whole[at + 1 :])
        try:
            open_folder(path)
        except ModelError:
            refused += 1
    assert refused > 20
