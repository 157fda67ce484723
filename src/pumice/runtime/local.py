"""The site of a device that this process drives itself."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pumice.compiler.backend import Backend
from pumice.compiler.compile import Executable, compile_graph
from pumice.compiler.pages import Geometry, PagePool
from pumice.compiler.target import Target
from pumice.compiler.view import View
from pumice.compiler.weights import Resident, Source
from pumice.driver.base import Buffer, Role
from pumice.driver.kernel import Driver
from pumice.errors import DeviceError
from pumice.graph.formats import format_of
from pumice.graph.node import Tensor
from pumice.host.library import INSTRUCTION_SET, vnni
from pumice.host.types import Array
from pumice.runtime.explain import explain
from pumice.runtime.site import Runnable, Site, Stats

_T = TypeVar("_T")


def backend_for(driver: Driver, target: Target) -> Backend:
    driver.chained = driver.chained and target.allows("linked")
    return Backend(target, driver)


def stats_of(backend: Backend) -> Stats:
    counts = backend.executor.counts
    on_cpu, on_npu = backend.varying_macs
    counts = counts._replace(npu_macs=counts.npu_macs + on_npu, cpu_macs=counts.cpu_macs + on_cpu)
    return Stats(*counts, backend.bytes_allocated, backend.driver.retries if backend.driver else 0)


class LocalProgram(NamedTuple):
    backend: Backend
    executable: Executable

    @property
    def resources(self) -> Sequence[object]:
        return self.executable.resources

    def run(self, arrays: Sequence[Array]) -> None:
        for prepare in self.executable.before_run:
            prepare()
        self.backend.execute(self.executable.program, [array.ctypes.data for array in arrays])

    def explain(self) -> str:
        return explain(self.executable, self.backend.target)


class LocalSite(Site):
    counts_freely = True

    def __init__(self, backend: Backend, emulated: bool = False) -> None:
        self.owner = self._backend = backend
        self.cores = backend.driver.cores if backend.driver else ()
        self.emulated = emulated
        self.maps_arrays = backend.driver is not None

    @property
    def backend(self) -> Backend:
        return self._backend

    @property
    def stats(self) -> Stats:
        return stats_of(self._backend)

    @property
    def scratch_bytes(self) -> int:
        return self._backend.scratch_bytes

    def describe(self) -> str:
        driver = self._backend.driver
        if not driver:
            return f"the CPU ({INSTRUCTION_SET}{' with VNNI' if vnni.value else ''})"
        if self.emulated:
            return f"an emulated RK3588 NPU under {driver.name}, not a board"
        return f"the RK3588 NPU under {driver.describe()}"

    def settle(self) -> None:
        """Python sees Ctrl-C only once the executor has returned."""

    def with_room(self, attempt: Callable[[], _T]) -> _T:
        return self._backend.zones.with_room(attempt)

    def on_move(self, forget: Callable[[object], None]) -> None:
        self._backend.zones.forget = forget

    def allocate(self, size: int) -> Buffer:
        backend = self._backend
        return self.with_room(lambda: backend.allocate(size, backend.window(0), Role.INPUT))

    def weight(
        self, source: Source, dtype: np.dtype[Any], quant: str | None, spread: bool
    ) -> Resident:
        return Resident(self._backend, source, format_of(dtype, quant), spread=spread)

    def pool(self, geometry: Geometry) -> PagePool:
        return PagePool(self._backend, geometry)

    def compile(
        self, outputs: Sequence[Tensor], destinations: Sequence[View], policy: str
    ) -> Runnable:
        return LocalProgram(
            self._backend, compile_graph(self._backend, outputs, destinations, policy)
        )

    def record(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        if not self._backend.driver:
            raise DeviceError("the CPU runs no register programs: record on the emulator")
        return self._backend.driver.record(path)

    def unshare(self) -> None:
        """The driver's ports do that themselves."""

    def close(self) -> None:
        self._backend.executor.close()
        if self._backend.driver:
            self._backend.driver.close()
