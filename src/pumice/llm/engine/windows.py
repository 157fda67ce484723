"""The pages of layers with a sliding window, which are reused once they have left it.

Those layers have a pool of their own. The scheduler counts in the other pool's pages, and each of
those may have a twin here, with the same tokens. A page keeps its twin while some prefix's window
needs it. A prefix can be continued only from a length whose whole window has twins.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from pumice.compiler.pages import PAGE, first_page
from pumice.errors import OutOfMemoryError
from pumice.host.sizes import ceil_div


class Holder(Protocol):
    """What windows need to know of a `Prefix`."""

    length: int
    pages: list[int]
    borrowed: int | None
    anchors: tuple[int, ...]


def most_pages(window: int) -> int:
    """That one sequence needs at once: its window, and its next chunk."""
    return ceil_div(window - 1, PAGE) + 2


class Windows:
    """Keeps within `capacity` pages. `grow(count)` gives the pool that many."""

    def __init__(self, size: int, capacity: int, grow: Callable[[int], None]) -> None:
        self.size, self.capacity, self._grow = size, capacity, grow
        self.count = 0
        self.twins: dict[int, int] = {}

    def has_room(self, lengths: Iterable[int]) -> bool:
        """For sequences of these lengths, all at once."""
        return sum(min(ceil_div(n, PAGE), most_pages(self.size)) for n in lengths) <= self.capacity

    def usable(self, prefix: Holder, length: int) -> int:
        """The most tokens of a prefix, up to `length`, from which a sequence can go on."""
        while not all(page in self.twins for page in self._seen(prefix, length)):
            length = (length - 1) // PAGE * PAGE
        return length

    def provide(self, held: Holder, live: Sequence[Holder], kept: Sequence[Holder]) -> bool:
        """Gives twins to the pages that its next run may write. Says if there were enough."""
        for page in held.pages[held.length // PAGE : ceil_div(held.length + PAGE, PAGE)]:
            if page not in self.twins:
                if (twin := self._spare(live, kept)) is None:
                    return False
                self.twins[page] = twin
        return True

    def add_page(self) -> None:
        self._grow(self.count + 1)
        self.count += 1
        self.capacity = max(self.capacity, self.count)

    def _seen(self, prefix: Holder, length: int, ahead: int = 0) -> list[int]:
        return prefix.pages[first_page(length, self.size) : ceil_div(length + ahead, PAGE)]

    def _spare(self, live: Sequence[Holder], kept: Sequence[Holder]) -> int | None:
        """One that no window needs, or a new one, or one that was only kept for a later prompt."""
        if free := set(range(self.count)).difference(self.twins.values()):
            return min(free)
        needed = {page for x in live for page in (*self._seen(x, x.length, PAGE), x.borrowed)}
        # The higher a page's rank, the more recently was a prompt used that wants it.
        ranks = {
            page: rank
            for rank, x in enumerate((*kept, *live), 1)
            for length in (x.length, *x.anchors)
            for page in self._seen(x, min(length, x.length))
        }
        page = min(self.twins.keys() - needed, key=lambda x: ranks.get(x, 0), default=None)
        if (page is None or page in ranks) and self.count < self.capacity:
            try:
                self.add_page()
                return self.count - 1
            except OutOfMemoryError:
                self.capacity = self.count
        return None if page is None else self.twins.pop(page)
