"""The matmul task: a 1x1 convolution, with rows of A as pixels and columns of B as kernels."""

from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from pumice.host.sizes import ceil_div, round_up
from pumice.host.types import ATOM, Piece, Precision
from pumice.isa.fields import Block, Register
from pumice.isa.geometry import BANK_BYTES, BANKS, ENTRY_BYTES
from pumice.isa.registers import CNA, CORE, DPU, RDMA, REGISTERS
from pumice.isa.task import Enable, Task

BANK_ENTRIES = BANK_BYTES // ENTRY_BYTES
PANEL = 8


class Layout(Enum):
    """How a task sees a matrix. Both cubes are the same bytes: [atoms of a row][rows][16]."""

    ROWS = "rows"
    TALL = "tall cube"  # one pixel wide
    WIDE = "wide cube"  # one pixel high
    PANELS = "panels"  # a cube for each PANEL rows, one after another


class Matrix(NamedTuple):
    """A task's input or output in memory.

    `pitch` is given for a part of a larger matrix: the bytes from row to row, or in a cube from
    one atom of a row to its next.
    """

    precision: Precision
    rows: int
    columns: int
    layout: Layout
    pitch: int = 0

    @property
    def row_bytes(self) -> int:
        return self.precision.nbytes(self.columns)

    @property
    def nbytes(self) -> int:
        """The bytes of its elements."""
        return self.rows * self.row_bytes

    @property
    def stride(self) -> int:
        return self.pitch or (self.row_bytes if self.layout is Layout.ROWS else self.rows * ATOM)

    @property
    def size(self) -> tuple[int, int]:
        """Width and height in pixels."""
        if self.layout is Layout.PANELS:
            return PANEL, self.rows // PANEL
        return (self.rows, 1) if self.layout is Layout.WIDE else (1, self.rows)

    def piece(self, address: int, first_column: int = 0) -> Piece:
        """The same matrix as a CPU kernel sees it. Further rows continue in a matrix like it."""
        if self.layout is Layout.ROWS:
            return Piece(address, 1, self.stride, ATOM, first_column, self.columns)
        if self.layout is Layout.PANELS:
            strides = PANEL * self.row_bytes, PANEL * ATOM
            return Piece(address, PANEL, *strides, first_column, self.columns)
        return Piece(address, self.rows, self.nbytes, self.stride, first_column, self.columns)


def rows_that_fit(precision: Precision, depth: int) -> int:
    """The most rows that leave the weights enough of the convolution buffer.

    Weights get the banks for 32 kernels and one more in int8. One bank alone hangs some boards.
    """
    row_bytes = precision.nbytes(depth)
    kernels = max(32, precision.group)
    weight_banks = ceil_div(kernels * row_bytes, BANK_BYTES)
    weight_banks = max(2, weight_banks + (precision is Precision.INT8))
    return (BANKS - weight_banks) * BANK_ENTRIES // ceil_div(row_bytes, ENTRY_BYTES)


def configuration(block: type[Block]) -> list[Register]:
    """The registers of a block that describe a task, in address order."""
    skipped = ("S_STATUS", "S_POINTER", "OPERATION_ENABLE", "CLK_GATE", "MAC_GATING")
    return [r for r in REGISTERS.values() if r.block is block and not r.name.endswith(skipped)]


_COMMON = [*configuration(CNA), *configuration(CORE), *configuration(DPU)]
_VENDOR_PREAMBLE = [CNA.CBUF_CON0, CNA.DCOMP_REGNUM, CNA.DCOMP_CTRL, CNA.CONV_CON1]


def alternate_groups(task: Task, pointer: Register) -> None:
    """Lets the next task's registers load while this one runs."""
    task.set(pointer, pointer_pp_mode=1, executer_pp_en=1, pointer_pp_en=1)


def _blank(with_readers: bool) -> Task:
    """Every register is written: in rocket-userspace's order with readers, or else the vendor's.

    A register that is left out keeps the value of some earlier task, perhaps another process's.
    """
    blocks = Enable.CNA | Enable.CORE | Enable.DPU
    if not with_readers:
        return Task.blank(blocks, [*_VENDOR_PREAMBLE, DPU.S_POINTER, *_COMMON])
    registers = [DPU.S_POINTER, RDMA.S_POINTER, *_COMMON, *configuration(RDMA)]
    return Task.blank(blocks | Enable.RDMA, registers)


def _set_features(task: Task, a: Matrix) -> None:
    width, height = a.size
    entries = ceil_div(width * a.row_bytes, ENTRY_BYTES)
    banks = ceil_div(height * entries, BANK_ENTRIES)
    task.set(CNA.CBUF_CON0, data_bank=banks, weight_bank=BANKS - banks)
    task.set(CNA.CBUF_CON1, data_entries=entries)
    task.set(CNA.CONV_CON1, proc_precision=a.precision, in_precision=a.precision)
    task.set(CNA.CONV_CON2, feature_grains=height + 1)
    task.set(CNA.CONV_CON3, conv_x_stride=1, conv_y_stride=1)
    task.set(CNA.DATA_SIZE0, datain_width=width, datain_height=height)
    task.set(CNA.DATA_SIZE1, datain_channel_real=a.columns - 1, datain_channel=a.columns)
    task.set(CNA.DATA_SIZE2, dataout_width=width)
    task.set(CNA.DATA_SIZE3, dataout_atomics=a.rows)
    task.set(CNA.FC_DATA_SIZE0, dma_width=width, dma_height=height)
    task.set(CNA.FC_DATA_SIZE1, dma_channel=a.columns)
    task.set(CNA.DMA_CON0, weight_burst_len=15, data_burst_len=15)
    task.set(CNA.CVT_CON0, data_sign=1, cvt_type=1, cvt_bypass=1)
    for lane, register in enumerate((CNA.CVT_CON1, CNA.CVT_CON2, CNA.CVT_CON3, CNA.CVT_CON4)):
        task.set(register, **{f"cvt_scale{lane}": 1})

    # The surface stride is the gap left after one line, or after a group of four lines.
    atoms = a.stride // ATOM
    if a.layout is Layout.ROWS:
        ungrouped, line, gap = 1, atoms, 0
    elif a.layout is Layout.PANELS:
        ungrouped, line, gap = 1, PANEL * a.row_bytes // ATOM, 0
        # Panels have only run with no more grains than about two banks hold.
        grains = round_up(ceil_div(2 * BANK_ENTRIES, entries), 2)
        task.set(CNA.CONV_CON2, feature_grains=min(height + 1, grains))
    elif a.layout is Layout.WIDE and atoms != a.rows:
        ungrouped, line, gap = 1, atoms, atoms - width
    else:
        ungrouped, line, gap = 0, 4 * width, atoms - 4 * width
    task.set(CNA.CONV_CON1, group_line_off=ungrouped)
    task.set(CNA.DMA_CON1, line_stride=line)
    task.set(CNA.DMA_CON2, surf_stride=gap)


def _set_product(task: Task, a: Matrix, columns: int) -> None:
    width, height = a.size
    task.set(CNA.WEIGHT_SIZE0, weight_bytes=a.row_bytes * columns)
    task.set(CNA.WEIGHT_SIZE1, weight_bytes_per_kernel=a.row_bytes)
    task.set(CNA.WEIGHT_SIZE2, weight_width=1, weight_height=1, weight_kernels=columns)
    task.set(CORE.MISC_CFG, proc_precision=a.precision)
    task.set(CORE.DATAOUT_SIZE_0, dataout_height=height - 1, dataout_width=width - 1)
    task.set(CORE.DATAOUT_SIZE_1, dataout_channel=columns - 1)


def set_writer(task: Task, c: Matrix, source: Precision, atoms_per_pass: int) -> None:
    """An output stage that changes nothing but the type, and writes `c`."""
    width, height = c.size
    alternate_groups(task, DPU.S_POINTER)
    task.set(DPU.FEATURE_MODE_CFG, burst_len=15, output_mode=2)
    task.set(DPU.DATA_FORMAT, out_precision=c.precision, in_precision=source, proc_precision=source)
    task.set(DPU.DATA_CUBE_WIDTH, width=width - 1)
    task.set(DPU.DATA_CUBE_HEIGHT, height=height - 1)
    task.set(DPU.DATA_CUBE_CHANNEL, orig_channel=c.columns - 1, channel=c.columns - 1)
    task.set(DPU.WDMA_SIZE_0, channel_wdma=c.columns - 1)
    task.set(DPU.WDMA_SIZE_1, height_wdma=height - 1, width_wdma=width - 1)

    atoms = c.stride // ATOM
    surface, notch = (1, atoms - 1) if c.layout is Layout.ROWS else (atoms, 0)
    task.set(DPU.DST_SURF_STRIDE, dst_surf_stride=surface)
    task.set(DPU.DATA_CUBE_NOTCH_ADDR, notch_addr_0=notch, notch_addr_1=notch)
    task.set(DPU.SURFACE_ADD, surf_add=atoms_per_pass * surface)
    size = atoms_per_pass - 1
    task.set(DPU.BS_OW_CFG, size_e_0=size, size_e_1=size, size_e_2=size, od_bypass=1)

    task.set(DPU.BS_CFG, bs_relu_bypass=1, bs_mul_bypass=1, bs_alu_bypass=1, bs_bypass=1)
    task.set(DPU.BN_CFG, bn_relu_bypass=1, bn_mul_bypass=1, bn_alu_bypass=1, bn_bypass=1)
    task.set(DPU.EW_CFG, ew_relu_bypass=1, ew_op_cvt_bypass=1, ew_lut_bypass=1)
    task.set(DPU.EW_CFG, ew_op_bypass=1, ew_bypass=1)
    task.set(DPU.EW_CVT_SCALE_VALUE, ew_op_cvt_scale=1)
    task.set(DPU.OUT_CVT_SCALE, out_cvt_scale=1, fp32tofp16_en=c.precision is Precision.FLOAT16)


def set_idle_readers(task: Task, c: Matrix) -> None:
    """Readers that are started with the DPU but fetch nothing."""
    width, height = c.size
    alternate_groups(task, RDMA.S_POINTER)
    task.set(RDMA.DATA_CUBE_WIDTH, width=width - 1)
    task.set(RDMA.DATA_CUBE_HEIGHT, height=height - 1)
    task.set(RDMA.DATA_CUBE_CHANNEL, channel=c.columns - 1)
    task.set(RDMA.ERDMA_CFG, erdma_disable=1)
    task.set(RDMA.FEATURE_MODE_CFG, burst_len=15, mrdma_disable=1)
    task.set(RDMA.FEATURE_MODE_CFG, mrdma_fp16tofp32_en=c.precision is Precision.FLOAT16)
    task.set(RDMA.WEIGHT, e_weight=1, n_weight=1, b_weight=1, m_weight=1)


@lru_cache(maxsize=1024)
def _template(a: Matrix, c: Matrix, driver: str, with_readers: bool) -> Task:
    # Only rocket-userspace's programs, which start the readers, have read bf16 or written an fp16
    # cube.
    is_rockets = a.precision is Precision.BFLOAT16 or c.precision is Precision.FLOAT16
    task = _blank(with_readers or is_rockets or driver == "rocket")
    _set_features(task, a)
    _set_product(task, a, c.columns)
    set_writer(task, c, a.precision, c.precision.nbytes(a.precision.group) // ATOM)
    # Integer tasks have two working forms. Only the vendor's is known to chain, and only the
    # other has run under rocket.
    vendor_form = driver == "rknpu"
    task.set(CORE.MISC_CFG, qd_en=vendor_form or a.precision.is_float)
    # An int16 result is reported to run only with the weight zero point's stage skipped.
    has_zero_point = a.precision is Precision.INT8 and c.precision is not Precision.INT16
    task.set(DPU.BS_OW_CFG, od_bypass=not (vendor_form and has_zero_point))
    if Enable.RDMA in task.enable:
        set_idle_readers(task, c)
    return task


def convolution(a: Matrix, c: Matrix, driver: str, *, with_readers: bool = False) -> Task:
    """A product with no addresses yet. `with_readers` lets its output stage fetch operands."""
    return _template(a, c, driver, with_readers).copy()


def matmul_task(
    a: Matrix,
    c: Matrix,
    driver: str,
    *,
    features: int,
    weights: int,
    output: int,
    with_readers: bool = False,
) -> Task:
    """C = A @ B, given the three device addresses. B is packed for A's columns and C's."""
    task = convolution(a, c, driver, with_readers=with_readers)
    task.set(CNA.FEATURE_DATA_ADDR, feature_base_addr=features)
    task.set(CNA.DCOMP_ADDR0, decompress_addr0=weights)
    task.set(DPU.DST_BASE_ADDR, dst_base_addr=output)
    return task
