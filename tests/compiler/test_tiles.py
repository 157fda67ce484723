"""Packed weights move between devices without changing a bit."""

import ml_dtypes
import numpy as np
import pytest

import pumice
from pumice.compiler.tiles import Tiles
from pumice.graph.formats import FORMATS

KINDS = [
    (np.int8, None),
    (ml_dtypes.int4, None),
    (np.float16, None),
    (ml_dtypes.bfloat16, None),
    (np.float32, None),
    (np.float16, "f16"),
    (ml_dtypes.bfloat16, "w8a8"),
    (np.float32, "w4a8"),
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


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_the_kernels_round_as_the_format_does(format):
    b = np.random.default_rng(0).standard_normal((150, 70), np.float32)
    b[:, 3] = 0
    tiles, (codes, scales) = Tiles.of([b], format.name), format.quantize(b.T)
    np.testing.assert_allclose(tiles.scales, scales, rtol=1e-6)
    assert (tiles.codes() != codes).mean() < 1e-3  # a tie may fall either way
    bound = {4: 0.15, 8: 0.01, 16: 0.0005}[format.precision.bits]
    assert bound / 5 < np.linalg.norm(tiles.values() - b.T) / np.linalg.norm(b) < bound


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_codes_are_laid_out_as_they_are(format):
    b = np.random.default_rng(0).standard_normal((70, 150), np.float32)
    codes, scales = format.quantize(b)
    parts = [
        Tiles.from_codes(codes[rows], scales[rows], format, depth=150)
        for rows in (slice(9), slice(9, 70))
    ]
    tiles = Tiles.joined(parts)
    assert (tiles.shape, tiles.format) == ((150, 70), format)
    assert np.array_equal(tiles.codes(), codes) and np.array_equal(tiles.scales, scales)
    with pytest.raises(ValueError, match="needs codes"):
        Tiles.from_codes(codes.astype(np.int32), scales, format)
    with pytest.raises(ValueError, match="needs float32"):
        Tiles.from_codes(codes, scales[1:], format)


def test_a_column_that_is_not_finite_gets_no_finite_scale():
    b = np.ones((600, 19), np.float32)
    b[0, 0], b[300, 1] = np.nan, -np.inf
    for name in (name for name, format in FORMATS.items() if format.is_rounded):
        assert np.array_equal(np.isnan(Tiles.of([b], name).scales), np.arange(19) < 2)
