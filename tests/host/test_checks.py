"""The kernels that move bytes, and those that check and mend a product, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

from pumice.host.call import Call
from pumice.host.types import Precision

pytestmark = pytest.mark.usefixtures("instruction_set")

FAINT = 1  # of encode.h


def test_byte_moves():
    x, out = np.arange(9, dtype=np.uint8), np.zeros(12, np.uint8)
    Call("fill_bytes", out=out, value=7, size=11).run()
    Call("copy_bytes", x=x, out=out, size=9).run()
    assert out.tolist() == [*x, 7, 7, 0]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("width", [1, 19, 131])
def test_find_peak(dtype, width):
    x = np.random.default_rng(width).normal(0, 9, (5, 140)).astype(dtype)
    fields = {"type": Precision.of(dtype), "rows": 5, "stride": x.strides[0], "width": width}
    peak = np.zeros(1, np.float32)
    Call("find_peak", x=x, peak=peak, **fields).run()
    assert peak == np.abs(x[:, :width]).max()
    x[3, width - 1] = np.nan
    Call("find_peak", x=x, peak=peak, **fields).run()
    assert peak == np.inf


def check_of(a, b, out, **fields):
    """For dense float32 operands."""
    fields |= {"rows": len(a), "depth": len(b), "columns": b.shape[1]}
    fields |= {"a": a, "a_type": Precision.FLOAT32, "a_row_stride": a.strides[0]}
    fields |= {"b": b, "b_type": Precision.FLOAT32, "k_stride": b.strides[0], "n_stride": 4}
    return Call("check_product", a_column_stride=4, out=out, out_stride=out.strides[0], **fields)


def test_check_product_puts_back_what_is_not_finite():
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 9, 9)).astype(np.float32)
    a[1, 2], a[4, 0], b[3, 5] = np.inf, np.nan, -np.inf
    out = np.nan_to_num(a, posinf=1) @ np.nan_to_num(b, neginf=1)  # a board's finite junk
    peak = np.float32([np.inf])
    check_of(a, b, out, a_peak=peak, b_peak=peak).run()
    with np.errstate(invalid="ignore"):
        assert np.array_equal(out, (a[:, :, None] * b).sum(1), equal_nan=True)


def test_the_passes_of_a_product_add_up_to_it():
    a = np.float32([[2.0**14, 3 * 2.0**-40, 5 * 2.0**-80]])
    b = np.float32([[0, 0, 1], [1, 0, 2.0**54], [0, 1, 0]])
    out, state = np.zeros((1, 3), np.float32), np.zeros(5, np.int64)
    notes = {"row_scales": np.float32([1]), "row_marks": np.uint8([FAINT])}
    check = check_of(a, b, out, **notes, b_peak=np.float32([2.0**54]), passes=state)
    check.run()
    a_band, b_band, passes = np.empty_like(a), np.empty_like(b), 0
    while passes < state[1]:
        Call("take_bands", passes=state, a=a_band, b=b_band).run()
        for line in np.abs([*a_band, *b_band]):
            assert (line[line > 0] > line.max() * 2.0**-29).all()
        Call("add_pass", passes=state, part=a_band @ b_band.T).run()
        state[2] = passes = passes + 1  # as the executor does
    assert passes == 4 * 2 and np.array_equal(out, a.astype(float) @ b)
