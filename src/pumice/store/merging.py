"""Merges an adapter into each tensor of a checkpoint as that is read.

The model then runs as fast as without the adapter. `adapter.py` works out the changes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from pumice.host.types import Array, Shape
from pumice.store.checkpoint import Checkpoint, Derived, row_blocks


class Factors(NamedTuple):
    """`scale * B @ A`, or its transpose, is added to a tensor's rows from `first_row` on.

    For several `experts`, A has one's rows after another's, and B has their columns in turns.
    """

    a: str
    b: str
    scale: float
    is_transposed: bool
    first_row: int
    experts: int


class Tokens(NamedTuple):
    """The tensor `name` has a row for each of these tokens, which replaces the base model's."""

    name: str
    ids: list[int]


class Change(NamedTuple):
    """What an adapter does to one tensor. The strings name tensors of the adapter."""

    shape: Shape
    whole: str | None
    factors: tuple[Factors, ...]
    tokens: Tokens | None


class Adapted(Derived):
    def __init__(
        self, base: Checkpoint, adapter: Checkpoint, changes: Mapping[str, Change]
    ) -> None:
        super().__init__(base)
        self.paths = base.paths + adapter.paths
        self.adapter, self._changes = adapter, changes
        self._merge = lru_cache(1)(partial(_read_merge, adapter, changes))  # for a tensor's blocks

    def shape(self, name: str) -> Shape:
        return self._changes[name].shape if name in self._changes else self.base.shape(name)

    def dtype(self, name: str) -> np.dtype[Any]:
        holder, stored = self._holder(name)
        return np.dtype(np.float32) if self._is_merged(name) else holder.dtype(stored)

    def samples(self) -> Iterator[Array]:
        yield from self.base.samples()
        yield from self.adapter.samples()
        settings = self.adapter.paths[0]
        yield self.sources.read(settings, 0, self.sources.size(settings))

    def read(self, name: str, rows: range | None = None) -> Array:
        shape = self.shape(name)
        if not self._is_merged(name):
            return self._unmerged(name, rows or range(shape[0]))
        merge = self._merge(name)
        if rows:
            return merge(self._unmerged(name, rows), rows)
        merged = np.empty(shape, np.float32)
        for block in row_blocks(shape):
            merged[block.start : block.stop] = merge(self._unmerged(name, block), block)
        return merged

    def table(self, name: str) -> Any:
        stored = self._unmerged(name, range(self.shape(name)[0]))
        return _MergedTable(stored, self._merge(name)) if self._is_merged(name) else stored

    def table_bytes(self, name: str) -> int:
        (holder, stored), (rows, columns) = self._holder(name), self.shape(name)
        return rows * columns * holder.dtype(stored).itemsize

    def _holder(self, name: str) -> tuple[Checkpoint, str]:
        change = self._changes.get(name)
        return (self.adapter, change.whole) if change and change.whole else (self.base, name)

    def _is_merged(self, name: str) -> bool:
        change = self._changes.get(name)
        return bool(change and (change.factors or change.tokens))

    def _unmerged(self, name: str, rows: range) -> Array:
        """The rows of new tokens are zeros, if the merge is what gives their values."""
        holder, stored = self._holder(name)
        count = holder.shape(stored)[0]
        values = holder.read(stored, range(min(rows.start, count), min(rows.stop, count)))
        missing = len(rows) - len(values)
        return np.pad(values, ((0, missing), (0, 0))) if missing else values


def _read_merge(adapter: Checkpoint, changes: Mapping[str, Change], name: str) -> "_Merge":
    _, _, factors, tokens = changes[name]
    products, replaced = [], {}
    for each in factors:
        all_a, all_b = adapter.float32(each.a), each.scale * adapter.float32(each.b)
        for expert, a in enumerate(np.split(all_a, each.experts)):
            b = all_b[:, expert :: each.experts]
            # In float64, a row rounds to the same float32 however many rows are asked for at once.
            left, right = (a.T, b.T.astype(np.float64)) if each.is_transposed else (b, a)
            products.append((each.first_row + expert * len(left), left, right))
    if tokens:
        replaced = dict(zip(tokens.ids, adapter.float32(tokens.name), strict=True))
    return _Merge(products, replaced)


@dataclass(frozen=True)
class _Merge:
    products: Sequence[tuple[int, Array, Array]]
    """Each has a row's number, and two matrices whose product is added from that row on."""
    replaced: Mapping[int, Array]

    def __call__(self, values: Array, rows: Sequence[int]) -> Array:
        """Merges `values`, which are the tensor's rows of these numbers."""
        merged, numbers = values.astype(np.float32), np.asarray(rows)
        for first, left, right in self.products:
            if (inside := (first <= numbers) & (numbers < first + len(left))).any():
                merged[inside] += left[numbers[inside] - first] @ right
        if self.replaced:
            for place, row in enumerate(rows):
                if row in self.replaced:
                    merged[place] = self.replaced[row]
        return merged


@dataclass(frozen=True)
class _MergedTable:
    """Merges only the rows that are looked up, so the table stays as small as it is stored."""

    stored: Array
    merge: _Merge

    def __getitem__(self, rows: Sequence[int]) -> Array:
        return self.merge(self.stored[rows], rows)
