"""Runs texts of any lengths through a network together, and gives a vector for each token.

The texts' rows follow one another with no padding between them, and each text has KV pages of its
own, so it attends only to itself. A short text's attention is too small to repay the NPU's submits,
and stays on the CPU. A long one has a run to itself. So where a text is computed depends on its own
length alone.
"""

import threading
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from pumice.compiler.pages import PAGE, Entry
from pumice.errors import ModelError
from pumice.graph.node import Tensor
from pumice.host.sizes import ceil_div, cut, round_up
from pumice.host.types import Floats
from pumice.llm.embedding.texts import Text
from pumice.nn.decoder import Decoder
from pumice.nn.encoder import Encoder
from pumice.runtime.device import Device, pool_on

_RUN_ROWS = 512
_SHORT_ROWS = 128
_MOST_TEXTS = 64
_PAGE_BYTES = 256 << 20  # for the texts that share a run


def _bucket(rows: int) -> int:
    """Each size is a program. With four to an octave, a tenth of the rows are padding."""
    return round_up(rows, max(16, 1 << max(rows.bit_length() - 3, 0)))


class Runs:
    def __init__(self, network: Decoder | Encoder, device: Device) -> None:
        if network.geometry.state_size:
            raise ModelError("A model with recurrent layers is not supported as an embedder.")
        self._network, self._pool = network, (pool := pool_on(device, network.geometry))
        self._most_texts = max(1, min(_MOST_TEXTS, _PAGE_BYTES // network.geometry.page_bytes))
        self._shared_rows = _SHORT_ROWS if device.cores else _RUN_ROWS
        self._lock = threading.Lock()

        def forward(*inputs: Tensor) -> Tensor:
            if isinstance(network, Decoder):
                x, cos, sin = inputs
                return network.head(network.body(x, cos, sin, pool))
            return network.body(inputs[0], pool)

        self._forward = device.compile(forward)

    def vectors(self, texts: Sequence[Text]) -> Iterator[tuple[int, Floats]]:
        """Each text's index and its [tokens, size] vectors, the longest first."""
        for group in self._groups([len(text.ids) for text in texts]):
            with self._lock:
                found = self._run([texts[index] for index in group])
            if not np.isfinite(found).all():
                raise ModelError("The model gave non-finite values. Download its weights again.")
            ends = np.cumsum([len(texts[index].ids) for index in group[:-1]], dtype=int)
            yield from zip(group, np.split(found, ends), strict=True)

    def _groups(self, sizes: list[int]) -> Iterator[list[int]]:
        """A run takes the longest texts that are left, and fills up with the shortest."""
        left = deque(sorted(range(len(sizes)), key=sizes.__getitem__))
        while left:
            group = [left.pop()]
            room = _RUN_ROWS - sizes[group[0]] if sizes[group[0]] <= self._shared_rows else 0
            while left and sizes[left[0]] <= room and len(group) < self._most_texts:
                group.append(left.pop() if sizes[left[-1]] <= room else left.popleft())
                room -= sizes[group[-1]]
            yield group

    def _run(self, texts: list[Text]) -> Floats:
        pages: list[range] = []
        for text in texts:
            first = pages[-1].stop if pages else 0
            pages.append(range(first, first + ceil_div(len(text.ids), PAGE)))
        self._pool.grow(pages[-1].stop)
        if len(texts) == 1 and isinstance(self._network, Decoder):  # which can go in chunks
            chunks = cut(range(len(texts[0].ids)), _RUN_ROWS)
            return np.concatenate([self._rows(texts, [chunk], pages) for chunk in chunks])
        return self._rows(texts, [range(len(text.ids)) for text in texts], pages)

    def _rows(self, texts: list[Text], spans: list[range], pages: list[range]) -> Floats:
        batch, inputs, count = [], [], sum(map(len, spans))
        for text, span, own in zip(texts, spans, pages, strict=True):
            used, is_short = own[: ceil_div(span.stop, PAGE)], len(text.ids) <= _SHORT_ROWS
            batch.append(Entry(span.start, len(span), used, is_short=is_short))
            inputs.append(self._inputs(text, span))
        self._pool.point_at(batch)
        padding = ((0, _bucket(count) - count), (0, 0))
        joined = (np.pad(np.concatenate(parts), padding) for parts in zip(*inputs, strict=True))
        vectors: Floats = self._forward(*joined)[:count]
        return vectors

    def _inputs(self, text: Text, span: range) -> list[Floats]:
        network, ids = self._network, text.ids[span.start : span.stop]
        if isinstance(network, Decoder):
            angles = network.config.rope.cos_sin(span.start, len(span), len(text.ids))
            return [network.embedding(ids), *angles]
        return [network.embedding(ids, text.types)]
