"""The matmul task against values that others captured from the vendor's runtime on a board."""

import pytest

from pumice.compiler.tasks.matmul import Layout, Matrix, matmul_task, rows_that_fit
from pumice.host.types import Precision
from pumice.isa import encoding

ROWS, TALL, WIDE = Layout.ROWS, Layout.TALL, Layout.WIDE
INT4, INT8, INT16, INT32 = Precision.INT4, Precision.INT8, Precision.INT16, Precision.INT32
FP16, FP32 = Precision.FLOAT16, Precision.FLOAT32

# The captures are in oRKLLM/ork-driver: src/regcmd_array_4x32x16.h, regcmd_i8.h, regcmd_i4.h and
# regcmd_fold_refs.h.
OFFSETS = (0x1040, 0x100C, 0x1010, 0x1044, 0x107C, 0x1080, 0x4024, 0x4038, 0x40C0)
FAMILY_OFFSETS = (0x3010, 0x4010, 0x4050, 0x4084)
CAPTURES = [
    (
        Matrix(FP16, 4, 32, ROWS),
        Matrix(FP32, 4, 16, ROWS),
        (0xB1, 0x20000120, 0x50, 1, 4, 0, 0x10, 0x30003, 0x40),
        (0x201, 0xA8000002, 0x36E, 1),
    ),
    (
        Matrix(INT8, 4, 32, ROWS),
        Matrix(INT32, 4, 32, ROWS),
        (0xB1, 0x20000000, 0x50, 1, 2, 0, 0x10, 0x70007, 0x80),
        (1, 0x80000000, 0x7FC, 1),
    ),
    (
        Matrix(INT4, 1, 64, WIDE),
        Matrix(INT16, 1, 64, WIDE),
        (0xB1, 0x360, 0x20, 1, 4, 0xFFFFFFD, 0x10, 0, 0x80),
        (0x601, 0x38000006, 0x7FE, 1),
    ),
    (
        Matrix(INT8, 36, 3584, WIDE, pitch=96 * 16),
        Matrix(INT32, 36, 1216, WIDE, pitch=96 * 16),
        (0x84, 0x20000000, 0x20, 0x7E0, 0x60, 0x3C, 0x600, 0, 0x3000),
        (1, 0x80000000, 0x7FC, 1),
    ),
]


def task_for(a, c, driver="rknpu"):
    return matmul_task(a, c, driver, features=0x1000, weights=0x2000, output=0x3000)


@pytest.mark.parametrize(("a", "c", "values", "family"), CAPTURES)
def test_vendor_captures(a, c, values, family):
    task = task_for(a, c)
    assert tuple(task.values[offset] for offset in OFFSETS) == values
    assert tuple(task.values[offset] for offset in FAMILY_OFFSETS) == family


def test_another_layout_does_not_match_the_capture():
    a, c, values, _ = CAPTURES[0]
    task = task_for(a._replace(layout=TALL), c)
    assert tuple(task.values[offset] for offset in OFFSETS) != values


def test_the_vendors_body_has_108_writes_in_its_order():
    task = task_for(*CAPTURES[0][:2])
    assert len(encoding.body(task)) == 108
    assert task.order[:6] == (0x1040, 0x1104, 0x1100, 0x100C, 0x4004, 0x100C)
    assert list(task.order[5:]) == sorted(task.order[5:])
    assert task.enable == 0x0D


def test_rockets_form_starts_idle_readers():
    task = task_for(Matrix(INT8, 128, 640, TALL), Matrix(INT32, 128, 64, TALL), "rocket")
    assert (encoding.length(task), task.enable) == (126, 0x1D)
    assert [task.values[offset] for offset in (0x3010, 0x4050, 0x5044)] == [0, 0x7FE, 0x7810]


@pytest.mark.parametrize(
    ("depth", "rows"), [(256, 640), (512, 320), (1024, 160), (2048, 64), (3584, 22), (4096, 16)]
)
def test_fp16_rows_leave_two_weight_groups(depth, rows):
    assert rows_that_fit(FP16, depth) == rows


@pytest.mark.parametrize(
    ("a", "values"),
    [
        (Matrix(INT4, 2, 2048, WIDE), (0xB1, 0x360, 0x20, 0x20, 8, 0xFFFFFFA, 0x20, 0, 0x100)),
        (
            Matrix(INT4, 256, 1536, Layout.PANELS),
            (0x66, 0x20000360, 0xC0, 0x60, 0x180, 0, 0x1000, 0, 0x8000),
        ),
        (
            Matrix(INT4, 16, 1024, Layout.PANELS),
            (0xB1, 0x20000360, 0x30, 0x40, 0x100, 0, 0x100, 0, 0x800),
        ),
    ],
)
def test_deep_int4_has_the_sizes_that_its_source_computes(a, values):
    """Worked out from src/rk_npu_i4_regs.cpp of happyme531/rknpu2_matmul_open."""
    task = task_for(a, Matrix(INT16, a.rows, 64, WIDE))
    assert tuple(task.values[offset] for offset in OFFSETS) == values
    assert [task.values[offset] for offset in (0x4030, 0x4034, 0x405C)] == [
        a.rows - 1,
        0,
        a.rows - 1,
    ]
