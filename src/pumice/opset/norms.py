"""Normalisation along the last axis."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.compiler.chain import composites, sources
from pumice.compiler.chain.expand import Expansion
from pumice.compiler.chain.forms import FP16
from pumice.compiler.chain.values import BLOCK, Bounds, Input, Value
from pumice.compiler.lower.host import Cpu
from pumice.graph.node import Tensor, lift, make_node
from pumice.graph.op import Access, Op, Refusal, Type
from pumice.host.types import Array
from pumice.opset import checks


class _OfRows(Op):
    """Any operand after x is a vector with a value for each column."""

    access = Access.ROWS

    def infer(self, x: Tensor, *vectors: Tensor) -> Type:
        for operand in (x, *vectors):
            checks.floats(self.name, operand)
        for name, vector in zip(self.operands[1:], vectors, strict=True):
            if vector.shape != x.shape[-1:] or not x.ndim:
                raise ValueError(
                    f"{self.name}: a {name} of shape {vector.shape} doesn't fit rows of {x.shape}"
                )
        if not vectors:
            checks.with_rows(self.name, x)
        if checks.finite(self.name, "eps", eps := self.settings.get("eps", 0)) < 0:
            raise ValueError(f"{self.name}: eps can't be negative, as {eps} is")
        return Type(x.shape, x.dtype)

    def reads_chain(self, node: Tensor, name: str, is_fresh_product: bool) -> bool:
        return False  # its tables could hide an overflow before it


def _unit_rows(x: Array, eps: float, count: int) -> Any:
    return x / np.sqrt(np.square(x, dtype=np.float64).sum(-1, keepdims=True) / count + float(eps))


def _norm_on_npu(chain: Expansion, eps: float, weight: Tensor | None) -> Value:
    width = chain.node.shape[-1]
    if width > composites.WIDEST_NORM:
        raise Refusal(f"its rows are wider than {composites.WIDEST_NORM}")
    rows = sources.prescaled(chain.node.inputs["x"], math.sqrt(eps))
    largest = 2.0**composites.NORM_EXPONENT
    padded = Input(precision=FP16, width=width + 1, source=rows, largest=largest)
    spread = None if weight is None else sources.matrix(weight, (BLOCK, width))
    return composites.norm(chain.forms, padded, spread)


@dataclass(frozen=True, eq=False)
class RmsNorm(_OfRows):
    eps: float
    name = "rms_norm"
    operands = ("x", "weight")
    examples = ((lambda x, weight: rms_norm(x, weight, 0.1), "float32[3, 5, 37]", "float16[37]"),)

    def reference(self, x: Array, weight: Array) -> Any:
        return _unit_rows(x, self.eps, x.shape[-1]) * weight

    def cpu(self, cpu: Cpu) -> None:
        fields = cpu.rows() | {"weight": cpu.dense("weight"), "out": cpu.out().address}
        cpu.call("rms_norm", eps=self.eps, **fields)

    def npu(self, chain: Expansion) -> Value:
        return _norm_on_npu(chain, self.eps * chain.node.shape[-1], chain.node.inputs["weight"])


def rms_norm(x: Any, weight: Any, eps: float = 1e-6) -> Any:
    """x / sqrt(mean(x ** 2) + eps) * weight, in x's type."""
    return make_node(RmsNorm(eps), x, weight)


@dataclass(frozen=True, eq=False)
class L2Norm(_OfRows):
    eps: float
    name = "l2_norm"
    examples = ((lambda x: l2_norm(x, 2), "float16[5, 37]"),)

    def reference(self, x: Array) -> Any:
        return _unit_rows(x, self.eps, 1)

    def cpu(self, cpu: Cpu) -> None:
        width = cpu.node.shape[-1]
        weight = np.full(width, width**-0.5, np.float32)
        cpu.call(
            "rms_norm", **cpu.rows(), weight=weight, eps=self.eps / width, out=cpu.out().address
        )

    def npu(self, chain: Expansion) -> Value:
        return _norm_on_npu(chain, self.eps, None)


def l2_norm(x: Any, eps: float = 1e-12) -> Any:
    """x / sqrt(sum(x ** 2) + eps)."""
    return make_node(L2Norm(eps), x)


@dataclass(frozen=True, eq=False)
class LayerNorm(_OfRows):
    eps: float
    name = "layer_norm"
    operands = ("x", "weight", "bias")
    keeps_float64 = True
    examples = (
        (
            lambda x, w, b: layer_norm(x, w, b, 0.1),
            "float32[3, 5, 37]",
            "float32[37]",
            "float16[37]",
        ),
        (lambda x: layer_norm(x + 500, None, None), "float16[5, 37]"),
    )

    def reference(self, x: Array, weight: Array, bias: Array) -> Any:
        centred = x - x.mean(-1, np.float64, keepdims=True)
        return _unit_rows(centred, self.eps, x.shape[-1]) * weight + bias

    def cpu(self, cpu: Cpu) -> None:
        vectors = {"weight": cpu.dense("weight"), "bias": cpu.dense("bias")}
        cpu.call("layer_norm", **cpu.rows(), **vectors, eps=self.eps, out=cpu.out().address)


def layer_norm(x: Any, weight: Any, bias: Any, eps: float = 1e-5) -> Any:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias, in x's type. Either may be None."""
    x = lift(x)
    weight = np.ones(x.shape[-1:]) if weight is None else weight
    bias = np.zeros(x.shape[-1:]) if bias is None else bias
    return make_node(LayerNorm(eps), x, weight, bias)


class Softmax(_OfRows):
    name = "softmax"
    keeps_float64 = True
    examples = ((lambda x: softmax(x), "float32[5, 37]"), (lambda x: softmax(x), "float16[37]"))

    def reference(self, x: Array) -> Any:
        powers = np.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    def cpu(self, cpu: Cpu) -> None:
        cpu.call("row_softmax", **cpu.rows(), out=cpu.out().address)

    def npu(self, chain: Expansion) -> Value:
        if chain.node.shape[-1] > (widest := composites.WIDEST_SOFTMAX):
            raise Refusal(f"its tables lose too much on rows wider than {widest}")
        if chain.node.dtype != np.float32:
            return composites.softmax(chain.forms, chain.operand(limits=Bounds()))
        return composites.softmax(chain.forms, *chain.fp16_parts())


def softmax(x: Any) -> Any:
    """exp(x) / sum(exp(x)), for values of any size."""
    return make_node(Softmax(), x)
