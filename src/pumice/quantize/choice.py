"""Chooses which matrices of a 4-bit model stay at 8 bits."""

import math
from collections.abc import Mapping

from pumice.nn.decoder import HEAD
from pumice.nn.loader import Listing

NARROW, WIDE = "w4a8", "w8a8"

_LARGE_MODEL = 10**9
_SAMPLING_BYTES = 768 << 20


def layer_weights(tensors: Listing) -> int:
    """How many weights the matrices have, without the head."""
    return sum(math.prod(shape) for name, shape in tensors.matrices.items() if name != HEAD)


def default_share(tensors: Listing) -> float:
    """Small models lose more by rounding. docs/quantization.md has the measurements."""
    return 0.25 if layer_weights(tensors) < _LARGE_MODEL else 0.15


def sampling_share(tensors: Listing) -> float:
    """The model that writes the samples has 8 bits, as far as a few more bytes allow."""
    return min(2 * _SAMPLING_BYTES / layer_weights(tensors), 1)


def probe_tokens(tensors: Listing) -> int:
    """Each matmul gets a copy of the probe. In a large model, 128 would be a third of the work."""
    return 128 if layer_weights(tensors) < _LARGE_MODEL else 64


def choose_formats(
    tensors: Listing, share: float, losses: Mapping[str, float] | None = None
) -> dict[str, str]:
    """Gives 8 bits to the head, and to at most `share` of the other weights.

    `losses` has what 4 bits cost each matmul, under the name of its first matrix. Those that lose
    most for their size go first. Without it all lose alike, which serves for an estimate.
    """
    sizes = {
        names: sum(math.prod(tensors.matrices[name]) for name in names) for names in tensors.joined
    }
    if losses is None:
        losses = {names[0]: 1 for names in sizes if HEAD not in names}
    formats, room = dict.fromkeys(tensors.matrices, WIDE), share * layer_weights(tensors)
    candidates = [names for names in sizes if names[0] in losses]
    for names in sorted(candidates, key=lambda names: -losses[names[0]] / sizes[names]):
        if sizes[names] <= room:
            room -= sizes[names]
        else:
            formats |= dict.fromkeys(names, NARROW)
    return formats
