"""Keeps track of which parts of a range of addresses are free."""

from bisect import bisect


class Gaps:
    def __init__(self, low: int, high: int) -> None:
        self.free = [(low, high)]
        """The free ranges as (start, end), sorted. No two touch."""

    def take_first(self, size: int) -> int | None:
        """Takes the lowest `size` free bytes in a row, if there are any, and says where."""
        start = next((low for low, high in self.free if high - low >= size), None)
        if start is not None:
            self.take(start, size)
        return start

    def take(self, start: int, size: int) -> None:
        """These bytes must be free."""
        index = bisect(self.free, start, key=lambda gap: gap[0]) - 1
        low, high = self.free[index]
        self.free[index : index + 1] = [
            (a, b) for a, b in ((low, start), (start + size, high)) if a < b
        ]

    def give(self, start: int, size: int) -> None:
        end = start + size
        first = last = bisect(self.free, (start, end))
        if first and self.free[first - 1][1] == start:
            first -= 1
            start = self.free[first][0]
        if last < len(self.free) and self.free[last][0] == end:
            end = self.free[last][1]
            last += 1
        self.free[first:last] = [(start, end)]
