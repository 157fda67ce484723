"""Runs tokens through a network, and remembers which ones its key-value cache holds.

A caller always passes its whole sequence, and only what the cache lacks is computed. That one rule
gives decoding, prefix reuse between turns, and recovery after an error or an interrupt. Recurrent
layers can only go back to a snapshot, so the tokens since then are computed again.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np

from pumice.compiler.pages import PAGE, Entry
from pumice.errors import ModelError
from pumice.graph.node import Tensor
from pumice.host.sizes import ceil_div
from pumice.host.types import Floats
from pumice.nn.decoder import Decoder
from pumice.nn.recurrence import Recurrence
from pumice.runtime.device import Device, pool_on

# Called with the work done so far and the work in all.
Progress = Callable[[int, int], None]

# A program is compiled for each row count, so chunks are padded to one of these. Even a lone token
# of a prompt is: one row would take decoding's attention, which rounds differently, and an answer
# would then depend on how much of its prompt was cached.
_BUCKETS = (8, 16, 32, 64, 128, 192, PAGE)
_CHUNK = PAGE
# Rows through the head at a time: each takes a vocabulary's worth of device memory.
_HEAD_ROWS = 64
# The CPU's attention rounds by where a chunk starts and ends. For answers that repeat, every prompt
# is cut at the multiples of this, and only whole chunks are reused.
_CPU_GRAIN = 64


def bucket(rows: int) -> int:
    return next(size for size in _BUCKETS if size >= rows)


def chunk_sizes(position: int, count: int) -> list[int]:
    """Splits `count` tokens, at the cache's pages if that costs no more chunks or padding."""

    def split(first: int) -> list[int]:
        whole, rest = divmod(count - first, _CHUNK)
        return [size for size in (first, *[_CHUNK] * whole, rest) if size]

    aligned, plain = split(min(count, -position % _CHUNK)), split(0)
    is_free = len(aligned) <= len(plain) and sum(map(bucket, aligned)) <= sum(map(bucket, plain))
    return aligned if is_free else plain


class Runner:
    def __init__(self, network: Decoder, device: Device) -> None:
        pool = pool_on(device, network.geometry)

        def body(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            return network.body(x, cos, sin, pool)

        def step(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            return network.head(body(x, cos, sin))

        self._network = network
        self._pool = pool
        self._recurrence = Recurrence() if network.geometry.state_size else None
        self._body = device.compile(body)
        self._head = device.compile(network.head)
        self._step = device.compile(step)
        self._ids: list[int] = []
        self._lock = threading.RLock()
        self._on_npu = bool(device.cores)
        self._repeatable = False
        self._grain = 1
        self._prefilled = 0
        self.owner: object = None
        """Whose prompts come next. A prompt reuses nothing that was computed for another owner."""
        self._cached_for: object = None

    @property
    def is_recurrent(self) -> bool:
        return self._recurrence is not None

    def make_repeatable(self) -> None:
        """From now on a prompt's logits don't depend on what came before it.

        Decoding rounds differently from prefill, so a prompt computes decoded tokens again.
        """
        with self._lock:
            self._keep(0)
            self._repeatable = True
            self._grain = 1 if self._on_npu else _CPU_GRAIN

    def prefill(
        self, ids: list[int], progress: Progress | None = None, lasting: int | None = None
    ) -> tuple[Floats, int]:
        """The logits of the token after `ids`, and how many of `ids` came from the cache.

        `lasting` says how many of `ids` the next prompt will likely start with, if not all.
        """
        with self._lock:
            self._forget_others()
            usable = self._ids[: self._prefilled] if self._repeatable else self._ids
            shared, lasting = (
                min(count, len(ids) - 1) // self._grain * self._grain
                for count in (shared_length(usable, ids), lasting or len(ids))
            )
            reused = self._keep(shared)
            # Prompts are apt to part where they just did, as they do after a system prompt.
            marks = {shared, lasting} if self.is_recurrent else set()
            for stop in (*sorted(mark for mark in marks if mark > reused), len(ids)):
                for size in self._chunks_until(stop):
                    start = len(self._ids)
                    if progress:
                        progress(start - reused, len(ids) - reused)
                    hidden = self._run(self._body, ids[start : start + size], bucket(size))
                    self._prefilled = len(self._ids)
                if self._recurrence and stop in marks:
                    self._recurrence.snapshot()
            logits = self._checked(self._head(hidden[-1:]))[0]
            if progress:
                progress(len(ids) - reused, len(ids) - reused)
            return logits, reused

    def read_ahead(self, ids: list[int], progress: Progress) -> None:
        """Computes as much of `ids` as a later prompt that starts with them could reuse."""
        count = len(ids) // self._grain * self._grain
        with self._lock:
            self._forget_others()
            if count > shared_length(self._ids[: self._prefilled], ids):
                # A prompt's last token is never reused, so any will do.
                self.prefill([*ids[:count], 0], progress)

    def decode(self, ids: list[int]) -> Floats:
        """The logits of the token after `ids`, of which usually only the last is new."""
        with self._lock:
            self._forget_others()
            if self._ids != ids[:-1] or self._keep(len(ids) - 1) < len(ids) - 1:
                return self.prefill(ids)[0]
            logits: Floats = self._checked(self._run(self._step, ids[-1:], 1))[0]
            return logits

    def warm_up(self) -> None:
        """Compiles and runs the decoding step, and leaves the cache empty."""
        with self._lock:
            self._keep(0)
            self._run(self._step, [0], 1)
            self._keep(0)

    def check(self) -> None:
        """Raises if even the shortest answer would fail. It leaves the cache empty."""
        with self._lock:
            self.prefill([0])
            self.decode([0, 0])
            self._keep(0)

    def all_logits(self, ids: list[int]) -> Floats:
        """The logits after each of `ids`, from an empty cache."""
        logits = np.empty((len(ids), self._network.config.vocab_size), np.float32)
        with self._lock:
            self._keep(0)
            for start in range(0, len(ids), _CHUNK):
                chunk = ids[start : start + _CHUNK]
                hidden = self._run(self._body, chunk, bucket(len(chunk)))
                for row in range(0, len(hidden), _HEAD_ROWS):
                    rows = hidden[row : row + _HEAD_ROWS]
                    result = self._head(_padded(rows, bucket(len(rows))))[: len(rows)]
                    logits[start + row : start + row + len(rows)] = self._checked(result)
        return logits

    def _chunks_until(self, stop: int) -> list[int]:
        start = len(self._ids)
        if self._grain == 1:
            return chunk_sizes(start, stop - start)
        return [min(self._grain, stop - at) for at in range(start, stop, self._grain)]

    def _forget_others(self) -> None:
        """Empties the cache, and with it the recurrent snapshots, if the owner has changed."""
        if self._cached_for != self.owner:
            self._keep(0)
            self._cached_for = self.owner

    def _keep(self, count: int) -> int:
        """Keeps as many of the first `count` tokens as it can, and returns how many."""
        if self._recurrence:
            count = self._recurrence.rewind(count)
        del self._ids[count:]
        self._prefilled = min(self._prefilled, count)
        return count

    def _run(self, function: Callable[..., Floats], ids: Sequence[int], rows: int) -> Floats:
        x = self._network.embedding(ids)
        cos, sin = self._network.config.rope.cos_sin(len(self._ids), len(ids))
        start, count, recurrence = len(self._ids), len(ids), self._recurrence
        self._pool.grow(pages := ceil_div(start + count, PAGE))
        with recurrence.advancing(count) if recurrence else nullcontext((0, 1)) as slots:
            self._pool.point_at([Entry(start, count, range(pages), rows > 1, *slots)])
            result = function(_padded(x, rows), _padded(cos, rows), _padded(sin, rows))
        self._ids += ids
        return result[: len(ids)]

    def _checked(self, logits: Floats) -> Floats:
        if not np.isfinite(logits).all():
            self._keep(0)
            raise ModelError(
                "The model gave non-finite logits. Its weights are probably damaged: "
                "check them with 'pumice verify', or download them again."
            )
        return logits


def shared_length(cached: list[int], ids: list[int]) -> int:
    pairs = enumerate(zip(cached, ids, strict=False))
    return next((index for index, (old, new) in pairs if old != new), min(len(cached), len(ids)))


def _padded(x: Floats, rows: int) -> Floats:
    return x if len(x) == rows else np.pad(x, ((0, rows - len(x)), (0, 0)))
