"""Activations. The standard spells the rarer ones out, and `read.py` uses that."""

from typing import Any

from pumice.graph.node import Tensor, make_node
from pumice.host.types import FLOATS
from pumice.onnx.fold import scalar
from pumice.onnx.operators.arithmetic import like, maximum, multiply
from pumice.onnx.operators.table import OPERATORS, operator
from pumice.opset import activations, curves
from pumice.opset.logic import where
from pumice.opset.scalars import apply

OPERATORS |= {
    "Sigmoid": lambda x: activations.sigmoid(x),
    "Tanh": lambda x: activations.tanh(x),
    "Exp": lambda x: activations.exp(x),
    "Softsign": lambda x: x / (apply("abs", x) + 1),
    "HardSwish": lambda x: make_node(curves.HardSwish(), x),
}


@operator("Relu")
def relu(x: Tensor) -> Any:
    return activations.relu(x) if x.dtype in FLOATS else maximum(x, like(x, 0))


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return make_node(curves.LeakyRelu(alpha), x)


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Any:
    if (alpha := scalar(slope)) is not None and x.dtype in FLOATS:
        return leaky_relu(x, alpha=alpha)
    return where(x < 0, multiply(x, slope), x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Any:
    return where(x > alpha, x, 0)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return make_node(curves.HardSigmoid(alpha, beta), x)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Any:
    return where(x < 0, apply("expm1", x) * alpha, x)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Any:
    return elu(x, alpha=alpha) * gamma


@operator("Gelu", "com.microsoft.Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Any:
    return activations.gelu_tanh(x) if approximate == "tanh" else activations.gelu(x)
