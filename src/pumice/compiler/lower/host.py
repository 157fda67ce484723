"""What an op's `cpu` method works with. Floats are computed in fp32, and rounded once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.view import Address, View
from pumice.graph.node import Tensor
from pumice.graph.op import Access
from pumice.graph.window import CHANNELS_FIRST, CHANNELS_LAST
from pumice.host.call import Call
from pumice.host.types import FLOATS, element_code


def _computed_as(view: View) -> np.dtype[Any]:
    return np.dtype(np.float32) if view.dtype in FLOATS else view.dtype


def lies_channels_last(view: View) -> bool:
    """Whether it is an image with each pixel's channels side by side, as convolutions leave it."""
    return (
        len(view.shape) == 4 and not view.has_dense_rows and view.strides[1] == view.dtype.itemsize
    )


def _keeps_channels_last(builder: Builder, node: Tensor) -> bool:
    """An element-wise op between two convolutions needn't transpose the image there and back."""
    is_free = (
        node.op.access in (Access.ELEMENTS, Access.CAST) and (node, 0) not in builder.destinations
    )
    images = [builder.views[x] for x in node.inputs.values() if is_free and x.shape == node.shape]
    return any(map(lies_channels_last, images))


class Cpu:
    """Gives a node's operands and results in the forms that kernels take."""

    def __init__(self, builder: Builder, node: Tensor) -> None:
        self.builder, self.node = builder, node
        self.call: Callable[..., Call] = builder.call
        self._turned = _keeps_channels_last(builder, node)
        if self._turned:  # the kernel sees all four axes in the order in which they lie
            self.node = replace(node, shape=tuple(node.shape[axis] for axis in CHANNELS_LAST))
        self._results = builder.results(self.node)
        self._outs: dict[int, View] = {}

    def view(self, name: str = "x") -> View:
        """An operand as it lies, in its own type."""
        view = self.builder.views[self.node.inputs[name]]
        if not self._turned:
            return view
        return view.index((None,) * (4 - len(view.shape)) + (...,)).transpose(CHANNELS_LAST)

    def code(self, name: str = "x") -> int:
        """The number of the type in which `dense`, `rows` and `broadcast` give an operand."""
        return element_code(_computed_as(self.view(name)))

    def dense(self, name: str = "x") -> Address:
        return self.builder.dense(self.view(name), _computed_as(self.view(name))).address

    def rows(self, name: str = "x", width: int = 0) -> dict[str, Any]:
        """The fields `x`, `x_stride`, `rows` and, unless it is given, `width`."""
        x = self.view(name)
        matrix = self.builder.rows(x, width or x.shape[-1], _computed_as(x))
        fields = {"x": matrix.address, "x_stride": matrix.strides[0], "rows": matrix.shape[0]}
        return fields if width else fields | {"width": x.shape[-1]}

    def broadcast(self, name: str, field: str) -> dict[str, Any]:
        """An operand in the result's shape, read where it lies if its rows are evenly spaced.

        The fields are `field`, its `_stride` from row to row, its `_step` along a row, and the
        result's `rows` and `width`.
        """
        builder, view, node = self.builder, self.view(name), self.node
        if view.dtype != _computed_as(view):
            view = builder.dense(view, np.float32)
        width = node.shape[-1] if node.shape else 1
        matrix = builder.reshaped(view.broadcast(node.shape), (node.size // width, width))
        if matrix.strides[1] and not matrix.has_dense_rows:
            matrix = builder.dense(matrix)
        strides = {f"{field}_stride": matrix.strides[0], f"{field}_step": matrix.strides[1]}
        return {field: matrix.address, **strides, "rows": matrix.shape[0], "width": width}

    def result(self, index: int = 0) -> View:
        """Dense memory for a result, in its own type."""
        return self._results[index]

    def out(self, index: int = 0) -> View:
        """Dense memory for a kernel to write a result to. Floats are fp32 here."""
        result = self._results[index]
        if result.dtype != _computed_as(result) and index not in self._outs:
            self._outs[index] = self.builder.temporary(result.shape, np.float32)
        return self._outs.get(index, result)

    def lower(self) -> list[View]:
        if self.node.size:
            self.node.op.cpu(self)
        for index, wide in self._outs.items():
            self.builder.copy(wide, self._results[index])
        return [self._results[0].transpose(CHANNELS_FIRST)] if self._turned else self._results
