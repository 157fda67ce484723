"""The keys and values that attention keeps between calls."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from pumice.opset.attention import CacheLayer
from pumice.runtime.appends import Appends
from pumice.runtime.context import Context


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
        self._appends = Appends(layers)
        context.tie(self, self._pages)

    @property
    def length(self) -> int:
        """The tokens that it holds."""
        return self._length

    @property
    def nbytes(self) -> int:
        return self._pages.nbytes

    def __getitem__(self, layer: int) -> CacheLayer:
        layer = range(self._pages.layers)[operator.index(layer)]
        return CacheLayer(self._pages, layer, self._context, self._appends)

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
        pages, appends = self._pages, self._appends
        mine: set[int] = set()
        try:
            with self._context as site:
                self._require_idle("append to")
                start, appends.written = self._length, mine
                site.with_room(lambda: pages.point_at(start, count))
            try:
                yield
                with self._context:  # a call that was submitted inside still reads the position
                    if appends.written:
                        appends.commit(start)
                        self._length = start + count
                    else:
                        pages.clear(start, start + count)  # of what a call that failed has left
            except BaseException:
                self._length = start
                appends.truncate(start)
                if not self._context.closed:
                    with self._context:
                        pages.clear(start, start + count)
                raise
        finally:
            if appends.written is mine:
                appends.written = None
                pages.point_at(0, 0)

    def truncate(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""
        length = operator.index(length)
        if not 0 <= length <= self._length:
            raise ValueError(f"can't keep {length} of the cache's {self._length} tokens")
        if length < self._length:
            with self._context:
                self._require_idle("truncate")
                self._pages.clear(length, self._length)
                self._length = length
                self._appends.truncate(length)
