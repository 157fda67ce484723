"""A model's size and speed on a board, predicted from its config alone.

The real network is traced over weights that have a shape and no data, and the compiler's own
passes place, fuse and schedule it. Each node is then priced by the timing model. CPU and NPU get no
credit for overlap, and a pass of the CPU over some memory costs the bytes that it reads.
"""

from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from pumice.compiler.backend import Backend
from pumice.compiler.fuse import fused
from pumice.compiler.pages import PAGE, PagePool
from pumice.compiler.place import placed
from pumice.compiler.planner import resident_packing
from pumice.compiler.pricing import planned_weight
from pumice.compiler.target import CPU, Target
from pumice.driver.abi import WINDOW
from pumice.graph.formats import format_of
from pumice.graph.leaves import Memory, PackedWeight
from pumice.graph.node import Tensor, tracing
from pumice.graph.op import Work
from pumice.graph.rewrite import ordered
from pumice.host.sizes import round_up
from pumice.llm.engine.engine import FEWEST_STATES
from pumice.llm.engine.runner import FLOAT_ROWS
from pumice.llm.engine.scheduler import MOST_SEQUENCES, bucket, chunk_sizes
from pumice.llm.engine.windows import most_pages
from pumice.llm.packs.matrices import expected_formats
from pumice.nn.decoder import DecoderConfig, Layer, Recurrent
from pumice.nn.loader import Loader
from pumice.opset.attention import CacheLayer, Remembering

SLOW_SUBMIT_US = 130.0
"""Between the best and the worst that other stacks measure."""

MOST_MEMORY = 32 << 30
"""That of the largest board. Either driver has windows enough for weights of that size."""

_SCRATCH_BYTES = 256 << 20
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


def _priced(
    output: Tensor, target: Target, tokens: range, own: bool = True, shared: bool = True
) -> Work:
    """The nodes that use a sequence's `own` memory, and those whose rows can be `shared`."""
    total = Work()
    for node in ordered(fused(placed([output], target, "auto"), target)):
        if node.is_computed and (own if isinstance(node.op, Remembering) else shared):
            total = total.plus(node.op.work(node, target, tokens))
    return total


class _Sketch:
    """A network without data. Of the layers that are alike, the first stands for the others."""

    def __init__(self, config: DecoderConfig, formats: Mapping[str, str], target: Target) -> None:
        self.config, self.target, self.weight_bytes = config, target, 0
        self.network = config.network(Loader(pack=partial(self._weight, formats)))
        self._cache = CacheLayer(PagePool(Backend(CPU, None), self.network.geometry), 0)
        self.has_floats = False
        self._kinds: dict[object, list[Layer]] = {}
        for layer in self.network.layers:
            nodes = ordered([self._trace(layer, 1)])
            used = [x.op.format for x in nodes if isinstance(x.op, PackedWeight)]
            self.has_floats |= any(each.precision.is_float for each in used)
            self._kinds.setdefault((layer.state, *map(repr, nodes), *used), []).append(layer)

    def _weight(
        self, formats: Mapping[str, str], names: Sequence[str], shape: tuple[int, int]
    ) -> Tensor:
        format = format_of(_FLOAT, formats[names[0]])
        experts = self.config.tensors.experts(names[0])
        packing = resident_packing(self.target, (shape[0], shape[1] // experts), format)
        elements = experts * sum(len(depth) * len(columns) for depth, columns in packing.shares)
        self.weight_bytes += format.precision.nbytes(elements) + _FLOAT.itemsize * shape[1]
        self.weight_bytes += _FLOAT.itemsize * shape[0] * bool(format.rotation)  # input scales
        return planned_weight(self.target, shape, format, _FLOAT, experts)

    def _trace(self, layer: Layer, rows: int, count: int = 1) -> Tensor:
        x = Tensor(Memory(), (rows, self.config.hidden_size), _FLOAT)
        angles = Tensor(Memory(), (rows, len(self.config.rope.frequencies)), _FLOAT)
        memory = (self._cache, 0) if isinstance(layer.state, Recurrent) else self._cache
        with tracing():
            for _ in range(count):
                x = layer(x, angles, angles, memory)
        return x

    def body(self, rows: int, tokens: range, decoded: int = 0) -> Work:
        work = Work()
        for layers in self._kinds.values():
            # A layer costs less after another, whose sums it can take.
            one, two = (
                _priced(self._trace(layers[0], rows, count), self.target, tokens, not decoded)
                for count in (1, 2)
            )
            work = work.plus(one).plus(two.plus(one, -1), len(layers) - 1)
            if decoded:
                own = _priced(self._trace(layers[0], 1), self.target, tokens, shared=False)
                work = work.plus(own, decoded * len(layers))
        return work

    def head(self, rows: int = 1) -> Work:
        with tracing():
            output = self.network.head(Tensor(Memory(), (rows, self.config.hidden_size), _FLOAT))
        return _priced(output, self.target, range(0))

    def decoding(self, sequences: int, context: int) -> Work:
        """One token of each. Their products share runs, but attention is each sequence's own."""
        widest = FLOAT_ROWS if self.has_floats else MOST_SEQUENCES
        work, tokens = Work(), range(context, context + 1)
        for start in range(0, sequences, widest):
            count = min(widest, sequences - start)
            rows = bucket(count, is_prompt=False)
            work = work.plus(self.head(rows)).plus(self.body(rows, tokens, count))
        return work

    def speed(self, work: Work, tokens: int, context: int) -> Speed:
        us = work.npu_us + work.cpu_us
        slow_us = us + work.waits * max(0, SLOW_SUBMIT_US - self.target.profile.submit_us)
        rates = (1e6 * tokens / us, 1e6 * tokens / slow_us)
        return Speed(tokens, context, *rates, work.npu_us, work.cpu_us, work.tasks, work.submits)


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
    sketch = _Sketch(config, formats, target)
    state_size = sketch.network.geometry.state_size
    prefill, position = sketch.head(), 0
    # The last token goes by itself, after a snapshot of the recurrent state.
    for size in [*chunk_sizes(0, prompt - 1), 1] if state_size else chunk_sizes(0, prompt):
        prefill = prefill.plus(sketch.body(bucket(size), range(position, position + size)))
        position += size
    decode = sketch.decoding(sequences, context)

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
    return Prediction(
        weight_bytes=sketch.weight_bytes,
        kv_bytes_per_token=kv_bytes,
        window=network.window or None,
        kv_bytes_per_token_past_window=kv_bytes - sliding_bytes,
        memory_bytes=fixed + cache,
        addressable_bytes=addressable,
        fits=cache <= room,
        longest_context=bisect(range(1, config.context_length + 1), room, key=cache_bytes),
        prefill=sketch.speed(prefill, prompt, 0),
        decode=sketch.speed(decode, sequences, context),
    )
