"""Who holds which pages of a pool, and which starts of earlier sequences are kept for reuse.

A page or a slot is free when no prefix lists it. No count is kept beside those lists, so an
interrupt can't make the two disagree.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from pumice.compiler.pages import PAGE
from pumice.errors import OutOfMemoryError
from pumice.host.sizes import ceil_div
from pumice.llm.engine.windows import Windows

MOST_KEPT = 64
"""Every new sequence is compared with each of them."""

_CHEAP_TOKENS = 8  # computing so many again costs less than a page of their own is worth


def shared_length(one: list[int], other: list[int]) -> int:
    count, start = min(len(one), len(other)), 0
    while start < count and one[start : start + PAGE] == other[start : start + PAGE]:
        start += PAGE
    return next((i for i in range(start, count) if one[i] != other[i]), count)


@dataclass(eq=False)
class Prefix:
    """The first `length` of `ids`, as the pool holds them."""

    owner: object
    ids: list[int]
    length: int = 0
    exact: int = 0
    """Up to here the tokens are computed as a prompt's. Decoded ones are rounded differently."""
    pages: list[int] = field(default_factory=list)
    slot: int = 0
    """That of the recurrent state after `length` tokens. Slot 0 has the empty state."""
    borrowed: int | None = None
    """Another's page, which holds the last tokens until they are copied to this one's own."""
    author: object = None
    """The sequence that had to give this up, and will go on from it."""
    anchors: tuple[int, ...] = ()
    """Lengths from which a later prompt may well go on, so their sliding windows are kept."""

    def cut(self, length: int) -> "Prefix":
        ids, pages = self.ids[:length], self.pages[: ceil_div(length, PAGE)]
        return replace(self, ids=ids, length=length, exact=min(self.exact, length), pages=pages)


class Prefixes:
    """Keeps within `pages` pages and `slots` slots. A model without recurrent layers has no slots.

    `grow(count)` gives the pool that many pages. The methods take the running sequences' prefixes
    as `live`.
    """

    def __init__(
        self, pages: int, slots: int, grow: Callable[[int], None], windows: Windows | None = None
    ) -> None:
        self.capacity, self.slots, self._grow, self.windows = pages, slots, grow, windows
        self.count = 0
        self.kept: list[Prefix] = []
        """The least recently used comes first."""

    def keep(self, prefix: Prefix) -> None:
        if prefix.length:
            prefix = next((old for old in self.kept if self._covers(old, prefix)), prefix)
            others = [x for x in self.kept if x is not prefix and not self._covers(prefix, x)]
            self.kept = [*others, prefix][-MOST_KEPT:]

    def _covers(self, one: Prefix, other: Prefix) -> bool:
        """Whether `one` serves every request that `other` does."""
        fits = one.length == other.length if self.slots else one.length >= other.length
        is_alike = one.owner == other.owner and one.exact >= other.exact and other.author is None
        is_start = fits and is_alike and one.ids[: other.length] == other.ids
        return is_start and self.usable(one, other.length) == other.length

    def usable(self, prefix: Prefix, length: int) -> int:
        """From how many of its first `length` tokens a sequence can go on."""
        if self.slots:
            return length if length == prefix.length else 0
        return self.windows.usable(prefix, length) if self.windows else length

    def may_write(self, held: Prefix, live: Iterable[Prefix]) -> bool:
        """Whether `held` can go on in the page that it borrows, since nobody needs the rest."""
        page, length = held.borrowed, held.length
        if any(page in x.pages or page == x.borrowed for x in live if x is not held):
            return False
        longer = [x for x in self.kept if x.length > length and page in x.pages]
        if any(self.slots or x.author or x.length > length + _CHEAP_TOKENS for x in longer):
            return False
        self.kept = [x.cut(length) if x in longer else x for x in self.kept]
        return True

    def free_page(self, live: list[Prefix]) -> int | None:
        """One that nobody holds, or else a new one if the budget and the memory allow."""
        used = {page for x in (*live, *self.kept) for page in (*x.pages, x.borrowed)}
        page = next((page for page in range(self.count) if page not in used), None)
        if page is None and self.count < self.capacity:
            try:
                return self.new_page()
            except OutOfMemoryError:
                self.capacity = self.count
        return page

    def new_page(self) -> int:
        self._grow(self.count + 1)
        self.count += 1
        self.capacity = max(self.capacity, self.count)
        return self.count - 1

    def evict(self, live: list[Prefix]) -> bool:
        """Takes the last page from the oldest prefix that has one to spare, if any has."""
        needed = {page for x in live for page in x.pages}
        for index, prefix in enumerate(self.kept):
            if not needed.issuperset(prefix.pages):
                rest = 0 if self.slots else (len(prefix.pages) - 1) * PAGE
                self.kept[index : index + 1] = [prefix.cut(rest)] if rest else []
                return True
        return False

    def free_slot(self, taken: Iterable[int]) -> int:
        """Drops the oldest prefixes until there is one. `taken` must leave some."""
        wanted = set(range(1, self.slots)).difference(taken)
        while not (free := wanted.difference(x.slot for x in self.kept)):
            del self.kept[0]
        return min(free)
