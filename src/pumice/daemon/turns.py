"""Gives the device to one client at a time: of those that wait, the one that has used it least."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

QUANTUM = 0.005
"""The seconds after which a client that can pause lets others go first."""


class Turns:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holder: Turn | None = None
        self.waiting: list[Turn] = []
        self.paused: set[Turn] = set()
        """Those that have given way in the middle of a request."""
        self.outwaiting = 0
        self.clock = 0.0
        """The holder's `rank`. No client comes back with less, so idling saves nothing up."""


class Turn:
    """One client's. All that the daemon's clients share is touched only inside one."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._granted = threading.Semaphore(0)
        self._since = self.rank = 0.0
        self.seconds = 0.0
        """How long it has held the device, in all."""

    def __enter__(self) -> None:
        turns = self._turns
        with turns.lock:
            self.rank = max(self.rank, turns.clock)
            if must_wait := bool(turns.holder):
                turns.waiting.append(self)
            else:
                turns.holder = self
        if must_wait:
            self._granted.acquire()
        self._since = time.monotonic()

    def __exit__(self, *_: object) -> None:
        turns, held = self._turns, time.monotonic() - self._since
        self.seconds += held
        with turns.lock:
            self.rank += held
            following = min(turns.waiting, key=lambda turn: turn.rank, default=None)
            turns.holder, turns.clock = following, (following or self).rank
            if following:
                turns.waiting.remove(following)
                following._granted.release()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Gives the turn up for work that touches nothing shared."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def pause(self) -> bool:
        """Queues again if the quantum is over, and says whether it was."""
        if time.monotonic() - self._since < QUANTUM:
            return False
        if not self._turns.outwaiting:
            self._turns.paused.add(self)
            self._queue_again()
            self._turns.paused.remove(self)
        return True

    def outwait(self) -> None:
        """Returns when no other request is paused. Meanwhile none pauses, so that this comes."""
        turns = self._turns
        turns.outwaiting += 1
        while turns.paused:
            self.rank = max(self.rank, *(turn.rank for turn in turns.paused))
            self._queue_again()
        turns.outwaiting -= 1

    def _queue_again(self) -> None:
        self.__exit__()
        self.__enter__()
