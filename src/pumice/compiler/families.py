"""The kinds of program that the compiler emits, each with the evidence that it runs on silicon.

A family without evidence under a driver is opt-in there: it is used once the self-test has passed
it on the user's board.
"""

from dataclasses import dataclass
from typing import NamedTuple

from pumice.compiler.tasks.matmul import PANEL, Layout
from pumice.graph.slices import DEEPEST_SLICE, SAFE_SLICE
from pumice.host.types import Precision

MTX = "mtx512/rk3588-npu 47239478"
ORK = "oRKLLM/ork-driver c4e2301"
MATMUL_OPEN = "happyme531/rknpu2_matmul_open 192f6ca"
ROCKET_USERSPACE = "gregordinary/rocket-userspace e0677862"
RKNPU_SUBMIT = "gregordinary/rknpu-submit 0d1fa72d"  # runs rocket-userspace's tests under rknpu
ALLBILLY = "allbilly/rk3588 40fae7b1"
MESA = "bminor/mesa-mesa 5b829658"
LIBROCKETNPU = "widgetii/orangepi5plus-npu 8824479"
ROCKET_USERSPACE_LATER = "gregordinary/rocket-userspace 7f0732a3"

_UNDER_BOTH = ((RKNPU_SUBMIT,), (ROCKET_USERSPACE,))


@dataclass(frozen=True)
class Family:
    """`rknpu` and `rocket` name the sources that report it from a board under that driver.

    A family is `risky` if a program much like it has hung a board.
    """

    name: str
    summary: str
    rknpu: tuple[str, ...] = ()
    rocket: tuple[str, ...] = ()
    risky: bool = False

    def sources(self, driver: str) -> tuple[str, ...]:
        return self.rknpu if driver == "rknpu" else self.rocket


_ALL = (
    Family("matmul.float16", "fp16 to fp32, in cubes", (MTX, RKNPU_SUBMIT), (ROCKET_USERSPACE,)),
    Family("matmul.int8", "int8 to int32, cube output", (MATMUL_OPEN,), (ROCKET_USERSPACE,)),
    Family("matmul.bfloat16", "bf16 to fp32, in cubes", (RKNPU_SUBMIT,), (ROCKET_USERSPACE,)),
    Family("matmul.int4", "int4 to int16, in cubes", (MATMUL_OPEN,), (ROCKET_USERSPACE,)),
    Family(
        "matmul.int4.deep",
        "int4 in certified slices up to K = 2048",
        (MATMUL_OPEN,),
        (ROCKET_USERSPACE,),
    ),
    Family("matmul.int4.panels", "int4 with up to 256 rows, read in panels", (MATMUL_OPEN,)),
    Family("matmul.float16.rows", "fp16 to fp32, in rows at any pitch", (ORK,)),
    Family("matmul.int8.rows", "int8 to int32, in rows at any pitch", (ORK, MATMUL_OPEN)),
    Family("fused.float16", "a product written as fp16", *_UNDER_BOTH),
    Family("fused.operand", "an fp16 cube joined to a product's sums", *_UNDER_BOTH),
    Family("elementwise.float16", "fp16 add, mul, max and min on their own", (ORK, ALLBILLY)),
    Family("table.float16", "an fp16 table on its own", *_UNDER_BOTH),
    Family("fused.table", "an fp16 table in a product's task", *_UNDER_BOTH),
    Family("fused.requantize", "an int8 product written as int8 or int16", (ORK,)),
    Family("linked", "tasks linked so that one submit runs them", (ORK, MATMUL_OPEN)),
    Family("reuse", "fp16 input kept on chip between tasks", *_UNDER_BOTH),
    Family(
        "rewritten",
        "a product submitted again with another expert's weights",
        (ORK, MATMUL_OPEN),
        (ROCKET_USERSPACE,),
    ),
    Family("conv.float16", "fp16 convolution, to fp16 or fp32", *_UNDER_BOTH),
    Family("conv.float16.depthwise", "fp16 depthwise convolution", *_UNDER_BOTH),
    Family("conv.int8.sums", "int8 convolution, to int32", *_UNDER_BOTH),
    Family("conv.int8", "int8 convolution with a bias and one scale", (LIBROCKETNPU,), (MESA,)),
    Family(
        "conv.int8.channels",
        "int8 convolution with a scale for each channel",
        (LIBROCKETNPU,),
        (ROCKET_USERSPACE_LATER,),
    ),
    Family("conv.int8.add", "int8 convolution with one scale and a residual", (), (MESA,)),
    Family("pool.float16", "fp16 max pooling", (ALLBILLY, RKNPU_SUBMIT)),
    Family("pool.int8", "int8 max pooling"),
    Family("conv.float16.fused", "a bias, ReLU and a residual in an fp16 convolution's task"),
    Family("conv.int8.fused", "clamps, and a residual beside a scale for each channel"),
    Family("conv.int8.table", "a table in an int8 convolution's task, such as SiLU's"),
    Family("conv.repeat", "copies that leave gaps for each other, to enlarge an image"),
    Family("fused.bias", "an int32 or fp32 bias in a product's task"),
    Family("scale", "fp16 or int16 times a value for each channel", (ORK,), risky=True),
    Family("elementwise.int8", "int8 add, mul, max and min", (ORK,), risky=True),
    Family("table.int8.chained", "an int8 table linked behind a product", (ORK,), risky=True),
    Family("table.int16.chained", "an int16 table linked behind a product", (ORK,), risky=True),
    Family("fused.table.int8", "a table in an int8 product's task", (ORK,), risky=True),
    # These have run, but have also failed in ways that nobody has explained.
    Family("elementwise.int16", "int16 add and mul", risky=True),
    Family("table.int16", "an int16 table in a chain without a product", risky=True),
    Family("table.int8", "an int8 table in a chain without a product", risky=True),
)

FAMILIES = {family.name: family for family in _ALL}
"""Safest first."""


class Form(NamedTuple):
    """The layouts of one kind of matmul task, and the largest tile that is reported to run."""

    family: str
    precision: Precision
    output: Precision
    input_layout: Layout
    output_layout: Layout
    rows: int
    depth: int
    columns: int
    depth_unit: int = 32
    row_unit: int = 1
    lone_row: bool = True  # whether one row needs no padding to `row_unit`
    int8_rows: bool = False  # whether A is int8, beside int4 weights

    @property
    def features(self) -> Precision:
        """The type in which a task reads A."""
        return Precision.INT8 if self.int8_rows and self.halves == 1 else self.precision

    @property
    def halves(self) -> int:
        """The task's rows for each row of A. The NPU takes an int8 row as two int4 rows."""
        return 2 if self.int8_rows and self.family != "cpu" else 1


_INT4, _INT8, _INT16, _INT32 = Precision.INT4, Precision.INT8, Precision.INT16, Precision.INT32
_FP16, _BF16, _FP32 = Precision.FLOAT16, Precision.BFLOAT16, Precision.FLOAT32
_ROWS, _TALL, _WIDE = Layout.ROWS, Layout.TALL, Layout.WIDE

# Tasks of 8192 columns are reported to break a later int8 task, so rknpu's stop at 4096.
FORMS = {
    "rknpu": (
        Form("matmul.float16", _FP16, _FP32, _TALL, _TALL, 384, 2048, 4096, row_unit=4),
        Form("matmul.float16.rows", _FP16, _FP32, _ROWS, _ROWS, 384, 2048, 4096),
        Form("matmul.int8", _INT8, _INT32, _ROWS, _WIDE, 128, 4096, 4096),
        Form("matmul.int8.rows", _INT8, _INT32, _ROWS, _ROWS, 128, 4096, 4096),
        Form("matmul.bfloat16", _BF16, _FP32, _TALL, _TALL, 256, 2048, 256, 32, 4, False),
        Form("matmul.int4", _INT4, _INT16, _WIDE, _WIDE, 128, SAFE_SLICE, 4096, depth_unit=128),
    ),
    "rocket": (
        Form("matmul.float16", _FP16, _FP32, _TALL, _TALL, 256, 2048, 256, 32, 4, False),
        Form("matmul.float16.rows", _FP16, _FP32, _ROWS, _ROWS, 256, 2048, 256, 32, 4, False),
        Form("matmul.int8", _INT8, _INT32, _TALL, _TALL, 256, 2048, 256, 32, 4, False),
        Form("matmul.int8.rows", _INT8, _INT32, _ROWS, _ROWS, 256, 2048, 256, 32, 4, False),
        Form("matmul.bfloat16", _BF16, _FP32, _TALL, _TALL, 256, 2048, 256, 32, 4, False),
        Form("matmul.int4", _INT4, _INT16, _TALL, _TALL, 256, SAFE_SLICE, 256, 32, 4, False),
    ),
    "cpu": (
        Form("cpu", _FP16, _FP32, _ROWS, _ROWS, 256, 4096, 1 << 18),
        Form("cpu", _INT8, _INT32, _ROWS, _ROWS, 256, 16384, 1 << 18),
        Form("cpu", _BF16, _FP32, _ROWS, _ROWS, 256, 4096, 1 << 18),
        Form("cpu", _INT4, _INT32, _ROWS, _ROWS, 256, 16384, 1 << 18),
    ),
}
"""By driver, each precision's best form first."""

# Panels of 256 rows have run up to K = 1888, so deeper slices take wide cubes.
CERTIFIED_FORMS = {
    "rknpu": (
        Form("matmul.int4.deep", _INT4, _INT16, _WIDE, _WIDE, 128, DEEPEST_SLICE, 4096, 128),
        Form(
            "matmul.int4.panels",
            _INT4,
            _INT16,
            Layout.PANELS,
            _WIDE,
            256,
            1792,
            4096,
            128,
            PANEL,
            False,
        ),
    ),
    "rocket": (
        Form(
            "matmul.int4.deep", _INT4, _INT16, _TALL, _TALL, 256, DEEPEST_SLICE, 256, 128, 4, False
        ),
    ),
    "cpu": (),
}
"""Further forms for a resident int4 weight, whose slices are certified. The deepest is first."""
