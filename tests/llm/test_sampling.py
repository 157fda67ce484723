import numpy as np
import pytest
import torch
import transformers
from support import models

from pumice.llm import load
from pumice.llm.sampling import Sampler, Sampling
from pumice.store.settings import Settings

LOGITS = np.random.default_rng(0).normal(0, 3, 2000).astype(np.float32)
PROMPT = np.argsort(LOGITS)[[0, 5, -1, -3]].tolist()


@pytest.mark.parametrize("temperature", [0.3, 1.0, 2.5])
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (40, 1.0), (0, 0.9), (20, 0.7), (0, 0.01)])
@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_the_distribution_is_that_of_transformers(temperature, top_k, top_p, penalty):
    scores = torch.from_numpy(LOGITS)[None]
    for step in [
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or len(LOGITS)),
        transformers.TopPLogitsWarper(top_p),
    ]:
        scores = step(torch.tensor([PROMPT]), scores)
    sampler = Sampler(Sampling(temperature, top_k, top_p, penalty), 0, PROMPT, [])
    ids, weights = sampler.candidates(LOGITS)
    odds = np.zeros(len(LOGITS))
    odds[ids] = weights / weights.sum()
    np.testing.assert_allclose(odds, scores.softmax(-1)[0], atol=1e-5)


def test_draws_follow_the_odds_and_avoid_banned_ids():
    logits = np.full(1000, -100, np.float32)
    logits[[0, 1, 255, 998, 999]] = np.log([9, 0.5, 0.3, 0.2, 9])
    sampler = Sampler(Sampling(temperature=1), 0, [], banned=[0, 999])
    ids, counts = np.unique([sampler.draw(logits) for _ in range(3000)], return_counts=True)
    assert ids.tolist() == [1, 255, 998]
    np.testing.assert_allclose(counts / 3000, [0.5, 0.3, 0.2], atol=0.03)


def test_the_penalty_covers_drawn_tokens():
    sampler = Sampler(Sampling(repetition_penalty=2), None, [], [])
    assert [sampler.draw(np.array([3, 2, 1], np.float32)) for _ in range(3)] == [0, 1, 0]


@pytest.mark.parametrize("top_p", [1.0, 0.5])
@pytest.mark.parametrize("min_p", [0.02, 0.5, 1.0])
def test_min_p_keeps_what_transformers_keeps(top_p, min_p):
    scores = transformers.TopPLogitsWarper(top_p)(None, torch.from_numpy(LOGITS)[None] / 2)
    kept = transformers.MinPLogitsWarper(min_p)(None, scores)[0].isfinite()
    ids, _ = Sampler(Sampling(2, top_p=top_p, min_p=min_p), 0, [], []).candidates(LOGITS)
    assert ids.tolist() == np.flatnonzero(kept).tolist()


def test_presence_counts_once_and_frequency_each_time_and_neither_the_prompt():
    def draws(**penalty):
        sampler = Sampler(Sampling(**penalty), None, [0], [])
        return [sampler.draw(np.array([3, 1.5, 0], np.float32)) for _ in range(4)]

    assert draws(presence_penalty=1) == [0, 0, 0, 0]
    assert draws(presence_penalty=2) == [0, 1, 0, 0]
    assert draws(frequency_penalty=1) == [0, 0, 1, 0]


@pytest.mark.filterwarnings("error")
def test_extreme_settings_still_draw():
    assert Sampler(Sampling(1e-300), 0, [], []).draw(LOGITS) == LOGITS.argmax()
    assert Sampler(Sampling(1e300), 0, [], range(1, len(LOGITS))).draw(LOGITS) == 0
    assert Sampler(Sampling(1, repetition_penalty=1e-300), 0, PROMPT, []).draw(LOGITS) in PROMPT


def test_defaults_come_from_the_generation_config():
    advice = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    assert Sampling.read(Settings(advice, "")) == Sampling()
    sampling = Sampling.read(Settings(advice | {"do_sample": True}, ""))
    assert sampling.overridden(top_k=5, top_p=None) == Sampling(0.6, 5, 0.95)
    assert Sampling().overridden(top_p=0.5).temperature == 1
    assert Sampling().overridden(top_p=0.5, temperature=0).temperature == 0


def test_logprobs_are_those_of_the_raw_logits_and_follow_the_yielded_tokens(tiny):
    with load(tiny, "f16", "cpu") as model:
        prompt, options = models.random_ids(5), {"temperature": 2, "top_k": 30, "seed": 0}
        answer = model.generate(prompt, 6, logprobs=3, repetition_penalty=2, **options)
        ids = [next(answer).id]
        assert len(answer.logprobs) == 1
        ids += [token.id for token in answer]
        logits = model.logits(prompt + ids[:-1])[len(prompt) - 1 :, : models.TOKENS]
        assert model.generate_batch([prompt], 2, logprobs=0)[0].logprobs[1].top == []
        assert model.generate_batch([prompt], 2)[0].logprobs == []
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    for id, row, (logprob, top) in zip(ids, expected, answer.logprobs, strict=True):
        assert logprob == pytest.approx(row[id], abs=0.02)
        assert [value for _, value in top] == pytest.approx(np.sort(row)[:-4:-1], abs=0.02)
        assert [value for _, value in top] == pytest.approx(row[list(dict(top))], abs=0.02)


def test_logit_bias_forces_and_forbids_tokens_and_bad_values_are_refused(tiny):
    with load(tiny, device="cpu") as model:
        usual = next(model.generate("a")).id
        assert next(model.generate("a", logit_bias={usual: -np.inf})).id != usual
        assert model.generate_batch(["a"], 3, logit_bias={77: 100})[0].ids == [77] * 3
        for bias in ({-1: 1}, {models.VOCABULARY: 1}, {"7": 1}, {7: np.nan}, {7: np.inf}, [7]):
            with pytest.raises(ValueError, match="logit_bias"):
                model.generate("a", logit_bias=bias)
        for name, value in (("logprobs", 21), ("logprobs", True), ("repetition_window", -1)):
            with pytest.raises(ValueError, match=name):
                model.generate("a", **{name: value})


@pytest.mark.parametrize(("window", "first"), [(None, 3), (3, 3), (2, 0), (0, 0)])
def test_the_repetition_penalty_looks_at_its_window(window, first):
    sampling = Sampling(repetition_penalty=10, repetition_window=window)
    logits = np.array([4, 3, 2, 1], np.float32)
    sampler = Sampler(sampling, 0, [0, 1, 2], [])
    assert [sampler.draw(logits), sampler.draw(logits)] == [first, 1 if window == 2 else 0]
