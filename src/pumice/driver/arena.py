"""Many small buffers in a few of the kernel's objects.

A kernel object costs three ioctls and a mapping, and the vendor driver's address window fragments.
So a pool asks for arenas, each as large as all that it holds already, and cuts them up first-fit.
"""

from collections.abc import Callable
from dataclasses import dataclass

from pumice.driver.base import Buffer, Role
from pumice.driver.port import Port
from pumice.errors import OutOfMemoryError
from pumice.host.gaps import Gaps
from pumice.host.types import Array


@dataclass(eq=False)
class Arena:
    """One mapped object of the kernel's, and which of its bytes are free."""

    port: Port
    window: int
    handle: int
    iova: int
    data: Array
    obj_addr: int = 0
    """The vendor kernel's own pointer to the object."""

    used: int = 0
    untouched: int = 0
    """The offset from which no byte was ever handed out."""

    def __post_init__(self) -> None:
        self.size = self.data.size
        self.address: int = self.data.ctypes.data
        self.gaps = Gaps(0, self.size)

    def take(self, size: int) -> int | None:
        """The offset of `size` free bytes, if there is such a hole."""
        if size > self.size - self.used or (start := self.gaps.take_first(size)) is None:
            return None
        self.used += size
        return start

    def give(self, start: int, size: int) -> None:
        self.gaps.give(start, size)
        self.used -= size


@dataclass(eq=False)
class Placed(Buffer):
    """A buffer, and where it lies in the kernel's objects."""

    role: Role
    arena: Arena
    offset: int


class Pool:
    """The arenas of one kind of buffer.

    Shared arenas have from `smallest` to `largest` bytes. A request above a quarter of `largest`
    gets an arena of its own, so with zeros for both every request does.
    """

    def __init__(
        self,
        create: Callable[[int], Arena],
        destroy: Callable[[Arena], None],
        smallest: int = 0,
        largest: int = 0,
    ) -> None:
        self._create = create
        self._destroy = destroy
        self._smallest = smallest
        self._largest = largest
        self._shared: list[Arena] = []

    def take(self, size: int) -> tuple[Arena, int]:
        """An arena, and the offset of `size` bytes in it."""
        if size > self._largest // 4:
            arena = self._create(size)
        else:
            # The newest arena comes first, so that buffers made together lie together.
            for arena in reversed(self._shared):
                if (offset := arena.take(size)) is not None:
                    return arena, offset
            arena = self._grow(size)
        arena.take(size)
        return arena, 0

    def give(self, arena: Arena, offset: int, size: int) -> None:
        """Frees a range, and with its last range an arena."""
        arena.give(offset, size)
        if arena.used:
            return
        if arena in self._shared:
            # One small arena stays, or a loop over one buffer would make an arena at each turn.
            if len(self._shared) == 1 and arena.size <= self._smallest:
                return
            self._shared.remove(arena)
        self._destroy(arena)

    def _grow(self, size: int) -> Arena:
        held = sum(arena.size for arena in self._shared)
        generous = min(max(self._smallest, held, size), self._largest)
        try:
            arena = self._create(generous)
        except OutOfMemoryError:
            arena = self._create(size)
        self._shared.append(arena)
        return arena
