"""What a task's fields mean: its shapes, its live stages, and the memory that it touches.

A `View` holds everything but the addresses, so the many tasks of a model share a few of them.
Any register values give a view; whether they make sense is the verifier's question.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pumice.host.sizes import ceil_div, round_up
from pumice.host.types import ATOM, Array, Precision
from pumice.isa.layout import Axis, Layout, Range, atoms
from pumice.isa.registers import CNA, DPU, PPU, PPU_RDMA, RDMA
from pumice.isa.stages import BN, BS, FETCH_RECORDS, RECORD_BYTES, ElementWise, Stage
from pumice.isa.task import Enable, Task
from pumice.isa.windows import Pooling, Sweep, convolution_sweeps

BANKS = 12
BANK_BYTES = 32768
ENTRY_BYTES = 64
"""The convolution buffer (CBUF) is divided into banks, and filled in entries."""

BOTH_READERS = 5
"""COMB_USE when MRDMA fetches the even surfaces of a fused operand and ERDMA the odd ones."""

DEPTHWISE = 3
"""CONV_MODE when each channel has a kernel of its own."""

ADDRESSES = (
    CNA.FEATURE_DATA_ADDR.feature_base_addr,
    CNA.DCOMP_ADDR0.decompress_addr0,
    DPU.DST_BASE_ADDR.dst_base_addr,
    RDMA.SRC_BASE_ADDR.src_base_addr,
    RDMA.BS_BASE_ADDR.bs_base_addr,
    RDMA.BN_BASE_ADDR.bn_base_addr,
    RDMA.EW_BASE_ADDR.ew_base_addr,
    PPU.DST_BASE_ADDR.dst_base_addr,
    PPU_RDMA.SRC_BASE_ADDR.src_base_addr,
)
"""Every field that holds an IOVA, the PC's link aside. Each fills its register."""

_WRITER_SIZE = (DPU.WDMA_SIZE_1.width_wdma, DPU.WDMA_SIZE_1.height_wdma)
_ADDRESS_OFFSETS = tuple(field.offset for field in ADDRESSES)


class Convolution:
    """The product [rows, taps * depth] @ [taps * depth, kernels], with a row for each window.

    In a depthwise one, each of the `kernels` meets only its own channel.
    """

    def __init__(self, task: Task) -> None:
        self.precision = Precision(task[CNA.CONV_CON1.in_precision])
        self.depthwise = task[CNA.CONV_CON1.conv_mode] == DEPTHWISE
        self.sweeps = down, across = convolution_sweeps(task)
        self.height, self.width = down.size, across.size
        self.rows = down.outputs * across.outputs
        self.taps = down.taps * across.taps
        self.depth = task[CNA.DATA_SIZE1.datain_channel]
        self.real_depth = task[CNA.DATA_SIZE1.datain_channel_real] + 1
        if self.real_depth <= 64 < self.depth:  # the vendor writes this count modulo 64
            self.real_depth += (self.depth - self.real_depth) // 64 * 64
        self.depth_step = 16 if self.precision is Precision.TF32 else 32
        # An image of up to four channels may be read as it lies, pixel after pixel.
        self.packed = max(task[CNA.CONV_CON1.argb_in] - 7, 0)
        self.kernels = self.depth if self.depthwise else task[CNA.WEIGHT_SIZE2.weight_kernels]
        self.group = self.precision.group * (2 if self.depthwise else 1)
        self.row_bytes = self.precision.nbytes(self.depth)
        self.kernel_size = self.taps * (1 if self.depthwise else self.depth)
        self.group_bytes = self.precision.nbytes(self.kernel_size * self.group)
        self.data_banks = task[CNA.CBUF_CON0.data_bank]
        self.weight_banks = task[CNA.CBUF_CON0.weight_bank]
        self.reuses_features = bool(task[CNA.CBUF_CON0.data_reuse])
        self.reuses_weights = bool(task[CNA.CBUF_CON0.weight_reuse])
        self.features = self._features(task)
        stream = Axis.even(atoms(self.precision, self.kernel_size * self.kernels), ATOM)
        address = CNA.DCOMP_ADDR0.decompress_addr0
        self.weights = Layout(address, self.precision, Axis.even(1, 0), stream)

    def _features(self, task: Task) -> Layout:
        address, line = CNA.FEATURE_DATA_ADDR.feature_base_addr, task[CNA.DMA_CON1.line_stride]
        if self.packed:
            size = atoms(self.precision, ((self.height - 1) * line + self.width) * self.packed)
            return Layout(address, self.precision, Axis.even(1, 0), Axis.even(size, ATOM))
        # The reader takes one line or four at a time, and SURF_STRIDE is the gap left after them.
        period = max(self.width, 1) * (1 if task[CNA.CONV_CON1.group_line_off] else 4)
        rows = Axis(self.width * self.height, period, ATOM, ATOM * line)
        pitch = ATOM * (task.signed(CNA.DMA_CON2.surf_stride) + period)
        surfaces = Axis.even(atoms(self.precision, self.depth), pitch)
        return Layout(address, self.precision, rows, surfaces)

    @property
    def is_product(self) -> bool:
        """Whether it is a matrix product of the features as they lie."""
        return all(sweep.is_plain for sweep in self.sweeps) and not (self.depthwise or self.packed)

    @property
    def is_image(self) -> bool:
        """Whether it has a window, or pixels in two directions that aren't a matrix's panels."""
        is_grid = min(self.width, self.height) > 1 and self.features.rows.period > self.width
        return is_grid or not self.is_product

    @property
    def lines_used(self) -> int:
        """The lines up to the last that holds a row of its own.

        ork-driver's int4 product has a row in every fourth line only. The three lines after it are
        the same bytes again, each one atom further on.
        """
        rows, surfaces = self.features.rows, self.features.surfaces
        is_spaced = self.width == 1 and rows.period == 4 and surfaces.step == ATOM
        return self.height - (self.height - 1) % 4 if is_spaced else self.height

    @property
    def streams(self) -> bool:
        """Whether the weights outgrow their banks, so that later ones replace earlier ones."""
        return self.weights.nbytes > self.weight_banks * BANK_BYTES

    @property
    def ragged(self) -> bool:
        """Whether the last block of depth or group of kernels is partly filled."""
        partial = self.depth % self.depth_step or self.kernels % self.group
        return bool(partial) or self.real_depth != self.depth


class View:
    """A task without its addresses. Equal tasks share one view, so it hashes by identity."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.conv = Convolution(task) if task.enable & Enable.CNA else None
        self.pool = Pooling(task) if task.enable & Enable.PPU else None
        self.has_readers = bool(task.enable & Enable.RDMA)
        self.flying = bool(task[DPU.FEATURE_MODE_CFG.flying_mode])
        self.in_precision = Precision(task[DPU.DATA_FORMAT.in_precision])
        self.precision = Precision(task[DPU.DATA_FORMAT.proc_precision])
        self.out_precision = Precision(task[DPU.DATA_FORMAT.out_precision])
        self.width = task[DPU.DATA_CUBE_WIDTH.width] + 1
        self.height = task[DPU.DATA_CUBE_HEIGHT.height] + 1
        self.rows = self.width * self.height
        self.channels = task[DPU.DATA_CUBE_CHANNEL.channel] + 1
        self.bs, self.bn, self.ew = Stage(task, BS), Stage(task, BN), ElementWise(task)

        # The DPU works in passes: a group of kernels, or one atom from memory.
        per_atom = 8 * ATOM // self.in_precision.bits
        self.pass_channels = self.conv.group if self.conv else per_atom
        self.pass_atoms = self.out_precision.nbytes(self.pass_channels) // ATOM

        # The writer counts pixels by its own size, which is the DPU's in all but one known form.
        self.writes_by_pixel = (
            bool(self.conv) and self.rows > 1 and not any(task[f] for f in _WRITER_SIZE)
        )
        self.output = self.pool.output if self.pool else self._output()
        self.source = self.pool.source if self.pool else self._source() if self.flying else None
        self.operand = self._operand() if self.ew.from_memory else ()
        self.has_records = self.has_readers and task[BS.data_use] == FETCH_RECORDS
        self.bs_addends, self.bn_addends = self._addends(self.bs), self._addends(self.bn)
        offsets = task[DPU.BS_OW_CFG.ow_src] and not task[DPU.BS_OW_CFG.od_bypass]
        self.zero_points = self._recorded(2) if offsets else None
        self.multipliers = self._recorded(3) if self.bs.multiplies_from_memory else None
        reads = [self.source, *self.operand, self.bs_addends, self.bn_addends]
        reads += [self.zero_points, self.multipliers]
        if self.conv and not self.conv.reuses_features:
            reads.append(self.conv.features)
        if self.conv and not self.conv.reuses_weights:
            reads.append(self.conv.weights)
        self.reads = [layout for layout in reads if layout]

    def _pixels(self, notch: int) -> Axis:
        return Axis(self.rows, self.width, ATOM, ATOM * (self.width + notch))

    def _output(self) -> Layout:
        task = self.task
        group = task[DPU.BS_OW_CFG.size_e_0] + 1
        count = atoms(self.out_precision, self.channels)
        if self.channels <= self.pass_channels:
            count = min(count, group)  # a pass writes no more than SIZE_E + 1 atoms
        stride = ATOM * task[DPU.DST_SURF_STRIDE.dst_surf_stride]
        advance = ATOM * task[DPU.SURFACE_ADD.surf_add]  # each time that the writer's cube is full
        if self.writes_by_pixel:
            rows, advance = Axis.even(self.rows, advance), self.rows * advance
        else:
            rows = self._pixels(task[DPU.DATA_CUBE_NOTCH_ADDR.notch_addr_0])
        surfaces = Axis(count, group, stride, advance)
        return Layout(DPU.DST_BASE_ADDR.dst_base_addr, self.out_precision, rows, surfaces)

    def _main_reader(self, precision: Precision, count: int) -> Layout:
        pitch = ATOM * (self.rows + self.task.signed(RDMA.SURF_NOTCH.surf_notch_addr))
        rows = self._pixels(self.task[RDMA.SRC_DMA_CFG.line_notch_addr])
        return Layout(RDMA.SRC_BASE_ADDR.src_base_addr, precision, rows, Axis.even(count, pitch))

    def _operand_reader(self, precision: Precision, count: int) -> Layout:
        task = self.task
        address = RDMA.EW_BASE_ADDR.ew_base_addr
        if task[RDMA.ERDMA_CFG.erdma_data_mode] == 0:  # one value for each channel
            return Layout(address, precision, Axis.even(self.rows, 0), Axis.even(count, ATOM))
        stride = task[RDMA.EW_SURF_STRIDE.ew_surf_stride]
        pitch = ATOM * (stride + task.signed(RDMA.EW_SURF_NOTCH.ew_surf_notch))
        rows = self._pixels(task[RDMA.DATA_CUBE_HEIGHT.ew_line_notch_addr])
        return Layout(address, precision, rows, Axis.even(count, pitch))

    def _source(self) -> Layout:
        return self._main_reader(self.in_precision, atoms(self.in_precision, self.channels))

    def _operand(self) -> tuple[Layout, ...]:
        """The element-wise operand. Surfaces come from these layouts in turn."""
        precision = self.ew.operand_precision(self.precision.is_float)
        count = atoms(precision, self.channels)
        if self.task[RDMA.FEATURE_MODE_CFG.comb_use] != BOTH_READERS:
            return (self._operand_reader(precision, count),)
        even = self._main_reader(precision, (count + 1) // 2)
        return (even, self._operand_reader(precision, count // 2)) if count > 1 else (even,)

    def _addends(self, stage: Stage) -> Layout | None:
        if not stage.adds_from_memory:
            return None
        precision = Precision.FLOAT32 if self.precision.is_float else Precision.INT32
        surfaces = Axis.even(atoms(precision, self.channels), ATOM)
        if stage is self.bs and self.has_records:
            surfaces = surfaces._replace(period=2, pitch=RECORD_BYTES)
        return Layout(stage.fields.address, precision, Axis.even(self.rows, 0), surfaces)

    def _recorded(self, atom: int) -> Layout:
        """The int16 values in one atom of each record."""
        surfaces = Axis.even(atoms(Precision.INT16, self.channels), RECORD_BYTES)
        return Layout(BS.address, Precision.INT16, Axis.even(self.rows, 0), surfaces, atom * ATOM)


@lru_cache(maxsize=4096)
def _shared_view(
    enable: Enable, order: tuple[int, ...], offsets: tuple[int, ...], words: tuple[int, ...]
) -> View:
    return View(Task(enable, order, dict(zip(offsets, words, strict=True))))


def view(task: Task) -> View:
    values = task.values.copy()
    for offset in _ADDRESS_OFFSETS:
        values.pop(offset, None)
    return _shared_view(task.enable, task.order, tuple(values), tuple(values.values()))


class Footprint(NamedTuple):
    """The memory that a task touches. A range runs from a first byte to a last, gaps included."""

    reads: tuple[Range, ...]
    writes: tuple[Range, ...]
    output: Layout

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.output.precision.dtype

    def elements(self) -> Array:
        """The IOVA of each element written, as int64 [row, channel]."""
        base = self.writes[0].iova - self.output.low
        within_atom = np.arange(0, ATOM, self.dtype.itemsize)
        addresses: Array = np.add.outer(self.output.offsets() + base, within_atom)
        return addresses.reshape(self.output.rows.length, -1)


def footprint(task: Task) -> Footprint:
    """A reused operand is not read."""
    seen = view(task)
    reads = tuple(layout.span(task) for layout in seen.reads)
    return Footprint(reads, (seen.output.span(task),), seen.output)


class Workload(NamedTuple):
    """What a task computes and moves. Input bytes include the DPU's operands."""

    precision: Precision
    macs: int
    input_bytes: int
    weight_bytes: int
    output_bytes: int
    output_pitch: int = 0  # from row to row, where a product writes several plain rows
    cycles: int = 0  # of the MAC array, for a task on an image
    outputs: int = 0  # the values that such a task writes
    looks_up: bool = False  # whether they pass through the lookup table


def image_workload(
    precision: Precision,
    out: Precision,
    sweeps: tuple[Sweep, Sweep],
    channels: int,
    kernels: int,
    depthwise: bool,
    has_operand: bool = False,
) -> Workload:
    """Cycles are as the vendor's profiler counts them: pixels in sixteens, channels in blocks."""
    down, across = sweeps
    pixels, taps = down.outputs * across.outputs, down.taps * across.taps
    weights = taps * kernels * (1 if depthwise else channels)
    passes = ceil_div(kernels, precision.group * (2 if depthwise else 1))
    cycles = round_up(pixels, 16) * taps * passes * (1 if depthwise else ceil_div(channels, 32))
    read = down.size * across.size * channels + has_operand * pixels * kernels
    moved = precision.nbytes(read), precision.nbytes(weights), out.nbytes(pixels * kernels)
    return Workload(precision, pixels * weights, *moved, 0, cycles, pixels * kernels)


@lru_cache(maxsize=4096)
def _workload(seen: View) -> Workload:
    conv, pool = seen.conv, seen.pool
    if pool:  # which takes as long as a depthwise convolution
        shape = (pool.down, pool.across), pool.channels, pool.channels, True
        return image_workload(pool.precision, pool.precision, *shape)._replace(macs=0)
    if conv and conv.is_image:
        sizes = conv.depth, conv.kernels, conv.depthwise, bool(seen.operand)
        work = image_workload(conv.precision, seen.out_precision, conv.sweeps, *sizes)
        return work._replace(looks_up=seen.ew.looks_up)
    # A per-channel vector is fetched once, though every row uses it.
    read = sum(min(layout.nbytes, layout.size) for layout in seen.reads)
    if not conv:
        return Workload(seen.in_precision, 0, read, 0, seen.output.nbytes)
    weights = 0 if conv.reuses_weights else conv.weights.nbytes
    macs = conv.rows * conv.kernel_size * conv.kernels
    notch = seen.task[DPU.DATA_CUBE_NOTCH_ADDR.notch_addr_0]
    pitch = ATOM * (notch + 1) if notch and seen.width == 1 and seen.rows > 1 else 0
    return Workload(conv.precision, macs, read - weights, weights, seen.output.nbytes, pitch)


def workload(task: Task) -> Workload:
    """A reused operand counts no bytes."""
    return _workload(view(task))
