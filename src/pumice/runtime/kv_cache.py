"""The keys and values that attention keeps between calls."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pumice.runtime.context import Context
from pumice.runtime.site import HeldPages


class CacheLayer(NamedTuple):
    """What `ops.attention` takes as `cache`."""

    pages: HeldPages
    layer: int
    context: Context | None = None


class KVCache:
    """Made by `Device.kv_cache`. It grows by pages of 256 tokens, and keeps them for reuse."""

    def __init__(self, context: Context, layers: int, kv_heads: int, head_dim: int) -> None:
        layers, kv_heads, head_dim = map(operator.index, (layers, kv_heads, head_dim))
        if min(layers, kv_heads, head_dim) < 1:
            raise ValueError("a KV cache needs at least one layer, head and dimension")
        self._context = context
        self._length = 0
        with context as site:
            self._pages = site.pages(layers, kv_heads, head_dim)
        context.tie(self, self._pages)

    @property
    def length(self) -> int:
        """The tokens that it holds."""
        return self._length

    @property
    def nbytes(self) -> int:
        return self._pages.nbytes

    def __getitem__(self, layer: int) -> CacheLayer:
        return CacheLayer(
            self._pages, range(self._pages.layers)[operator.index(layer)], self._context
        )

    @contextmanager
    def appending(self, count: int) -> Iterator[None]:
        """Inside, attention appends its first `count` rows; any further rows are padding.

        After an exception the cache holds what it held before.
        """
        count = operator.index(count)
        if count < 1:
            raise ValueError(f"append at least one token, not {count}")
        start, pages = self._length, self._pages
        with self._context as site:
            site.with_room(lambda: pages.point_at(start, count))
        try:
            yield
            with self._context:  # a call that was submitted inside still reads the position
                self._length = start + count
        except BaseException:
            if not self._context.closed:
                with self._context:
                    pages.clear(start, start + count)
            raise
        finally:
            pages.point_at(0, 0)

    def truncate(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""
        length = operator.index(length)
        if not 0 <= length <= self._length:
            raise ValueError(f"can't keep {length} of the cache's {self._length} tokens")
        if length < self._length:
            with self._context:
                self._pages.clear(length, self._length)
            self._length = length
