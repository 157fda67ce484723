"""Nodes that are one C kernel on the CPU. Floats are computed in fp32, and rounded once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.graph import FLOATS, Tensor
from pumice.compiler.lookup import SEGMENTS
from pumice.compiler.lower import hybrid
from pumice.compiler.tasks.gains import Gains
from pumice.compiler.view import Address, View
from pumice.host.types import Precision

_ACTIVATIONS = ("silu", "gelu", "exp", "rsqrt")  # as the kernel numbers them


def _dense(builder: Builder, node: Tensor, name: str = "x") -> Address:
    x = builder.views[node.inputs[name]]
    return builder.dense(x, np.float32 if x.dtype in FLOATS else x.dtype).address


def _rows(builder: Builder, node: Tensor, width: int = 0) -> dict[str, Any]:
    x = builder.views[node.inputs["x"]]
    x = builder.rows(x, width or x.shape[-1], np.float32 if x.dtype in FLOATS else x.dtype)
    return {"x": x.address, "x_stride": x.strides[0], "rows": x.shape[0]}


def _operand(builder: Builder, view: View, out: View, name: str) -> dict[str, Any]:
    """A broadcast operand is read where it lies, if its rows are evenly spaced."""
    if view.dtype != out.dtype:
        view = builder.dense(view, out.dtype)
    width = out.shape[-1] if out.shape else 1
    matrix = builder.reshaped(view.broadcast(out.shape), (out.size // width, width))
    if matrix.strides[1] and not matrix.has_dense_rows:
        matrix = builder.dense(matrix)
    strides = {f"{name}_stride": matrix.strides[0], f"{name}_step": matrix.strides[1]}
    return {name: matrix.address, **strides, "rows": matrix.shape[0], "width": width}


def _combine(builder: Builder, node: Tensor, out: View) -> None:
    a, b = (builder.views[node.inputs[name]] for name in "ab")
    fields = _operand(builder, a, out, "x") | _operand(builder, b, out, "y")
    fields |= {"out": out.address}
    if node.dtype in FLOATS:
        builder.call("combine", operation=node.op != "add", **fields)
    else:
        gains = np.array(node.attributes.get("gains", Gains()), np.int64)
        fields["multiplies"] = node.op != "add"
        builder.call("combine_integers", type=out.precision, gains=gains, **fields)


def _requantize(builder: Builder, node: Tensor, out: View) -> None:
    builder.call(
        "requantize",
        x=_dense(builder, node),
        type=builder.views[node.inputs["x"]].precision,
        **node.attributes["gain"]._asdict(),
        zero_point=node.attributes["zero_point"],
        out=out.address,
        out_type=out.precision,
        count=out.size,
    )


def _dequantize(builder: Builder, node: Tensor, out: View) -> None:
    x, scale = _dense(builder, node), node.attributes["scale"]
    builder.call("dequantize", x=x, scale=scale, out=out.address, count=out.size)


def _look_up_sums(builder: Builder, node: Tensor, out: View) -> None:
    """As a product's own task does it: sums to indices, indices to entries, entries to int8."""
    table, indices = node.attributes["table"], builder.temporary(node.shape, np.int16)
    at, int16 = indices.address, indices.precision
    sums = {"x": _dense(builder, node), "type": Precision.INT32}
    index = {"multiplier": int(table.multiplier), "shift": table.shift}
    builder.call("requantize", **sums, **index, out=at, out_type=int16, count=out.size)
    entries = table.at(np.arange(-(2**15), 2**15)).astype(np.int16)
    builder.call("translate", x=at, type=int16, results=entries, out=at, count=out.size)
    result = {"out": out.address, "out_type": out.precision, "count": out.size}
    builder.call("requantize", x=at, type=int16, **table.gain._asdict(), **result)


def _activate(builder: Builder, node: Tensor, out: View) -> None:
    if node.inputs["x"].dtype == np.int32:
        return _look_up_sums(builder, node, out)
    fields: dict[str, Any] = {"x": _dense(builder, node), "out": out.address, "count": out.size}
    if "results" in node.attributes:
        builder.call("translate", type=out.precision, results=node.attributes["results"], **fields)
    elif node.op == "lut":
        points, values = node.attributes["samples"]
        edges = np.linspace(points[0], points[-1], SEGMENTS + 1)
        index = np.searchsorted(points, edges, "right").clip(1, len(points) - 1) - 1
        fields |= {"index": index.astype(np.int32), "parts": SEGMENTS, "point_count": len(points)}
        builder.call("interpolate", points=points, values=values, **fields)
    else:
        bound = node.attributes.get("bound", 0)
        builder.call("activate", function=_ACTIVATIONS.index(node.op), bound=bound, **fields)


def _row_max(builder: Builder, node: Tensor, out: View) -> None:
    fields: dict[str, Any] = _rows(builder, node)
    fields |= {"width": node.inputs["x"].shape[-1], "out": out.address}
    if node.dtype in FLOATS:
        builder.call("row_max", **fields)
    else:
        builder.call("row_max_integers", type=out.precision, **fields)


def _softmax(builder: Builder, node: Tensor, out: View) -> None:
    builder.call("row_softmax", **_rows(builder, node), width=node.shape[-1], out=out.address)


def _norm(builder: Builder, node: Tensor, out: View) -> None:
    width, eps = node.shape[-1], node.attributes["eps"]
    fields: dict[str, Any] = _rows(builder, node)
    fields |= {"width": width, "out": out.address}
    if node.op == "rms_norm":
        builder.call("rms_norm", weight=_dense(builder, node, "weight"), eps=eps, **fields)
    else:
        weight = np.full(width, width**-0.5, np.float32)
        builder.call("rms_norm", weight=weight, eps=eps / width, **fields)


def _rope(builder: Builder, node: Tensor, out: View) -> None:
    _, heads, head_dim = node.shape
    builder.call(
        "rope",
        **_rows(builder, node, heads * head_dim),
        cos=_dense(builder, node, "cos"),
        sin=_dense(builder, node, "sin"),
        out=out.address,
        heads=heads,
        head_dim=head_dim,
        rotary=2 * node.inputs["cos"].shape[-1],
    )


_KERNELS: dict[str, Callable[[Builder, Tensor, View], None]] = {
    **dict.fromkeys(("add", "mul", "scale"), _combine),
    **dict.fromkeys((*_ACTIVATIONS, "lut"), _activate),
    **dict.fromkeys(("rms_norm", "l2_norm"), _norm),
    "requantize": _requantize,
    "dequantize": _dequantize,
    "row_max": _row_max,
    "softmax": _softmax,
    "rope": _rope,
    **hybrid.KERNELS,
}


def lower(builder: Builder, node: Tensor) -> View:
    result = builder.result(node)
    if not node.size:
        return result
    if node.op == "astype":
        builder.copy(builder.views[node.inputs["x"]], result)
    elif node.dtype in FLOATS and node.dtype != np.float32:
        wide = builder.temporary(node.shape, np.float32)
        _KERNELS[node.op](builder, node, wide)
        builder.copy(wide, result)
    else:
        _KERNELS[node.op](builder, node, result)
    return result
