"""How many 4-bit weights one task may sum.

The NPU adds int4 products in 16 bits, and saturates without a sign of it. So K is cut into slices,
whose sums the CPU adds. Deep slices are faster. A slice is certified if no input can saturate it,
which depends on the weights alone. The bound is from happyme531/rknpu2_matmul_open.
"""

import numpy as np

from pumice.host.sizes import ceil_div, round_up
from pumice.host.types import Array

SAFE_SLICE = 384
"""The deepest multiple of 128 that any weights pass."""

DEEPEST_SLICE = 2048

SLICE_UNIT = 128
STREAMING_UNIT = 512  # boards stream weights at its multiples, which lets tasks be wide


def wanted_slice(depth: int) -> int:
    """The depth of each slice but the last: as few slices as may be, and as shallow."""
    if depth <= DEEPEST_SLICE:
        return round_up(max(depth, 1), SLICE_UNIT)
    return round_up(ceil_div(depth, ceil_div(depth, DEEPEST_SLICE)), STREAMING_UNIT)


def covers(certified: int, slice: int, depth: int) -> bool:
    """Whether a certificate for one cut of K holds for another. A part of a good slice is good."""
    return slice <= SAFE_SLICE or depth <= certified or (certified > 0 and not certified % slice)


def worst_share(positive: Array, total: Array) -> Array:
    """The largest sum that inputs in [-8, 7] can give, as a share of what int16 holds.

    `positive` is the sum of a slice's positive weights, and `total` that of all of them.
    """
    above = positive.astype(np.float64)
    below = above - total
    share: Array = np.maximum((7 * above + 8 * below) / 32767, (8 * above + 7 * below) / 32768)
    return share


def headroom_used(codes: Array, slice: int) -> Array:
    """For each row of [N, K] codes, the `worst_share` of its worst slice."""
    used = np.zeros(len(codes))
    for start in range(0, codes.shape[1], slice):
        part = codes[:, start : start + slice]
        sums = (each.sum(axis=1, dtype=np.int32) for each in (np.maximum(part, 0), part))
        used = np.maximum(used, worst_share(*sums))
    return used


def certified(codes: Array, slice: int) -> Array:
    """For each row of [N, K] codes, whether no input can saturate its sums."""
    return headroom_used(codes, slice) <= 1
