"""The keys and values that attention keeps between calls."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from pumice.compiler.pages import PAGE, Batch, Entry, Geometry
from pumice.host.sizes import ceil_div
from pumice.opset.attention import CacheLayer
from pumice.runtime.appends import Appends
from pumice.runtime.context import Context


class Pool:
    """The handle of a `PagePool`, here or in the daemon. Its user decides who has which page."""

    def __init__(self, context: Context, geometry: Geometry, appends: Appends | None = None):
        self.geometry, self._context, self._appends = geometry, context, appends
        self.count = 0
        """Of its pages."""
        with context as site:
            self._held = site.pool(geometry)
        context.tie(self, self._held)

    def __getitem__(self, layer: int) -> CacheLayer:
        layer = range(self.geometry.layers)[operator.index(layer)]
        return CacheLayer(self._held, layer, self._context, self._appends)

    def grow(self, count: int) -> None:
        if count > self.count:
            with self._context as site:
                site.with_room(lambda: self._held.grow(count))
            self.count = count

    def copy(self, source: int, target: int) -> None:
        with self._context:
            self._held.copy(source, target)

    def point_at(self, batch: Batch) -> None:
        """Says what the next runs append."""
        self._held.batch = batch


class KVCache:
    """Made by `Device.kv_cache`. It grows by pages of 256 tokens, and keeps them for reuse."""

    def __init__(self, context: Context, layers: int, kv_heads: int, head_dim: int) -> None:
        layers, kv_heads, head_dim = map(operator.index, (layers, kv_heads, head_dim))
        if min(layers, kv_heads, head_dim) < 1:
            raise ValueError("a KV cache needs at least one layer, head and dimension")
        self._context = context
        self._length = 0
        self._appends = Appends(layers)
        self._pool = Pool(context, Geometry(layers, kv_heads, head_dim), self._appends)

    @property
    def length(self) -> int:
        """The tokens that it holds."""
        return self._length

    @property
    def nbytes(self) -> int:
        return self._pool.count * self._pool.geometry.page_bytes

    def __getitem__(self, layer: int) -> CacheLayer:
        return self._pool[layer]

    def __reduce__(self) -> NoReturn:
        raise TypeError("a KV cache can't be copied or pickled: fill another with the same tokens")

    def _require_idle(self, action: str) -> None:
        if self._appends.written is not None:
            raise ValueError(
                f"can't {action} a KV cache inside its own `appending`: end that first"
            )

    @contextmanager
    def appending(self, count: int) -> Iterator[None]:
        """Inside, attention appends its first `count` rows; any further rows are padding.

        Each layer takes one append. After an exception, or if no attention ran, the cache holds
        what it held before.
        """
        count = operator.index(count)
        if count < 1:
            raise ValueError(f"append at least one token, not {count}")
        pool, appends = self._pool, self._appends
        mine: set[int] = set()
        try:
            with self._context:
                self._require_idle("append to")
                start, appends.written = self._length, mine
                pool.grow(pages := ceil_div(start + count, PAGE))
                pool.point_at([Entry(start, count, range(pages))])
            try:
                yield
                with self._context:  # a call that was submitted inside still reads the position
                    if appends.written:
                        appends.commit(start)
                        self._length = start + count
            except BaseException:
                self._length = start
                appends.truncate(start)
                self._context.finish_submitted()
                raise
        finally:
            if appends.written is mine:
                appends.written = None
                pool.point_at(())

    def truncate(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""
        length = operator.index(length)
        if not 0 <= length <= self._length:
            raise ValueError(f"can't keep {length} of the cache's {self._length} tokens")
        if length < self._length:
            with self._context:
                self._require_idle("truncate")
                self._length = length
                self._appends.truncate(length)
