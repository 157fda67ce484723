"""The C library's heap, in which glibc keeps freed memory. Other C libraries lack these calls."""

import ctypes

_libc = ctypes.CDLL(None)
_M_ARENA_MAX = -8


def share_between_threads() -> None:
    """Gives later threads no heaps of their own, whose ends `trim` can't return."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def trim() -> None:
    """Gives the free parts back to the system."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))
