"""Brings a program's steps up to date with their pool and its batch, before each run."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.lower.itinerary import Itinerary
from pumice.compiler.lower.page_walk import PageWalk
from pumice.compiler.pages import PAGE, Entry, Geometry, PagePool, first_page, within
from pumice.host.sizes import ceil_div
from pumice.host.types import Array


class Block(NamedTuple):
    """Some rows of q. `skip` is how many more tokens than queries a run appends."""

    rows: range
    skip: int
    causal: bool
    window: int

    def cursor(self, start: int, count: int) -> tuple[int, int, range]:
        """Its position, live rows and pages, in a run that appends `count` tokens from `start`.

        The position counts from the first of those pages.
        """
        live = len(range(count - self.skip)[self.rows.start : self.rows.stop])
        # A block sees the tokens up to its own end, which without a mask is the last token.
        end = start + (self.skip + self.rows.start + live if self.causal else count)
        first = first_page(end - live, self.window)
        return end - live - first * PAGE, live, range(first, ceil_div(end, PAGE) if live else 0)


class Chunk:
    """What the nodes that compute the same rows of a run have in common."""

    def __init__(self, pool: PagePool, rows: range) -> None:
        self.pool, self._rows, self._built = pool, rows, len(pool.pages)
        self.cell: Array = np.zeros(1, np.int64)
        """The address of its part of the batch, as an array of `pm_sequence`."""
        self.walks: set[PageWalk] = set()
        self.itineraries: dict[Block, Itinerary] = {}
        self.macs: Counter[tuple[bool, int, int]] = Counter()
        """For one query and token, by whether they are on the NPU, by `skip` and by window."""

    def follow(self) -> None:
        pool, batch = self.pool, within(self.pool.batch, self._rows)
        if self.walks and any(entry.suits_npu for entry in pool.batch[1:]):
            raise ValueError("attention: on the NPU, only a batch's first entry may be a prompt")
        self._laid_out = pool.lay_out(batch)
        self.cell[0] = self._laid_out[0].buffer_info()[0]
        if self._built < len(pool.pages):
            for walk in self.walks:
                walk.extend()
            self._built = len(pool.pages)
        prompt = batch[0] if batch and batch[0].suits_npu else Entry(0, 0, ())
        for block, itinerary in self.itineraries.items():
            position, live, seen = block.cursor(prompt.start, prompt.rows)
            itinerary.follow(position, live, prompt.pages[seen.start : seen.stop])
        for (on_npu, skip, window), macs in self.macs.items():
            for entry in batch:
                end = entry.start + entry.rows
                work = macs * (entry.rows - skip) * min(end, window or end)
                pool.backend.varying_macs[on_npu and entry.suits_npu] += work


class Follower:
    """A program calls one before each run, for each of its pools."""

    def __init__(self, pool: PagePool) -> None:
        self._pool, self._most_rows = pool, math.inf
        self._chunks: dict[range, Chunk] = {}

    @staticmethod
    def chunk(builder: Builder, cache: Any, rows: int, geometry: Geometry) -> Chunk:
        """That of a node with so many rows and this `CacheLayer`.

        Without one, a node's rows are a whole sequence, written over the last call's.
        """
        if cache:
            pool, before, after = cache.pool, cache.rows_before, cache.rows_after
        else:
            pool, before, after = PagePool(builder.backend, geometry, scratch=True), 0, 0
            pool.grow(ceil_div(rows, PAGE) if geometry.layers else 0)
            pool.batch = [Entry(0, rows, range(len(pool.pages)))]
        follower = builder.before_run.setdefault(pool, Follower(pool))
        assert isinstance(follower, Follower)
        follower._most_rows = min(follower._most_rows, before + rows + after)
        own = range(before, before + rows)
        return follower._chunks.setdefault(own, Chunk(pool, own))

    def __call__(self) -> None:
        if not 0 < sum(entry.rows for entry in self._pool.batch) <= self._most_rows:
            raise ValueError(
                "attention: call the function inside `with cache.appending(count)`, "
                f"with a count from 1 to its {self._most_rows} rows"
            )
        for chunk in self._chunks.values():
            chunk.follow()
