"""Hazards of convolutions that are more than a matrix product."""

from pumice.host.sizes import ceil_div
from pumice.host.types import Precision
from pumice.isa.fields import Field
from pumice.isa.geometry import BANK_BYTES, DEPTHWISE
from pumice.isa.registers import CNA, CORE, DPU, RDMA
from pumice.isa.rules.convolution import DEPTH, KERNELS, PRECISION, WEIGHT_BANK, Subject
from pumice.isa.rules.table import Effect, Rules
from pumice.isa.task import Enable
from pumice.isa.windows import SPREADS, Sweep

MOST_TAPS, MOST_STRIDE, MOST_DILATION = 7, 2, 2
"""The most that a source reports from a board, along one axis."""

MODE, STEPS = CNA.CONV_CON1, CNA.CONV_CON3
TAPS = (CNA.WEIGHT_SIZE2.weight_height, CNA.WEIGHT_SIZE2.weight_width)
STRIDES = (STEPS.conv_y_stride, STEPS.conv_x_stride)
DILATIONS = (STEPS.atrous_y_dilation, STEPS.atrous_x_dilation)
SPREAD = (STEPS.deconv_y_stride, STEPS.deconv_x_stride)
PADS, PAD_VALUE = (CNA.PAD_CON0.pad_top, CNA.PAD_CON0.pad_left), CNA.PAD_CON1.pad_value
OUTPUTS = tuple(CORE.DATAOUT_SIZE_0.fields.values())

rules = Rules[Subject]()


@rules.error(Effect.HANG_OR_WRONG)
def depthwise_mismatch(s: Subject) -> list[Field]:
    """The blocks disagree on whether the convolution is depthwise, or it has several kernels."""
    mode = DEPTHWISE * s.conv.depthwise
    implied = {MODE.conv_mode: mode, DPU.FEATURE_MODE_CFG.conv_mode: mode}
    implied[CORE.MISC_CFG.dw_en] = s.conv.depthwise
    if s.task.enable & Enable.RDMA:
        implied[RDMA.FEATURE_MODE_CFG.conv_mode] = mode
    if s.conv.depthwise:
        implied[KERNELS] = 1
    return [field for field, value in implied.items() if s.task[field] != value]


def has_run(sweep: Sweep) -> bool:
    """Whether a source reports a window like this one."""
    small = sweep.taps <= MOST_TAPS and sweep.stride <= MOST_STRIDE
    touches_input = max(sweep.pad, sweep.overhang + 1 - sweep.spread) < sweep.extent
    return small and sweep.dilation <= MOST_DILATION and touches_input


@rules.warning(*TAPS, *STRIDES, *DILATIONS, *PADS, *OUTPUTS)
def unattested_window(s: Subject) -> bool:
    """A kernel is past 7, a stride or a dilation is past 2, or a window holds only padding."""
    return not all(map(has_run, s.conv.sweeps))


@rules.warning(PAD_VALUE, *PADS)
def pad_bytes(s: Subject) -> bool:
    """The first two bytes of an int8 pad value differ, and some channels read the second."""
    first, second = s.task[PAD_VALUE].to_bytes(4, "little")[:2]
    is_padded = any(sweep.is_padded for sweep in s.conv.sweeps)
    return is_padded and s.conv.precision is Precision.INT8 and first != second


@rules.warning(DEPTH, *TAPS, WEIGHT_BANK)
def no_spare_weight_bank(s: Subject) -> bool:
    """An int8 window's weights stream through banks that hold only one group of kernels."""
    conv = s.conv
    full = conv.weight_banks == ceil_div(conv.group_bytes, BANK_BYTES)
    return full and conv.streams and conv.taps > 1 and conv.precision is Precision.INT8


@rules.error(Effect.WRONG, MODE.deconv, *SPREAD)
def transposed_stride(s: Subject) -> bool:
    """The transposed mode has a stride that is no power of two, which is ignored."""
    return any(sweep.spread not in SPREADS for sweep in s.conv.sweeps)


@rules.error(Effect.WRONG, MODE.deconv, *SPREAD, *PADS)
def transposed_padding(s: Subject) -> bool:
    """The transposed mode has a stride of 2 and a pad of 12 or more."""
    return any(sweep.spread == 2 and sweep.pad >= 12 for sweep in s.conv.sweeps)


@rules.error(Effect.UNKNOWN)
def unmodelled_window(s: Subject) -> list[Field]:
    """No working program is known for this kind of window, in this precision or mode."""
    task, conv = s.task, s.conv
    odd = []
    if not conv.is_product and conv.precision not in (Precision.INT8, Precision.FLOAT16):
        odd += [PRECISION, *TAPS, *STRIDES, *OUTPUTS]
    if task[MODE.deconv]:
        plain = all(sweep.stride == sweep.dilation == 1 for sweep in conv.sweeps)
        direct = not (conv.depthwise or conv.packed or task[PAD_VALUE])
        odd += [] if plain and direct and conv.precision is Precision.FLOAT16 else [MODE.deconv]
    if task[MODE.argb_in] or task[MODE.nonalign_dma]:
        known = conv.packed == conv.real_depth and not conv.depthwise
        if not (known and task[MODE.nonalign_dma] and task[MODE.group_line_off]):
            odd += [MODE.argb_in, MODE.nonalign_dma, MODE.group_line_off]
    return odd


_CONVERTERS = (CNA.CVT_CON1, CNA.CVT_CON2, CNA.CVT_CON3, CNA.CVT_CON4)


@rules.error(Effect.UNKNOWN)
def unmodelled_converter(s: Subject) -> list[Field]:
    """The input converter is on, other than to take 128 from a packed image of unsigned bytes."""
    task, conv, config = s.task, s.conv, CNA.CVT_CON0
    if task[config.cvt_bypass]:
        signed = conv.precision.is_float or conv.precision is Precision.INT16
        return [] if signed or task[config.data_sign] else [config.data_sign]
    if not conv.packed or conv.precision is not Precision.INT8:
        return [config.cvt_bypass]
    implied = {config.data_sign: 0, config.cvt_type: 0, CNA.CVT_CON5.per_channel_cvt_en: 0xFFFF}
    for i, register in enumerate(_CONVERTERS[: conv.packed]):
        implied[register.fields[f"cvt_scale{i}"]] = 1 << task[config.fields[f"cvt_truncate_{i}"]]
        implied[register.fields[f"cvt_offset{i}"]] = 0x10000 - 128
    return [field for field, value in implied.items() if task[field] != value]
