"""The size of the thread pool that the C kernels share, and the cores that its caller runs on."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pumice.host.library import library

library.pm_threads.restype = ctypes.c_int64
library.pm_set_threads.argtypes = (ctypes.c_int64,)
library.pm_set_threads.restype = None
library.pm_use_big_cores.restype = None

_MOST = 256


def count() -> int:
    """The threads that work on a kernel, its caller included."""
    return int(library.pm_threads())


def set_count(threads: int | None) -> None:
    """Resizes the pool. None restores the default, one thread for each big core."""
    if threads is not None and not 1 <= threads <= _MOST:
        raise ValueError(f"the number of threads must be from 1 to {_MOST}, not {threads}")
    library.pm_set_threads(threads or 0)


@contextmanager
def on_big_cores() -> Iterator[None]:
    """Keeps this thread, and the threads that it starts, on the big cores.

    The pool's workers spin there, so Linux would often wake this thread on a little core. If the
    user has already chosen the process's cores, as with `taskset`, nothing changes.
    """
    before = os.sched_getaffinity(0)
    if len(before) < (os.cpu_count() or 0):
        yield
        return
    try:
        library.pm_use_big_cores()
        yield
    finally:
        with suppress(OSError):  # a sandbox may forbid both changes
            os.sched_setaffinity(0, before)
