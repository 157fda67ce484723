"""The convolution buffer: the features and weights that the last fetch left on the chip.

Copying every operand would double the cost of a small product. So the buffer holds an operand by
its place in memory, and copies it only when that place is about to be written.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pumice.host.call import Call
from pumice.host.sizes import ceil_div, round_up
from pumice.host.types import ATOM, Array
from pumice.isa.geometry import Convolution
from pumice.isa.layout import Layout, Range
from pumice.isa.registers import CNA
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

    def operands(self, task: Task, conv: Convolution) -> tuple[list[Call], dict[str, Any]]:
        """The MAC array's arguments, and the calls that must run before it."""
        features, weights = self._held["features"], self._held["weights"].data
        rows = features.layout.rows
        where = {
            "features": features.data,
            "period": rows.period,
            "line": rows.pitch,
            "surface": features.layout.surfaces.step,
        }
        calls: list[Call] = []
        sizes = {"weights": weights, "depth": conv.depth, "columns": conv.kernels}
        if conv.depthwise:
            sizes["real_depth"] = conv.real_depth
        elif conv.ragged:
            calls, where, sizes = _padded(task, conv, where, weights)
        if not conv.is_product:
            where |= {"sweeps": np.array(conv.sweeps, np.int64), "pad": _pad_pixel(task, conv)}
        return calls, where | sizes | {"rows": conv.rows}


def _pad_pixel(task: Task, conv: Convolution) -> Array:
    """The bytes of a pixel outside the image, in whole blocks of channels."""
    word = np.array([task[CNA.PAD_CON1.pad_value]], "<u4").view(np.uint8)
    pixel = np.zeros(conv.precision.nbytes(round_up(conv.depth, 64)), np.uint8)
    pixel[: conv.row_bytes] = word[0]
    if conv.precision.is_float:
        pixel[1 : conv.row_bytes : 2] = word[1]
    elif conv.depthwise:  # as rockchip-npu-notes measured
        pixel[1:32:2] = word[1]
    return pixel


def _padded(
    task: Task, conv: Convolution, where: dict[str, Any], weights: int | Array
) -> tuple[list[Call], dict[str, Any], dict[str, Any]]:
    """Fills partial groups with zeros, as the MAC array works on whole ones."""
    precision, pixels = conv.precision, conv.width * conv.height
    depth, columns = round_up(conv.depth, conv.depth_step), round_up(conv.kernels, conv.group)
    pitch = precision.nbytes(depth)
    cube = np.zeros((pitch // ATOM, pixels, ATOM), np.uint8)
    stream = np.zeros((columns, conv.taps, pitch), np.uint8)
    real_bytes = ceil_div(conv.real_depth * precision.bits, 8)
    if conv.packed:
        fill = Call(
            "npu_unpack_image",
            image=where["features"],
            height=conv.height,
            width=conv.width,
            line=task[CNA.DMA_CON1.line_stride] * real_bytes,
            bytes=real_bytes,
            flip=0 if task[CNA.CVT_CON0.cvt_bypass] else 0x80,
            out=cube,
        )
    else:
        fill = Call("npu_pad_features", **where, rows=pixels, bytes=real_bytes, out=cube)
    spread = Call(
        "npu_pad_weights",
        weights=weights,
        kernels=conv.kernels,
        group=conv.group,
        taps=conv.taps,
        bytes=conv.row_bytes,
        block=precision.nbytes(conv.depth_step),
        out=stream,
    )
    dense = {"features": cube, "period": pixels, "line": 0, "surface": pixels * ATOM}
    return [fill, spread], dense, {"weights": stream, "depth": depth, "columns": columns}
