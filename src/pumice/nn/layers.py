"""The layers that treat each token by itself. Each takes its tensors from a `Loader`."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice import ops
from pumice.graph.node import Tensor
from pumice.host.types import Floats
from pumice.nn.loader import Loader
from pumice.opset.bypass import bypass


class Embedding:
    """Looks tokens up on the host, so it is called outside a compiled function."""

    def __init__(self, load: Loader, vocabulary: int, size: int, scale: float = 1) -> None:
        self.table, self.scale = load.table("weight", (vocabulary, size)), np.float32(scale)

    def __call__(self, ids: Sequence[int]) -> Floats:
        return self.table[ids].astype(np.float32) * self.scale


@dataclass(frozen=True)
class BalancedWeight:
    """A rounded weight that takes each input times a scale. See `runtime/packs/balanced.py`."""

    rounded: Any
    input_scales: Floats
    outliers: Floats
    """[count, N]: the weights of the inputs whose scale is zero."""


def product(
    x: Tensor,
    weight: Any,
    multiply: Callable[[Tensor, Any], Tensor] = operator.matmul,
    multiply_outliers: Callable[[Tensor, Any], Tensor] = bypass,
) -> Tensor:
    """Of x and what `Loader.matrix` gave."""
    if not isinstance(weight, BalancedWeight):
        return multiply(x, weight)
    result = multiply(x * weight.input_scales, weight.rounded)
    if inputs := [x[:, k : k + 1] for k in np.flatnonzero(weight.input_scales == 0)]:
        result = result + multiply_outliers(ops.concat(inputs, axis=1), weight.outliers)
    return result


class Linear:
    """`outputs` has the name and width of each linear module that reads the same input.

    They become one matmul, whose result has their outputs side by side.
    """

    def __init__(self, load: Loader, inputs: int, outputs: dict[str, int], bias: bool = False):
        self.weight = load.matrix(inputs, {f"{name}.weight": n for name, n in outputs.items()})
        biases = [load.array(f"{name}.bias", (n,)) for name, n in outputs.items() if bias]
        self.bias = np.concatenate(biases) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        result = product(x, self.weight)
        return result if self.bias is None else result + self.bias


class RMSNorm:
    """A checkpoint stores the weight of a `zero_centred` norm less one."""

    def __init__(self, load: Loader, size: int, eps: float, zero_centred: bool = False) -> None:
        weight = load.array("weight", (size,))
        self.weight, self.eps = 1 + weight if zero_centred else weight, eps

    def __call__(self, x: Tensor) -> Tensor:
        normed: Tensor = ops.rms_norm(x, self.weight, self.eps)
        return normed


class LayerNorm:
    def __init__(self, load: Loader, size: int, eps: float) -> None:
        self.weight, self.bias = (load.array(name, (size,)) for name in ("weight", "bias"))
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        normed: Tensor = ops.layer_norm(x, self.weight, self.bias, self.eps)
        return normed


class MLP:
    """The gated feed-forward layer, by default SwiGLU.

    `names` are those of its gate, up and down modules. Some checkpoints have the first two as one.
    """

    def __init__(
        self,
        load: Loader,
        size: int,
        inner: int,
        bias: bool = False,
        *,
        names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
        activation: Callable[[Tensor], Tensor] = ops.silu,
    ) -> None:
        *first, last = names
        self.inner, self.activation = inner, activation
        self.gate_up = Linear(load, size, dict.fromkeys(first, 2 * inner // len(first)), bias)
        self.down = Linear(load, inner, {last: size}, bias)

    def __call__(self, x: Tensor) -> Tensor:
        gate_up = self.gate_up(x)
        return self.down(self.activation(gate_up[:, : self.inner]) * gate_up[:, self.inner :])
