"""Loads the C library and reads its table of kernels."""

import ctypes
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pumice import host
from pumice.errors import PumiceError


def installed_file(name: str) -> Path:
    """Finds a file that the build put into this package."""
    for folder in host.__path__:
        if (path := Path(folder) / name).exists():
            return path
    raise PumiceError(f"{name} is not built: install pumice with pip, or run `make lib`")


library = ctypes.CDLL(str(installed_file("libpumice.so")))
quick_library = ctypes.PyDLL(library._name)
"""For functions that never wait. They keep the GIL, which can take milliseconds to win back."""


class _Entry(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("instruction_set", ctypes.c_char_p),
        ("fields", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
    )


library.pm_kernel_at.argtypes = (ctypes.c_int64,)
library.pm_kernel_at.restype = ctypes.POINTER(_Entry)
library.pm_instruction_set.restype = ctypes.c_char_p

INSTRUCTION_SET: str = library.pm_instruction_set().decode()
"""The fastest build of the kernels that this CPU runs: neon, avx2 or portable."""

vnni = ctypes.c_int64.in_dll(library, "pm_vnni")
"""Its value is not 0 if AVX2's products of int8 and int4 weights use VNNI."""


@dataclass(frozen=True)
class Kernel:
    """A C function of one struct, in which every field takes eight bytes."""

    name: str
    address: int
    slots: dict[str, int]
    doubles: frozenset[str]


@cache
def kernels(instruction_set: str) -> dict[str, Kernel]:
    """The kernels built for an instruction set, with those that need none."""
    found = {}
    index = 0
    while pointer := library.pm_kernel_at(index):
        index += 1
        entry = pointer.contents
        if entry.instruction_set.decode() not in (instruction_set, "any"):
            continue
        fields = [text.split() for text in entry.fields.decode().split(";") if text.strip()]
        slots = {words[-1].lstrip("*"): slot for slot, words in enumerate(fields)}
        doubles = frozenset(w[1] for w in fields if w[0] == "double" and w[1] in slots)
        name = entry.name.decode()
        found[name] = Kernel(name, entry.function, slots, doubles)
    return found
