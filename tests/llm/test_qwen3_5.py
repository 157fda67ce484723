"""The Qwen3.5 hybrid against transformers, and what becomes of its recurrent state."""

import json
import shutil

import numpy as np
import pytest
import transformers
from support import models
from support.marks import slow
from support.models import edit_json, logits_of, relative_error

from pumice.compiler.target import Target
from pumice.errors import ModelError
from pumice.llm import load
from pumice.llm.engine.engine import FEWEST_STATES
from pumice.llm.folder import open_folder
from pumice.llm.measure.prediction import predict
from pumice.llm.measure.quality import reference_logits
from pumice.llm.model import engine_of
from pumice.models import read_config

pytestmark = pytest.mark.usefixtures("one_torch_thread")

IDS = models.random_ids(77)
F16_ERROR, W8A8_ERROR = 5e-3, 0.12
LINEAR, FULL = "linear_attention", "full_attention"
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, FULL, LINEAR, FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 40,
    "rope_parameters": ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True},
}
# As Qwen's does, it opens a thought for the answer, and leaves those of past answers out.
THINKING = models.TEMPLATE.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")


def with_long_memory(model):
    for name, tensor in models.random_weights(model).named_parameters():
        tensor.data -= 3 * name.endswith("A_log") + ("norm" in name and "linear_attn" not in name)
    return model


def save(folder, **changes):
    config = transformers.Qwen3_5TextConfig(**models.SIZES | HYBRID | changes)
    with_long_memory(transformers.Qwen3_5ForCausalLM(config)).save_pretrained(folder)
    models.save_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", chat_template=THINKING)
    return folder


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save(tmp_path_factory.mktemp("qwen3_5"))


def assert_matches(folder, expected, ids=IDS, device="emulator"):
    source = open_folder(folder)
    assert relative_error(reference_logits(source, ids), expected) < 1e-4
    with load(folder, "f16", device) as model:
        assert relative_error(model.logits(ids), expected) < F16_ERROR


def test_logits_and_greedy_tokens_match_transformers(hybrid, npu):
    theirs = models.transformers_model(hybrid)
    expected = logits_of(theirs, IDS)
    assert_matches(hybrid, expected, device=npu)
    missing = list(range(models.TOKENS, models.VOCABULARY))
    tokens = load(hybrid, "f16", npu).generate(IDS, 8, ignore_eos=True)
    assert [t.id for t in tokens] == models.greedy_ids_of(theirs, IDS, 8, suppress_tokens=missing)
    quantised = load(hybrid, "w8a8", npu).logits(IDS)
    assert F16_ERROR < relative_error(quantised, expected) < W8A8_ERROR
    # Control: the bound notices one layer that forgets too soon.
    theirs.model.layers[2].linear_attn.A_log += 3
    assert relative_error(quantised, logits_of(theirs, IDS)) > W8A8_ERROR


@pytest.mark.parametrize(
    "changes",
    [
        {"layer_types": [LINEAR] * 4, "linear_conv_kernel_dim": 2, "tie_word_embeddings": True},
        {"head_dim": 256, "attention_bias": True, "rope_parameters": None},
    ],
)
def test_other_shapes_over_several_chunks(changes, tmp_path):
    ids, folder = models.random_ids(259), save(tmp_path, **changes)
    theirs = models.transformers_model(folder)
    theirs.config.use_cache = False
    assert_matches(folder, logits_of(theirs, ids), ids)


@pytest.mark.parametrize("tied", [False, True])
def test_the_text_part_of_the_multimodal_model(tied, tmp_path):
    text = models.SIZES | HYBRID | {"layer_types": [LINEAR] * 3 + [FULL]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision | {"out_hidden_size": 64}, tie_word_embeddings=tied
    )
    theirs = with_long_memory(transformers.Qwen3_5ForConditionalGeneration(config))
    theirs.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_json(tmp_path / "config.json", text_config=saved | {"layer_types": None})
    assert_matches(tmp_path, logits_of(theirs, IDS))


def prefill(model, ids, progress=None):
    return engine_of(model).prefill(ids, progress)


def fresh(model, ids):
    engine_of(model).forget()
    logits, reused = prefill(model, ids)
    assert reused == 0
    return logits


@pytest.mark.parametrize("quant", ["w8a8", slow("f16")])
def test_a_turn_goes_on_from_where_the_template_dropped_the_thinking(hybrid, npu, quant):
    model, messages, lengths = load(hybrid, quant, npu), [], [0]
    for question in ("what is the capital?", "and the island?", "in a hurry"):
        messages.append({"role": "user", "content": question})
        answer = model.chat(messages, max_new_tokens=5, ignore_eos=True)
        ids = [token.id for token in answer]
        assert answer.cached_tokens == lengths[-1]
        lengths.append(answer.prompt_tokens - len(model.encode("<think>\n")[1:]))
        messages.append({"role": "assistant", "content": "the answer"})
    prompt = model.encode_chat(messages[:-1])
    logits, reused = prefill(model, prompt)
    assert reused == lengths[-1]
    assert np.array_equal(logits, fresh(model, prompt))
    engine_of(model).forget()
    assert [
        token.id for token in model.chat(messages[:-1], max_new_tokens=5, ignore_eos=True)
    ] == ids


def test_prompts_reuse_the_latest_snapshot_before_they_part(hybrid):
    model = load(hybrid, device="emulator")
    prompts = [IDS[:30], IDS[:30], IDS[:50], [*IDS[:40], 5, 6], [*IDS[:40], 7, 8], IDS[:9], IDS[:1]]
    results = [prefill(model, prompt) for prompt in prompts]
    assert [reused for _, reused in results] == [0, 29, 30, 30, 40, 0, 0]
    for prompt, (logits, _) in zip(prompts, results, strict=True):
        assert np.array_equal(logits, fresh(model, prompt))


def test_snapshots_are_bounded(hybrid):
    model = load(hybrid, device="cpu", cache_bytes=0)
    for length in range(5, 75, 10):
        prefill(model, IDS[:length])
    assert len(engine_of(model).runner.pool._held._slots) == FEWEST_STATES
    assert prefill(model, IDS[:65])[1] == 64
    assert prefill(model, IDS[:35])[1] == 0


def test_a_run_that_fails_after_its_last_layer_leaves_the_state_alone(hybrid, monkeypatch):
    model = load(hybrid, device="emulator")
    expected, runner = fresh(model, IDS), engine_of(model).runner
    fresh(model, IDS[:30])

    def failing(*arguments, body=runner._body):
        body(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "_body", failing)
        prefill(model, IDS)
    logits, reused = prefill(model, IDS)
    assert reused == 30 and np.array_equal(logits, expected)


def test_a_token_is_one_program(hybrid, monkeypatch):
    model, runs = load(hybrid, device="emulator"), []
    prefill(model, IDS[:70])
    executor = model.device._context.backend.executor
    monkeypatch.setattr(executor, "run", lambda *given, run=executor.run: runs.append(run(*given)))
    for length in range(71, 76):
        engine_of(model).decode(IDS[:length])
    assert len(runs) == 5


def test_the_plan_counts_both_kinds_of_layer(hybrid):
    target, config = Target("rknpu", (0, 1, 2), 0), read_config(hybrid)
    plan = predict(config, "w8a8", target, 77, 77)
    model = load(hybrid, device="emulator")
    prefill(model, IDS)
    before = model.device.stats.tasks
    engine_of(model).decode([*IDS, 3])
    assert plan.decode.tasks == model.device.stats.tasks - before > 0
    assert plan.weight_bytes == pytest.approx(model.weight_bytes, rel=0.1)
    assert plan.kv_bytes_per_token == 2 * 2 * (2 * 2 * 32 + 8)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"layer_types": [LINEAR]}, "layer_types"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({"linear_num_key_heads": 3}, "4 heads can't share 3"),
        ({"linear_conv_kernel_dim": 17}, "linear_conv_kernel_dim"),
        ({"linear_key_head_dim": 2**30}, "beyond"),
        ({"linear_value_head_dim": 32}, "in_proj_qkv"),
        ({"rope_parameters": ROPE | {"partial_rotary_factor": 2}}, "partial_rotary_factor"),
    ],
)
def test_a_wrong_config_is_refused_by_name(changes, words, hybrid, tmp_path):
    folder = shutil.copytree(hybrid, tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=words):
        load(folder, device="cpu")
