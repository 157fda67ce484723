"""Rounds one matmul's weights to 4 bits, given the inputs that it had in calibration."""

import numpy as np

from pumice.graph.formats import FORMATS, Format
from pumice.graph.slices import headroom_used, wanted_slice
from pumice.host.types import Array, Floats
from pumice.quantize import gptq
from pumice.quantize.balance import scales_for
from pumice.quantize.choice import NARROW
from pumice.quantize.products import Multiply
from pumice.runtime.packs.balanced import Balance, balanced

# A few thousand tokens show many correlations that other text lacks. So each input's own energy is
# raised by this share before the rotation, and all of them by this share of the median after it.
_SHRINKAGE, _DAMPING = 0.4, 0.2
# GPTQ makes codes a little larger than plain rounding does, so the certificate needs some room.
_SPARE_HEADROOM = 1.015
_BLOCK_ROWS = 2048
_PANEL = 1024


def round_narrow(
    weights: Floats, x: Floats, outliers: Array, multiply: Multiply
) -> tuple[Array, Floats, Balance]:
    """The codes, scales and balance of [N, K] weights. It overwrites the inputs `x`."""
    format = FORMATS[NARROW]
    x[:, outliers] = 0
    # Each token counts alike, since one with large activations is as large in the results.
    x /= np.maximum(np.abs(x).max(axis=1, keepdims=True), np.finfo(np.float32).tiny)
    x /= np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1)
    # The weights have fewer bits than the inputs, so they take on less than they do at 8 bits.
    input_scales = scales_for(np.linalg.norm(x, axis=0), outliers, power=0.25, least_ratio=0.25)
    x *= input_scales.astype(np.float32)
    feedback = gptq.feedback_of(_moments(x, format, multiply), _DAMPING)
    blocks = [
        _round_block(format.rotate(balanced(block, input_scales)[0]), format, feedback, multiply)
        for block in np.array_split(weights, -(-len(weights) // _BLOCK_ROWS))
    ]
    codes, scales = map(np.concatenate, zip(*blocks, strict=True))
    return codes, scales, Balance(input_scales, weights[:, outliers])


def _moments(x: Floats, format: Format, multiply: Multiply) -> Floats:
    """X^T X of the rotated inputs. It is symmetric, so half of it is computed."""
    energy, x = np.einsum("tk,tk->k", x, x), format.rotate(x)
    depth, unit = x.shape[1], format.rotation
    moments = np.empty((depth, depth), np.float32)
    for start in range(0, depth, _PANEL):
        panel = slice(start, start + _PANEL)
        for row in range(start, depth, _PANEL):
            rows = slice(row, row + _PANEL)
            moments[rows, panel] = block = multiply(x[:, rows].T, x[:, panel])
            moments[panel, rows] = block.T
    rotation = format.rotate(np.eye(unit, dtype=np.float32))
    energy = np.pad(energy * _SHRINKAGE, (0, depth - len(energy)))
    for start in range(0, depth, unit):
        run = slice(start, start + unit)
        moments[run, run] += rotation * energy[run] @ rotation
    return moments


def _round_block(
    rotated: Floats, format: Format, feedback: gptq.Feedback, multiply: Multiply
) -> tuple[Array, Floats]:
    """A row whose sums could overflow the NPU's int16 gets a wider step, and is rounded again."""
    depth, scales = wanted_slice(rotated.shape[1]), format.scales(rotated)
    codes, rows = format.round(rotated, scales), np.arange(len(rotated))
    used = headroom_used(codes, depth)
    while len(rows):
        scales[rows] *= np.maximum(used * _SPARE_HEADROOM, 1)
        codes[rows] = gptq.rounded(rotated[rows] / scales[rows, None], feedback, -8, 7, multiply)
        used = headroom_used(codes[rows], depth)
        rows, used = rows[used > 1], used[used > 1]
    return codes, scales
