"""Nodes that are one C kernel on the CPU."""

from collections.abc import Callable

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.graph import Tensor
from pumice.compiler.view import View


def _rms_norm(builder: Builder, node: Tensor) -> View:
    x = builder.rows(builder.views[node.inputs["x"]], node.shape[-1])
    weight = builder.dense(builder.views[node.inputs["weight"]], np.float32)
    out = builder.result(node)
    builder.call(
        "rms_norm",
        x=x.address,
        x_stride=x.strides[0],
        weight=weight.address,
        eps=node.attributes["eps"],
        out=out.address,
        rows=x.shape[0],
        width=x.shape[1],
    )
    return out


def _rope(builder: Builder, node: Tensor) -> View:
    rows, heads, head_dim = node.shape
    x = builder.rows(builder.views[node.inputs["x"]], heads * head_dim)
    cos, sin = (builder.dense(builder.views[node.inputs[n]], np.float32) for n in ("cos", "sin"))
    out = builder.result(node)
    builder.call(
        "rope",
        x=x.address,
        x_stride=x.strides[0],
        cos=cos.address,
        sin=sin.address,
        out=out.address,
        rows=rows,
        heads=heads,
        head_dim=head_dim,
        rotary=2 * cos.shape[-1],
    )
    return out


LOWERINGS: dict[str, Callable[[Builder, Tensor], View]] = {"rms_norm": _rms_norm, "rope": _rope}
