import numpy as np
import pytest
from support.layouts import LAYOUTS, Atoms, random_matrix, table
from support.numbers import error

from pumice.errors import PumiceError
from pumice.host.call import Call
from pumice.host.types import Precision

pytestmark = pytest.mark.usefixtures("instruction_set")

RANGES = [(0, 32), (32, 160), (192, 112)]


def gather(slices, out, first, width, layout="cube", ranges=RANGES, **fields):
    """Cuts each of `slices` into pieces and gathers them into `out`."""
    pieces = [Atoms.of(layout, x[:, at : at + count], at) for at, count in ranges for x in slices]
    fields |= {"pieces": table(*pieces), "piece_count": len(pieces), "rows": len(out)}
    fields |= {"in_type": Precision.of(slices.dtype), "out_type": Precision.of(out.dtype)}
    Call("gather", out=out, out_stride=out.strides[0], first=first, width=width, **fields).run()
    return out


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("in_type", [Precision.INT8, Precision.INT16, Precision.INT32])
@pytest.mark.parametrize("rows", [1, 37])
def test_integers_are_summed_exactly(rows, in_type, layout):
    slices, addend = (
        random_matrix((3, rows, 304), in_type),
        random_matrix((rows, 304), Precision.INT32, 1),
    )
    expected = np.full((rows, 304), 7, np.int32)
    expected[:, 5:298] = slices.sum(axis=0, dtype=np.int32)[:, 5:298]
    assert np.array_equal(gather(slices, np.full_like(expected, 7), 5, 293, layout), expected)
    expected[:, 5:298] += addend[:, 5:298]
    result = gather(
        slices, np.full_like(expected, 7), 5, 293, layout, addend=addend, addend_stride=1216
    )
    assert np.array_equal(result, expected)


@pytest.mark.parametrize("in_type", [Precision.INT16, Precision.FLOAT16, Precision.FLOAT32])
@pytest.mark.parametrize("left_out", [None, "row_scales", "column_scales", "bias", "addend"])
def test_scales_bias_and_an_addend_in_place(in_type, left_out):
    slices, out = (
        random_matrix((2, 35, 304), in_type),
        random_matrix((35, 301), Precision.FLOAT32, 1),
    )
    shapes = {"row_scales": (35, 1), "column_scales": 301, "bias": 301}
    given = {name: random_matrix(shapes[name], Precision.FLOAT32, len(name)) for name in shapes}
    given["addend"] = out
    given.pop(left_out, None)
    product = slices.astype(np.float64).sum(axis=0)[:, :301]
    expected = product * given.get("row_scales", 1) * given.get("column_scales", 1)
    expected += given.get("bias", 0) + given.get("addend", 0)
    gather(slices, out, 33, 268, addend_stride=1204, **given)
    assert error(out[:, 33:], expected[:, 33:]) < 3e-7
    assert error(out, expected) > 0.01


@pytest.mark.parametrize("in_type", [Precision.INT8, Precision.INT16, Precision.FLOAT16])
def test_narrow_types_are_untiled(in_type):
    x = random_matrix((1, 9, 304), in_type)
    assert np.array_equal(gather(x, np.zeros((9, 299), x.dtype), 0, 299), x[0, :, :299])


@pytest.mark.parametrize("powers", [(113, -141), (-141, 113), (-149, 10)])
def test_extreme_scales_meet_without_loss(powers):
    x = np.full((1, 1, 304), 2.0**29 + 64, np.float32)
    row_scales, column_scales = (np.full(304, 2.0**power, np.float32) for power in powers)
    out = np.zeros((1, 304), np.float32)
    gather(x, out, 0, 304, row_scales=row_scales, column_scales=column_scales)
    assert (out == (2.0**29 + 64) * 2.0 ** sum(powers)).all()


@pytest.mark.parametrize("ranges", [[], [(32, 32)]])
def test_columns_without_a_piece_sum_to_zero(ranges):
    out = gather(np.ones((1, 2, 96), np.int32), np.full((2, 96), 7, np.int32), 0, 96, ranges=ranges)
    assert out.sum() == out[:, 32:64].sum() == 64 * len(ranges)


def test_threads_do_not_change_the_sums(on_any_threads):
    slices = random_matrix((3, 100, 304), Precision.FLOAT32)
    on_any_threads(lambda: gather(slices, np.zeros((100, 304), np.float32), 0, 304))


def test_scaled_integers_are_refused():
    with pytest.raises(PumiceError, match="Invalid argument"):
        Call("gather", in_type=Precision.INT32, out_type=Precision.INT32, bias=np.ones(1)).run()
