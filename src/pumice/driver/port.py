"""The system calls through which pumice reaches a kernel driver, whether real or emulated."""

import ctypes
import errno
import os
from abc import ABC, abstractmethod
from enum import IntEnum
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from pumice.driver import abi
from pumice.host.types import Array

IOCTL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_void_p)
"""A Port's C function. It takes a context, a request and an argument, and fails with -errno."""


def borrow(address: int, size: int, owner: object) -> Array:
    """The bytes at an address, as an array. It and all of its views keep `owner` alive."""
    interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


class Entry(ctypes.Structure):
    """`pm_port` of pumice.h. Programs hold its address, so a recorder can stand in for `ioctl`."""

    _fields_ = (("ioctl", ctypes.c_void_p), ("context", ctypes.c_void_p))


class LockStep(IntEnum):
    """What a file can do with its node's advisory lock, numbered as in lock.c."""

    SHARE = 0  # fails while another file owns the lock or is next
    OWN = 1  # fails while another file has the lock at all or is next
    RELEASE = 2
    BE_NEXT = 3  # fails while another file is
    STAND_BACK = 4


class Port(ABC):
    """One open file of a device node."""

    entry: Entry

    sleeps = True
    """Whether a blocking ioctl leaves the CPU free, so that a thread for each core pays."""

    reentrant = False
    """Whether an ioctl is safe wherever a finaliser may fire. One that runs Python code is not."""

    @abstractmethod
    def mmap(self, offset: int, size: int) -> Array:
        """Maps a buffer, shared and writable, as bytes."""

    @abstractmethod
    def munmap(self, mapping: Array) -> None:
        """Gives up what `mmap` returned. Views that outlive this stay safe to touch."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def lock(self, step: LockStep) -> bool:
        """Returns at once whether the step succeeded. Closing the file gives everything up."""

    def take_turn(self) -> bool:
        """Returns at once whether ork-driver leaves the NPU to this file: see ork_lock.py."""
        return True

    def remember_object(self, handle: int, obj_addr: int) -> None:
        """Has an object of rknpu's destroyed if a signal ends the process: see objects.c."""
        return

    def forget_object(self, handle: int) -> None:
        """Undoes `remember_object`, as closing the file does."""
        return

    def diagnosis(self) -> BaseException | None:
        """Takes what is known of the last failed ioctl beyond its errno."""
        return None

    def ioctl(self, request: int, argument: ctypes.Structure) -> int:
        """Makes one ioctl now. A failure raises its diagnosis, or else `OSError`.

        An interrupted request has done nothing and is made again, unless it is rknpu's submit.
        """
        function = IOCTL(self.entry.ioctl)
        while True:
            result: int = function(self.entry.context, request, ctypes.addressof(argument))
            if result != -errno.EINTR or request == abi.RKNPU_SUBMIT:
                break
        if result < 0:
            raise self.diagnosis() or OSError(-result, os.strerror(-result))
        return result


class Ownership(NamedTuple):
    """A device node's group and permission bits. In a container the group may have no name."""

    gid: int
    group: str | None
    mode: int


class System(ABC):
    """A machine's device nodes and system files."""

    @abstractmethod
    def glob(self, pattern: str) -> list[str]:
        """The paths that match an absolute pattern, sorted."""

    @abstractmethod
    def read(self, path: str) -> bytes:
        """A file under /proc or /sys. Raises `OSError`."""

    @abstractmethod
    def open(self, path: str) -> Port:
        """Opens a device node for reading and writing. Raises `OSError`."""

    @abstractmethod
    def ownership(self, path: str) -> Ownership:
        """Who may open a device node. Raises `OSError`."""
