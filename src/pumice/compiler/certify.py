"""Checks packed int4 weights against the certificate of `graph/slices.py`."""

import numpy as np

from pumice.graph.slices import SAFE_SLICE, STREAMING_UNIT, wanted_slice, worst_share
from pumice.host.call import Call
from pumice.host.sizes import ceil_div
from pumice.host.types import Array, Precision


def _survey(data: Array, slice: int) -> tuple[Array, Array]:
    """For each slice and column of a block of tiles: whether it passes, and its weights' sum."""
    depth, columns = 32 * data.shape[1], len(data) * Precision.INT4.group
    positive, total = np.empty((2, ceil_div(depth, slice), columns), np.int16)
    sizes = {"depth": depth, "columns": columns, "slice": slice}
    weights = np.ascontiguousarray(data)
    Call("int4_totals", weights=weights, **sizes, positive=positive, total=total).run()
    return worst_share(positive, total) <= 1, total


def certified_totals(data: Array, slice: int) -> Array:
    """The sum of the weights in each slice of each column. Raises unless all of them pass."""
    passes, totals = _survey(data, slice)
    if not passes.all():
        raise ValueError(
            f"these 4-bit weights are too large for slices of {slice}, where some inputs would "
            "overflow the NPU's 16-bit sums: pack them again"
        )
    return totals


def deepest_slice(data: Array, depth: int) -> int:
    """The slice that K wants if the weights pass it, or else the deepest fast one that they do."""
    wanted = wanted_slice(depth)
    for slice in (wanted, *reversed(range(STREAMING_UNIT, wanted, STREAMING_UNIT))):
        if _survey(data, slice)[0].all():
            return slice
    return SAFE_SLICE
