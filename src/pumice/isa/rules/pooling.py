"""Hazards of the pooling unit."""

from pumice.host.types import Precision
from pumice.isa.fields import Field
from pumice.isa.registers import PPU, PPU_RDMA
from pumice.isa.rules.table import Effect, Rules
from pumice.isa.windows import Method, Pooling

KERNEL, PADS = PPU.POOLING_KERNEL_CFG, PPU.POOLING_PADDING_CFG
PRECISION, STORAGE = PPU.DATA_FORMAT.proc_precision, PPU_RDMA.DATA_FORMAT.in_precision
RECIPROCALS = (
    PPU.RECIP_KERNEL_HEIGHT.recip_kernel_height,
    PPU.RECIP_KERNEL_WIDTH.recip_kernel_width,
)
_OUTPUTS = (PPU.DATA_CUBE_OUT_HEIGHT.cube_out_height, PPU.DATA_CUBE_OUT_WIDTH.cube_out_width)
_CHANNELS = PPU.DATA_CUBE_IN_CHANNEL.cube_in_channel
_EQUAL = (
    (PPU.DATA_CUBE_IN_WIDTH.cube_in_width, PPU_RDMA.CUBE_IN_WIDTH.cube_in_width),
    (PPU.DATA_CUBE_IN_HEIGHT.cube_in_height, PPU_RDMA.CUBE_IN_HEIGHT.cube_in_height),
    (_CHANNELS, PPU_RDMA.CUBE_IN_CHANNEL.cube_in_channel),
    (_CHANNELS, PPU.DATA_CUBE_OUT_CHANNEL.cube_out_channel),
)
_STORAGES = {Precision.INT8: (1, 2), Precision.FLOAT16: (2,)}
_FP16_INFINITY = 0x7C00

rules = Rules[Pooling]()


@rules.error(Effect.WRONG, PRECISION, STORAGE)
def pool_format(p: Pooling) -> bool:
    """The data is neither int8 nor fp16, or the reader takes it at another width."""
    return p.task[STORAGE] not in _STORAGES.get(p.precision, ())


@rules.error(Effect.HANG_OR_WRONG)
def pool_size(p: Pooling) -> list[Field]:
    """The sizes of the PPU's input, its reader and its output don't agree with the window."""
    wrong = [field for pair in _EQUAL if p.task[pair[0]] != p.task[pair[1]] for field in pair]
    far_pads = (PADS.pad_bottom, PADS.pad_right)
    for sweep, outputs, pad in zip((p.down, p.across), _OUTPUTS, far_pads, strict=True):
        if not 0 <= p.task[pad] - sweep.overhang < sweep.stride:
            wrong += [outputs, pad]
    return wrong


@rules.error(Effect.WRONG, *RECIPROCALS, KERNEL.kernel_height, KERNEL.kernel_width)
def pool_reciprocal(p: Pooling) -> bool:
    """An average's reciprocal is not 65536 over an int8 window's size, or overflows fp16."""
    if p.method != Method.AVERAGE:
        return False
    given = [p.task[field] for field in RECIPROCALS]
    if p.precision.is_float:
        return max(given) >= _FP16_INFINITY or min(p.down.taps, p.across.taps) == 1
    return given != [65536 // p.down.taps, 65536 // p.across.taps]


@rules.error(Effect.WRONG, *KERNEL.fields.values(), *PADS.fields.values())
def pool_padding(p: Pooling) -> bool:
    """A window of 16 has a pad of 7, which is reported to fail."""
    axes = ((p.down, PADS.pad_bottom), (p.across, PADS.pad_right))
    return any(sweep.taps == 16 and 7 in (sweep.pad, p.task[far]) for sweep, far in axes)


@rules.error(Effect.WRONG, PPU.DST_SURF_STRIDE.dst_surf_stride, PPU.DATA_FORMAT.index_add)
def pool_stride(p: Pooling) -> bool:
    """The output's surfaces overlap, or INDEX_ADD doesn't repeat their stride."""
    stride = p.task[PPU.DST_SURF_STRIDE.dst_surf_stride]
    return p.output.overlaps_itself() or p.task[PPU.DATA_FORMAT.index_add] != stride
