"""Ops that copy elements without computing on them: casts, joins and indexing by an array."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.compiler.chain.expand import Expansion
from pumice.compiler.chain.values import Product, Value, follows_product
from pumice.compiler.lower.host import Cpu
from pumice.graph.arrays import is_basic
from pumice.graph.leaves import Constant, PackedWeight
from pumice.graph.node import Tensor, lift, make_node, method
from pumice.graph.op import Access, Op, Type, Work
from pumice.host.types import FLOATS, Array, element_code
from pumice.opset import checks
from pumice.opset.logic import equal
from pumice.opset.views import sliced


@dataclass(frozen=True, eq=False)
class Cast(Op):
    dtype: np.dtype[Any]
    name = "astype"
    access = Access.CAST
    examples = (
        (lambda x: x.astype(np.float16), "float32[5, 37]"),
        (lambda a: (a @ a.T).astype(np.float16), "float16[5, 37]"),
        (lambda x: x.astype(np.float16), "int8[5, 37]"),
        (lambda x: x.astype(np.float32), "int64[9]"),
        (lambda x: x.astype(np.int32), "uint8[5, 3]"),
        (lambda x: x.astype(bool), "int4[40]"),
    )

    def infer(self, x: Tensor) -> Type:
        element_code(x.dtype), element_code(checks.dtype(self.name, self.dtype))
        if self.dtype not in (*FLOATS, bool) and not np.can_cast(x.dtype, self.dtype):
            raise TypeError(
                f"astype can't make {self.dtype} of every {x.dtype}: between integers, use "
                "ops.requantize"
            )
        return Type(x.shape, self.dtype)

    def reference(self, x: Array) -> Array:
        return x.astype(self.dtype)

    def cpu(self, cpu: Cpu) -> None:
        if cpu.view().dtype in FLOATS and self.dtype in FLOATS:
            return cpu.builder.copy(cpu.view(), cpu.result())
        out = cpu.out()
        types = {"type": cpu.code(), "out_type": element_code(out.dtype)}
        cpu.call("cast_elements", x=cpu.dense(), **types, out=out.address, count=out.size)

    def npu(self, chain: Expansion) -> Value:
        x = chain.inside["x"]
        # Slices of K keep fp32 until the CPU has summed them, and so do the cores' shares.
        in_parts = isinstance(x, Product) and (x.is_sliced or follows_product(x.x))
        return x if in_parts or self.dtype != np.float16 else chain.forms.narrow(x)


@method
def astype(x: Tensor, dtype: Any) -> Tensor:
    # A float32 tensor may stand for float64 values, which a cast to float32 then rounds.
    may_be_wide = x.dtype == np.float32 and not isinstance(x.op, PackedWeight)
    if may_be_wide and np.dtype(dtype) == bool:
        return ~equal(x, 0)
    is_same = np.dtype(dtype) == x.dtype and not may_be_wide
    return x if is_same else make_node(Cast(np.dtype(dtype)), x)


@dataclass(frozen=True, eq=False)
class Concat(Op):
    axis: int
    name = "concat"
    keeps_float64 = True
    examples = (
        (lambda a, b: concat([a, b.T, a], axis=-1), "float16[5, 3]", "float16[7, 5]"),
        (lambda a, b: concat((a, b)), "int64[0, 2, 3]", "int64[4, 2, 3]"),
    )

    def operand_names(self, count: int) -> tuple[str, ...]:
        if not count:
            raise ValueError("concat needs at least one tensor")
        return tuple(map(str, range(count)))

    def infer(self, *parts: Tensor) -> Type:
        first = parts[0]
        axis = checks.axis(self.name, self.axis, first)
        if len({x.dtype for x in parts}) > 1:
            raise TypeError(f"concat: the types of {parts} differ; cast them to one")
        if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
            raise ValueError(f"concat: the shapes of {parts} differ on another axis than {axis}")
        length = sum(x.shape[axis] for x in parts)
        return Type((*first.shape[:axis], length, *first.shape[axis + 1 :]), first.dtype)

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def cpu(self, cpu: Cpu) -> None:
        out, start = cpu.result(), 0
        before = (slice(None),) * (self.axis % cpu.node.ndim)
        for x in map(cpu.view, cpu.node.inputs):
            stop = start + x.shape[self.axis]
            cpu.builder.copy(x, out.index((*before, slice(start, stop))))
            start = stop


def concat(tensors: Sequence[Any], axis: int = 0) -> Any:
    """As `numpy.concatenate`, for tensors of one type."""
    return make_node(Concat(axis), *tensors)


@dataclass(frozen=True, eq=False)
class Take(Op):
    axis: int
    name = "take"
    operands = ("x", "indices")
    keeps_float64 = True
    examples = (
        (lambda x, i: x[i], "float16[128, 5]", "int8[3, 4]"),
        (lambda x, i: x[1:, i], "int8[3, 256, 2]", "uint8[7]"),
        (lambda x: x[..., [4, -1, 0]], "float32[2, 5]"),
    )

    def infer(self, x: Tensor, indices: Tensor) -> Type:
        axis = checks.axis(self.name, self.axis, x)
        element_code(indices.dtype)
        if indices.dtype.kind not in "iu":
            raise TypeError(
                f"an index array holds integers, not {indices.dtype}. A mask would make the "
                "result's shape depend on the data: use ops.where"
            )
        return Type((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)

    def reference(self, x: Array, indices: Array) -> Array:
        return np.take(x, indices, self.axis)

    def cpu(self, cpu: Cpu) -> None:
        x, axis = cpu.builder.dense(cpu.view()), self.axis % cpu.node.inputs["x"].ndim
        call = cpu.call(
            "take",
            x=x.address,
            outer=math.prod(x.shape[:axis]),
            length=x.shape[axis],
            size=math.prod(x.shape[axis + 1 :]) * x.dtype.itemsize,
            indices=cpu.dense("indices"),
            index_type=cpu.code("indices"),
            count=cpu.view("indices").size,
            out=cpu.result().address,
        )
        problem = f"an index is out of bounds for axis {axis}, whose size is {x.shape[axis]}"
        call.explain = lambda _: IndexError(problem)

    def work(self, node: Tensor, target: Any, tokens: range) -> Work:
        """It reads only what it picks, which in an embedding's table is little."""
        return Work(cpu_us=node.size * node.dtype.itemsize / target.profile.host_rate)


def _indices(value: Any) -> Tensor:
    """An empty list has no type of its own."""
    is_empty = isinstance(value, list | tuple) and not np.size(value)
    return lift(np.array(value, np.int64) if is_empty else value)


def take(x: Any, indices: Any, axis: int = 0) -> Any:
    """As `numpy.take`. Inside a compiled function, `x[indices]` does the same."""
    return make_node(Take(axis), x, _indices(indices))


@method
def index(x: Tensor, key: Any) -> Tensor:
    """x[key], where one part of the key may be an array of integers."""
    parts = list(key) if isinstance(key, tuple) else [key]
    arrays = [at for at, part in enumerate(parts) if not is_basic(part)]
    if not arrays:
        return sliced(x, key)
    # NumPy counts integers as arrays here, and moves the axes of arrays that lie apart.
    joined = [
        at for at, part in enumerate(parts) if at in arrays or isinstance(part, int | np.integer)
    ]
    if len(arrays) > 1 or joined[-1] - joined[0] >= len(joined):
        raise TypeError("an index takes one array, and integers only beside it: index in two steps")
    at = arrays[0]
    indices, parts[at] = _indices(parts[at]), slice(None)
    if isinstance(indices.op, Constant) and indices.dtype == bool and indices.ndim == 1:
        mask = indices.op.value
    else:
        mask = None
    view = sliced(x, tuple(parts))
    kept = [part is None or isinstance(part, slice) for part in parts]
    has_ellipsis_before = any(part is ... for part in parts[:at])
    axis = view.ndim - sum(kept[at:]) if has_ellipsis_before else sum(kept[:at])
    if mask is not None:
        indices = lift(np.arange(view.shape[axis])[mask])
    return make_node(Take(axis), view, indices)
