"""The state of a network's recurrent layers, which can't be cut short as a key-value cache can.

A run reads one state and writes another. So a failed run costs nothing, and to take a snapshot is
only to refrain from reusing a state's memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from pumice.llm.rope import Floats

SNAPSHOTS = 4
STATES = SNAPSHOTS + 2
"""The most that are held at once."""


class _State(NamedTuple):
    tokens: int
    values: Floats


class Recurrence:
    """All of its states are of starts of one sequence, so their lengths tell them apart."""

    def __init__(self, size: int) -> None:
        self.cursor = np.zeros(3, np.int64)
        """Programs read it by address: the tokens of a run, and its states before and after."""
        self._empty = self._current = _State(0, np.zeros(size, np.float32))
        self._snapshots: dict[int, _State] = {}
        self._spare: list[Floats] = []

    def rewind(self, tokens: int) -> int:
        """Goes back to the latest state of at most so many tokens, and returns its length."""
        self._snapshots = {n: state for n, state in self._snapshots.items() if n <= tokens}
        if self._current.tokens > tokens:
            self._move_to(self._snapshots.get(max(self._snapshots, default=0), self._empty))
        return self._current.tokens

    def snapshot(self) -> None:
        """Keeps the present state, in place of the oldest snapshot if there is no room."""
        kept = self._snapshots | {self._current.tokens: self._current}
        self._snapshots = dict(list(kept.items())[-SNAPSHOTS:])

    @contextmanager
    def advancing(self, tokens: int) -> Iterator[None]:
        """Inside, one run takes in its first `tokens` rows. After an exception nothing changed."""
        before = self._current
        after = self._spare.pop() if self._spare else np.empty_like(before.values)
        try:
            self.cursor[:] = tokens, before.values.ctypes.data, after.ctypes.data
            yield
        finally:
            self.cursor[:] = 0
        self._move_to(_State(before.tokens + tokens, after))

    def _move_to(self, state: _State) -> None:
        left, self._current = self._current, state
        if left is not self._empty and left.tokens not in self._snapshots:
            self._spare = [left.values]
