"""The size of the thread pool that the C kernels share."""

import ctypes

from pumice.host.library import library

library.pm_threads.restype = ctypes.c_int64
library.pm_set_threads.argtypes = (ctypes.c_int64,)
library.pm_set_threads.restype = None

_MOST = 256


def count() -> int:
    """The threads that work on a kernel, its caller included."""
    return int(library.pm_threads())


def set_count(threads: int | None) -> None:
    """Resizes the pool. None restores the default, one thread for each big core."""
    if threads is not None and not 1 <= threads <= _MOST:
        raise ValueError(f"the number of threads must be from 1 to {_MOST}, not {threads}")
    library.pm_set_threads(threads or 0)
