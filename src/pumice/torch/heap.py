"""Gives freed activations back to the system during a large backward pass.

glibc keeps them in its heap, where the largest gradients, which come last, can't use them: those
get mappings of their own. The peak would then hold both.
"""

import torch

from pumice.host.heap import trim

_INTERVAL = 256 << 20  # bytes of gradients; what is given back may have to be faulted in again
_since_trim = 0
_spared_pass: int | None = None


def note_largest_gradient() -> None:
    """The rest of this pass, and the next forward one, can then reuse what the heap keeps."""
    global _spared_pass
    _spared_pass = torch._C._current_graph_task_id()


def note_gradient(size: int) -> None:
    global _since_trim
    if _spared_pass == torch._C._current_graph_task_id():
        return
    _since_trim += size
    if _since_trim >= _INTERVAL:
        _since_trim = 0
        trim()
