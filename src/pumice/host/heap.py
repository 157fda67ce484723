"""The C library's heap, in which glibc keeps freed memory."""

import ctypes

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim() -> None:
    """Gives the free parts back to the system. Other C libraries have no such call."""
    if _trim:
        _trim(ctypes.c_size_t(0))
