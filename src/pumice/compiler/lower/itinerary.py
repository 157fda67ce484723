"""The order in which a block of queries visits its pages, so that neither side waits for the other.

The NPU scores a page against the queries, the CPU weighs the scores, and the NPU multiplies the
weights by the values. While the CPU weighs one page, the NPU already scores the next. The products
wait in slots, and the CPU merges several at a time.

Each page's tasks hold fixed addresses, so the page's number in its pool decides which slot it has,
and which of two banks takes its scores and weights. Two pages of one bank can't overlap. That only
costs time: the result has the same bits in any pages.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

BANKS = 2
SLOTS = 8
MOST_LATER = 2
"""Of the jobs that follow a page's scoring on a core, by the time that the CPU needs the scores."""


class Stops(NamedTuple):
    """The numbers of a walk's bodies. `hands` is how many cores it uses."""

    hands: int

    def begin(self) -> int:
        return 0

    def wait(self, hand: int, later: int) -> int:
        return 1 + hand * (MOST_LATER + 1) + later

    def merge(self, count: int, is_first: bool) -> int:
        return self.wait(self.hands, 0) + 2 * (count - 1) + is_first

    def score(self, page: int) -> int:
        return self.merge(SLOTS + 1, False) + page * (1 + self.hands)

    def weigh(self, page: int, hand: int) -> int:
        return self.score(page) + 1 + hand


def _visits(stops: Stops, pages: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Each stop, with the index of the page that it is about."""
    hands, merged, is_early = range(stops.hands), 0, False
    yield stops.begin(), 0
    for index, page in enumerate(pages):
        if not is_early:
            yield stops.score(page), index
        # Jobs end in order. So once these scores are there, so are the products up to `finished`.
        later, finished = int(is_early), index - is_early
        is_early = index + 1 < len(pages) and bool((pages[index + 1] - page) % BANKS)
        if is_early:
            yield stops.score(pages[index + 1]), index + 1
            later += 1
        if any((page - other) % SLOTS == 0 for other in pages[merged:index]):
            yield from ((stops.wait(hand, later), index) for hand in hands)
            yield stops.merge(finished - merged, not merged), merged
            merged = finished
        for hand in hands:
            yield stops.wait(hand, later), index
            yield stops.weigh(page, hand), index
    yield from ((stops.wait(hand, 0), merged) for hand in hands)
    yield stops.merge(len(pages) - merged, not merged), merged


class Itinerary:
    """One block's. `cells` is an `itinerary` of `csrc/kernels/walk.c`, and starts as a list."""

    def __init__(self, stops: Stops) -> None:
        self._stops, self.cells = stops, np.zeros(7, np.int64)

    def follow(self, position: int, rows: int, pages: Sequence[int]) -> None:
        """For a run in which `rows` are live. `position` counts from the first of `pages`."""
        visits = list(_visits(self._stops, pages)) if rows else []
        bodies, indices = np.array(visits, np.int64).reshape(-1, 2).T.copy()
        self._arrays = bodies, indices, np.array(pages, np.int64) % SLOTS
        first, *others = (array.ctypes.data for array in self._arrays)
        self.cells[:] = (first, len(visits), 0, position, rows, *others)
