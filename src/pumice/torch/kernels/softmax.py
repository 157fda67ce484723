"""The softmax of causal attention. It keeps only its result for the backward pass."""

import math
from typing import Any

import torch
from torch import Tensor

from pumice.torch.fallback import suits_a_kernel
from pumice.torch.kernels.tensors import dense, floats, run


def _sizes(x: Tensor) -> dict[str, int]:
    return {"matrices": math.prod(x.shape[:-2]), "rows": x.shape[-2], "width": x.shape[-1]}


@torch.library.custom_op("pumice::causal_softmax", mutates_args=(), device_types="cpu")
def causal_softmax(scores: Tensor, start: int) -> Tensor:
    """Along the last axis, in float32. Row i of each matrix sees `start + i + 1` scores."""
    out = floats(*scores.shape)
    run("causal_softmax", x=dense(scores), out=out, start=start, **_sizes(out))
    return out


@torch.library.custom_op("pumice::causal_softmax_backward", mutates_args=(), device_types="cpu")
def _backward(d_out: Tensor, out: Tensor, start: int) -> Tensor:
    d_x, inputs = floats(*out.shape), {"out": dense(out), "d_out": dense(d_out)}
    run("causal_softmax_backward", d_x=d_x, start=start, **inputs, **_sizes(out))
    return d_x


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.start = inputs[1]
    ctx.save_for_backward(output)


def _gradient(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
    (out,) = ctx.saved_tensors
    if suits_a_kernel(d_out):
        return _backward(d_out, out, ctx.start), None
    return out * (d_out - (out * d_out).sum(-1, keepdim=True)), None


causal_softmax.register_fake(lambda scores, start: floats(*scores.shape))
causal_softmax.register_autograd(_gradient, setup_context=_keep)
_backward.register_fake(lambda d_out, out, start: floats(*out.shape))
