"""Files in memory, for any build of Python.

One that was compiled against an old glibc, as conda's is, has no `os.memfd_create` and none of its
constants, whatever the system that it runs on.
"""

import ctypes
import os

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2

_libc = ctypes.CDLL(None, use_errno=True)


def create(name: str) -> int:
    """The descriptor of a new, empty file, which may be sealed. Child programs don't inherit it."""
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
