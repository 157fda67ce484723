"""RMSNorm and SwiGLU. Each keeps only its inputs for the backward pass."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pumice.torch.kernels.tensors import Gradients, check_shape, dense, dense_or_none, floats, run


def rms_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor | None = None) -> Tensor:
    """`x / rms(x) * weight` along the last axis, times `silu(gate)` if given. In float32."""
    norm: Any = _norm_operator if _is_traced(x) else _Norm.apply
    result: Tensor = norm(x, weight, gate, eps)
    return result


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, in float32."""
    result: Tensor = _swiglu(gate, up)
    return result


def _rows(x: Tensor) -> dict[str, int]:
    return {"rows": math.prod(x.shape[:-1]), "width": x.shape[-1]}


def _rms_norm(x: Tensor, weight: Tensor, gate: Tensor | None, eps: float) -> Tensor:
    check_shape("weight", weight, x.shape[-1])
    check_shape("gate", gate, *x.shape)
    out, inputs = floats(*x.shape), {"weight": dense(weight), "gate": dense_or_none(gate)}
    run("rms_norm", x=dense(x), x_stride=4 * x.shape[-1], eps=eps, out=out, **inputs, **_rows(x))
    return out


def rms_norm_backward(
    d_out: Tensor, x: Tensor, weight: Tensor, gate: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the weight and the gate. The last is empty if there is no gate."""
    d_x, d_weight, d_gate = gradients = _rms_norm_gradients(d_out, x, weight, gate, eps)
    run(
        "rms_norm_backward",
        x=dense(x),
        weight=dense(weight),
        gate=dense_or_none(gate),
        eps=eps,
        d_out=dense(d_out),
        d_x=d_x,
        d_weight=d_weight,
        d_gate=d_gate,
        **_rows(x),
    )
    return gradients


def _rms_norm_gradients(
    d_out: Tensor, x: Tensor, weight: Tensor, gate: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    return floats(*x.shape), floats(*weight.shape), floats(0) if gate is None else floats(*x.shape)


_norm_operator = torch.library.custom_op("pumice::rms_norm", _rms_norm, mutates_args=())
_norm_operator.register_fake(lambda x, weight, gate, eps: floats(*x.shape))
_backward_operator = torch.library.custom_op(
    "pumice::rms_norm_backward", rms_norm_backward, mutates_args=()
)
_backward_operator.register_fake(_rms_norm_gradients)


def _is_traced(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or type(x) is not Tensor:
        return True
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def _norm_twin(x: Tensor, weight: Tensor, gate: Tensor | None, eps: float) -> Tensor:
    out = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
    return out if gate is None else _swiglu_twin(gate, out)


def _norm_backward(d_out: Tensor, *inputs: Any) -> Any:
    return (_backward_operator if _is_traced(d_out) else rms_norm_backward)(d_out, *inputs)


_NORM = Gradients(3, _norm_backward, _norm_twin)
_NORM.register(_norm_operator)


class _Norm(torch.autograd.Function):
    """Only a trace goes through the operators, whose dispatch takes a quarter of a norm's time."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        _NORM.keep(ctx, inputs)
        return _rms_norm(*inputs)

    backward = staticmethod(_NORM.backward)


@torch.library.custom_op("pumice::swiglu", mutates_args=(), device_types="cpu")
def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    check_shape("up", up, *gate.shape)
    out = floats(*gate.shape)
    run("swiglu", gate=dense(gate), up=dense(up), stride=4 * up.shape[-1], out=out, **_rows(up))
    return out


@torch.library.custom_op("pumice::swiglu_backward", mutates_args=(), device_types="cpu")
def _swiglu_backward(d_out: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    d_gate, d_up = floats(*gate.shape), floats(*up.shape)
    inputs = {"gate": dense(gate), "up": dense(up), "d_out": dense(d_out)}
    run("swiglu_backward", d_gate=d_gate, d_up=d_up, count=up.numel(), **inputs)
    return d_gate, d_up


def _swiglu_twin(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


_swiglu.register_fake(lambda gate, up: floats(*gate.shape))
Gradients(2, _swiglu_backward, _swiglu_twin).register(_swiglu)
_swiglu_backward.register_fake(lambda d_out, gate, up: (floats(*gate.shape), floats(*up.shape)))
