import numpy as np
import pytest
from support.layouts import LAYOUTS, Atoms, packed, random_matrix, table
from support.numbers import error

from pumice.errors import PumiceError
from pumice.host.call import Call
from pumice.host.types import Precision

pytestmark = pytest.mark.usefixtures("instruction_set")

SHAPES = [(rows, 96, 64) for rows in range(1, 14)] + [
    (1, 1120, 320),
    (7, 1120, 64),
    (35, 1120, 128),
    (271, 64, 64),
]


def gemm(a, b, precision, layout="rows"):
    (rows, depth), columns = a.shape, b.shape[1]
    features = Atoms.of(layout, a)
    out = Atoms(layout, rows, columns, Precision.FLOAT32 if precision.is_float else Precision.INT32)
    sizes = {"precision": precision, "rows": rows, "depth": depth, "columns": columns}
    Call(
        "gemm", features=table(features), weights=packed(b, precision), out=table(out), **sizes
    ).run()
    return out.read()


def operands(rows, depth, columns, precision):
    return random_matrix((rows, depth), precision), random_matrix((depth, columns), precision, 1)


@pytest.mark.parametrize("precision", [Precision.INT4, Precision.INT8, Precision.INT16])
def test_integers_are_exact(precision):
    for index, shape in enumerate(SHAPES):
        a, b = operands(*shape, precision)
        expected = (a.astype(np.int64) @ b.astype(np.int64)).astype(np.int32)
        assert np.array_equal(gemm(a, b, precision, LAYOUTS[index % 3]), expected), shape


@pytest.mark.parametrize("precision", [Precision.FLOAT16, Precision.BFLOAT16, Precision.TF32])
def test_floats_are_summed_in_fp32(precision):
    for index, shape in enumerate(SHAPES):
        a, b = operands(*shape, precision)
        result = gemm(a, b, precision, LAYOUTS[index % 3])
        if precision == Precision.TF32:
            a, b = ((x.view(np.uint32) >> 13 << 13).view(np.float32) for x in (a, b))
        expected = a.astype(np.float64) @ b.astype(np.float64)
        assert error(result, expected) < 1e-6, shape
        assert error(result.astype(np.float16), expected) > 1e-5


@pytest.mark.parametrize("rows", [1, 11])
@pytest.mark.parametrize(("x", "w"), [(-128, -128), (-128, 127), (127, 127)])
def test_the_extremes_of_int8_do_not_saturate(rows, x, w):
    a, b = np.full((rows, 4096), x, np.int8), np.full((4096, 32), w, np.int8)
    assert (gemm(a, b, Precision.INT8) == 4096 * x * w).all()


@pytest.mark.parametrize("shape", [(64, 256, 256), (67, 2112, 288), (277, 320, 256)])
def test_large_products_of_int8_are_exact(shape, on_any_threads):
    a, b = operands(*shape, Precision.INT8)
    a[:9], a[9:20:2], b[:, :20], b[::2, 40:] = -128, 127, -128, 127
    layout = LAYOUTS[shape[0] % 3]
    assert np.array_equal(gemm(a, b, Precision.INT8, layout), a.astype(float) @ b.astype(float))
    on_any_threads(lambda: gemm(a, b, Precision.INT8))


@pytest.mark.parametrize("rows", [1, 11])
def test_no_depth_gives_zeros(rows):
    assert not gemm(*operands(rows, 0, 32, Precision.INT8), Precision.INT8).any()


@pytest.mark.parametrize("shape", [(2, 512, 256), (130, 320, 48)])
def test_threads_do_not_change_the_sums(shape, on_any_threads):
    a, b = operands(*shape, Precision.FLOAT16)
    on_any_threads(lambda: gemm(a, b, Precision.FLOAT16))


@pytest.mark.parametrize("fields", [{"precision": Precision.INT32}, {"depth": 48}, {"columns": 16}])
def test_what_the_layout_cannot_hold_is_refused(fields):
    with pytest.raises(PumiceError, match="Invalid argument"):
        Call("gemm", **fields).run()
