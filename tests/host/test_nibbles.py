"""The kernels for 4-bit weights, against NumPy."""

import numpy as np
import pytest
from support.layouts import LAYOUTS, QUANTIZE, Atoms, device_bytes, packed, random_matrix, table

from pumice.graph.formats import FORMATS
from pumice.graph.slices import certified, headroom_used
from pumice.host.call import Call
from pumice.host.types import Precision

pytestmark = pytest.mark.usefixtures("instruction_set")

INT4, INT8 = Precision.INT4, Precision.INT8


def halves(q):
    """Each int8 row as its two int4 rows."""
    return np.stack([q >> 4, (q & 15) - 8], axis=1).reshape(-1, q.shape[1]).astype(INT4.dtype)


def stage(x, out, **fields):
    fields |= {"x": x, "x_type": Precision.of(x.dtype), "rows": len(x), "width": x.shape[1]}
    fields |= {"row_stride": x.strides[0], "column_stride": x.strides[1], "out_type": INT8}
    Call("stage", pieces=table(*out), piece_count=len(out), **fields).run()
    return np.hstack([piece.read() for piece in out])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_int8_row_is_staged_as_two_int4_rows(layout):
    q = random_matrix((37, 300), INT8)
    out = [Atoms(layout, 80, count, INT4, first) for first, count in ((0, 96), (96, 224))]
    expected = device_bytes(halves(np.pad(q, ((0, 3), (0, 20)))))
    assert np.array_equal(stage(q, out, padded_rows=40, halves=1), expected)


def test_a_row_is_rounded_before_it_is_halved():
    x, scales = random_matrix((3, 100), Precision.FLOAT32), np.zeros(3, np.float32)
    fields = {"mode": QUANTIZE, "measure": 1, "scales": scales}
    q = stage(x, [Atoms("rows", 3, 128, INT8)], **fields)
    assert np.abs(q[:, :100] - x / scales[:, None]).max() < 0.5001 and not q[:, 100:].any()
    result = stage(x, [Atoms("cube", 6, 128, INT4)], halves=1, **fields)
    assert np.array_equal(result, device_bytes(halves(q)))


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("rows", [1, 37])
def test_gather_joins_the_halves(rows, count):
    sums = random_matrix((count, 2 * rows, 192), Precision.INT16)
    totals = random_matrix((count, 192), Precision.INT16, 1)
    cuts = [(first, width, i) for first, width in ((0, 64), (64, 128)) for i in range(count)]
    pieces = [Atoms.of("cube", sums[i, :, first : first + n], first) for first, n, i in cuts]
    addresses = np.array([totals[i, first:].ctypes.data for first, _, i in cuts])
    out = np.zeros((rows, 192), np.int32)
    fields = {"pieces": table(*pieces), "piece_count": len(pieces), "in_type": Precision.INT16}
    fields |= {"out": out, "out_type": Precision.INT32, "out_stride": out.strides[0]}
    Call("gather", rows=rows, first=5, width=180, totals=addresses, **fields).run()
    wide = sums.sum(axis=0, dtype=np.int32)
    expected = 16 * wide[0::2] + wide[1::2] + 8 * totals.sum(axis=0, dtype=np.int32)
    expected[:, :5] = expected[:, 185:] = 0
    assert np.array_equal(out, expected)


def gemm(a, b, layout="rows"):
    features, out = Atoms.of(layout, a), Atoms(layout, len(a), b.shape[1], Precision.INT32)
    fields = {"rows": len(a), "depth": len(b), "columns": b.shape[1], "int8_features": 1}
    fields |= {"features": table(features), "weights": packed(b, INT4), "out": table(out)}
    Call("gemm", precision=INT4, **fields).run()
    return out.read()


def test_int8_rows_times_int4_weights_are_exact():
    for rows in (*range(1, 14), 35):
        a, b = random_matrix((rows, 352), INT8), random_matrix((352, 128), INT4)
        expected = a.astype(np.int32) @ b.astype(np.int32)
        assert np.array_equal(gemm(a, b, LAYOUTS[rows % 3]), expected), rows


@pytest.mark.parametrize("rows", [1, 17])
@pytest.mark.parametrize(("x", "w"), [(-128, -8), (-128, 7), (127, 7)])
def test_the_extremes_do_not_saturate(rows, x, w):
    a, b = np.full((rows, 4096), x, np.int8), np.full((4096, 64), w, INT4.dtype)
    assert (gemm(a, b) == 4096 * x * w).all()


def test_each_slice_is_totalled():
    b = random_matrix((2208, 128), INT4).astype(np.int8)
    b[:, :2] = -8, 7
    positive, total = np.zeros((2, 2, 128), np.int16)
    fields = {"weights": packed(b.astype(INT4.dtype), INT4), "depth": 2208, "columns": 128}
    Call("int4_totals", slice=2048, positive=positive, total=total, **fields).run()
    assert np.array_equal(total, np.add.reduceat(b, [0, 2048], dtype=np.int32))
    assert np.array_equal(positive, np.add.reduceat(b.clip(0), [0, 2048], dtype=np.int32))


def searched_step(line, slice):
    def codes(step):
        return np.rint(line / step).clip(-8, 7)

    steps = line[np.abs(line).argmax()] / -8 * np.linspace(1, 0.48, 8)
    step = min(steps, key=lambda step: np.square(codes(step) * step - line).sum())
    while (used := headroom_used(codes(step).astype(np.int8)[None], slice)[0]) > 1:
        step *= max(used, 1.005)
    return step


@pytest.mark.parametrize(("depth", "slice"), [(99, 128), (2560, 1536), (4096, 2048)])
def test_steps_are_searched_and_then_widened(depth, slice):
    w, format = random_matrix((20, depth), Precision.FLOAT32), FORMATS["w4a8"]
    scales = format.scales(w)
    np.testing.assert_allclose(scales, [searched_step(line, slice) for line in w], rtol=1e-5)
    assert certified(format.round(w, scales), slice).all()
