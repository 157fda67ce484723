"""Products with chosen experts, against plain products with each expert's own weight."""

from dataclasses import replace

import numpy as np
import pytest
from support.numbers import error, random

import pumice
from pumice.compiler.tiles import Tiles
from pumice.opset.experts import matmul_by_expert, route

EXPERTS, TOP, COLUMNS = 7, 3, 192


def stacked(device, b, quant):
    return device.pack(replace(Tiles.of([b], quant), experts=EXPERTS))


def choices(tokens, seed):
    """Low numbers are favourites, so some experts need several visits and some none."""
    rng = np.random.default_rng(seed)
    return (rng.random((tokens, TOP)) ** 3 * (EXPERTS + 1) - 1).round().clip(-1, 6).astype("i4")


@pytest.mark.parametrize("quant", ["f16", "w8a8", "w4a8"])
@pytest.mark.parametrize(("tokens", "depth"), [(1, 2304), (40, 100)])
def test_one_program_serves_every_choice(device, quant, tokens, depth):
    a, b = random((tokens, depth)), random((depth, EXPERTS * COLUMNS), seed=1)
    weight, place = stacked(device, b, quant), "npu" if device.cores else "cpu"
    f = device.compile(lambda a, c: matmul_by_expert(a, weight, c, EXPERTS), place=place)
    with pumice.open("cpu") as cpu:
        each = cpu.matmul(a, cpu.pack(b, quant)).reshape(tokens, EXPERTS, COLUMNS)
    for seed in range(3):
        chosen = choices(tokens, seed)
        expected = each[np.arange(tokens)[:, None], chosen] * (chosen >= 0)[..., None]
        found = f(a, chosen).reshape(expected.shape)
        assert error(found, expected) < 1e-5 if quant == "f16" else np.array_equal(found, expected)
    assert not np.array_equal(f(a, (chosen + 1) % EXPERTS).reshape(found.shape), found)
    assert (device.stats.npu_macs > 0) == bool(device.cores)


def test_wrong_choices_and_weights_are_refused():
    with pumice.open("emulator", strict=True) as npu:
        a, weight = random((1, 64)), stacked(npu, random((64, EXPERTS * COLUMNS)), "w8a8")
        f = npu.compile(lambda a, c, experts: matmul_by_expert(a, weight, c, experts))
        for wrong in (EXPERTS, -2):
            with pytest.raises(pumice.PumiceError, match="plan_visits"):
                f(a, np.array([[0, wrong]], np.int32), EXPERTS)
        assert npu.stats.submits == 0
        with pytest.raises(TypeError, match="7 expert"):
            f(a, np.zeros((1, 2), np.int32), 3)
        with pytest.raises(TypeError, match="7 expert"):
            npu.matmul(a, weight)


def test_routing_tells_apart_what_fp16_would_not():
    x, router = np.zeros((3, 40), np.float32), np.zeros((5, 40), np.float32)
    x[0, :2], x[2, 0] = (1, 1 + 2**-20), np.nan
    router[1, 0] = router[3, 1] = 1
    with pumice.open("emulator") as npu:
        chosen, weights = npu.compile(lambda x: route(x, router, 2, normalises=True))(x)
    assert chosen[:2].tolist() == [[3, 1], [-1, -1]]
    assert np.allclose(weights[0], 0.5) and np.isnan(weights[2]).all()
