"""Each architecture and each config variation, against transformers on the same folder."""

import numpy as np
import pytest
import torch
import transformers
from support import models
from support.models import edit_json, edit_tensors, logits_of, relative_error, save_tiny_model

from pumice.errors import ModelError
from pumice.llm import load
from pumice.llm.folder import open_folder
from pumice.llm.measure.quality import reference_logits

IDS = models.random_ids(21)
F16_ERROR = 4e-3
W8A8_ERROR = 8e-2

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 128}


def assert_matches(folder, device="emulator", ids=IDS, expected=None):
    if expected is None:
        expected = logits_of(models.transformers_model(folder), ids)
    source = open_folder(folder)
    assert relative_error(reference_logits(source, ids), expected) < 1e-4
    with load(folder, "f16", device) as model:
        assert relative_error(model.logits(ids), expected) < F16_ERROR
    return expected


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
def test_logits_and_greedy_tokens_match_transformers(model_type, npu, tmp_path):
    folder = save_tiny_model(tmp_path, model_type)
    theirs = models.transformers_model(folder)
    expected = assert_matches(folder, npu)
    missing = list(range(models.TOKENS, models.VOCABULARY))
    tokens = load(folder, "f16", npu).generate(IDS, 8, ignore_eos=True)
    assert [t.id for t in tokens] == models.greedy_ids_of(theirs, IDS, 8, suppress_tokens=missing)
    before = npu.stats
    quantised = load(folder, "w8a8", npu).logits(IDS)
    assert quantised.dtype == np.float32
    assert npu.stats.npu_macs > before.npu_macs and npu.stats.cpu_macs == before.cpu_macs
    assert F16_ERROR < relative_error(quantised, expected) < W8A8_ERROR
    # Control: the bound notices one wrong norm.
    theirs.model.layers[1].input_layernorm.weight.fill_(1)
    assert relative_error(quantised, logits_of(theirs, IDS)) > W8A8_ERROR


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"head_dim": 32, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"num_key_value_heads": 4, "rms_norm_eps": 0.1}),
        ("llama", {"hidden_size": 40, "head_dim": 10, "intermediate_size": 37}),
        ("qwen3", {"head_dim": 24, "attention_bias": True, "num_key_value_heads": 1}),
    ],
)
def test_shapes_and_switches_come_from_the_config(model_type, config, npu, tmp_path):
    assert_matches(save_tiny_model(tmp_path, model_type, **config), npu)


def test_absent_keys_mean_what_they_do_to_transformers(tmp_path):
    folder = save_tiny_model(tmp_path, "qwen3", head_dim=128)
    absent = ["head_dim", "rms_norm_eps", "rope_parameters", "tie_word_embeddings", "hidden_act"]
    edit_json(folder / "config.json", drop=absent)
    assert_matches(folder)


def test_qwen_s_window_slides_only_when_it_is_on(tmp_path):
    folder = save_tiny_model(tmp_path, "qwen2")
    window = {"sliding_window": 8, "max_window_layers": 1}
    edit_json(folder / "config.json", drop=["layer_types"], use_sliding_window=False, **window)
    full = assert_matches(folder)
    edit_json(folder / "config.json", use_sliding_window=True)
    assert relative_error(assert_matches(folder), full) > 10 * F16_ERROR


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 500000},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": {"rope_type": "llama3", **LLAMA3, **ORIGINAL}, "rope_theta": 5e5},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4, **LLAMA3, **ORIGINAL}},
        {"rope_scaling": {"type": "yarn", "factor": 8.0, **ORIGINAL}},
        {"rope_scaling": {"type": "yarn", "factor": 2.0, "mscale": 2.0, "mscale_all_dim": 0.5}},
        {
            "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "attention_factor": 0.9}
            | {"beta_fast": 8, "beta_slow": 2, "truncate": False, **ORIGINAL}
        },
    ],
)
def test_rope_variants_match_at_long_positions(rope, folder):
    ids = models.random_ids(600)
    plain = logits_of(models.transformers_model(folder), ids)
    edit_json(folder / "config.json", drop=["rope_parameters"], **rope)
    expected = assert_matches(folder, ids=ids)
    assert relative_error(plain, expected) > 10 * F16_ERROR


def test_yarn_stretches_the_context(folder):
    edit_json(folder / "config.json", rope_scaling={"type": "yarn", "factor": 4.0})
    assert open_folder(folder).config.context_length == 4096


@pytest.mark.parametrize(
    "dtypes", [["bfloat16"], ["float16"], ["bfloat16", "float32", "float16", "float64"]]
)
@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_each_tensor_has_the_type_of_its_header(dtypes, key, folder):
    def convert(tensors):
        for index, name in enumerate(sorted(tensors)):
            tensors[name] = tensors[name].to(getattr(torch, dtypes[index % len(dtypes)]))

    edit_tensors(folder, convert)
    edit_json(folder / "config.json", drop=["dtype"], **{key: "float16"})
    assert_matches(folder)


@pytest.mark.parametrize(
    "factors",
    [
        {"embed_tokens": 1e6, "o_proj": 1e6, "down_proj": 1e6},
        {"up_proj": 1e6, "down_proj": 1e-6},
        {"v_proj": 1e6, "o_proj": 1e-6},
        {"k_proj": 1e6, "q_proj": 1e-6},
        {"k_proj": 1e-6, "q_proj": 1e6, "v_proj": 1e-7, "o_proj": 1e7},
    ],
)
def test_activations_beyond_the_range_of_fp16(factors, folder, npu):
    def scale(tensors):
        for name, tensor in tensors.items():
            tensor *= factors.get(name.split(".")[-2], 1)

    edit_tensors(folder, scale)
    expected = assert_matches(folder, npu)
    assert relative_error(load(folder, "w8a8", npu).logits(IDS), expected) < W8A8_ERROR


@pytest.mark.parametrize(
    ("tied", "absent"),
    [(True, "lm_head.weight"), (True, "model.embed_tokens.weight"), (True, ""), (False, "")],
)
def test_tied_and_untied_heads(tied, absent, folder):
    edit_json(folder / "config.json", tie_word_embeddings=tied)
    edit_tensors(folder, lambda tensors: tensors.pop(absent, None))
    assert_matches(folder)


@pytest.mark.parametrize("absent", ["lm_head.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_missing_weight_is_fatal(absent, folder):
    edit_tensors(folder, lambda tensors: tensors.pop(absent))
    with pytest.raises(ModelError, match=absent.removeprefix("model.")):
        load(folder, device="emulator")


@pytest.mark.parametrize("original_names", [True, False])
def test_the_text_part_of_a_multimodal_model_loads(original_names, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlavaConfig(
        text_config=transformers.Qwen2Config(**models.SIZES),
        vision_config=transformers.CLIPVisionConfig(num_attention_heads=2, **vision),
    )
    theirs = models.random_weights(transformers.LlavaForConditionalGeneration(config))
    theirs.save_pretrained(tmp_path, save_original_format=original_names)
    assert_matches(tmp_path, expected=logits_of(theirs, IDS))


def test_the_index_is_followed_past_stray_files_and_links(tmp_path):
    folder = save_tiny_model(tmp_path / "blobs", shard_size="60KB")
    expected = logits_of(models.transformers_model(folder), IDS)
    assert len(list(folder.glob("*.safetensors"))) > 3
    linked = tmp_path / "snapshot"
    linked.mkdir()
    for path in folder.iterdir():
        (linked / path.name).symlink_to(path)
    (linked / "consolidated.safetensors").write_text("not a model")
    assert_matches(linked, expected=expected)


def test_an_index_that_outlived_its_shards_is_ignored(folder):
    expected = logits_of(models.transformers_model(folder), IDS)
    edit_json(folder / "model.safetensors.index.json", weight_map={"a": "gone.safetensors"})
    assert_matches(folder, expected=expected)


def test_tensors_at_odd_offsets(folder):
    expected = logits_of(models.transformers_model(folder), IDS)
    content = (folder / "model.safetensors").read_bytes()
    length = int.from_bytes(content[:8], "little")
    shifted = (length + 1).to_bytes(8, "little") + content[8 : 8 + length] + b" "
    (folder / "model.safetensors").write_bytes(shifted + content[8 + length :])
    assert_matches(folder, expected=expected)


@pytest.mark.parametrize("channel", [0, 7], ids=["fast rotation", "slow rotation"])
def test_the_large_biases_of_qwen2_cost_no_accuracy(channel, tmp_path):
    def add_biases(tensors):
        for name, bias in tensors.items():
            if name.endswith(("q_proj.bias", "k_proj.bias")):
                bias[channel::16] = 30 if "q_proj" in name else 130

    folder, ids = save_tiny_model(tmp_path, "qwen2", rope_theta=1e6), models.random_ids(300)
    edit_tensors(folder, add_biases)
    expected = logits_of(models.transformers_model(folder), ids)
    for device in ("emulator", "cpu"):
        with load(folder, "f16", device) as model:
            assert models.mean_kl(model.logits(ids), expected) < 1e-4
