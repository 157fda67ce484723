"""Files in memory, for any build of Python.

One that was compiled against an old glibc, as conda's is, has no `os.memfd_create` and none of its
constants, whatever the system that it runs on.
"""

import ctypes
import mmap
import os

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2

_libc = ctypes.CDLL(None, use_errno=True)


def mapped(name: str, size: int) -> tuple[int, mmap.mmap]:
    """A new file of zeros, which may be sealed, and its mapping. No child program inherits it."""
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(descriptor, size)
        return descriptor, mmap.mmap(descriptor, size)
    except BaseException:
        os.close(descriptor)
        raise
