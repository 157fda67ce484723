"""Merges an adapter into each tensor of a checkpoint as that is read.

The model then runs as fast as without the adapter. `adapter.py` works out the changes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from pumice.host.types import Array, Shape
from pumice.store.checkpoint import Checkpoint, row_blocks


class Factors(NamedTuple):
    """`scale * B @ A` is added to a linear layer, and its transpose to an embedding."""

    a: str
    b: str
    scale: float
    is_embedding: bool


class Tokens(NamedTuple):
    """The tensor `name` has a row for each of these tokens, which replaces the base model's."""

    name: str
    ids: list[int]


class Change(NamedTuple):
    """What an adapter does to one tensor. The strings name tensors of the adapter."""

    shape: Shape
    whole: str | None
    factors: Factors | None
    tokens: Tokens | None


class Adapted(Checkpoint):
    def __init__(
        self, base: Checkpoint, adapter: Checkpoint, changes: Mapping[str, Change]
    ) -> None:
        vars(self).update(vars(base))
        self.paths = base.paths + adapter.paths
        self.adapter, self._base, self._changes = adapter, base, changes
        self._merge = lru_cache(1)(partial(_read_merge, adapter, changes))  # for a tensor's blocks

    def shape(self, name: str) -> Shape:
        return self._changes[name].shape if name in self._changes else self._base.shape(name)

    def dtype(self, name: str) -> np.dtype[Any]:
        holder, stored = self._holder(name)
        return np.dtype(np.float32) if self._is_merged(name) else holder.dtype(stored)

    def samples(self) -> Iterator[Array]:
        yield from self._base.samples()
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
        return (self.adapter, change.whole) if change and change.whole else (self._base, name)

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
    product, replaced = None, {}
    if factors:
        a, b = (adapter.float32(each) for each in (factors.a, factors.b))
        b = factors.scale * b
        # In float64, a row rounds to the same float32 however many rows are asked for at once.
        product = (a.T, b.T.astype(np.float64)) if factors.is_embedding else (b, a)
    if tokens:
        replaced = dict(zip(tokens.ids, adapter.float32(tokens.name), strict=True))
    return _Merge(product, replaced)


@dataclass(frozen=True)
class _Merge:
    product: tuple[Array, Array] | None
    """Two matrices whose product is added."""
    replaced: Mapping[int, Array]

    def __call__(self, values: Array, rows: Sequence[int]) -> Array:
        """Merges `values`, which are the tensor's rows of these numbers."""
        merged = values.astype(np.float32)
        if self.product:
            merged += self.product[0][rows] @ self.product[1]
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
