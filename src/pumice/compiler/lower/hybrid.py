"""The two CPU nodes that only hybrid language models have: Gated DeltaNet, and a sigmoid gate."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.graph import FLOATS, Tensor
from pumice.compiler.view import View
from pumice.host.types import Array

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


class States:
    """What recurrent layers remember, in numbered slots. A run reads one and writes another.

    A slot gets its memory, which starts as zeros, from the process that first runs on it.
    """

    def __init__(self, size: int, allocate: Callable[[int], Array] | None = None) -> None:
        self.size = size
        """The floats in a slot."""
        self.position = (0, 0, 0)
        """Of the next run: its tokens, and the slots of the state before and after it."""
        self.cursor = np.zeros(3, np.int64)
        """The position as the kernel reads it, with addresses."""
        self._allocate = allocate or (lambda size: np.zeros(size, np.uint8))
        self._slots: dict[int, Array] = {}

    def point_at(self, tokens: int, before: int, after: int) -> None:
        self.position = (tokens, before, after)

    def prepare(self) -> None:
        tokens, *numbers = self.position
        for number in numbers:
            if number not in self._slots:
                self._slots[number] = self._allocate(4 * self.size)
        self.cursor[:] = tokens, *(self._slots[number].ctypes.data for number in numbers)


class DeltaLayer(NamedTuple):
    """The fields that the kernel `delta_layer` describes."""

    shape: DeltaShape
    weight: Array
    rate: Array
    step_bias: Array
    states: States
    offset: int

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, heads, value_dim], from rows that start with the channels and end in the gates."""
        shape = self.shape
        if min(shape) < 1 or shape.taps > MOST_TAPS or shape.heads % shape.key_heads:
            raise ValueError(f"delta_layer: no layer has the sizes {shape}")
        if x.dtype not in FLOATS or x.ndim != 2 or x.shape[1] < shape.channels + 2 * shape.heads:
            raise ValueError(f"delta_layer: {x} isn't rows of floats for {shape}")
        sizes = (shape.taps, shape.channels), (shape.heads,), (shape.heads,)
        for array, size in zip((self.weight, self.rate, self.step_bias), sizes, strict=True):
            if array.shape != size or array.dtype != np.float32 or not array.flags.c_contiguous:
                raise ValueError(f"delta_layer: a parameter isn't dense float32{list(size)}")
        if not 0 <= self.offset <= self.states.size - shape.state_size:
            raise ValueError("delta_layer: the layer's state lies outside the slot")
        result = (x.shape[0], shape.heads, shape.value_dim)
        return Tensor("delta_layer", result, np.float32, {"x": x}, layer=self)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * sigmoid(gate)."""
    if x.shape != gate.shape or x.dtype not in FLOATS or gate.dtype not in FLOATS:
        raise ValueError(f"sigmoid_gate takes floats of one shape, not {x} and {gate}")
    return Tensor("sigmoid_gate", x.shape, np.float32, {"x": x, "gate": gate})


def _delta_layer(builder: Builder, node: Tensor, out: View) -> None:
    fields = node.attributes["layer"]._asdict()
    shape, (rows, width) = fields.pop("shape"), node.inputs["x"].shape
    states = fields.pop("states")
    builder.before_run[states] = states.prepare
    x = builder.rows(builder.views[node.inputs["x"]], width)
    work = builder.temporary((rows, shape.channels + 2 * shape.heads), np.float32)
    builder.call(
        "delta_layer",
        cpu_macs=3 * shape.key_dim * node.size,
        x=x.address,
        x_stride=x.strides[0],
        gates=width - 2 * shape.heads,
        cursor=states.cursor,
        work=work.address,
        out=out.address,
        rows=rows,
        **fields,
        **shape._asdict(),
    )


def _sigmoid_gate(builder: Builder, node: Tensor, out: View) -> None:
    x, gate = (builder.dense(builder.views[node.inputs[name]], np.float32) for name in node.inputs)
    builder.call("sigmoid_gate", x=x.address, gate=gate.address, out=out.address, count=out.size)


KERNELS = {"delta_layer": _delta_layer, "sigmoid_gate": _sigmoid_gate}
