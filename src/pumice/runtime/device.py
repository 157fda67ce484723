"""An open NPU, real or emulated, or the CPU in its place."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pumice.compiler import numerics
from pumice.compiler.backend import Backend
from pumice.compiler.place import POLICIES
from pumice.errors import DeviceError
from pumice.host.library import INSTRUCTION_SET
from pumice.runtime import arrays
from pumice.runtime.arrays import DeviceArray
from pumice.runtime.compiled import Compiled, matmul_on
from pumice.runtime.context import Context
from pumice.runtime.kv_cache import KVCache
from pumice.runtime.weight import Weight

if TYPE_CHECKING:
    from pumice.emulator.machine import Machine


@dataclass(frozen=True)
class Stats:
    """Counts since the device opened, and the memory that it holds now. MACs leave padding out."""

    submits: int
    tasks: int
    npu_macs: int
    cpu_macs: int
    bytes_synced: int
    bytes_allocated: int


class Device:
    """Made by `pumice.open`. Threads may share one; their calls take turns."""

    def __init__(self, name: str, backend: Backend, machine: "Machine | None" = None) -> None:
        self.name = name
        """rknpu, rocket, emulator, emulator:rocket or cpu."""
        self._machine = machine  # the emulated board, where tests inject faults
        self._context = Context(backend)

    @property
    def emulated(self) -> bool:
        return self._machine is not None

    @property
    def cores(self) -> tuple[int, ...]:
        """The NPU cores in use."""
        driver = self._context.backend.driver
        return driver.cores if driver else ()

    @property
    def stats(self) -> Stats:
        self._context.collect()
        backend = self._context.backend
        counts = backend.executor.counts
        on_cpu, on_npu = backend.varying_macs
        counts = counts._replace(
            npu_macs=counts.npu_macs + on_npu, cpu_macs=counts.cpu_macs + on_cpu
        )
        return Stats(*counts, backend.bytes_allocated)

    def describe(self) -> str:
        """What this device is, in a few words."""
        driver = self._context.backend.driver
        if not driver:
            return f"the CPU ({INSTRUCTION_SET})"
        if self.emulated:
            return f"an emulated RK3588 NPU under {driver.name}, not a board"
        return f"the RK3588 NPU under {driver.describe()}"

    def matmul(self, a: Any, b: Any, *, out: Any = None) -> Any:
        """As `numpy.matmul`, on the NPU. `b` may be a `Weight`.

        Integers give exact int32 and floats give float32.
        """
        return matmul_on(self._context, a, b, out)

    def pack(self, b: Any, quant: str | None = None, *, spread: bool = True) -> Weight:
        """Makes a [K, N] matrix resident, or several, side by side, given as a list.

        For float input, `quant="w8a8"` rotates it and rounds it to int8, and so each A that it
        meets; `quant="f16"` scales it into fp16. Weights that outgrow the first 4 GiB address
        window go on to others; with `spread=False` that raises `OutOfMemoryError`.
        """
        return Weight(self._context, b, quant, spread)

    def empty(self, shape: int | Iterable[int], dtype: Any = np.float32) -> DeviceArray:
        """An array in device memory."""
        return arrays.empty(self._context, shape, dtype)

    def asarray(self, a: Any) -> DeviceArray:
        """A copy in device memory, unless it is there already."""
        if isinstance(a, DeviceArray) and a._allocation.context is self._context:
            return a
        values = numerics.native(a)
        array = self.empty(values.shape, values.dtype)
        array[...] = values
        return array

    def kv_cache(self, layers: int, kv_heads: int, head_dim: int) -> KVCache:
        """An empty cache for `ops.attention`."""
        return KVCache(self._context, layers, kv_heads, head_dim)

    def compile(self, function: Callable[..., Any], place: str = "auto") -> Compiled:
        """Compiles a function of arrays that uses `pumice.ops` and `+`, `*` and `@`.

        `place` is "npu", which raises `PlacementError` for a node that can't run there, "cpu", or
        "auto", which goes by predicted cost.
        """
        if place not in POLICIES:
            raise ValueError(f"place must be one of {', '.join(POLICIES)}, not {place!r}")
        if not callable(function):
            raise TypeError(f"compile takes a function, not {type(function).__name__}")
        return Compiled(self._context, function, place)

    @contextmanager
    def record(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Saves the jobs that run inside, with their inputs and results, as a trace file."""
        with self._context as backend:
            if not backend.driver:
                raise DeviceError("the CPU runs no register programs: record on the emulator")
        with backend.driver.record(path):
            yield
            self._context.finish_submitted()

    def close(self) -> None:
        """Finishes submitted calls and frees everything. Closing again does nothing."""
        self._context.close()

    def __enter__(self) -> "Device":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pumice.Device: {self.describe()}>"
