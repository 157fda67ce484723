"""4-bit weights: exact sums in deep slices, whatever the input."""

import numpy as np
import pytest
from support.chains import disable
from support.numbers import INT4, error, product, random

import pumice
from pumice import ops
from pumice.compiler import weights
from pumice.compiler.tiles import Tiles
from pumice.graph import slices
from pumice.graph.formats import FORMATS

UNROTATED = FORMATS["w4a8-unrotated"]


def small(shape, seed=0):
    """Weights that pass the deepest slices."""
    return np.random.default_rng(seed).integers(-3, 4, shape, np.int8)


def at_the_bounds(depth):
    """[K, 64] weights whose first two columns fill int16 in each slice, and rows that do it."""
    b, a = np.zeros((depth, 64), np.int8), np.full((2, depth), -128, np.int8)
    for start in range(0, depth, 2048):
        b[start : start + 1024, :2] = 4, -4
        b[start + 1023 : start + 1025, 1] = -3, 1
        a[:, start + 1024] = 127
    return a, b


@pytest.mark.parametrize(
    "shape", [(1, 2560, 200), (3, 70, 37), (5, 4200, 130), (67, 1500, 70), (131, 576, 700)]
)
@pytest.mark.parametrize("dtype", [np.int8, INT4])
def test_integer_sums_are_exact(device, dtype, shape):
    m, k, n = shape
    a, b = random((m, k), dtype), small((k, n)).astype(INT4)
    result = device.matmul(a, device.pack(b))
    assert result.dtype == np.int32 and np.array_equal(result, product(a, b))


def test_an_int8_row_adds_no_second_packing(device):
    w = device.pack(random((512, 256), INT4))
    before = w.nbytes
    device.matmul(random((2, 512), np.int8), w)
    assert w.nbytes == before < 0.6 * 512 * 256


@pytest.mark.parametrize("quant", ["w4a8", "w4a8-unrotated", "w8a8-unrotated"])
@pytest.mark.parametrize("shape", [(1, 2100, 70), (70, 100, 130)])
def test_floats_give_the_product_of_their_codes(device, quant, shape):
    (m, k, n), format = shape, FORMATS[quant]
    a, b = random((m, k)), random((k, n))
    tiles, rows = Tiles.of([b], quant), Tiles.of([a.T], format.activations.name)
    exact = product(rows.codes(), tiles.codes().T) * rows.scales[:, None] * tiles.scales
    result = device.matmul(a, device.pack(b, quant))
    assert error(result, exact) < 1e-6
    assert 1e-3 < error(result, product(a, b)) < (0.2 if format.precision.bits == 4 else 0.02)
    assert not device.matmul(np.zeros_like(a), device.pack(tiles)).any()


def test_a_norm_a_gate_a_bias_and_an_addend_fuse(device):
    x, gain, bias = random((5, 128)), random((128,)), random((128,), seed=1)
    w = device.pack(random((128, 128)) / 11, "w4a8")

    def block(x):
        y = ops.rms_norm(x, gain) @ w + bias
        return (ops.silu(y) * x) @ w + x

    with pumice.open("cpu") as cpu:
        normed = cpu.compile(lambda x: ops.rms_norm(x, gain))(x)
    y = device.matmul(normed, w) + bias
    expected = device.matmul(y / (1 + np.exp(-y)) * x, w) + x
    assert error(device.compile(block)(x), expected) < 1e-5


def test_an_input_at_the_certified_bound_is_exact(device):
    a, b = at_the_bounds(4096)
    assert slices.headroom_used(b.T, 2048)[:2].tolist() == [1, 1]
    tiles = Tiles.of([b.astype(INT4)], None)
    assert tiles.slice == 2048
    assert np.array_equal(device.matmul(a, device.pack(tiles)), product(a, b))


@pytest.mark.parametrize("name", ["emulator", "emulator:rocket"])
@pytest.mark.parametrize("column", [0, 1])
def test_one_weight_past_the_certificate_is_caught(name, column, monkeypatch):
    a, b = at_the_bounds(2048)
    b[2000, column] = (1, -1)[column]
    assert slices.certified(b.T, 2048).tolist() == [each != column for each in range(64)]
    with pytest.raises(ValueError, match="too large for slices of 2048"):
        Tiles.from_codes(b.T.copy(), np.ones(64), UNROTATED, slice=2048)
    honest = Tiles.of([b.astype(INT4)], None)
    forged = Tiles(honest.shape, honest.dtype, None, honest.data, honest.scales, slice=2048)
    with pumice.open(name, cores=1) as npu:
        assert np.array_equal(npu.matmul(a, npu.pack(honest)), product(a, b))
        with pytest.raises(ValueError, match="too large for slices of 2048"):
            npu.pack(forged)
        # Without the check, that one weight does spoil a sum.
        monkeypatch.setattr(weights, "certified_totals", lambda *_: b.sum(axis=0))
        wrong = npu.matmul(a, npu.pack(forged)) != product(a, b)
        assert np.flatnonzero(wrong.any(axis=0)).tolist() == [column]


def test_an_update_that_needs_other_slices_stays_exact(device):
    a, b = np.full((2, 2048), -128, np.int8), small((2048, 64)).astype(INT4)
    w = device.pack(b)
    multiply = device.compile(lambda a: a @ w)
    for values in (b, np.full_like(b, -8), b[::-1], b):
        w.update(values)
        assert np.array_equal(multiply(a), product(a, values))


def test_a_constant_is_packed_as_it_is(device):
    a, b = random((3, 700), np.int8), random((700, 70), INT4)
    assert np.array_equal(device.compile(lambda a: a @ b)(a), product(a, b))


@pytest.mark.parametrize(
    ("rows", "failed", "family", "tile"),
    [
        (1, (), "matmul.int4.deep", "1 x 1536 x 64"),
        (128, (), "matmul.int4.panels", "128 x 1536 x 64"),
        (128, ("matmul.int4.panels",), "matmul.int4.deep", "64 x 1536 x 64"),
        (1, ("matmul.int4.deep",), "matmul.int4", "1 x 384 x 64"),
    ],
)
def test_the_form_follows_the_rows_and_the_self_test(rows, failed, family, tile):
    a, b = random((rows, 1536), np.int8), small((1536, 64)).astype(INT4)
    with disable(pumice.open("emulator", cores=1, strict=True), *failed) as npu:
        w = npu.pack(b)
        multiply = npu.compile(lambda a: a @ w, place="npu")
        assert np.array_equal(multiply(a), product(a, b))
        assert tile in multiply.explain(a) and family in multiply.explain(a)


def test_saved_weights_keep_their_slices(device, tmp_path):
    a, path = random((2, 2560)), tmp_path / "w.pumice"
    w = device.pack(random((2560, 70)), "w4a8")
    pumice.save_weights(path, {"w": w})
    again = pumice.load_weights(path, device)["w"]
    assert (again.quant, again._tiles().slice) == ("w4a8", 1536)
    assert np.array_equal(device.matmul(a, again), device.matmul(a, w))
