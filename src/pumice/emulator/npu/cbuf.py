"""The convolution buffer: the features and weights that the last fetch left on the chip.

Copying every operand would double the cost of a small product. So the buffer holds an operand by
its place in memory, and copies it only when that place is about to be written.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pumice.host.call import Call
from pumice.host.sizes import ceil_div
from pumice.host.types import Array
from pumice.isa.geometry import Convolution
from pumice.isa.layout import Layout, Range
from pumice.isa.task import Task


class _Held(NamedTuple):
    layout: Layout
    span: Range | None  # None once it is a copy, or if it only streams through the banks
    data: int | Array


class Cbuf:
    """With `always_copies`, it is also proof against writes by the CPU and by other cores."""

    def __init__(self, *, always_copies: bool) -> None:
        self._always_copies = always_copies
        self._held: dict[str, _Held] = {}

    def fetch(self, task: Task, conv: Convolution, resolve: Callable[[Range], int]) -> None:
        """Loads the operands that the task doesn't reuse."""
        if not conv.reuses_features:
            span = conv.features.span(task)
            self._held["features"] = _Held(conv.features, span, resolve(span))
        if not conv.reuses_weights:
            span = conv.weights.span(task)
            kept = None if conv.streams else span
            self._held["weights"] = _Held(conv.weights, kept, resolve(span))

    def protect(self, written: Range) -> list[Call]:
        """The copies that keep the buffer's contents from changing when `written` does."""
        calls = []
        for name, (layout, span, data) in self._held.items():
            if span and (self._always_copies or span.overlaps(written)):
                copy = np.empty(span.size, np.uint8)
                calls.append(Call("copy_bytes", x=data, out=copy, size=span.size))
                self._held[name] = _Held(layout, None, copy)
        return calls

    def operands(self, conv: Convolution) -> tuple[list[Call], dict[str, Any]]:
        """The MAC array's arguments, and the calls that must run before it."""
        features, weights = self._held["features"], self._held["weights"].data
        rows = features.layout.rows
        where = {
            "features": features.data,
            "period": rows.period,
            "line": rows.pitch,
            "surface": features.layout.surfaces.step,
            "rows": conv.rows,
        }
        if conv.ragged:
            return _padded(conv, where, weights)
        return [], where | {"weights": weights, "depth": conv.depth, "columns": conv.kernels}


def _padded(
    conv: Convolution, where: dict[str, Any], weights: int | Array
) -> tuple[list[Call], dict[str, Any]]:
    """Fills partial groups with zeros, as the MAC array works on whole ones."""
    precision = conv.precision
    depth = conv.depth + -conv.depth % conv.depth_step
    columns = conv.kernels + -conv.kernels % precision.group
    pitch = precision.nbytes(depth)
    rows, stream = np.zeros((conv.rows, pitch), np.uint8), np.zeros((columns, pitch), np.uint8)
    real_bytes = ceil_div(conv.real_depth * precision.bits, 8)
    calls = [
        Call("npu_pad_features", **where, bytes=real_bytes, out=rows, pitch=pitch),
        Call(
            "npu_pad_weights",
            weights=weights,
            kernels=conv.kernels,
            group=precision.group,
            bytes=conv.row_bytes,
            block=precision.nbytes(conv.depth_step),
            out=stream,
        ),
    ]
    dense = {"features": rows, "period": 1, "line": pitch, "surface": 16, "rows": conv.rows}
    return calls, dense | {"weights": stream, "depth": depth, "columns": columns}
