"""GPTQ, the rounding of one matmul to 4 bits, and the choice of matrices for 8."""

from functools import partial

import numpy as np
import pytest

import pumice
from pumice.graph.formats import FORMATS
from pumice.graph.slices import certified
from pumice.nn.decoder import HEAD
from pumice.nn.loader import Loader
from pumice.quantize import gptq
from pumice.quantize.choice import choose_formats
from pumice.quantize.narrow import round_narrow
from pumice.quantize.products import multiplier, on_device
from pumice.runtime.packs.balanced import unbalanced

W4A8 = FORMATS["w4a8"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def correlated(tokens, depth, seed):
    return normal(tokens, 16, seed=seed) @ normal(16, depth) + normal(tokens, depth, seed=seed + 1)


def as_published(steps, moments):
    """Equation 2 of the GPTQ paper, with the inverse taken afresh for each input."""
    steps, left = steps.astype(np.float64), list(np.argsort(-moments.diagonal()))
    while left:
        inverse, k = np.linalg.inv(moments[np.ix_(left, left)]), left[0]
        error = steps[:, k] - np.rint(steps[:, k]).clip(-8, 7)
        steps[:, left] -= np.outer(error / inverse[0, 0], inverse[0])
        left.pop(0)
    return np.rint(steps)


def test_gptq_gives_the_published_algorithms_codes(monkeypatch):
    monkeypatch.setattr(gptq, "_PANEL", 32)
    x, steps = correlated(300, 75, 1), 3 * normal(20, 75, seed=3)
    moments, energy = x.T @ x, (x * x).sum(axis=0)
    damped = moments + np.diag(0.1 * np.median(energy) + 1e-3 * energy + 1e-6 * energy.max())
    codes = gptq.rounded(steps, gptq.feedback_of(moments, 0.1), -8, 7, np.matmul)
    expected = as_published(steps, damped.astype(np.float64))
    assert np.mean(codes != expected) < 0.01 < 0.1 < np.mean(np.rint(steps).clip(-8, 7) != expected)


def output_error(weights, values, x):
    return np.square(x @ (values - weights).T).sum() / np.square(x @ weights.T).sum()


def calibrated(weights, x, multiply=np.matmul, outliers=()):
    mask = np.isin(np.arange(x.shape[1]), outliers)
    codes, scales, balance = round_narrow(weights, x.copy(), mask, multiply)
    return codes, unbalanced(W4A8.dequantize(codes, scales)[:, : x.shape[1]], balance)


def test_calibration_beats_plain_rounding_on_inputs_that_it_has_not_seen():
    weights, unseen = normal(130, 300, seed=9), correlated(200, 300, 5)
    plain = output_error(weights, W4A8.dequantize(*W4A8.quantize(weights))[:, :300], unseen)
    assert (
        output_error(weights, calibrated(weights, correlated(500, 300, 1))[1], unseen) < plain / 3
    )
    unrelated = calibrated(weights, normal(500, 300, seed=1))[1]
    assert output_error(weights, unrelated, unseen) > plain * 0.8


def test_the_large_products_run_on_an_npu(monkeypatch):
    monkeypatch.setattr("pumice.quantize.products._COLUMNS", 200)
    weights, x, unseen = normal(130, 300, seed=9), correlated(200, 300, 1), correlated(200, 300, 5)
    with pumice.open("emulator") as npu:
        assert multiplier(npu) is np.matmul
        values = calibrated(weights, x, partial(on_device, npu))[1]
        assert npu.stats.npu_macs >= 200 * 320 * 320
    on_cpu = output_error(weights, calibrated(weights, x)[1], unseen)
    assert output_error(weights, values, unseen) == pytest.approx(on_cpu, rel=0.1)


def test_every_row_passes_the_certificate_at_the_deepest_slice():
    weights = normal(16, 2048)
    assert not certified(W4A8.round(weights, np.full(16, 0.34, np.float32)), 2048).any()
    assert certified(calibrated(weights, correlated(64, 2048, 1))[0], 2048).all()


@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_dead_and_extreme_inputs_round_no_worse_than_plainly(size):
    weights, x = normal(8, 70), normal(40, 70, seed=1) * np.float32(size)
    weights[0], x[:, :50] = 0, 0
    values = calibrated(weights, x, outliers=[69])[1]
    assert np.array_equal(values[:, 69], weights[:, 69]) and not values[0].any()
    assert output_error(weights, values, np.eye(70)[50:]) < 0.03


def test_those_that_lose_most_for_their_size_stay_at_8_bits():
    load = Loader()
    for outputs in ({HEAD: 99}, {"a": 1, "b": 1}, {"c": 5}, {"d": 2}, {"e": 1}):
        load.matrix(64, outputs)

    def wide(share):
        formats = choose_formats(load.listing, share, {"a": 4, "c": 9, "d": 3, "e": 1})
        return "".join(name for name in formats if formats[name] == "w8a8").removeprefix(HEAD)

    assert [*map(wide, (0, 0.2, 0.4, 0.7, 1))] == ["", "ab", "abd", "abc", "abcde"]
