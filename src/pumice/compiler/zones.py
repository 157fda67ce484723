"""Spreads a device's weights over zones, since a job addresses only 4 GiB.

A matmul runs in its weight's zone, with its scratch and commands. All else lies in the first zone.
Weights fill one zone after another, so a model that uses them in order visits each zone once.

A zone's real size depends on other programs and on the kernel's fragments, and what must fit beside
the weights depends on later calls. So nothing is set aside: when something finds its zone full, the
newest weights there move on to the next.
"""

import gc
import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

from pumice.driver.base import WindowFullError

_T = TypeVar("_T")

_PARTS = 8  # one such part of a zone's weights moves at a time


class Tenant(Protocol):
    """A weight."""

    zone: int

    @property
    def nbytes(self) -> int: ...

    def move(self, zone: int) -> None:
        """Leaves it unchanged if it raises."""


class Zones:
    def __init__(self, count: int) -> None:
        self._count = count
        self._tenants: weakref.WeakValueDictionary[int, Tenant] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._newest = 0
        self.forget: Callable[[Tenant], None] = lambda tenant: None
        """Drops the programs that hold the addresses of a weight that has moved."""

    def settle(self, tenant: Tenant, allocate: Callable[[int], _T]) -> _T:
        """Finds a new weight's zone: that of the one before it, or the next with room."""
        before = self._tenants.get(self._newest)
        tenant.zone = before.zone if before else 0
        while True:
            try:
                memory = allocate(tenant.zone)
                break
            except WindowFullError:
                tenant.zone += 1
                if tenant.zone == self._count:
                    raise
        self._newest = next(self._numbers)
        self._tenants[self._newest] = tenant
        return memory

    def with_room(self, attempt: Callable[[], _T]) -> _T:
        """Repeats `attempt` until what it allocates fits. It must hold no program between tries."""
        while True:
            try:
                return attempt()
            except WindowFullError as error:
                zone = error.zone
                if not self._can_leave(zone):
                    raise
            self._make_room(zone)  # outside the handler, whose traceback holds the attempt's memory

    def _can_leave(self, zone: int) -> list[Tenant]:
        """The weights that could move on from a zone, newest first."""
        tenants = [tenant for tenant in self._tenants.values() if tenant.zone == zone]
        return tenants[::-1] if zone + 1 < self._count else []

    def _make_room(self, zone: int) -> None:
        tenants = self._can_leave(zone)
        wanted = sum(tenant.nbytes for tenant in tenants) / _PARTS
        for tenant in tenants:
            wanted -= tenant.nbytes
            self._move_on(tenant)
            self.forget(tenant)
            if wanted <= 0:
                break
        gc.collect()  # a graph that was never compiled may hold their old memory in a cycle

    def _move_on(self, tenant: Tenant) -> None:
        for zone in range(tenant.zone + 1, self._count):
            try:
                return self.with_room(partial(tenant.move, zone))
            except WindowFullError:
                if zone + 1 == self._count:
                    raise
