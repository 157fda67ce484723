"""The machine that this process runs on, and its device nodes."""

import ctypes
import glob
import grp
import mmap
import os
import stat
import weakref
from contextlib import suppress

from pumice.driver.ork_lock import OrkLock
from pumice.driver.port import Entry, LockStep, Ownership, Port, System, borrow
from pumice.host.library import library, quick_library
from pumice.host.types import Array

# Python's own mmap keeps a descriptor for each mapping, and a model has thousands of them.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

_MAP_FIXED = 0x10
_MAP_FIXED_NOREPLACE = 0x100000
_MAP_NORESERVE = 0x4000
_ZEROS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_NO_FILE = -1
_EVERY_HANDLE = 0


def _map(address: int, size: int, flags: int, descriptor: int, offset: int) -> int:
    result: int = _libc.mmap(address, size, _READ_WRITE, flags, descriptor, offset)
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def map_zeros(address: int, size: int) -> None:
    """Replaces whatever is mapped at an address with private zero pages."""
    _map(address, size, _ZEROS | _MAP_FIXED, _NO_FILE, 0)


_LOST: list[range] = []


def is_lost(address: int) -> bool:
    """Whether a buffer lay at this address before a fork, and other memory lies there now."""
    return any(address in addresses for addresses in _LOST)


class _Range:
    """Addresses that stay reserved for as long as any array looks at them."""

    def __init__(self, address: int, size: int) -> None:
        self.address = address
        self.size = size
        self._unmap = weakref.finalize(self, _libc.munmap, address, size)
        self._unmap.atexit = False
        _libc.madvise(address, size, mmap.MADV_DONTFORK)  # as rknpu does of its own accord

    def detach(self) -> None:
        """Puts private zero pages in the buffer's place, which drops the kernel's reference."""
        map_zeros(self.address, self.size)

    def refill(self) -> None:
        """Puts zeros in the hole that a fork leaves, unless the child's heap has grown into it."""
        flags = _ZEROS | _MAP_FIXED_NOREPLACE
        # Where the place is taken this fails, or, if the flag is unknown, maps somewhere else.
        if _libc.mmap(self.address, self.size, _READ_WRITE, flags, _NO_FILE, 0) != self.address:
            self._unmap.detach()
            _LOST.append(range(self.address, self.address + self.size))


class LinuxPort(Port):
    """An open device node. Once it is closed, and in a forked child, its ioctls give EBADF."""

    reentrant = True

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDWR)
        self._ranges: dict[int, _Range] = {}
        self._ork_lock = OrkLock()
        function = ctypes.cast(library.pm_system_ioctl, ctypes.c_void_p)
        self.entry = Entry(function, self._descriptor)
        _OPEN.add(self)

    def mmap(self, offset: int, size: int) -> Array:
        address = _map(0, size, mmap.MAP_SHARED, self._descriptor, offset)
        owner = self._ranges[address] = _Range(address, size)
        return borrow(address, size, owner)

    def munmap(self, mapping: Array) -> None:
        if owner := self._ranges.pop(mapping.ctypes.data, None):
            owner.detach()

    def lock(self, step: LockStep) -> bool:
        return bool(quick_library.pm_system_lock(self._descriptor, step))

    def take_turn(self) -> bool:
        return self._descriptor == _NO_FILE or self._ork_lock.take()

    def remember_object(self, handle: int, obj_addr: int) -> None:
        quick_library.pm_remember_object(self._descriptor, handle, ctypes.c_uint64(obj_addr))

    def forget_object(self, handle: int) -> None:
        quick_library.pm_forget_object(self._descriptor, handle)

    def close(self) -> None:
        if self._descriptor == _NO_FILE:
            return
        self.forget_object(_EVERY_HANDLE)
        descriptor, self._descriptor = self._descriptor, _NO_FILE
        self.entry.context = _NO_FILE
        while self._ranges:
            self._ranges.popitem()[1].detach()
        os.close(descriptor)
        self._ork_lock.close()  # last, since whoever waits for it wants the node closed

    def close_in_child(self) -> None:
        while self._ranges:
            self._ranges.popitem()[1].refill()
        self.close()


class LinuxSystem(System):
    """The real file system."""

    def glob(self, pattern: str) -> list[str]:
        return sorted(glob.glob(pattern))

    def read(self, path: str) -> bytes:
        # /dev/kmsg gives one record at each read, and blocks where a file would end.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        chunks = []
        try:
            while chunk := os.read(descriptor, 1 << 16):
                chunks.append(chunk)
        except BlockingIOError:
            pass
        finally:
            os.close(descriptor)
        return b"".join(chunks)

    def open(self, path: str) -> Port:
        return LinuxPort(path)

    def ownership(self, path: str) -> Ownership:
        status, group = os.stat(path), None
        with suppress(KeyError):
            group = grp.getgrgid(status.st_gid).gr_name
        return Ownership(status.st_gid, group, stat.S_IMODE(status.st_mode))


_OPEN: weakref.WeakSet[LinuxPort] = weakref.WeakSet()


def _let_go_in_child() -> None:
    """A child must not write its parent's buffers, or keep them or its lock after its death."""
    for port in list(_OPEN):
        port.close_in_child()


os.register_at_fork(after_in_child=_let_go_in_child)
