"""Batches, threads and drafts on real devices. Each answer must keep the bits that it has alone."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import models
from support.models import random_ids, save_tiny_model

from pumice.compiler.builder import Builder
from pumice.errors import ModelError
from pumice.llm import load
from pumice.llm.model import engine_of
from pumice.llm.sampling import Sampler

HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
OPTIONS = {"max_new_tokens": 9, "temperature": 1, "seed": 3, "ignore_eos": True}
PROMPTS = [random_ids(252), [*random_ids(252)[:40], 7], *(random_ids(n, n) for n in range(1, 5))]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", **HYBRID)


@pytest.fixture
def drawn(monkeypatch):
    """The bytes of all logits that tokens were drawn from."""
    seen, draw = [], Sampler.draw
    monkeypatch.setattr(Sampler, "draw", lambda self, x: seen.append(x.tobytes()) or draw(self, x))
    return seen


def alone(model, prompt, **options):
    engine_of(model).forget()
    return [token.id for token in model.generate(prompt, **OPTIONS | {"draft": None} | options)]


class Knowing:
    """Drafts a known answer, but for every fifth token."""

    def __init__(self, ids):
        self.ids, self.accepted = ids, []

    def propose(self, ids, most):
        return [self.ids[at] ^ (at % 5 == 0) for at in range(len(ids), len(ids) + most)]

    def judge(self, proposed, accepted):
        self.accepted.append(accepted)


def assert_bits_stay(model, drawn, prompts=PROMPTS):
    expected = [alone(model, prompt) for prompt in prompts]
    bits = drawn.copy()
    drawn.clear()
    engine_of(model).forget()
    answers = model.generate_batch(prompts, **OPTIONS)
    assert [answer.ids for answer in answers] == expected
    assert sorted(drawn) == sorted(bits) and len(set(bits)) == len(bits)

    drawn.clear()
    generation = model.generate(prompts[0], **OPTIONS)
    generation._sequence.drafter = drafter = Knowing(prompts[0] + expected[0])
    assert [token.id for token in generation] == expected[0] and drawn == bits[:9]
    assert any(drafter.accepted) or engine_of(model).runner.widths[0] == 1


@pytest.mark.parametrize("quant", ["w8a8", "f16"])
def test_neither_a_batch_nor_a_draft_changes_a_bit(quant, device, tiny, drawn):
    assert_bits_stay(load(tiny, quant, device), drawn)


@pytest.mark.parametrize("name", ["cpu", "emulator"])
def test_nor_in_a_recurrent_model(name, hybrid, drawn):
    with load(hybrid, "f16", name) as model:
        assert_bits_stay(model, drawn)


def test_nor_when_pages_run_out(tiny, drawn):
    with load(tiny, "f16", "emulator") as model:
        engine_of(model).prefixes.capacity = 2
        assert_bits_stay(model, drawn, [random_ids(252), random_ids(250, 1), [5]])
        assert engine_of(model).prefixes.count == 2


def test_the_check_sees_the_cpu_add_up_many_rows_of_floats_in_another_order(
    tiny, drawn, monkeypatch
):
    monkeypatch.setattr("pumice.llm.engine.runner._CPU_ROWS", 8)
    with load(tiny, "f16", "cpu") as model, pytest.raises(AssertionError):
        assert_bits_stay(model, drawn)


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["w8a8", "f16"])
@pytest.mark.parametrize("name", [*models.EMULATORS, "cpu"])
def test_nor_in_a_real_model(name, quant, drawn):
    with load(models.SMOLLM2, quant, name) as model:
        assert_bits_stay(model, drawn)


def test_a_second_request_compiles_nothing(tiny, npu, monkeypatch):
    model = load(tiny, device=npu)
    model.generate_batch([random_ids(5, seed) for seed in range(4)], **OPTIONS)
    engine_of(model).forget()
    monkeypatch.setattr(Builder, "call", None)
    assert len(model.generate_batch([random_ids(7, seed) for seed in (5, 6)], **OPTIONS)) == 2


def test_a_batch_has_the_texts_and_endings_of_single_answers(tiny):
    chats = [[{"role": "user", "content": words}] for words in ("the", "island", "the") * 7]
    with load(tiny, device="cpu") as model:
        stop = "".join(token.text for token in model.chat(chats[0], **OPTIONS))[4:7]
        answers = model.chat_batch(chats, stop=stop, **OPTIONS)
        for messages, answer in zip(chats, answers, strict=True):
            generation = model.chat(messages, stop=stop, **OPTIONS)
            ids, texts = zip(*generation, strict=True)
            assert answer[:3] == (list(ids), "".join(texts), generation.finish_reason)
        assert {answer.finish_reason for answer in answers} == {"stop", "length"}
        assert model.generate_batch([]) == [] and model.generate_batch(["the"], 0)[0].ids == []
        with pytest.raises(TypeError, match="list of prompts"):
            model.generate_batch("the")
        with pytest.raises(TypeError, match="list of lists"):
            model.chat_batch(chats[0])


def test_threads_share_their_steps(tiny):
    def ask(prompt):
        together.wait()
        return [token.id for token in model.generate(prompt, **options)]

    options, together = OPTIONS | {"max_new_tokens": 40, "draft": None}, threading.Barrier(4)
    with load(tiny, device="emulator") as model, ThreadPoolExecutor(4) as pool:
        expected = [alone(model, prompt, **options) for prompt in PROMPTS[2:]]
        one_by_one = model.device.stats.submits
        assert list(pool.map(ask, PROMPTS[2:])) == expected
        assert model.device.stats.submits - one_by_one < one_by_one


def test_non_finite_logits_end_only_their_own_answer(folder):
    models.edit_tensors(
        folder, lambda tensors: tensors["model.embed_tokens.weight"][2].fill_(np.nan)
    )
    with load(folder, "f16", "emulator") as model:
        expected = alone(model, [5, 6])
        good, bad = model.generate([5, 6], **OPTIONS), model.generate([7], **OPTIONS)
        bad._sequence.draw = lambda logits: 2
        ids = [next(good).id]
        next(bad)
        ids += (token.id for token in good)
        with pytest.raises(ModelError, match="non-finite"):
            next(bad)
        assert ids == expected


@pytest.mark.parametrize("kind", ["tiny", "hybrid"])
def test_a_smaller_model_saves_steps_and_changes_no_token(kind, request):
    folder, greedy = request.getfixturevalue(kind), {"temperature": 0, "max_new_tokens": 24}
    with load(folder, "f16", "emulator") as model, load(folder, "w8a8", "cpu") as small:
        expected = alone(model, PROMPTS[1], **greedy)
        plain = model.device.stats.submits
        assert alone(model, PROMPTS[1], draft=small, **greedy) == expected
        assert model.device.stats.submits - plain < 0.6 * plain
        assert alone(model, PROMPTS[1], draft=small) == alone(model, PROMPTS[1])


def test_the_command_takes_a_draft(tiny, run):
    command = ["generate", tiny, "Hi", "-n", 12, "--quant", "f16", "--device", "cpu", "--json"]
    plain, drafted = (json.loads(run(*command, "--draft", x).stdout) for x in ("none", tiny))
    assert plain["token_ids"] == drafted["token_ids"]
    assert drafted["counted_cpu_macs"] > 1.5 * plain["counted_cpu_macs"]


def test_the_cpu_takes_a_sparse_batch_in_few_rows_at_a_time(tiny, monkeypatch):
    with load(tiny, device="cpu") as model:
        runner, sizes = engine_of(model).runner, set()
        run = runner._run
        monkeypatch.setattr(runner, "_run", lambda parts: sizes.add(len(parts)) or run(parts))
        model.generate_batch([[5 + n] for n in range(16)], 20, ignore_eos=True, draft=None)
    assert 16 in sizes and not sizes & {*range(5, 13)}


def test_wrong_drafts_and_budgets_are_refused(tiny, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    (other / "tokenizer.json").unlink()
    with load(tiny, "f16", "cpu") as model, load(other, "w8a8", "cpu") as stranger:
        with pytest.raises(ModelError, match="tokenizers differ"):
            model.generate([5], draft=stranger)
        with pytest.raises(ValueError, match="smaller"):
            model.generate([5], draft=model)
        with pytest.raises(ValueError, match="'lookup', a loaded model or None"):
            model.generate([5], draft=str(tiny))
    with pytest.raises(ValueError, match="cache_bytes"):
        load(tiny, cache_bytes="2G")
