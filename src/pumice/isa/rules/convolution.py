"""Hazards of the convolution: buffer capacity, sizes that must agree, and reported failures."""

from typing import NamedTuple

from pumice.host.sizes import ceil_div
from pumice.host.types import ATOM, Precision
from pumice.isa.fields import Field
from pumice.isa.geometry import BANK_BYTES, BANKS, ENTRY_BYTES, Convolution
from pumice.isa.registers import CNA, CORE
from pumice.isa.rules.streaming import HANGING_DEPTHS, has_streamed
from pumice.isa.rules.table import Effect, Rules
from pumice.isa.task import Task

MOST_KERNELS = 8192

DATA_BANK, WEIGHT_BANK = CNA.CBUF_CON0.data_bank, CNA.CBUF_CON0.weight_bank
WIDTH, HEIGHT = CNA.DATA_SIZE0.datain_width, CNA.DATA_SIZE0.datain_height
DEPTH, KERNELS = CNA.DATA_SIZE1.datain_channel, CNA.WEIGHT_SIZE2.weight_kernels
ENTRIES, PRECISION = CNA.CBUF_CON1.data_entries, CNA.CONV_CON1.in_precision
STRIDES = (CNA.CONV_CON1.group_line_off, CNA.DMA_CON1.line_stride, CNA.DMA_CON2.surf_stride)
# allbilly/rk3588's gemm, which is reported to run, asks for 1024 grains at depths up to 32.
GRAINS_CARRY = Field(CNA.CONV_CON2.offset, 14, 1, f"{CNA.CONV_CON2.name}[14]")


class Subject(NamedTuple):
    task: Task
    conv: Convolution


rules = Rules[Subject]()


@rules.error(Effect.WRONG, HEIGHT, ENTRIES, DATA_BANK)
def data_capacity(s: Subject) -> bool:
    """The features don't fit their banks."""
    if s.conv.packed:  # nobody knows what room an image takes, but it is at least its own size
        return s.conv.features.nbytes > s.conv.data_banks * BANK_BYTES
    return s.conv.lines_used * s.task[ENTRIES] * ENTRY_BYTES > s.conv.data_banks * BANK_BYTES


@rules.error(Effect.HANG, WEIGHT_BANK)
def no_weight_bank(s: Subject) -> bool:
    """The weights have no bank."""
    return s.conv.weight_banks == 0


@rules.error(Effect.HANG_OR_WRONG, DEPTH, WEIGHT_BANK)
def weight_capacity(s: Subject) -> bool:
    """One group of kernels doesn't fit the weight banks."""
    return 0 < s.conv.weight_banks * BANK_BYTES < s.conv.group_bytes


def _hangs_streaming(conv: Convolution) -> bool:
    reported = conv.kernel_size in HANGING_DEPTHS and conv.kernels == 64
    return conv.streams and reported and conv.precision is Precision.FLOAT16


@rules.error(Effect.HANG, DEPTH, KERNELS, WEIGHT_BANK)
def streamed_depth(s: Subject) -> bool:
    """The weights outgrow their banks, in a shape that is reported to hang then."""
    return _hangs_streaming(s.conv)


@rules.warning(PRECISION, DEPTH, KERNELS, WEIGHT_BANK)
def unattested_stream(s: Subject) -> bool:
    """The weights outgrow their banks, at a depth where no source has streamed this type."""
    conv = s.conv
    known = has_streamed(conv.precision, conv.kernel_size) or _hangs_streaming(conv)
    return conv.streams and not known


def _fails_with_one_bank(conv: Convolution) -> bool:
    if not conv.is_product:
        return False
    if conv.precision is Precision.FLOAT16:
        narrow = conv.depth == 1024 and conv.rows >= 144 and conv.kernels <= 32
        return narrow or conv.depth == 384
    return conv.precision is Precision.INT8 and conv.depth == 1024


@rules.error(Effect.HANG_OR_WRONG, WEIGHT_BANK, PRECISION, DEPTH, HEIGHT, KERNELS)
def single_weight_bank_failure(s: Subject) -> bool:
    """This shape is reported to fail with one weight bank."""
    return s.conv.weight_banks == 1 and _fails_with_one_bank(s.conv)


@rules.warning(WEIGHT_BANK)
def single_weight_bank(s: Subject) -> bool:
    """Some shapes fail with one weight bank, for no known reason."""
    return s.conv.weight_banks == 1 and not _fails_with_one_bank(s.conv)


@rules.error(Effect.WRONG, DATA_BANK)
def bank_split(s: Subject) -> bool:
    """The features are given 12 banks or more."""
    return s.conv.data_banks >= BANKS


@rules.warning(DATA_BANK, WEIGHT_BANK)
def bank_total(s: Subject) -> bool:
    """The data and weight banks don't add up to 12.

    ork-driver's fp16 products at a depth of 128 run with sums from 13 to 20.
    """
    return s.conv.data_banks + s.conv.weight_banks != BANKS and not bank_split(s)


@rules.error(Effect.WRONG, CNA.CBUF_CON0.fc_data_bank)
def fc_data_bank(s: Subject) -> bool:
    """FC_DATA_BANK moves the features in a convolution too."""
    return s.task[CNA.CBUF_CON0.fc_data_bank] != 0


@rules.error(Effect.WRONG, ENTRIES, WIDTH, DEPTH)
def data_entries(s: Subject) -> bool:
    """DATA_ENTRIES is not the size of one line of features."""
    if s.conv.packed:  # it counts the pixels, and some programs round each line up to four
        return s.task[ENTRIES] < s.conv.width * s.conv.height
    packed = ceil_div(s.conv.width * s.conv.row_bytes, ENTRY_BYTES)
    padded = s.conv.width * ceil_div(s.conv.row_bytes, ENTRY_BYTES)
    return s.task[ENTRIES] not in (packed, padded)


@rules.error(Effect.WRONG, *STRIDES, WIDTH, HEIGHT)
def feature_strides(s: Subject) -> bool:
    """The strides suit another shape, so that the surfaces run backwards."""
    return s.conv.features.surfaces.step < 0


@rules.warning(*STRIDES, WIDTH, HEIGHT)
def overlapping_features(s: Subject) -> bool:
    """Features overlap, which is harmless unless the strides were meant for another shape."""
    return not feature_strides(s) and s.conv.features.overlaps_itself()


@rules.warning(PRECISION)
def int16_product(s: Subject) -> bool:
    """One source runs int16 products, but others report hangs and unwritten results."""
    return s.conv.precision is Precision.INT16


@rules.warning(CNA.CONV_CON2.feature_grains, HEIGHT, DEPTH)
def feature_grains(s: Subject) -> bool:
    """Fewer grains than lines + 1 fail at some depths above 3072."""
    return s.task[CNA.CONV_CON2.feature_grains] <= s.conv.height and s.conv.depth > 3072


@rules.warning(GRAINS_CARRY)
def grains_overflow(s: Subject) -> bool:
    """FEATURE_GRAINS overflows into the reserved bit above it."""
    return s.task[GRAINS_CARRY] != 0


@rules.error(Effect.HANG_OR_WRONG, WIDTH, DEPTH, *STRIDES)
def panel_depth(s: Subject) -> bool:
    """Panels fail past a depth of 2048 at width 8, and of 4096 at width 16."""
    conv, features = s.conv, s.conv.features
    is_panel = (
        features.rows.period == conv.width
        and features.surfaces.step == conv.width * ATOM
        and features.rows.pitch == conv.width * conv.row_bytes
    )
    return is_panel and conv.width in (8, 16) and conv.depth > 256 * conv.width


@rules.error(
    Effect.HANG_OR_WRONG, WIDTH, HEIGHT, DEPTH, CNA.DATA_SIZE1.datain_channel_real, KERNELS
)
def convolution_size(s: Subject) -> bool:
    """A size is zero, splits an atom, or is past 8192 kernels."""
    conv = s.conv
    depth_fits = conv.real_depth <= conv.depth and conv.row_bytes % ATOM == 0
    sizes = all(sweep.size and sweep.taps and sweep.stride for sweep in conv.sweeps)
    return not (sizes and depth_fits and 0 < conv.kernels <= MOST_KERNELS)


@rules.error(Effect.HANG_OR_WRONG)
def convolution_mismatch(s: Subject) -> list[Field]:
    """A field disagrees with the convolution's shape or precision."""
    conv, across = s.conv, s.conv.sweeps[1]
    implied = {
        CNA.CONV_CON1.proc_precision: conv.precision,
        CNA.DATA_SIZE2.dataout_width: across.outputs,
        CNA.DATA_SIZE3.dataout_atomics: conv.rows,
        CNA.WEIGHT_SIZE0.weight_bytes: conv.precision.nbytes(conv.kernel_size * conv.kernels),
        CNA.WEIGHT_SIZE1.weight_bytes_per_kernel: conv.row_bytes * conv.taps,
        CNA.FC_DATA_SIZE0.dma_height: conv.height,
        CNA.FC_DATA_SIZE1.dma_channel: conv.depth,
        CORE.MISC_CFG.proc_precision: conv.precision,
    }
    wrong = [field for field, value in implied.items() if s.task[field] != value]
    # A line may have spare pixels at its end, which aren't fetched, if no window reaches them.
    fetched = CNA.FC_DATA_SIZE0.dma_width
    if not conv.width + min(across.overhang, 0) <= s.task[fetched] <= conv.width:
        wrong.append(fetched)
    channels = CORE.DATAOUT_SIZE_1.dataout_channel
    whole_groups = conv.kernels + -conv.kernels % conv.group
    if not conv.kernels <= s.task[channels] + 1 <= whole_groups:
        wrong += [channels, KERNELS]
    return wrong


@rules.warning(DEPTH, CNA.DATA_SIZE1.datain_channel_real, KERNELS)
def partial_group(s: Subject) -> bool:
    """The depth or the kernels end in a partly filled group."""
    return s.conv.ragged


@rules.warning(CNA.CBUF_CON0.data_reuse, CNA.CBUF_CON0.weight_reuse)
def double_reuse(s: Subject) -> bool:
    """Both reuse bits are set."""
    return s.conv.reuses_features and s.conv.reuses_weights
