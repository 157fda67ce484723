import numpy as np
import pytest
from support import layouts
from support.layouts import POISON, SCALE, random_matrix

from pumice.errors import PumiceError
from pumice.host.call import Call
from pumice.host.types import Precision

pytestmark = pytest.mark.usefixtures("instruction_set")

FLOATS = [Precision.FLOAT32, Precision.FLOAT16, Precision.BFLOAT16]


def described(b):
    strides = {"k_stride": b.strides[0], "n_stride": b.strides[1]}
    return {
        "x": b,
        "x_type": Precision.of(b.dtype),
        "depth": len(b),
        "columns": b.shape[1],
        **strides,
    }


def tile(b, out_type, shape, **fields):
    out = np.full(out_type.nbytes(shape[0] * shape[1]), POISON, np.uint8)
    fields |= {
        "out": out,
        "out_type": out_type,
        "padded_depth": shape[0],
        "padded_columns": shape[1],
    }
    Call("tile", **described(b), **fields).run()
    return out


def measure(b):
    scales = np.full(b.shape[1], np.nan, np.float32)
    Call("measure", **described(b), scales=scales).run()
    return scales


@pytest.mark.parametrize(
    ("x_type", "out_type"),
    [(a, a) for a in (Precision.INT4, Precision.INT8, Precision.INT16, *FLOATS[1:])]
    + [(Precision.INT4, Precision.INT8), (Precision.FLOAT32, Precision.FLOAT16)]
    + [(Precision.FLOAT32, Precision.TF32)],
)
@pytest.mark.parametrize("shape", [(1, 1), (0, 5), (5, 0), (544, 192), (531, 139)])
def test_copy_packs_and_pads(x_type, out_type, shape):
    b = random_matrix(shape, x_type)
    expected = layouts.padded(b.astype(np.float32).astype(out_type.dtype), (544, 192))
    for view in layouts.views(b):
        assert np.array_equal(tile(view, out_type, (544, 192)), layouts.packed(expected, out_type))


@pytest.mark.parametrize("precision", [Precision.INT8, Precision.FLOAT16])
@pytest.mark.parametrize("shape", [(160, 1376), (2144, 96)])
def test_large_blocks_at_a_stride_that_is_a_power_of_two(precision, shape):
    b = random_matrix((shape[0], 2048), precision)[:, : shape[1]]
    for view in b, np.asfortranarray(b):
        assert np.array_equal(tile(view, precision, shape), layouts.packed(b, precision))


def test_a_broadcast_matrix_is_packed():
    b = np.broadcast_to(np.arange(32, dtype=np.int8), (64, 32))
    assert np.array_equal(tile(b, Precision.INT8, b.shape), layouts.packed(b, Precision.INT8))


@pytest.mark.parametrize("x_type", FLOATS)
def test_columns_are_measured_and_encoded(x_type):
    b = random_matrix((1101, 75), x_type)
    for view in layouts.views(b):
        scales = measure(view)
        np.testing.assert_allclose(scales, layouts.scales_of(b.T, SCALE), rtol=1e-6)
        weights = tile(view, Precision.FLOAT16, (1152, 96), scales=scales)
        result = layouts.unpacked(weights, 1152, Precision.FLOAT16).T
        assert layouts.is_encoding(result, b.T, SCALE)
    assert not layouts.is_encoding(result, b[::-1].T, SCALE)


def test_values_that_are_not_finite():
    b = random_matrix((600, 19), Precision.FLOAT32)
    b[0, 0], b[300, 1], b[:, 2] = np.nan, -np.inf, 0
    for view in layouts.views(b):
        scales = measure(view)
        assert np.array_equal(scales[:2], layouts.scales_of(b.T, SCALE)[:2])
        assert 0 < scales[2] < np.inf


def test_threads_do_not_change_the_weights(on_any_threads):
    b = random_matrix((600, 200), Precision.BFLOAT16)
    on_any_threads(lambda: tile(b, Precision.FLOAT16, (640, 224), scales=measure(b)))


@pytest.mark.parametrize("shape", [(32, 32), (48, 32), (64, 16), (64, 0)])
def test_padding_that_does_not_fit_is_refused(shape):
    with pytest.raises(PumiceError, match="Invalid argument"):
        tile(np.ones((33, 1), np.int8), Precision.INT8, shape)


def pack(b, columns, slices):
    """The tiles of each slice, the scales and the marks."""
    outs = [np.full(2 * len(depth) * columns, POISON, np.uint8) for depth in slices]
    table = [(out.ctypes.data, k.start, len(k)) for out, k in zip(outs, slices, strict=True)]
    found = {"scales": np.zeros(b.shape[1], np.float32), "marks": np.zeros(b.shape[1], np.uint8)}
    where = {"slices": np.array(table, np.int64), "slice_count": len(table)}
    Call("pack", **described(b), padded_columns=columns, **found, **where).run()
    return np.concatenate([*outs, found["scales"].view(np.uint8), found["marks"]])


@pytest.mark.parametrize("x_type", FLOATS)
@pytest.mark.parametrize("shape", [(1101, 107), (1, 5), (700, 1)])
def test_one_read_gives_what_measuring_and_tiling_do(x_type, shape):
    b = random_matrix(shape, x_type)
    b[0, :2], b[0, -2:] = [1e-12, 0][: shape[1]], [np.nan, -np.inf][: shape[1]]
    b[:, 40:41] *= b.dtype.type(1e-37)
    b[-1, 70:71] = np.inf
    slices = [range(512, 1152), range(480)]  # another call has the rows between them
    scales, marks = np.zeros(shape[1], np.float32), np.zeros(shape[1], np.uint8)
    Call("measure", **described(b), scales=scales, marks=marks).run()
    tiles = [
        tile(b[k.start : k.stop], Precision.FLOAT16, (len(k), 144), scales=scales) for k in slices
    ]
    expected = np.concatenate([*tiles, scales.view(np.uint8), marks])
    for view in layouts.views(b):
        assert np.array_equal(pack(view, 144, slices), expected)


def test_threads_do_not_change_a_pack(on_any_threads):
    b = random_matrix((600, 200), Precision.FLOAT32)
    on_any_threads(lambda: pack(b, 272, [range(640)]))
