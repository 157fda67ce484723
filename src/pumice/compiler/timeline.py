"""Plays a list of steps as the executor would on a board, to bound what overlap can gain.

The CPU and each core work at the same time, as far as the waits in the list allow. Each moves its
bytes evenly over its predicted time. Whenever they want more than the memory bus gives, all of them
slow down by the same factor. Real contention starts below the bus's limit, so this is a bound.
"""

import ctypes
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pumice.compiler.timing import Profile
from pumice.host.call import Call, Traffic
from pumice.host.program import Each, Post, Step, Wait


class Played(NamedTuple):
    """How long steps take, and the bytes that the CPU reads and writes in them."""

    microseconds: float = 0
    read: float = 0
    written: float = 0

    def plus(self, other: "Played", times: float = 1) -> "Played":
        return Played(*(own + times * more for own, more in zip(self, other, strict=True)))


@dataclass
class _Activity:
    left_us: float
    rate: float
    """Its bytes on the bus in each microsecond."""


class _Board:
    def __init__(self, profile: Profile, price: Callable[[Call], Played | None]) -> None:
        self._profile, self._price = profile, price
        self._queues = defaultdict[int | None, deque[_Activity]](deque)
        """What each core has yet to do, and under None the CPU."""
        self.total = Played()

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Post):
                self._add(step.core, step.microseconds, step.bus_bytes)
            elif isinstance(step, Wait):
                self._wait(step.core, step.later)
            elif isinstance(step, Each):
                address, count = step.cells[:2].tolist()
                numbers = (ctypes.c_int64 * count).from_address(address) if address else [0] * count
                for number in numbers:
                    self.run(step.bodies.programs[number].steps)
            else:
                self._call(step)

    def _call(self, call: Call) -> None:
        read, written = call.traffic or Traffic()
        own = self._price(call) or Played(read / self._profile.host_rate, read, written)
        self.total = self.total.plus(own._replace(microseconds=0))
        self._add(None, own.microseconds, own.read + own.written)
        self._wait(None, 0)

    def _add(self, worker: int | None, microseconds: float, nbytes: float) -> None:
        if microseconds > 0:
            self._queues[worker].append(_Activity(microseconds, nbytes / microseconds))

    def _wait(self, worker: int | None, later: int) -> None:
        while len(self._queues[worker]) > later:
            busy = [queue for queue in self._queues.values() if queue]
            progress = min(queue[0].left_us for queue in busy)
            slowdown = max(1, sum(queue[0].rate for queue in busy) / self._profile.bus_rate)
            self.total = self.total.plus(Played(progress * slowdown))
            for queue in busy:
                queue[0].left_us -= progress
                if queue[0].left_us <= 0:
                    queue.popleft()


def play(
    steps: Sequence[Step],
    profile: Profile,
    price: Callable[[Call], Played | None] = lambda call: None,
) -> Played:
    """A call takes as long as reading its `traffic` does, unless `price` knows better."""
    board = _Board(profile, price)
    board.run(steps)
    return board.total
