"""The memory and the executor that all programs of one device share."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.compiler.target import Target
from pumice.compiler.zones import Zones
from pumice.driver.abi import CACHE_LINE
from pumice.driver.base import Buffer, Role, Span
from pumice.driver.kernel import Driver
from pumice.errors import OutOfMemoryError
from pumice.host.call import Call
from pumice.host.executor import Executor
from pumice.host.program import Program, Step, complete
from pumice.host.sizes import round_up
from pumice.host.slabs import Slabs
from pumice.host.types import Array

HOST = -1
"""The window of memory that only the CPU reaches."""

_STREAMED_BYTES = 128 << 10  # from this size on, a weight lies in huge pages


@dataclass(eq=False)
class Derived:
    """What was made of a constant. It holds the constant, so that no other takes its address."""

    source: Array
    value: Any


class Backend:
    """`driver` is None on the CPU device."""

    def __init__(self, target: Target, driver: Driver | None) -> None:
        self.target = target
        self.driver = driver
        self.executor = Executor(workers=bool(driver and driver.sleeps))
        self.zones = Zones(driver.zones if driver else 1)
        self.varying_macs = [0, 0]
        """The CPU's and the NPU's work that depends on a cache's length, so no step counts it."""
        self.guard: Callable[[Callable[[], None]], None] = lambda attempt: attempt()
        """Makes each run of a program. It may try one again after a fault."""
        self.pace: Callable[[Iterable[object]], None] = lambda kept: None
        """Told what each new step keeps. The daemon counts that, and lets others have a turn."""
        self._slabs = Slabs()
        self._host: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()
        self._scratch: weakref.WeakValueDictionary[tuple[int, Role, int, Hashable], Buffer]
        self._scratch = weakref.WeakValueDictionary()
        self._derived = weakref.WeakValueDictionary[Hashable, Derived]()

    def once(self, constant: Array, tag: Hashable, make: Callable[[], Any]) -> Derived:
        """Lets the programs for all shapes share one packing of a constant, while one keeps it."""
        key = (constant.ctypes.data, constant.shape, constant.strides, constant.dtype, tag)
        derived = self._derived.get(key)
        if derived is None:
            derived = self._derived[key] = Derived(constant, make())
        return derived

    def window(self, hand: int, zone: int = 0) -> int:
        """The window of the target's `hand`-th core."""
        return self.driver.window(self.target.cores[hand], zone) if self.driver else HOST

    def allocate(self, size: int, window: int, role: Role) -> Buffer:
        """Zeroed memory, which is freed with its last reference."""
        size = round_up(max(size, 1), CACHE_LINE)
        if self.driver and window != HOST:
            return self.driver.allocate(size, window, role)
        try:
            if role is Role.WEIGHT and size >= _STREAMED_BYTES:
                block = self._slabs.zeros(size)
            else:
                block = np.zeros(size + CACHE_LINE, np.uint8)
        except (MemoryError, OSError, OverflowError):
            raise OutOfMemoryError(f"no memory for a buffer of {size:,} bytes") from None
        start = -block.ctypes.data % CACHE_LINE
        buffer = Buffer(block[start : start + size], 0, HOST)
        self._host[id(buffer)] = buffer
        return buffer

    def size_class(self, size: int, window: int) -> int:
        """Scratch comes in few sizes so that programs share it; finer where all of it is synced."""
        octave = 1 << max(size - 1, 4095).bit_length()
        if window == HOST or self.target.shares_memory:
            return octave
        return round_up(size, max(4096, octave // 16))

    def scratch(self, size: int, window: int, role: Role, slot: Hashable) -> Buffer:
        """One program runs at a time, so all of them use the same buffer for the same request."""
        key = (window, role, size, slot)
        buffer = self._scratch.get(key)
        if buffer is None:
            buffer = self._scratch[key] = self.allocate(size, window, role)
        return buffer

    @property
    def scratch_bytes(self) -> int:
        return sum(buffer.size for buffer in self._scratch.values())

    @property
    def bytes_allocated(self) -> int:
        if self.driver:
            return self.driver.bytes_allocated
        # Over a copy, since another thread may allocate meanwhile.
        return sum(buffer.size for ref in self._host.valuerefs() if (buffer := ref()))

    def flush(self, span: Span) -> list[Call]:
        """The calls that show the NPU what the CPU wrote."""
        if not self.driver or span.buffer.window == HOST or not span.size:
            return []
        return self.driver.flush(span)

    def execute(self, program: Program, arguments: Sequence[int] = ()) -> None:
        complete(lambda: self.guard(lambda: self.executor.run(program, arguments)))

    def run(self, steps: Sequence[Step]) -> None:
        """Runs steps that are needed once."""
        self.execute(Program(steps))
