"""Gives freed activations back to the system during a large backward pass.

glibc keeps them in its heap, where the largest gradients, which come last, can't use them: those
get mappings of their own. The peak would then hold both.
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
