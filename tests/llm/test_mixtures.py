"""Mixtures of experts: their files, packs, the quantiser, the daemon, and what they cost."""

import json

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file
from support import models
from support.families import save_family
from support.models import edit_json, edit_tensors, logits_of, relative_error
from support.quantized import gptq, quantize
from support.scripts import script

from pumice.compiler.target import Target
from pumice.errors import ModelError
from pumice.llm import load
from pumice.llm.folder import open_folder
from pumice.llm.measure.prediction import predict
from pumice.llm.measure.quality import reference_logits
from pumice.llm.model import engine_of

IDS = models.random_ids(40)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    sizes = {"num_experts": 16, "moe_intermediate_size": 128, "hidden_size": 128, "head_dim": 32}
    return save_family(tmp_path_factory.mktemp("mixture"), "qwen3-moe", **sizes, vocab_size=320)


@pytest.mark.parametrize("name", ["qwen3-moe", "granite-moe"])
def test_experts_load_as_published_and_as_transformers_holds_them(name, tmp_path):
    published = open_folder(save_family(tmp_path / "published", name))
    theirs = models.transformers_model(published.path)
    theirs.save_pretrained(tmp_path / "held", save_original_format=False)
    held = open_folder(tmp_path / "held")
    assert held.checkpoint.stored.keys() != published.checkpoint.stored.keys()
    assert np.array_equal(reference_logits(held, IDS), reference_logits(published, IDS))
    stack = next(x for x in held.config.tensors.matrices if x.endswith("gate_up_proj"))
    whole = held.checkpoint.read(stack)
    assert np.array_equal(published.checkpoint.read(stack, range(50, 200)), whole[50:200])


def test_a_missing_expert_and_odd_sizes_are_named(tmp_path):
    folder, name = save_family(tmp_path, "qwen3-moe"), "layers.0.mlp.experts.4.up_proj.weight"
    edit_tensors(folder, lambda tensors: tensors.pop(f"model.{name}"))
    with pytest.raises(ModelError, match=name):
        open_folder(folder)
    edit_json(folder / "config.json", moe_intermediate_size=40)
    with pytest.raises(ModelError, match="'moe_intermediate_size' must be a multiple of 32"):
        open_folder(folder)


def test_a_token_streams_only_its_experts_as_planned(mixture):
    streamed, active = script("benchmarks/experts.py").streamed_and_active(mixture)
    config = open_folder(mixture).config
    assert active <= streamed <= 1.1 * active
    with load(mixture, "w8a8", "emulator") as model:
        assert model.weight_bytes > 2 * active
        engine_of(model).prefill(IDS[:12])
        before, plan = model.device.stats, predict(config, "w8a8", Target("rknpu"), 12, 12)
        engine_of(model).decode(IDS[:13])
        assert plan.decode.tasks == model.device.stats.tasks - before.tasks
        assert plan.decode.submits == model.device.stats.submits - before.submits
        assert plan.weight_bytes == model.weight_bytes


@pytest.mark.parametrize("quant", ["w8a8", pytest.param("w4a8", marks=pytest.mark.slow)])
def test_a_pack_gives_the_same_bits_through_the_daemon(
    quant, mixture, strict_daemon, run, tmp_path
):
    pack = tmp_path / "model.pumice"
    assert not run("pack", mixture, "-o", pack, "--quant", quant).returncode
    with load(mixture, quant, "emulator") as model:
        expected = model.logits(IDS)
    with strict_daemon("emulator").open(strict=True) as shared:
        assert np.array_equal(load(pack, device=shared).logits(IDS), expected)
    formats = open_folder(pack).checkpoint.formats
    assert quant in {formats[name] for name in formats if "experts" in name}


@pytest.mark.parametrize(("quant", "device"), [("f16", "cpu"), ("w8a8", "emulator")])
def test_a_prompt_s_bits_do_not_depend_on_its_chunks(quant, device, mixture):
    with load(mixture, quant, device) as model:
        whole, _ = engine_of(model).prefill(IDS)
        engine_of(model).forget()
        engine_of(model).prefill(IDS[:33])
        later, cached = engine_of(model).prefill(IDS)
    assert cached == 33 and np.array_equal(later, whole)


def test_an_expert_with_a_massive_input_keeps_it_in_floats(tmp_path):
    def enlarge(tensors):
        tensors["model.layers.0.mlp.experts.2.up_proj.weight"][5] *= 1e5
        tensors["model.layers.0.mlp.experts.2.down_proj.weight"][:, 5] /= 1e5

    edit_tensors(folder := save_family(tmp_path, "qwen3-moe"), enlarge)
    with load(folder, "w8a8", "emulator") as model:
        assert len(engine_of(model).runner.network.layers[0].mlp.down.outliers) == 1
        expected = logits_of(models.transformers_model(folder), IDS)
        assert relative_error(model.logits(IDS), expected) < 0.1


def test_experts_that_another_tool_has_rounded_keep_their_codes(tmp_path):
    quantize(folder := save_family(tmp_path, "qwen3-moe"), gptq(size=-1))
    opened = open_folder(folder)
    assert opened.formats("w4a8")["layers.0.mlp.experts.down_proj"] == "w4a8-unrotated"
    with load(folder, device="emulator") as model:
        assert relative_error(model.logits(IDS), reference_logits(opened, IDS)) < 0.1


def test_an_adapter_on_one_expert_s_own_module(mixture, tmp_path):
    module, rng = "base_model.model.model.layers.0.mlp.experts.3.up_proj", np.random.default_rng(0)
    a, b = rng.random((2, 128), np.float32), rng.random((128, 2), np.float32)
    factors = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    edit_json(tmp_path / "adapter_config.json", peft_type="LORA", r=2, lora_alpha=2)
    name = "layers.0.mlp.experts.gate_up_proj"
    expected = open_folder(mixture).checkpoint.read(name)
    expected[7 * 128 : 8 * 128] += b @ a
    assert np.allclose(open_folder(mixture, tmp_path).checkpoint.read(name), expected)


def tuned_with_peft(folder, adapter, **options):
    """Saves a random adapter, and gives PEFT's logits."""
    peft = pytest.importorskip("peft")
    transformers.set_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **options)
    tuned = peft.get_peft_model(models.transformers_model(folder), config)
    tuned.save_pretrained(adapter)
    return logits_of(tuned, IDS)


STACKS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3-moe", {"target_modules": "all-linear"}),
        ("qwen3.5-moe", {"target_parameters": STACKS[:1], "alpha_pattern": {STACKS[0]: 9}}),
        (
            "granite-moe",
            {"target_parameters": [*STACKS, "router.weight"], "use_rslora": True}
            | {"rank_pattern": {"down_proj": 3, "router.weight": 1}},
        ),
        ("granite-moe", {"target_parameters": STACKS[1:], "modules_to_save": ["router"]}),
    ],
)
def test_an_adapter_on_all_experts_matches_peft(name, options, tmp_path):
    folder, adapter = save_family(tmp_path / "model", name), tmp_path / "adapter"
    expected = tuned_with_peft(folder, adapter, **{"target_modules": []} | options)
    assert relative_error(reference_logits(open_folder(folder, adapter), IDS), expected) < 1e-4
    assert relative_error(reference_logits(open_folder(folder), IDS), expected) > 1e-2


@pytest.mark.parametrize("release", [None, "0.18.1", "0.19.0"])
def test_an_adapter_from_when_peft_transposed_the_experts(release, tmp_path):
    """Here gate and up are square, as in granite-3.1-1b-a400m, so their sizes don't show it."""
    folder, adapter = save_family(tmp_path / "model", "granite-moe"), tmp_path / "adapter"
    expected = tuned_with_peft(folder, adapter, target_modules=[], target_parameters=STACKS)
    factors = load_file(file := adapter / "adapter_model.safetensors")
    for first in [name for name in factors if "lora_A" in name]:
        a, b = factors[first], factors[second := first.replace("lora_A", "lora_B")]
        factors[first] = b.reshape(len(b), 2, 5).T.reshape(10, -1).copy()
        factors[second] = a.reshape(5, 2, -1).T.reshape(-1, 10).copy()
    save_file(factors, file)
    assert relative_error(reference_logits(open_folder(folder, adapter), IDS), expected) > 1e-2
    edit_json(adapter / "adapter_config.json", peft_version=release)
    assert relative_error(reference_logits(open_folder(folder, adapter), IDS), expected) < 1e-4


def test_the_plan_of_qwen3_30b_a3b(run, tmp_path):
    edit_json(tmp_path / "config.json", **script("benchmarks/experts.py").QWEN3_30B_A3B)
    plan = json.loads(run("plan", tmp_path, "--quant", "w4a8", "--json").stdout)
    assert plan["fits"] and 0.5 * 30e9 < plan["weight_bytes"] < 0.6 * 30e9
    # Four waits a layer, and one for the head. At 31.6 GB/s, 3B active weights take 50 to 100 ms.
    assert plan["decode"]["submits"] == 3 * (48 * 4 + 1)
    assert 50e3 < plan["decode"]["device_us"] < 100e3
