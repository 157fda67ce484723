"""An open NPU, real or emulated, or the CPU in its place."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from pumice.compiler.backend import Backend
from pumice.compiler.pages import Geometry
from pumice.compiler.place import AUTO_FP16, POLICIES
from pumice.graph.arrays import as_array, native
from pumice.host import heap
from pumice.host.executor import Event
from pumice.runtime import arrays
from pumice.runtime.arrays import DeviceArray
from pumice.runtime.compiled import Compiled, matmul_on
from pumice.runtime.context import Context
from pumice.runtime.kv_cache import KVCache, Pool
from pumice.runtime.site import Site, Stats
from pumice.runtime.weight import Weight

if TYPE_CHECKING:
    from pumice.emulator.machine import Machine


class Device:
    """Made by `pumice.open`. Threads may share one; their calls take turns."""

    def __init__(self, name: str, site: Site, machine: "Machine | None" = None) -> None:
        self.name = name
        """rknpu, rocket, emulator, emulator:rocket or cpu. Through the daemon, what that drives."""
        self._machine = machine  # the emulated board, where tests inject faults
        self._context = Context(site, matmul_on)

    @property
    def emulated(self) -> bool:
        return self._context.site.emulated

    @property
    def cores(self) -> tuple[int, ...]:
        """The NPU cores in use."""
        return self._context.site.cores

    @property
    def stats(self) -> Stats:
        return self._context.stats

    def describe(self) -> str:
        """What this device is, in a few words."""
        return self._context.site.describe()

    def matmul(self, a: Any, b: Any, *, out: Any = None) -> Any:
        """As `numpy.matmul`, on the NPU. `b` may be a `Weight`.

        Integers give exact int32 and floats give float32.
        """
        return matmul_on(self._context, a, b, out)

    def pack(self, b: Any, quant: str | None = None, *, spread: bool = True) -> Weight:
        """Makes a [K, N] matrix resident, or several, side by side, given as a list.

        For float input, `quant="w8a8"` rotates it and rounds it to int8, and so each A that it
        meets; `quant="w4a8"` rounds it to int4 instead, and `quant="f16"` scales it into fp16.
        Weights that outgrow the first 4 GiB address window go on to others; with `spread=False`
        that raises `OutOfMemoryError`.
        """
        return Weight(self._context, b, quant, spread)

    def empty(self, shape: int | Iterable[int], dtype: Any = np.float32) -> DeviceArray:
        """An array in device memory."""
        return arrays.empty(self._context, shape, dtype)

    def zeros(self, shape: int | Iterable[int], dtype: Any = np.float32) -> DeviceArray:
        """An array of zeros in device memory."""
        array = self.empty(shape, dtype)
        array[...] = 0
        return array

    def asarray(self, a: Any, dtype: Any = None) -> DeviceArray:
        """A copy in device memory, unless it is there already with that type."""
        is_here = isinstance(a, DeviceArray) and a._allocation.context is self._context
        if is_here and (dtype is None or a.dtype == dtype):
            same: DeviceArray = a
            return same
        given = as_array(a)
        values = native(given) if dtype is None else np.asarray(a, dtype)
        array = self.empty(values.shape, values.dtype)
        array[...] = values
        return array

    def kv_cache(self, layers: int, kv_heads: int, head_dim: int) -> KVCache:
        """An empty cache for `ops.attention`."""
        return KVCache(self._context, layers, kv_heads, head_dim)

    def compile(
        self, function: Callable[..., Any], place: str = "auto", precision: str | None = None
    ) -> Compiled:
        """Compiles a function of arrays that uses `pumice.ops` and operators.

        `place` is "npu", which raises `PlacementError` for a node that can't run there, "cpu", or
        "auto", which goes by predicted cost. `precision="float16"` lets "auto" hold float32 values
        in fp16 between ops, as convolutions on the NPU need.
        """
        if place not in POLICIES:
            raise ValueError(f"place must be one of {', '.join(POLICIES)}, not {place!r}")
        if not callable(function):
            raise TypeError(f"compile takes a function, not {type(function).__name__}")
        if precision not in (None, "float16"):
            raise ValueError(f'precision must be "float16" or None, not {precision!r}')
        policy = AUTO_FP16 if precision and place == "auto" else place
        return Compiled(self._context, function, policy)

    @contextmanager
    def record(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Saves the jobs that run inside, with their inputs and results, as a trace file."""
        with self._context as site:
            recording = site.record(path)
        with recording:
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


# What other packages may know of a device, beyond its public methods.


def backend_of(device: Device) -> Backend:
    """Its target, driver and executor. Raises `DeviceError` for a daemon's client."""
    return device._context.backend


@contextmanager
def timeline(device: Device) -> Iterator[list[Event]]:
    """Collects the calls that a device runs."""
    executor = backend_of(device).executor
    events: list[Event] = []
    executor.timeline = events
    try:
        yield events
    finally:
        executor.timeline = None


def pool_on(device: Device, geometry: Geometry) -> Pool:
    return Pool(device._context, geometry)


def keep_more_programs(device: Device, user: object) -> None:
    """While `user` lives, the device keeps as many more programs as it does for a weight."""
    device._context.tie(user, Device)  # which no program holds, so none goes with it


def free_dropped(device: Device) -> None:
    """Frees what nothing refers to any more, which otherwise waits for the device's next call."""
    gc.collect()
    with device._context:
        gc.collect()
    heap.trim()


def memory_limit_of(device: Device) -> int | None:
    """The bytes that the daemon allows, for a client of one."""
    return device._context.site.memory_limit


def copies_held_by(device: Device) -> int:
    """A strict emulator in this process holds each buffer twice."""
    return 2 if device._machine and device._machine.settings.strict else 1
