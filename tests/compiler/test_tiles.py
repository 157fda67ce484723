"""Packed weights move between devices without changing a bit."""

import ml_dtypes
import numpy as np
import pytest

import pumice
from pumice.compiler.tiles import Tiles

KINDS = [
    (np.int8, None),
    (ml_dtypes.int4, None),
    (np.float16, None),
    (ml_dtypes.bfloat16, None),
    (np.float32, None),
    (np.float16, "f16"),
    (ml_dtypes.bfloat16, "w8a8"),
]


def values(rng, shape, dtype):
    if dtype in (np.int8, ml_dtypes.int4):
        return rng.integers(-8, 8, shape).astype(dtype)
    return rng.standard_normal(shape).astype(dtype)


@pytest.mark.parametrize(("dtype", "quant"), KINDS)
@pytest.mark.parametrize(
    ("depth", "widths"), [(33, [7]), (9000, [64, 70]), (96, [20, 200]), (0, [5])]
)
def test_tiles_are_the_same_on_every_device(device, dtype, quant, depth, widths):
    rng = np.random.default_rng(depth)
    parts = [values(rng, (depth, width), dtype) for width in widths]
    tiles, weight = Tiles.of(parts, quant), device.pack(parts, quant)
    held = weight._tiles()
    assert np.array_equal(held.data, tiles.data) and np.array_equal(held.scales, tiles.scales)

    a, again = values(rng, (3, depth), dtype), device.pack(tiles)
    assert (again.shape, again.dtype, again.quant) == (weight.shape, weight.dtype, weight.quant)
    assert np.array_equal(device.matmul(a, again), device.matmul(a, weight))


def test_an_update_takes_tiles():
    with pumice.open("cpu") as cpu:
        weight = cpu.pack(np.zeros((40, 40), np.int8))
        weight.update(Tiles.of([np.eye(40, dtype=np.int8)], None))
        assert cpu.matmul(np.arange(40, dtype=np.int8), weight).tolist() == list(range(40))


def test_fields_that_disagree_are_refused():
    tiles = Tiles.of([np.ones((64, 32), np.float32)], "w8a8")
    with pytest.raises(ValueError, match="needs uint8"):
        Tiles((65, 32), tiles.dtype, "w8a8", tiles.data, tiles.scales)
    with pytest.raises(ValueError, match="needs float32"):
        Tiles((64, 31), tiles.dtype, "w8a8", tiles.data, tiles.scales)
