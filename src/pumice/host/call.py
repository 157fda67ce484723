"""A C kernel bound to its arguments, to run now or as a step of a program."""

import ctypes
import os
import struct
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pumice.errors import PumiceError
from pumice.host import library

_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_BY_ADDRESS = (ctypes.Structure, ctypes.Array)


class Argument(NamedTuple):
    """A field that is filled at each run: the program's argument at `position`, plus `offset`."""

    position: int
    offset: int = 0


class Counts(NamedTuple):
    """What one step adds to a device's statistics."""

    submits: int = 0
    tasks: int = 0
    npu_macs: int = 0
    cpu_macs: int = 0
    bytes_synced: int = 0


NOTHING = Counts()


class Traffic(NamedTuple):
    """The bytes that a step reads from memory and writes to it."""

    read: int = 0
    written: int = 0


class Call:
    """Binds kernel `name`. Fields that aren't given are zero.

    A field takes a number, None, an `Argument`, or an array or ctypes object, which passes its
    address and lives as long as the call. `counts`, `traffic` and `explain` may be set afterwards;
    `explain` turns the kernel's non-zero result into the exception to raise.
    """

    __slots__ = ("_kept", "counts", "explain", "fields", "kernel", "patches", "traffic")

    def __init__(self, name: str, /, **fields: Any) -> None:
        self.kernel = kernel = library.kernels(library.INSTRUCTION_SET)[name]
        self.fields = array("q", bytes(8 * len(kernel.slots)))
        self.patches: list[tuple[int, Argument]] = []
        self.counts = NOTHING
        self.traffic: Traffic | None = None
        self.explain: Callable[[int], BaseException] | None = None
        self._kept: list[object] = []
        # A model's first call binds tens of thousands of fields, nearly all of them integers.
        words, slots, doubles = self.fields, kernel.slots, kernel.doubles
        for field, value in fields.items():
            slot = slots[field]
            if field in doubles:
                words[slot] = struct.unpack("q", struct.pack("d", value))[0]
            elif isinstance(value, int):
                words[slot] = value
            elif isinstance(value, Argument):
                self.patches.append((self.address + 8 * slot, value))
            elif isinstance(value, np.ndarray):
                words[slot] = value.ctypes.data
                self._kept.append(value)
            elif isinstance(value, _BY_ADDRESS):
                words[slot] = ctypes.addressof(value)
                self._kept.append(value)
            elif value is not None:
                words[slot] = value

    @property
    def address(self) -> int:
        """The address of the kernel's struct."""
        return self.fields.buffer_info()[0]

    def error(self, result: int) -> BaseException:
        """The exception that a non-zero result stands for."""
        if self.explain:
            return self.explain(result)
        cause = os.strerror(-result) if result < 0 else f"code {result}"
        return PumiceError(f"{self.kernel.name} failed: {cause}")

    def run(self) -> None:
        """Runs the kernel on this thread, without the GIL."""
        if result := _FUNCTION(self.kernel.address)(self.address):
            raise self.error(result)
