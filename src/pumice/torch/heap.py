"""Gives freed activations back to the system during a large backward pass.

glibc keeps them in its heap, where the largest gradients can't use them: those get mappings of
their own. Nor does it fit an aligned block into the hole that one of the same size has left. The
peak would then hold both the holes and the gradients.
"""

from pumice.host.heap import trim

_INTERVAL = 256 << 20  # bytes of gradients; what is given back may have to be faulted in again
_since_trim = 0


def note_gradient(size: int) -> None:
    global _since_trim
    _since_trim += size
    if _since_trim >= _INTERVAL:
        _since_trim = 0
        trim()
