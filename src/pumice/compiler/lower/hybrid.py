"""The two CPU nodes that only hybrid language models have: Gated DeltaNet, and a sigmoid gate."""

from typing import NamedTuple

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.graph import Tensor
from pumice.compiler.view import View
from pumice.host.types import Array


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


class DeltaLayer(NamedTuple):
    """The fields that the kernel `delta_layer` describes. Arrays are dense."""

    shape: DeltaShape
    weight: Array
    rate: Array
    step_bias: Array
    cursor: Array
    offset: int

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, heads, value_dim], from rows that start with the channels and end in the gates."""
        shape = (x.shape[0], self.shape.heads, self.shape.value_dim)
        return Tensor("delta_layer", shape, np.float32, {"x": x}, layer=self)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * sigmoid(gate), for operands of one shape."""
    return Tensor("sigmoid_gate", x.shape, np.float32, {"x": x, "gate": gate})


def _delta_layer(builder: Builder, node: Tensor, out: View) -> None:
    fields = node.attributes["layer"]._asdict()
    shape, (rows, width) = fields.pop("shape"), node.inputs["x"].shape
    x = builder.rows(builder.views[node.inputs["x"]], width)
    work = builder.temporary((rows, shape.channels + 2 * shape.heads), np.float32)
    builder.call(
        "delta_layer",
        cpu_macs=3 * shape.key_dim * node.size,
        x=x.address,
        x_stride=x.strides[0],
        gates=width - 2 * shape.heads,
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
