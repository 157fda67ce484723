"""Gated DeltaNet's recurrence and its convolution. csrc/kernels/delta.h has the mathematics."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pumice.opset.hybrid import MOST_TAPS
from pumice.torch.kernels.tensors import Gradients, check_shape, dense, dense_or_none, floats, run

_SPAN = 128  # tokens, as in delta.h


def causal_conv(x: Tensor, weight: Tensor) -> Tensor:
    """SiLU of the convolution of [batch, tokens, channels] by [channels, taps], in float32."""
    result: Tensor = _conv(x, weight.T)
    return result


def delta_rule(
    qkv: Tensor, g: Tensor, beta: Tensor, key_heads: int, key_dim: int, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The outputs, [batch, tokens, heads, value_dim], and the final state, in float32.

    A token's row of `qkv` has the queries, the keys and the values of all heads; queries and keys
    are normalised here. The log decay `g` and `beta` are [batch, tokens, heads]. A state is
    [batch, heads, key_dim, value_dim].
    """
    inputs = (qkv, g, beta, state)
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    trains = trains and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    out, final, _ = _rule(*inputs, key_heads, key_dim, trains)
    return out, final


def _conv_sizes(x: Tensor, weight: Tensor) -> dict[str, int]:
    batch, tokens, channels = x.shape
    check_shape("the transposed weight", weight, len(weight), channels)
    if not 1 <= len(weight) <= MOST_TAPS:
        raise ValueError(f"a convolution has 1 to {MOST_TAPS} taps, not {len(weight)}")
    return {"batch": batch, "tokens": tokens, "channels": channels, "taps": len(weight)}


@torch.library.custom_op("pumice::causal_conv", mutates_args=(), device_types="cpu")
def _conv(x: Tensor, weight: Tensor) -> Tensor:
    out, sizes = floats(*x.shape), _conv_sizes(x, weight)
    run("causal_conv", x=dense(x), x_stride=4 * x.shape[2], weight=dense(weight), out=out, **sizes)
    return out


@torch.library.custom_op("pumice::causal_conv_backward", mutates_args=(), device_types="cpu")
def _conv_backward(d_out: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    d_x, d_weight = floats(*x.shape), floats(*weight.shape)
    inputs = {"x": dense(x), "weight": dense(weight), "d_out": dense(d_out)}
    run("causal_conv_backward", d_x=d_x, d_weight=d_weight, **inputs, **_conv_sizes(x, weight))
    return d_x, d_weight


def _conv_twin(x: Tensor, weight: Tensor) -> Tensor:
    taps, channels = weight.shape
    earlier = functional.pad(x.mT, (taps - 1, 0))
    return functional.silu(functional.conv1d(earlier, weight.T[:, None], groups=channels)).mT


_conv.register_fake(lambda x, weight: floats(*x.shape))
Gradients(2, _conv_backward, _conv_twin).register(_conv)
_conv_backward.register_fake(lambda d_out, x, weight: (floats(*x.shape), floats(*weight.shape)))


def _rule_results(
    qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    key_heads: int,
    key_dim: int,
    trains: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    batch, tokens, heads = g.shape
    value_dim = (qkv.shape[-1] - 2 * key_heads * key_dim) // max(heads, 1)
    if min(key_heads, key_dim, heads, value_dim) < 1 or heads % key_heads:
        raise ValueError(
            f"rows of {qkv.shape[-1]} don't hold {heads} heads on {key_heads} keys of {key_dim}"
        )
    check_shape("qkv", qkv, batch, tokens, 2 * key_heads * key_dim + heads * value_dim)
    check_shape("beta", beta, *g.shape)
    check_shape("state", state, batch, heads, key_dim, value_dim)
    trail = floats(batch, heads, (tokens + _SPAN - 1) // _SPAN * trains, key_dim + _SPAN, value_dim)
    return floats(batch, tokens, heads, value_dim), floats(batch, heads, key_dim, value_dim), trail


def _rule_sizes(out: Tensor, key_heads: int, key_dim: int) -> dict[str, int]:
    sizes = dict(zip(("batch", "tokens", "heads", "value_dim"), out.shape, strict=True))
    return {**sizes, "key_heads": key_heads, "key_dim": key_dim}


@torch.library.custom_op("pumice::delta_rule", mutates_args=(), device_types="cpu")
def _rule(
    qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    key_heads: int,
    key_dim: int,
    trains: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    out, final, trail = _rule_results(qkv, g, beta, state, key_heads, key_dim, trains)
    inputs = {
        "qkv": dense(qkv),
        "g": dense(g),
        "beta": dense(beta),
        "initial": dense_or_none(state),
        "trail": trail if trains else None,
    }
    run("delta_rule", out=out, final=final, **inputs, **_rule_sizes(out, key_heads, key_dim))
    return out, final, trail


@torch.library.custom_op("pumice::delta_rule_backward", mutates_args=(), device_types="cpu")
def _rule_backward(
    d_out: Tensor,
    d_final: Tensor,
    trail: Tensor,
    qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    key_heads: int,
    key_dim: int,
    trains: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if not trains:  # a graph that was recorded without gradients left no trail
        trail = _rule(qkv, g, beta, state, key_heads, key_dim, True)[2]
    gradients = _rule_gradients(d_out, d_final, trail, qkv, g)
    run(
        "delta_rule_backward",
        qkv=dense(qkv),
        g=dense(g),
        beta=dense(beta),
        trail=dense(trail),
        d_out=dense(d_out),
        d_final=dense(d_final),
        **dict(zip(("d_qkv", "d_g", "d_beta", "d_initial"), gradients, strict=True)),
        **_rule_sizes(d_out, key_heads, key_dim),
    )
    return gradients


def _rule_gradients(
    d_out: Tensor, d_final: Tensor, trail: Tensor, qkv: Tensor, g: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return floats(*qkv.shape), floats(*g.shape), floats(*g.shape), floats(*d_final.shape)


def _rule_twin(
    qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    key_heads: int,
    key_dim: int,
    trains: bool,
) -> Any:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    (batch, tokens, heads), width = g.shape, key_heads * key_dim
    q, k = (
        part.reshape(batch, tokens, key_heads, -1).repeat_interleave(heads // key_heads, dim=2)
        for part in (qkv[..., :width], qkv[..., width : 2 * width])
    )
    v = qkv[..., 2 * width :].reshape(batch, tokens, heads, -1)
    return torch_chunk_gated_delta_rule(
        q, k, v, g, beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )


_rule.register_fake(_rule_results)
Gradients(4, _rule_backward, _rule_twin, has_trail=True).register(_rule)
_rule_backward.register_fake(_rule_gradients)
