"""Spreads a device's weights over zones, since a job addresses only 4 GiB.

A matmul runs in its weight's zone, with its scratch and commands. All else lies in the first zone.
Weights fill one zone after another, so a model that uses them in order visits each zone once.

A zone's real size depends on other programs and on the kernel's fragments, and what must fit beside
the weights depends on later calls. So nothing is set aside: when something finds its zone full, the
newest weights there move on to the next. If that isn't enough, cached programs go too.
"""

import gc
import itertools
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol, TypeVar

from pumice.driver.base import WindowFullError

_T = TypeVar("_T")

_PARTS = 8  # one such part of a zone's weights moves at a time
_MOST_MOVES = 2  # of one weight for one call: scratch that fits no zone would chase it through all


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
        self.confined: weakref.WeakSet[Tenant] = weakref.WeakSet()
        """Weights that may not spread. Their owner makes room by dropping some, once, where
        dropping programs would have them compiled again at every call."""
        self.forget: Callable[[Tenant | None], None] = lambda tenant: None
        """Drops the programs that hold a weight's addresses, or with None all that it can."""

    def settle(self, tenant: Tenant, allocate: Callable[[int], None]) -> None:
        """Finds a new weight's zone: that of the one before it, or the next with room."""
        before = self._tenants.get(self._newest)
        _try_each(self._ring(before.zone if before else 0), allocate)
        self._newest = next(self._numbers)
        self._tenants[self._newest] = tenant

    def with_room(self, attempt: Callable[[], _T]) -> _T:
        """Repeats `attempt` until what it allocates fits. It must hold no program between tries."""
        try:
            return attempt()
        except WindowFullError:
            if self.confined and not self._tenants:
                raise
        gc.collect()
        # Later tries may pack constants anew, and moving those would never end.
        moves = dict.fromkeys(self._tenants, _MOST_MOVES) if self._count > 1 else {}
        with suppress(WindowFullError):
            return self._moving_weights(attempt, moves)
        self.forget(None)  # other calls' scratch, and chains' copies of weights, take room too
        gc.collect()
        return self._moving_weights(attempt, moves)

    def _moving_weights(self, attempt: Callable[[], _T], moves: dict[int, int]) -> _T:
        """`moves` says, by the weights' numbers, how often each may still move."""
        while True:
            try:
                return attempt()
            except WindowFullError as error:
                leaving = [
                    number
                    for number, tenant in self._tenants.items()
                    if tenant.zone == error.zone and moves.get(number, 0) > 0
                ]
                if not leaving:
                    raise
            self._make_room(leaving, moves)  # outside the handler, which holds the attempt's memory
            gc.collect()  # a graph that was never compiled may hold their old memory in a cycle

    def _make_room(self, numbers: list[int], moves: dict[int, int]) -> None:
        tenants = {n: tenant for n in reversed(numbers) if (tenant := self._tenants.get(n))}
        wanted = sum(tenant.nbytes for tenant in tenants.values()) / _PARTS
        for number, tenant in tenants.items():
            moves[number] -= 1
            wanted -= tenant.nbytes
            self.forget(tenant)  # first, or Ctrl-C could leave programs reading the old copy
            self._move_on(tenant, moves)
            if wanted <= 0:
                break

    def _ring(self, first: int) -> list[int]:
        """All zones from `first` on. After the last come those that dropped weights have left."""
        return [*range(first, self._count), *range(first)]

    def _move_on(self, tenant: Tenant, moves: dict[int, int]) -> None:
        """The next zone makes room in turn, which keeps the weights in order."""

        def move(zone: int) -> None:
            if zone == tenant.zone + 1:
                self._moving_weights(partial(tenant.move, zone), moves)
            else:
                tenant.move(zone)

        _try_each([zone for zone in self._ring(tenant.zone)[1:] if zone], move)


def _try_each(zones: list[int], attempt: Callable[[int], None]) -> None:
    """Stops at the first zone that isn't full."""
    for zone in zones[:-1]:
        with suppress(WindowFullError):
            return attempt(zone)
    attempt(zones[-1])
