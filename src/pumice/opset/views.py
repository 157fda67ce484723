"""Ops that only show the same memory in another way, and so take no step."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.view import View
from pumice.graph.arrays import basic_index, stand_in
from pumice.graph.node import Tensor, make_node, method
from pumice.graph.op import Access, Op, Type
from pumice.host.types import Array, Shape


class _View(Op):
    access = Access.VIEW
    keeps_float64 = True

    def infer(self, x: Tensor) -> Type:
        return Type(self.reference(stand_in(x.shape)).shape, x.dtype)


@dataclass(frozen=True, eq=False)
class Reshape(_View):
    shape: Shape
    name = "reshape"
    keeps_order = True
    examples = ((lambda x: x.T.reshape(4, -1), "float16[6, 10]"),)

    def reference(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def locate(self, builder: Builder, view: View) -> View:
        return builder.reshaped(view, self.reference(stand_in(view.shape)).shape)


@method
def reshape(x: Tensor, *shape: Any) -> Tensor:
    wanted = stand_in(x.shape).reshape(*shape).shape
    return x if wanted == x.shape else make_node(Reshape(wanted), x)


@dataclass(frozen=True, eq=False)
class Transpose(_View):
    axes: tuple[int, ...]
    name = "transpose"
    examples = ((lambda x: x.transpose(2, 0, -2), "int64[3, 4, 5]"),)

    def reference(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def locate(self, builder: Builder, view: View) -> View:
        return view.transpose(self.axes)


@method
def transpose(x: Tensor, *axes: Any) -> Tensor:
    stand_in(x.shape).transpose(*axes)
    # NumPy takes the axes in several spellings. An empty array of these sizes shows their order.
    order = stand_in(tuple(range(x.ndim))).transpose(*axes).shape
    return make_node(Transpose(order), x)


@dataclass(frozen=True, eq=False)
class Broadcast(_View):
    shape: Shape
    name = "broadcast"
    examples = ((lambda x: broadcast(x, (2, 3, 5, 4)), "float16[3, 1, 4]"),)

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)

    def locate(self, builder: Builder, view: View) -> View:
        return view.broadcast(self.reference(stand_in(view.shape)).shape)


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    return x if shape == x.shape else make_node(Broadcast(shape), x)


@dataclass(frozen=True, eq=False)
class Index(_View):
    key: tuple[Any, ...]
    name = "index"
    examples = ((lambda x: x[1, None, ::-2, ..., 3:], "bool[3, 4, 5]"),)

    def reference(self, x: Array) -> Array:
        result: Array = x[basic_index(self.key)]
        return result

    def locate(self, builder: Builder, view: View) -> View:
        return view.index(basic_index(self.key))


def sliced(x: Tensor, key: Any) -> Tensor:
    """x[key], for integers and slices."""

    def plain(part: Any) -> Any:
        if not isinstance(part, slice):
            return part
        ends = part.start, part.stop, part.step
        return slice(*(end if end is None else operator.index(end) for end in ends))

    return make_node(Index(tuple(map(plain, basic_index(key)))), x)
