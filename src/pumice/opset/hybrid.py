"""The two ops that only hybrid language models have: Gated DeltaNet, and a sigmoid gate."""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pumice.compiler.lower.follower import Follower
from pumice.compiler.lower.host import Cpu
from pumice.compiler.pages import Geometry
from pumice.compiler.target import Target
from pumice.graph.node import Tensor, make_node
from pumice.graph.op import Access, Op, Type, Work
from pumice.host.types import FLOATS, Array, Precision
from pumice.isa.geometry import Workload
from pumice.opset import checks
from pumice.opset.activations import Sigmoid
from pumice.opset.attention import CacheLayer, Remembering

_LARGEST_SIZE = 1 << 20
_sigmoid = Sigmoid(None, None).curve

MOST_TAPS = 16


class DeltaShape(NamedTuple):
    taps: int
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int

    @property
    def values(self) -> int:
        return self.heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of the convolution: the queries, the keys and the values."""
        return 2 * self.key_heads * self.key_dim + self.values

    @property
    def state_size(self) -> int:
        """The floats that a layer remembers."""
        return (self.taps - 1) * self.channels + self.key_dim * self.values


def _example(x: Tensor) -> Tensor:
    shape, rates = DeltaShape(4, 2, 4, 8, 16), np.linspace(0.1, 1, 4, dtype=np.float32)
    weight = np.sin(np.arange(4 * shape.channels, dtype=np.float32)).reshape(4, -1)
    return DeltaLayer(shape, weight, rates, rates + 1, None, 0)(x)


@dataclass(frozen=True, eq=False)
class DeltaLayer(Remembering):
    """Its settings are the fields that the kernel `delta_layer` describes.

    The state lies in the slots of `cache`'s pool. Without one, the rows are a whole sequence.
    """

    shape: DeltaShape
    weight: Array
    rate: Array
    step_bias: Array
    cache: CacheLayer | None
    offset: int
    name = "delta_layer"
    examples = ((_example, "float32[9, 110]"),)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", DeltaShape(*map(operator.index, self.shape)))

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, heads, value_dim], from rows that start with the channels and end in the gates."""
        return make_node(self, x)

    def infer(self, x: Tensor) -> Type:
        shape = self.shape
        is_bounded = min(shape) >= 1 and max(shape) <= _LARGEST_SIZE and shape.taps <= MOST_TAPS
        if not is_bounded or shape.heads % shape.key_heads:
            raise ValueError(f"delta_layer: no layer has the sizes {shape}")
        if x.dtype not in FLOATS or x.ndim != 2 or x.shape[1] < shape.channels + 2 * shape.heads:
            raise ValueError(f"delta_layer: {x} isn't rows of floats for {shape}")
        sizes = (shape.taps, shape.channels), (shape.heads,), (shape.heads,)
        for array, size in zip((self.weight, self.rate, self.step_bias), sizes, strict=True):
            is_dense = isinstance(array, np.ndarray) and array.flags.c_contiguous
            if not is_dense or array.shape != size or array.dtype != np.float32:
                raise ValueError(f"delta_layer: a parameter isn't dense float32{list(size)}")
        room = 0 if self.cache is None else -1
        if isinstance(self.cache, CacheLayer):
            room = self.cache.pool.geometry.state_size - shape.state_size
        if not 0 <= checks.integer(self.name, "offset", self.offset) <= room:
            raise ValueError("delta_layer: the layer's state lies outside the slot")
        return Type((len(x), shape.heads, shape.value_dim), np.float32)

    def reference(self, x: Array) -> Array:
        """As if the state were zero."""
        (taps, key_heads, heads, key_dim, value_dim), rows = self.shape, len(x)
        qkv = np.pad(x[:, : self.shape.channels], ((taps - 1, 0), (0, 0)))
        qkv = np.sum([qkv[tap : tap + rows] * self.weight[tap] for tap in range(taps)], axis=0)
        qk, v = np.split(qkv * _sigmoid(qkv), [2 * key_heads * key_dim], axis=1)
        qk = qk.reshape(rows, 2 * key_heads, 1, key_dim)
        qk = qk / np.sqrt(np.sum(qk * qk, axis=-1, keepdims=True) + 1e-6)
        q, k = np.split(np.repeat(qk, heads // key_heads, axis=1), 2, axis=1)
        v = v.reshape(rows, heads, 1, value_dim)
        b, a = np.split(x[:, -2 * heads :, None, None], 2, axis=1)
        steps = np.logaddexp(a + self.step_bias[:, None, None], 0)
        decay, beta = np.exp(-self.rate[:, None, None] * steps), _sigmoid(b)
        state, out = np.zeros((heads, key_dim, value_dim), np.float32), np.empty_like(v)
        for t in range(rows):
            state *= decay[t]
            state += k[t].swapaxes(1, 2) * (beta[t] * (v[t] - k[t] @ state))
            out[t] = q[t] @ state * key_dim**-0.5
        return out[:, :, 0]

    def cpu(self, cpu: Cpu) -> None:
        (rows, width), shape = cpu.view().shape, self.shape
        own = Geometry(0, 1, 1, shape.state_size)
        chunk = Follower.chunk(cpu.builder, self.cache, rows, own)
        fields = cpu.rows(width=width) | shape._asdict() | {"out": cpu.out().address}
        work = cpu.builder.temporary((rows, shape.channels + 2 * shape.heads), np.float32)
        fields |= {"weight": self.weight, "rate": self.rate, "step_bias": self.step_bias}
        fields |= {"batch": chunk.cell, "offset": self.offset, "work": work.address}
        macs = self.counts(cpu.node)["MACs"]
        cpu.call("delta_layer", cpu_macs=macs, gates=width - 2 * shape.heads, **fields)

    def work(self, node: Tensor, target: Target, tokens: range) -> Work:
        """A token takes four fp32 operations for each element of the state."""
        macs = 4 * len(self.own_tokens(tokens, len(node))) * self.shape.key_dim * self.shape.values
        state_bytes = Precision.FLOAT32.nbytes(2 * self.shape.state_size)
        cpu_us = target.profile.on_cpu(Workload(Precision.FLOAT16, macs, 0, state_bytes, 0))
        return Work(cpu_us=cpu_us, streamed=state_bytes).plus(super().work(node, target, tokens))

    def counts(self, node: Tensor) -> dict[str, int]:
        return {"MACs": 3 * self.shape.key_dim * node.size}


class SigmoidGate(Op):
    name = "sigmoid_gate"
    operands = ("x", "gate")
    access = Access.ELEMENTS
    examples = ((lambda x, gate: sigmoid_gate(x, gate), "float32[5, 37]", "float16[5, 37]"),)

    def infer(self, x: Tensor, gate: Tensor) -> Type:
        if x.shape != gate.shape or x.dtype not in FLOATS or gate.dtype not in FLOATS:
            raise ValueError(f"sigmoid_gate takes floats of one shape, not {x} and {gate}")
        return Type(x.shape, np.float32)

    def reference(self, x: Array, gate: Array) -> Any:
        return x * _sigmoid(gate)

    def cpu(self, cpu: Cpu) -> None:
        out, operands = cpu.out(), {"x": cpu.dense(), "gate": cpu.dense("gate")}
        cpu.call("sigmoid_gate", **operands, out=out.address, count=out.size)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * sigmoid(gate)."""
    return make_node(SigmoidGate(), x, gate)
