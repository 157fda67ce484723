"""Where a device's memory lies and its programs run: in this process, or in the daemon.

`Device` and its handles check arguments and trace functions in one way for both, and come here for
the rest.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from pumice.compiler.backend import Backend
from pumice.compiler.pages import Batch, Geometry
from pumice.compiler.tiles import Tiles
from pumice.compiler.view import View
from pumice.compiler.weights import Source
from pumice.driver.base import Buffer
from pumice.graph.formats import Format
from pumice.graph.node import Tensor
from pumice.host.types import Array

_T = TypeVar("_T")


@dataclass(frozen=True)
class Stats:
    """Counts since the device opened, and the memory that it holds now. MACs leave padding out."""

    submits: int
    tasks: int
    npu_macs: int
    cpu_macs: int
    bytes_synced: int
    bytes_allocated: int
    retries: int = 0


class HeldWeight(Protocol):
    """What a `Weight` needs of `Resident`."""

    shape: tuple[int, int]
    format: Format

    @property
    def nbytes(self) -> int: ...
    def write(self, source: Source) -> None: ...
    @property
    def faint(self) -> Array: ...

    def copy_to(self, tiles: Tiles) -> None: ...


class HeldPool(Protocol):
    """What a `Pool` needs of `PagePool`."""

    geometry: Geometry
    batch: Batch

    def grow(self, count: int) -> None: ...
    def copy(self, source: int, target: int) -> None: ...


class Runnable(Protocol):
    """A compiled graph."""

    @property
    def resources(self) -> Sequence[object]:
        """The weights, buffers and pages that it holds."""

    def run(self, arrays: Sequence[Array]) -> None:
        """`arrays` are those that the graph's `Argument`s count: the inputs, then the results."""

    def explain(self) -> str: ...


class Site(ABC):
    """Only one thread at a time calls it, which `Context` sees to."""

    cores: tuple[int, ...]
    emulated: bool

    counts_freely: bool
    """Whether `stats` may be read while another thread is in a call."""

    maps_arrays: bool
    """Whether device arrays lie in memory that goes with the site, rather than on the heap."""

    memory_limit: int | None = None
    """The daemon's, for each client."""

    owner: object
    """What leaves of its graphs give as their `backend`, which tells them from another device's."""

    @property
    @abstractmethod
    def backend(self) -> Backend:
        """Raises `DeviceError` if that is in another process."""

    @property
    @abstractmethod
    def stats(self) -> Stats: ...

    @property
    @abstractmethod
    def scratch_bytes(self) -> int:
        """The scratch that this process must keep in bounds, by dropping programs."""

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def settle(self) -> None:
        """Waits for a call that Ctrl-C left running."""

    @abstractmethod
    def with_room(self, attempt: Callable[[], _T]) -> _T:
        """As `Zones.with_room`."""

    @abstractmethod
    def on_move(self, forget: Callable[[object], None]) -> None:
        """Sets `Zones.forget`."""

    @abstractmethod
    def allocate(self, size: int) -> Buffer:
        """The memory of a device array."""

    @abstractmethod
    def weight(
        self, source: Source, dtype: np.dtype[Any], quant: str | None, spread: bool
    ) -> HeldWeight: ...

    @abstractmethod
    def pool(self, geometry: Geometry) -> HeldPool: ...

    @abstractmethod
    def compile(
        self, outputs: Sequence[Tensor], destinations: Sequence[View], policy: str
    ) -> Runnable:
        """As `compile_graph`."""

    @abstractmethod
    def record(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """As `Driver.record`."""

    @abstractmethod
    def unshare(self) -> None:
        """After `close`, or in a forked child, makes the memory of arrays this process's own."""

    @abstractmethod
    def close(self) -> None: ...
