"""Each family against transformers, past its window and its original context."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from support import models
from support.families import FAMILIES, GEMMA3_ROPE, LONG_ROPE, ORIGINAL, save_family
from support.models import edit_json, logits_of, relative_error

from pumice.errors import ModelError
from pumice.llm import load
from pumice.llm.folder import open_folder
from pumice.llm.measure.quality import reference_logits

IDS = models.random_ids(ORIGINAL + 20)
MISSING = list(range(models.TOKENS, models.VOCABULARY))


def worst(logits, expected):
    return np.abs(logits - expected).max() / np.abs(expected).max()


def their_logits(folder, ids=IDS):
    return logits_of(models.transformers_model(folder), ids)


def assert_read_alike(folder):
    assert worst(reference_logits(open_folder(folder), IDS), their_logits(folder)) < 1e-4


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a family's folder, which no test changes."""
    return functools.cache(lambda name: save_family(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(name, saved, tmp_path):
    expected = their_logits(folder := saved(name))
    assert worst(reference_logits(open_folder(folder), IDS), expected) < 1e-4
    with load(folder, "f16", "emulator") as model:
        assert worst(model.logits(IDS), expected) < 1e-2
    wrong = shutil.copytree(folder, tmp_path / "wrong")
    edit_json(wrong / "config.json", **FAMILIES[name][2])
    assert worst(reference_logits(open_folder(wrong), IDS), expected) > 2e-2


@pytest.mark.parametrize("name", ["ministral3", "phi3", "gemma3", "dynamic"])
def test_an_answer_that_passes_the_original_context(name, saved):
    """A longer prompt follows it, and must not reuse keys that were turned by other angles."""
    prompt, theirs = IDS[: ORIGINAL - 4], models.transformers_model(saved(name))
    expected = models.greedy_ids_of(theirs, prompt, 12, suppress_tokens=MISSING)
    with load(saved(name), "f16", "cpu") as model:
        assert [token.id for token in model.generate(prompt, 12, ignore_eos=True)] == expected
        logits, cached = model._engine.prefill(IDS)
    assert worst(logits, their_logits(saved(name))[-1]) < 1e-2
    assert cached == (0 if name == "dynamic" else len(prompt))


@pytest.mark.parametrize("name", ["mistral", "ministral"])
def test_a_window_s_memory_stops_growing(name, tmp_path):
    folder = save_family(tmp_path, name, sliding_window=300, max_position_embeddings=4096)
    ids = models.random_ids(1300)
    with load(folder, "f16", "cpu") as model:
        assert model.context_length == 4096
        assert worst(model.logits(ids), their_logits(folder, ids)) < 1e-2
        runner = model._engine.runner
        assert runner.recent.count == 3
        assert (runner.pool and runner.pool.count) == (6 if name == "ministral" else None)


@pytest.mark.parametrize(
    ("name", "drop", "changes"),
    [
        ("mistral", [], {"sliding_window": None, "auto_map": {"AutoModel": "absent.Model"}}),
        ("gemma2", ["layer_types", "attn_logit_softcapping"], {"final_logit_softcapping": None}),
        (
            "gemma3",
            ["rope_parameters", "layer_types"],
            {"rope_scaling": GEMMA3_ROPE["full_attention"], "rope_local_base_freq": 300.0}
            | {"sliding_window_pattern": 2},
        ),
        (
            "phi3",
            ["rope_parameters"],
            {"rope_scaling": {"type": "su"} | {k: LONG_ROPE[k] for k in LONG_ROPE if "_fac" in k}}
            | {"partial_rotary_factor": 0.75, "sliding_window": 12},
        ),
        ("granite4", [], {"position_embedding_type": "nope", "layer_types": ["attention"] * 2}),
    ],
)
def test_configs_as_they_are_published(name, drop, changes, saved, tmp_path):
    folder = shutil.copytree(saved(name), tmp_path / "model")
    edit_json(folder / "config.json", drop, **changes)
    assert_read_alike(folder)


def test_the_text_part_of_gemma_3(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=models.SIZES | FAMILIES["gemma3"][1],
        vision_config=vision | {"num_attention_heads": 2, "image_size": 32},
        mm_tokens_per_image=4,
    )
    theirs = models.random_weights(transformers.Gemma3ForConditionalGeneration(config))
    theirs.save_pretrained(tmp_path)
    assert worst(reference_logits(open_folder(tmp_path), IDS), logits_of(theirs, IDS)) < 1e-4


def test_gemma_3_s_activations_may_pass_the_range_of_fp16(saved, tmp_path):
    def enlarge(tensors):
        for name, tensor in tensors.items():
            if any(part in name for part in ("post_", "up_proj", "v_proj")):
                tensor *= 1e5

    models.edit_tensors(folder := shutil.copytree(saved("gemma3"), tmp_path / "model"), enlarge)
    theirs = models.transformers_model(folder)
    with load(folder, "f16", "emulator") as model:
        assert worst(model.logits(IDS), logits_of(theirs, IDS)) < 1e-2
    assert not np.isfinite(logits_of(theirs.half(), IDS)).all()


def test_ministral_3_as_it_is_published(saved, tmp_path):
    """It is the text part of a larger model, in FP8 with one scale for each matrix."""

    def publish(tensors):
        for name, tensor in list(tensors.items()):
            del tensors[name]
            if "_proj" in (name := f"language_model.{name}"):
                tensors[f"{name}_scale_inv"] = scale = torch.tensor(2**-8).bfloat16()
                tensors[name.replace("weight", "activation_scale")] = 3 * scale
                tensor = (tensor / scale).to(torch.float8_e4m3fn)
            tensors[name] = tensor

    theirs = models.transformers_model(saved("ministral3"))
    for name, tensor in theirs.named_parameters():
        if "_proj" in name:
            tensor.data = (tensor.data * 2**8).to(torch.float8_e4m3fn).float() / 2**8
    models.edit_tensors(folder := shutil.copytree(saved("ministral3"), tmp_path / "model"), publish)
    text = json.loads((folder / "config.json").read_text())
    fp8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    whole = {"model_type": "mistral3", "text_config": text, "quantization_config": fp8}
    edit_json(folder / "config.json", list(text), **whole)
    assert worst(reference_logits(open_folder(folder), IDS), logits_of(theirs, IDS)) < 1e-4


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("granite4", {"layer_types": ["mamba", "attention"]}, "Mamba"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"hidden_activation": "relu"}, "'relu'"),
        ("ministral", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ("phi3", {"rope_parameters": LONG_ROPE | {"long_factor": [1]}}, "'long_factor' must be 6"),
    ],
)
def test_what_is_not_supported_is_named(name, changes, words, saved, tmp_path):
    edit_json(shutil.copytree(saved(name), tmp_path / "model") / "config.json", **changes)
    with pytest.raises(ModelError, match=words):
        open_folder(tmp_path / "model")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", *models.EMULATORS])
@pytest.mark.parametrize(("quant", "bound"), [("f16", 5e-3), ("w8a8", 0.1), ("w4a8", 0.5)])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_precision_in_batches_and_with_drafts(name, quant, bound, device, saved, tmp_path):
    """Rounding may turn a close choice of experts, so for the error every expert is chosen."""
    folder, settings = shutil.copytree(saved(name), tmp_path / "model"), FAMILIES[name][1]
    if experts := settings.get("num_experts") or settings.get("num_local_experts"):
        edit_json(folder / "config.json", num_experts_per_tok=experts)
    expected, options = their_logits(folder), {"max_new_tokens": 9, "ignore_eos": True}
    with load(folder, quant, device) as model:
        error = relative_error(model.logits(IDS), expected)
    assert error < bound < relative_error(np.roll(expected, 1, axis=0), expected)
    prompts = [IDS[: ORIGINAL - 4], IDS, IDS[:5] * 7]
    with load(saved(name), quant, device) as model, load(saved(name), quant, "cpu") as twin:
        alone = [[t.id for t in model.generate(ids, draft=None, **options)] for ids in prompts]
        assert [list(x.ids) for x in model.generate_batch(prompts, **options)] == alone
        twin.weight_bytes = 0  # so that it counts as smaller
        assert [t.id for t in model.generate(prompts[0], draft=twin, **options)] == alone[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_adapters_match_peft(name, saved, tmp_path):
    peft = pytest.importorskip("peft")
    theirs = models.transformers_model(saved(name))
    linear = {n.split(".")[-1] for n, x in theirs.named_modules() if type(x).__name__ == "Linear"}
    linear -= {"lm_head"}
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=linear, init_lora_weights=False)
    transformers.set_seed(0)
    (tuned := peft.get_peft_model(theirs, config)).save_pretrained(tmp_path)
    expected = logits_of(tuned, IDS)
    assert worst(reference_logits(open_folder(saved(name), tmp_path), IDS), expected) < 1e-4
    with load(saved(name), "f16", "cpu", adapter=tmp_path) as model:
        assert worst(model.logits(IDS), expected) < 1e-2
    assert worst(their_logits(saved(name)), expected) > 2e-2
