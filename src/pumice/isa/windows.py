"""How a window moves over an image, in a convolution or in the pooling unit (the PPU)."""

from enum import IntEnum
from typing import NamedTuple

from pumice.host.types import ATOM, Precision
from pumice.isa.layout import Axis, Layout, atoms
from pumice.isa.registers import CNA, CORE, PPU, PPU_RDMA
from pumice.isa.task import Task

SPREADS = (1, 2, 4, 8)
"""The strides of the transposed mode. A board takes any other for 1."""


class Sweep(NamedTuple):
    """A window's path along one axis. Tap t of output o reads `o * stride - pad + t * dilation`.

    In the transposed mode the input's pixels lie `spread` apart, with zeros between them.
    """

    size: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0
    spread: int = 1

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the last window passes the input's end. No register of the CNA holds this pad."""
        reach = (self.outputs - 1) * self.stride - self.pad + self.extent
        return reach - (self.size - 1) * self.spread - 1

    @property
    def is_padded(self) -> bool:
        return self.pad > 0 or self.overhang > 0

    @property
    def is_plain(self) -> bool:
        """Whether each output reads the input at its own place, and nothing else."""
        return self == Sweep(self.size, self.size, dilation=self.dilation)


def convolution_sweeps(task: Task) -> tuple[Sweep, Sweep]:
    """Down and across."""
    steps, kernel, out = CNA.CONV_CON3, CNA.WEIGHT_SIZE2, CORE.DATAOUT_SIZE_0
    transposed = task[CNA.CONV_CON1.deconv]
    down = Sweep(
        task[CNA.DATA_SIZE0.datain_height],
        task[out.dataout_height] + 1,
        task[kernel.weight_height],
        task[steps.conv_y_stride],
        task[steps.atrous_y_dilation] + 1,
        task[CNA.PAD_CON0.pad_top],
        task[steps.deconv_y_stride] * transposed + 1,
    )
    across = Sweep(
        task[CNA.DATA_SIZE0.datain_width],
        task[out.dataout_width] + 1,
        task[kernel.weight_width],
        task[steps.conv_x_stride],
        task[steps.atrous_x_dilation] + 1,
        task[CNA.PAD_CON0.pad_left],
        task[steps.deconv_x_stride] * transposed + 1,
    )
    return down, across


class Method(IntEnum):
    """The values of POOLING_METHOD."""

    AVERAGE = 0
    MAX = 1
    MIN = 2


class Pooling:
    """A task of the PPU, which reduces each window of each channel."""

    def __init__(self, task: Task) -> None:
        kernel, pads = PPU.POOLING_KERNEL_CFG, PPU.POOLING_PADDING_CFG
        self.task = task
        self.precision = Precision(task[PPU.DATA_FORMAT.proc_precision])
        self.method = task[PPU.OPERATION_MODE_CFG.pooling_method]
        self.channels = task[PPU.DATA_CUBE_IN_CHANNEL.cube_in_channel] + 1
        self.down = down = Sweep(
            task[PPU.DATA_CUBE_IN_HEIGHT.cube_in_height] + 1,
            task[PPU.DATA_CUBE_OUT_HEIGHT.cube_out_height] + 1,
            task[kernel.kernel_height] + 1,
            task[kernel.kernel_stride_height] + 1,
            pad=task[pads.pad_top],
        )
        self.across = across = Sweep(
            task[PPU.DATA_CUBE_IN_WIDTH.cube_in_width] + 1,
            task[PPU.DATA_CUBE_OUT_WIDTH.cube_out_width] + 1,
            task[kernel.kernel_width] + 1,
            task[kernel.kernel_stride_width] + 1,
            pad=task[pads.pad_left],
        )
        count = atoms(self.precision, self.channels)
        line = ATOM * task[PPU_RDMA.SRC_LINE_STRIDE.src_line_stride]
        self.source = Layout(
            PPU_RDMA.SRC_BASE_ADDR.src_base_addr,
            self.precision,
            Axis(down.size * across.size, across.size, ATOM, line),
            Axis.even(count, ATOM * task[PPU_RDMA.SRC_SURF_STRIDE.src_surf_stride]),
        )
        self.output = Layout(
            PPU.DST_BASE_ADDR.dst_base_addr,
            self.precision,
            Axis.even(down.outputs * across.outputs, ATOM),
            Axis.even(count, ATOM * task[PPU.DST_SURF_STRIDE.dst_surf_stride]),
        )
