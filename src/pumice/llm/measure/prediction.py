"""A model's size and speed on a board, predicted from its config alone.

The real network is traced over weights that have a shape and no data, and the timing model prices
each node. CPU and NPU get no credit for overlap, and a pass of the CPU over some memory costs the
bytes that it reads. A second figure plays the real steps, and is a bound on what overlap gains.
"""

from bisect import bisect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from pumice.compiler.pages import PAGE
from pumice.compiler.target import Target
from pumice.compiler.timeline import Played
from pumice.driver.abi import WINDOW
from pumice.graph.op import Work
from pumice.host.sizes import round_up
from pumice.llm.engine.engine import FEWEST_STATES
from pumice.llm.engine.runner import FLOAT_ROWS
from pumice.llm.engine.scheduler import MOST_SEQUENCES, bucket, chunk_sizes
from pumice.llm.engine.windows import most_pages
from pumice.llm.measure.sketch import Sketch
from pumice.llm.packs.matrices import expected_formats
from pumice.nn.decoder import DecoderConfig

SLOW_SUBMIT_US = 130.0
"""Between the best and the worst that other stacks measure."""

MOST_MEMORY = 32 << 30
"""That of the largest board. Either driver has windows enough for weights of that size."""

_SCRATCH_BYTES = 256 << 20
_MOST_PLAYED_RUNS = 16  # of a longer prompt's full runs, so many stand for all
_FLOAT = np.dtype(np.float32)


@dataclass(frozen=True)
class Speed:
    """Of `tokens` tokens, after a context of `context`. The counts are for all of them."""

    tokens: int
    context: int
    tokens_per_second: float
    tokens_per_second_at_slow_submits: float
    device_us: float
    host_us: float
    tasks: int
    submits: int
    host_bytes_read_per_token: int | None
    host_bytes_written_per_token: int | None
    """These two are for a sequence by itself. They are None if it fits on no board."""
    tokens_per_second_with_overlap: float | None = None
    """A bound, for a prompt."""


@dataclass(frozen=True)
class Prediction:
    weight_bytes: int
    kv_bytes_per_token: int
    window: int | None
    kv_bytes_per_token_past_window: int
    memory_bytes: int
    """Weights, scratch, recurrent states, and each sequence's cache of the longer context."""
    addressable_bytes: int
    """The first window, which must hold the cache. Weights go on to others."""
    fits: bool
    longest_context: int
    prefill: Speed
    decode: Speed


def _decoding(sketch: Sketch, sequences: int, context: int) -> Work:
    """One token of each. Their products share runs, but attention is each sequence's own."""
    widest = FLOAT_ROWS if sketch.has_floats else MOST_SEQUENCES
    tokens = range(context, context + 1)
    work = Work().plus(sketch.body(1, tokens, shared=False), sequences)
    for start in range(0, sequences, widest):
        rows = bucket(min(widest, sequences - start), is_prompt=False)
        work = work.plus(sketch.head(rows)).plus(sketch.body(rows, tokens, own=False))
    return work


def _runs(prompt: int, is_recurrent: bool) -> list[range]:
    # The last token goes by itself, after a snapshot of the recurrent state.
    sizes = [*chunk_sizes(0, prompt - 1), 1] if is_recurrent else chunk_sizes(0, prompt)
    return [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _played(sketch: Sketch, runs: list[range]) -> Played:
    full = [run for run in runs if len(run) == PAGE]
    count = min(len(full), _MOST_PLAYED_RUNS)
    samples = [
        (full[(2 * i + 1) * len(full) // (2 * count)], len(full) / count) for i in range(count)
    ]
    total = sketch.played_head()
    for run, weight in [*samples, *((run, 1) for run in runs if len(run) < PAGE)]:
        total = total.plus(sketch.played_body(bucket(len(run)), run), weight)
    return total


def _speed(work: Work, target: Target, tokens: int, context: int, each: Played | None) -> Speed:
    """`each` is one token's share of the played steps."""
    us = work.npu_us + work.cpu_us
    slow_us = us + work.waits * max(0, SLOW_SUBMIT_US - target.profile.submit_us)
    rates = (1e6 * tokens / us, 1e6 * tokens / slow_us)
    read, written = (round(each.read), round(each.written)) if each else (None, None)
    counts = work.tasks, work.submits, read, written
    return Speed(tokens, context, rates[0], rates[1], work.npu_us, work.cpu_us, *counts)


def predict(
    config: DecoderConfig,
    quant: str | Mapping[str, str],
    target: Target,
    prompt: int,
    context: int,
    sequences: int = 1,
) -> Prediction:
    """For a prompt of `prompt` tokens, and for a token after `context` in each of `sequences`.

    `quant` is the model's precision, or the format of each matrix.
    """
    formats = expected_formats(config.tensors, quant) if isinstance(quant, str) else quant
    sketch = Sketch(config, formats, target)
    state_size = sketch.network.geometry.state_size
    prefill, runs = sketch.head(), _runs(prompt, bool(state_size))
    for run in runs:
        prefill = prefill.plus(sketch.body(bucket(len(run)), run))
    decode = _decoding(sketch, sequences, context)

    network = sketch.network
    kv_bytes = network.geometry.page_bytes // PAGE
    sliding_bytes = kv_bytes * network.sliding_layers // network.geometry.layers

    def cache_bytes(tokens: int) -> int:
        held = round_up(tokens, PAGE)
        released = max(held - most_pages(network.window) * PAGE, 0)
        return sequences * (kv_bytes * held - sliding_bytes * released)

    addressable = WINDOW * (1 if target.shares_memory else len(target.cores))
    states = max(FEWEST_STATES, 1 + 2 * sequences)
    fixed = sketch.weight_bytes + _SCRATCH_BYTES + states * state_size * _FLOAT.itemsize
    cache = cache_bytes(max(prompt, context + 1))
    room = max(0, min(addressable - _SCRATCH_BYTES, MOST_MEMORY - fixed))
    read, decoded = None, None
    if cache <= room:  # the steps of what no board holds could take hours to list
        read = Played().plus(_played(sketch, runs), 1 / prompt)
        decoded = sketch.played_head().plus(sketch.played_body(1, range(context, context + 1)))
    return Prediction(
        weight_bytes=sketch.weight_bytes,
        kv_bytes_per_token=kv_bytes,
        window=network.window or None,
        kv_bytes_per_token_past_window=kv_bytes - sliding_bytes,
        memory_bytes=fixed + cache,
        addressable_bytes=addressable,
        fits=cache <= room,
        longest_context=bisect(range(1, config.context_length + 1), room, key=cache_bytes),
        prefill=replace(
            _speed(prefill, target, prompt, 0, read),
            tokens_per_second_with_overlap=read and 1e6 / read.microseconds,
        ),
        decode=_speed(decode, target, sequences, context, decoded),
    )
