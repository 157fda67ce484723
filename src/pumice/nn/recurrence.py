"""The state of a network's recurrent layers, which can't be cut short as a key-value cache can.

A run reads one state and writes another. So a failed run costs nothing, and to take a snapshot is
only to refrain from reusing a state's slot.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

SNAPSHOTS = 4
STATES = SNAPSHOTS + 2
"""The most that are held at once."""


class _State(NamedTuple):
    tokens: int
    slot: int


class Recurrence:
    """All of its states are of starts of one sequence, so their lengths tell them apart."""

    def __init__(self) -> None:
        self._empty = self._current = _State(0, 0)
        self._snapshots: dict[int, _State] = {}

    def rewind(self, tokens: int) -> int:
        """Goes back to the latest state of at most so many tokens, and returns its length."""
        self._snapshots = {n: state for n, state in self._snapshots.items() if n <= tokens}
        if self._current.tokens > tokens:
            self._current = self._snapshots.get(max(self._snapshots, default=0), self._empty)
        return self._current.tokens

    def snapshot(self) -> None:
        """Keeps the present state, in place of the oldest snapshot if there is no room."""
        kept = self._snapshots | {self._current.tokens: self._current}
        self._snapshots = dict(list(kept.items())[-SNAPSHOTS:])

    @contextmanager
    def advancing(self, tokens: int) -> Iterator[tuple[int, int]]:
        """Gives the slots that one run reads and writes. An exception changes nothing."""
        before = self._current
        taken = {state.slot for state in (self._empty, before, *self._snapshots.values())}
        after = next(slot for slot in itertools.count() if slot not in taken)
        yield before.slot, after
        self._current = _State(before.tokens + tokens, after)
