"""A model's size and speed on a board, predicted from its config alone.

The real network is traced over weights that have a shape and no data, and the compiler's own
passes place, fuse and schedule it. Each node is then priced by the timing model. CPU and NPU get no
credit for overlap, and a pass of the CPU over some memory costs the bytes that it reads.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pumice.compiler import numerics
from pumice.compiler.backend import Backend
from pumice.compiler.fuse import fuse
from pumice.compiler.graph import LEAVES, VIEWS, Tensor, ordered, tracing
from pumice.compiler.lower import attention, route
from pumice.compiler.lower.hybrid import States
from pumice.compiler.pages import PAGE, Pages
from pumice.compiler.place import place
from pumice.compiler.planner import Packing, resident_packing
from pumice.compiler.target import CPU, Target
from pumice.driver.abi import WINDOW
from pumice.host.sizes import round_up
from pumice.host.types import Precision
from pumice.isa.geometry import Workload
from pumice.llm.packs.matrices import matrix_format
from pumice.llm.runner import bucket, chunk_sizes
from pumice.nn.decoder import DecoderConfig, Layer, Recurrent
from pumice.nn.loader import Loader
from pumice.nn.recurrence import STATES
from pumice.runtime.kv_cache import CacheLayer

SLOW_SUBMIT_US = 130.0
"""Between the best and the worst that other stacks measure."""

MOST_MEMORY = 32 << 30
"""That of the largest board. Either driver has windows enough for weights of that size."""

_SCRATCH_BYTES = 256 << 20
_FLOAT = np.dtype(np.float32)


class Work(NamedTuple):
    """`waits` counts submits one after another: those of several cores at once are one."""

    npu_us: float = 0.0
    cpu_us: float = 0.0
    tasks: int = 0
    submits: int = 0
    waits: int = 0

    def plus(self, other: "Work", times: int = 1) -> "Work":
        sums: list[Any] = [own + times * more for own, more in zip(self, other, strict=True)]
        return Work(*sums)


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
    memory_bytes: int
    """Weights, scratch, recurrent states, and the cache of the longer of the two contexts."""
    addressable_bytes: int
    """The first window, which must hold the cache. Weights go on to others."""
    fits: bool
    longest_context: int
    prefill: Speed
    decode: Speed


class _Weight:
    """Stands in for a `Weight` and for its `Resident`."""

    def __init__(self, target: Target, shape: tuple[int, int], quant: str) -> None:
        self.shape = shape
        self.encoding = numerics.weight_encoding(_FLOAT, quant)
        precision = self.encoding.precision
        self._packing = resident_packing(target, shape, self.encoding)
        elements = sum(len(depth) * len(columns) for depth, columns in self._packing.shares)
        self.nbytes = precision.nbytes(elements) + _FLOAT.itemsize * shape[1]

    def packing(self, _: numerics.Encoding) -> Packing:
        return self._packing

    def _as_tensor(self) -> Tensor:
        return Tensor("weight", self.shape, _FLOAT, weight=self)


def _matmul(node: Tensor, target: Target, on_npu: bool) -> Work:
    profile, a = target.profile, node.inputs["a"]
    schedule = route.schedule(node, target if on_npu else CPU)
    precision, cost = schedule.form.precision, schedule.cost
    floats = [node.inputs[name] for name in ("a", "gate", "addend") if name in node.inputs]
    read = sum(x.size for x in floats) * _FLOAT.itemsize
    if not on_npu:
        work = Workload(precision, node.size * a.shape[-1], 0, cost.weight_bytes, 0)
        read += node.size * _FLOAT.itemsize
        return Work(cpu_us=profile.on_cpu(work) + read / profile.host_rate)
    # The schedule's own host time has A once, in the NPU's type.
    host_us = cost.call_us - cost.device_us + (read - precision.nbytes(a.size)) / profile.host_rate
    waits = len(schedule.waves)
    return Work(cost.device_us, host_us, cost.tasks, cost.submits, waits)


def _attention(node: Tensor, target: Target, on_npu: bool, tokens: range) -> Work:
    """`tokens` are the positions that this call appends to the cache."""
    profile, fp16, k = target.profile, Precision.FLOAT16, node.inputs["k"]
    _, kv_heads, head_dim = k.shape
    read = (node.size + 2 * k.size) * _FLOAT.itemsize
    if not on_npu:
        cache_bytes = fp16.nbytes(2 * tokens.stop * kv_heads * head_dim)
        work = Workload(fp16, 2 * node.size * tokens.stop, 0, cache_bytes, 0)
        return Work(cpu_us=profile.on_cpu(work) + read / profile.host_rate)

    walk = Work(*attention.npu_cost(node, target, tokens.start, len(tokens)))
    return walk.plus(Work(cpu_us=read / profile.host_rate))


def _delta_layer(node: Tensor, target: Target, tokens: range) -> Work:
    """A token takes four fp32 operations for each element of the state."""
    shape, profile = node.attributes["layer"].shape, target.profile
    macs = 4 * len(tokens) * shape.key_dim * shape.values
    work = Workload(Precision.FLOAT16, macs, 0, 2 * shape.state_size * _FLOAT.itemsize, 0)
    read = node.inputs["x"].size * _FLOAT.itemsize
    return Work(cpu_us=profile.on_cpu(work) + read / profile.host_rate)


def _priced(output: Tensor, target: Target, tokens: range) -> Work:
    def computed() -> list[Tensor]:
        return [node for node in ordered([output]) if node.op not in LEAVES + VIEWS]

    placements, _ = place(ordered([output]), [output], target, "auto")
    fuse([output], placements)
    total = Work()
    for node in computed():
        if node.op == "matmul":
            work = _matmul(node, target, placements[node].on_npu)
        elif node.op == "attention":
            work = _attention(node, target, placements[node].on_npu, tokens)
        elif node.op == "delta_layer":
            work = _delta_layer(node, target, tokens)
        else:
            read = sum(x.size * x.dtype.itemsize for x in node.inputs.values())
            work = Work(cpu_us=read / target.profile.host_rate)
        total = total.plus(work)
    return total


class _Sketch:
    """A network without data. Of the layers that are alike, the first stands for the others."""

    def __init__(self, config: DecoderConfig, quant: str, target: Target) -> None:
        self.config, self.target, self.weight_bytes = config, target, 0

        def pack(matrices: Mapping[str, tuple[int, int]]) -> _Weight:
            name, (depth, _) = next(iter(matrices.items()))
            shape = (depth, sum(columns for _, columns in matrices.values()))
            weight = _Weight(target, shape, matrix_format(name, quant))
            self.weight_bytes += weight.nbytes
            return weight

        self.network = config.network(Loader(pack=pack))
        self._pages = Pages(Backend(CPU, None), 1, *self.network.cache_shape[1:])
        self._kinds: dict[object, list[Layer]] = {}
        for layer in self.network.layers:
            nodes = ordered([self._trace(layer, 1)])
            encodings = [x.attributes["weight"].encoding for x in nodes if x.op == "weight"]
            self._kinds.setdefault((layer.state, *map(repr, nodes), *encodings), []).append(layer)

    def _trace(self, layer: Layer, rows: int) -> Tensor:
        x = Tensor("input", (rows, self.config.hidden_size), _FLOAT)
        angles = Tensor("input", (rows, len(self.config.rope.frequencies)), _FLOAT)
        is_recurrent = isinstance(layer.state, Recurrent)
        memory = (
            (States(self.network.state_size), 0) if is_recurrent else CacheLayer(self._pages, 0)
        )
        with tracing():
            return layer(x, angles, angles, memory)

    def body(self, rows: int, tokens: range) -> Work:
        work = Work()
        for layers in self._kinds.values():
            one = _priced(self._trace(layers[0], rows), self.target, tokens)
            work = work.plus(one, len(layers))
        return work

    def head(self) -> Work:
        with tracing():
            output = self.network.head(Tensor("input", (1, self.config.hidden_size), _FLOAT))
        return _priced(output, self.target, range(0))

    def speed(self, work: Work, tokens: int, context: int) -> Speed:
        us = work.npu_us + work.cpu_us
        slow_us = us + work.waits * max(0, SLOW_SUBMIT_US - self.target.profile.submit_us)
        rates = (1e6 * tokens / us, 1e6 * tokens / slow_us)
        return Speed(tokens, context, *rates, work.npu_us, work.cpu_us, work.tasks, work.submits)


def predict(
    config: DecoderConfig, quant: str, target: Target, prompt: int, context: int
) -> Prediction:
    """For a prompt of `prompt` tokens, and for the token that follows `context` others."""
    sketch = _Sketch(config, quant, target)
    state_size, (layers, heads, head_dim) = sketch.network.state_size, sketch.network.cache_shape
    prefill, position = sketch.head(), 0
    # The last token goes by itself, after a snapshot of the recurrent state.
    for size in [*chunk_sizes(0, prompt - 1), 1] if state_size else chunk_sizes(0, prompt):
        prefill = prefill.plus(sketch.body(bucket(size), range(position, position + size)))
        position += size
    decode = sketch.head().plus(sketch.body(1, range(context, context + 1)))

    head_bytes = 2 * Precision.FLOAT16.nbytes(round_up(head_dim, 32)) + 2 * _FLOAT.itemsize
    kv_bytes = layers * heads * head_bytes
    addressable = WINDOW * (1 if target.shares_memory else len(target.cores))
    fixed = sketch.weight_bytes + _SCRATCH_BYTES + STATES * state_size * _FLOAT.itemsize
    cache = kv_bytes * round_up(max(prompt, context + 1), PAGE)
    room = max(0, min(addressable - _SCRATCH_BYTES, MOST_MEMORY - fixed))
    return Prediction(
        weight_bytes=sketch.weight_bytes,
        kv_bytes_per_token=kv_bytes,
        memory_bytes=fixed + cache,
        addressable_bytes=addressable,
        fits=cache <= room,
        longest_context=min(room // (kv_bytes * PAGE) * PAGE, config.context_length),
        prefill=sketch.speed(prefill, prompt, 0),
        decode=sketch.speed(decode, 1, context),
    )
