"""Ops that make a few values of each row: sums, maxima and the k largest."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.compiler.chain import composites
from pumice.compiler.chain.expand import Expansion
from pumice.compiler.chain.forms import FP16, columns
from pumice.compiler.chain.values import Value
from pumice.compiler.lower.host import Cpu
from pumice.graph.node import Tensor, make_node, method, parts
from pumice.graph.op import Access, Op, Refusal, Type
from pumice.host.types import FLOATS, Array, Precision, element_code
from pumice.opset import checks


class RowMax(Op):
    name = "row_max"
    access = Access.REDUCTION
    keeps_float64 = exact_in_fp16 = True
    examples = ((lambda x: x.max(0), "float16[37, 3, 5]"), (lambda x: row_max(x), "int8[5, 37]"))

    def infer(self, x: Tensor) -> Type:
        checks.arithmetic(self.name, checks.with_rows(self.name, x))
        return Type(x.shape[:-1], x.dtype)

    def reference(self, x: Array) -> Any:
        return x.max(-1)

    def cpu(self, cpu: Cpu) -> None:
        if cpu.node.dtype in FLOATS:
            cpu.call("row_max", **cpu.rows(), out=cpu.out().address)
        else:
            cpu.call("row_max_integers", **cpu.rows(), type=cpu.code(), out=cpu.out().address)

    def reads_chain(self, node: Tensor, name: str, is_fresh_product: bool) -> bool:
        return node.dtype not in FLOATS  # a maximum could hide an overflow before it

    def npu(self, chain: Expansion) -> Value:
        x = chain.operand()
        if x.precision not in (FP16, Precision.INT8):
            raise Refusal(f"no task can compare {x.precision.dtype} values within an atom")
        return columns(composites.row_max(chain.forms, x), 0, 1)


def row_max(x: Any) -> Any:
    """As `x.max(axis=-1)`."""
    return make_node(RowMax(), x)


@dataclass(frozen=True, eq=False)
class RowSum(Op):
    """Floats are added in float64. Integers give int32, or int64 if that could overflow."""

    averages: bool
    name = "row_sum"
    access = Access.REDUCTION
    keeps_float64 = True
    examples = (
        (lambda x: x.sum(axis=(0, -1), keepdims=True), "float32[3, 5, 37]"),
        (lambda x: x.mean(axis=0), "float16[300, 5]"),
        (lambda x: ((x > 0).sum(), x.sum(1), x.mean(1)), "int32[5, 37]"),
    )

    def infer(self, x: Tensor) -> Type:
        element_code(x.dtype), checks.axis(self.name, -1, x)
        if x.dtype in FLOATS or self.averages:
            return Type(x.shape[:-1], x.dtype if x.dtype in FLOATS else np.float32)
        fits = x.shape[-1] << 8 * x.dtype.itemsize <= 2**31
        return Type(x.shape[:-1], np.int32 if fits else np.int64)

    def reference(self, x: Array) -> Any:
        sums = x.sum(-1, np.float64 if x.dtype.kind == "f" or self.averages else np.int64)
        return sums / x.shape[-1] if self.averages else sums

    def cpu(self, cpu: Cpu) -> None:
        out, width = cpu.out(), cpu.view().shape[-1]
        fields = {"x": cpu.dense(), "type": cpu.code(), "rows": out.size, "width": width}
        fields |= {"out": out.address, "out_type": element_code(out.dtype)}
        cpu.call("row_sum", divisor=width if self.averages else 1, **fields)


def _over(
    reduce: Callable[[Tensor], Tensor],
    x: Tensor,
    axis: Any = None,
    dtype: None = None,
    out: None = None,
    keepdims: bool = False,
) -> Tensor:
    """Moves the axes to the end as one, and reduces that. The arguments are `numpy.sum`'s."""
    if dtype is not None or out is not None:
        raise TypeError("a compiled reduction takes no dtype or out: cast x with .astype() first")
    given = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = [checks.axis("a reduction", one, x) for one in given]
    if len(set(axes)) < len(axes):
        raise ValueError(f"a reduction names an axis twice in {axis}")
    others = [one for one in range(x.ndim) if one not in axes]
    rows = x if [*others, *axes] == list(range(x.ndim)) else x.transpose(*others, *axes)
    result = reduce(rows.reshape(*rows.shape[: len(others)], math.prod(rows.shape[len(others) :])))
    kept = [1 if one in axes else size for one, size in enumerate(x.shape)]
    return result.reshape(kept) if keepdims else result


@method
def total(x: Tensor, *args: Any, **options: Any) -> Tensor:
    return _over(lambda rows: make_node(RowSum(False), rows), x, *args, **options)


@method
def mean(x: Tensor, *args: Any, **options: Any) -> Tensor:
    return _over(lambda rows: make_node(RowSum(True), rows), x, *args, **options)


@method
def largest(x: Tensor, axis: Any = None, **options: Any) -> Tensor:
    return _over(row_max, x, axis, **options)


@dataclass(frozen=True, eq=False)
class TopK(Op):
    k: int
    name = "top_k"
    access = Access.ROWS
    keeps_float64 = True
    examples = (
        (lambda x: top_k(x, 4), "float16[3, 5, 37]"),
        (lambda x: top_k(x, 300)[1], "int8[300]"),
    )

    def infer(self, x: Tensor) -> list[Type]:
        checks.arithmetic(self.name, checks.with_rows(self.name, x))
        if not 0 <= checks.integer(self.name, "k", self.k) <= x.shape[-1] < 2**31:
            raise ValueError(f"top_k: k must be from 0 to the row's {x.shape[-1]}, not {self.k}")
        shape = (*x.shape[:-1], self.k)
        return [Type(shape, x.dtype), Type(shape, np.int32)]

    def reference(self, x: Array) -> tuple[Array, Array]:
        from_the_end = np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., : self.k]
        indices = x.shape[-1] - 1 - from_the_end
        return np.take_along_axis(x, indices, -1), indices

    def cpu(self, cpu: Cpu) -> None:
        results = {"values": cpu.out(0).address, "indices": cpu.out(1).address}
        cpu.call("top_k", **cpu.rows(), type=cpu.code(), k=self.k, **results)


def top_k(x: Any, k: int) -> Any:
    """The k largest values of each row, from the largest down, and their int32 indices.

    Of equal values the first comes first. NaN counts as the largest.
    """
    return parts(make_node(TopK(k), x))
