"""Forward methods for transformers' modules that run on the kernels.

A module is known by the class that defines its `forward`, so a subclass with other arithmetic is
left alone. Children are called as modules. What a kernel can't take goes to the module's own code.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from pumice.opset.hybrid import MOST_TAPS
from pumice.torch.convolution import ConvPatch
from pumice.torch.fallback import has_old_backward_hook, hooks, is_plain
from pumice.torch.kernels.delta import causal_conv, delta_rule
from pumice.torch.kernels.rowwise import rms_norm, swiglu
from pumice.torch.linear import side_by_side

_SILU = ("SiLU", "SiLUActivation")
_CACHE_METHODS = ("has_previous_state", "update_conv_state", "update_recurrent_state")


def patches(module: nn.Module) -> Callable[..., Any] | None:
    """What to call in place of `module.forward`, with the same arguments, if there is a kernel."""
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    known = owner.__module__.startswith("transformers.models.") and owner.__name__ in _FORWARDS
    return partial(_call, _FORWARDS[owner.__name__], module) if known and _fits(module) else None


def _call(forward: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    # A parametrization runs at each read of its weight, and the forwards below read more often.
    if parametrize.is_parametrized(module) or has_old_backward_hook(module):
        forward = type(module).forward
    return forward(module, *args, **kwargs)


def _fits(module: Any) -> bool:
    if hasattr(module, "act_fn"):
        return type(module.act_fn).__name__ in _SILU
    if hasattr(module, "conv1d") and module.conv_kernel_size > MOST_TAPS:
        return False
    return getattr(module, "activation", "silu") in ("silu", "swish")


def _plain(*tensors: Tensor) -> bool:
    return all(is_plain(x) for x in tensors)


def _can_skip(child: nn.Module) -> bool:
    """Whether a kernel may do the child's work: no hook or replaced `forward` expects its call."""
    is_own = "forward" not in vars(child) or isinstance(vars(child)["forward"], ConvPatch)
    return is_own and not hooks(child)


def _norm(module: Any, hidden_states: Tensor) -> Any:
    x, weight = hidden_states, module.weight
    if not _plain(x, weight) or x.shape[-1:] != weight.shape:
        return type(module).forward(module, x)
    dtype = torch.promote_types(x.dtype, weight.dtype)
    return rms_norm(x, weight, module.variance_epsilon).to(dtype)


def _zero_centred_norm(module: Any, x: Tensor) -> Any:
    if not _plain(x, module.weight) or x.shape[-1:] != module.weight.shape:
        return type(module).forward(module, x)
    return rms_norm(x, 1 + module.weight.float(), module.eps).to(x.dtype)


def _gated_norm(module: Any, hidden_states: Tensor, gate: Tensor) -> Any:
    x, weight = hidden_states, module.weight
    if not _plain(x, weight, gate) or x.shape[-1:] != weight.shape or x.shape != gate.shape:
        return type(module).forward(module, x, gate)
    return rms_norm(x, weight, module.variance_epsilon, gate).to(x.dtype)


def _mlp(module: Any, x: Tensor) -> Any:
    if not _plain(x) or not _fits(module) or not _can_skip(module.act_fn):
        return type(module).forward(module, x)
    gate, up = module.gate_proj(x), module.up_proj(x)
    if not _plain(gate, up) or gate.shape != up.shape:  # a hook has replaced one of them
        return module.down_proj(module.act_fn(gate) * up)
    return module.down_proj(swiglu(gate, up).to(torch.promote_types(gate.dtype, up.dtype)))


def _delta_net(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    # transformers 5.20, the last for Python 3.10, calls the cache `cache_params`.
    cache, mask = kwargs.get("cache", kwargs.get("cache_params")), kwargs.get("attention_mask")
    restarts = any(kwargs.get(key) is not None for key in ("cu_seq_lens_q", "seq_idx"))
    simple = type(module.conv1d) is nn.Conv1d and module.conv1d.bias is None
    if (
        args
        or restarts
        or not (simple and _can_skip(module.conv1d) and _plain(hidden_states, module.conv1d.weight))
        or (mask is not None and mask.shape != hidden_states.shape[:2])
        or (cache is not None and not _is_simple_cache(cache, module.layer_idx))
    ):
        return type(module).forward(module, hidden_states, *args, **kwargs)
    x = hidden_states if mask is None else (hidden_states * mask[..., None]).to(hidden_states.dtype)
    return _mix(module, x, cache)


def _is_simple_cache(cache: Any, layer: int) -> bool:
    if not all(hasattr(cache, name) for name in _CACHE_METHODS):
        return False
    if hasattr(cache, "get_recurrent_state"):
        return hasattr(cache, "is_recording_past") and not cache.is_recording_past(layer)
    return hasattr(cache, "layers") and not getattr(cache.layers[layer], "record_past", True)


def _recurrent_state(cache: Any, layer: int) -> Any:
    if hasattr(cache, "get_recurrent_state"):
        return cache.get_recurrent_state(layer)
    has_one = cache.has_previous_state(layer, state_idx=0)
    return cache.layers[layer].recurrent_states[0] if has_one else None


def _mix(module: Any, x: Tensor, cache: Any) -> Any:
    batch, tokens, _ = x.shape
    layer, state = module.layer_idx, None
    # In transformers' order, so that an adapter's dropout draws the same random numbers.
    qkv, gate = module.in_proj_qkv(x), module.in_proj_z(x)
    b, a = side_by_side([module.in_proj_b, module.in_proj_a], x)
    if cache is not None:
        state = _recurrent_state(cache, layer)
        state = None if state is None else state.clone()  # the cache overwrites its own
        qkv = cache.update_conv_state(qkv.mT, layer, conv_kernel_size=module.conv_kernel_size).mT
    qkv = causal_conv(qkv, module.conv1d.weight[:, 0])
    if qkv.shape[1] > tokens:
        qkv = qkv[:, -tokens:]
    step = nn.functional.softplus(a.float() + module.dt_bias)
    g, beta = -module.A_log.float().exp() * step, b.float().sigmoid()
    out, state = delta_rule(qkv, g, beta, module.num_k_heads, module.head_k_dim, state)
    if cache is not None:
        cache.update_recurrent_state(state, layer)
    heads = (-1, module.head_v_dim)
    out = module.norm(out.reshape(heads).to(gate.dtype), gate.reshape(heads))
    return module.out_proj(out.reshape(batch, tokens, -1))


_FORWARDS: dict[str, Callable[..., Any]] = {
    **{f"{family}RMSNorm": _norm for family in ("Llama", "Mistral", "Qwen2", "Qwen3")},
    **{f"{family}MLP": _mlp for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3_5")},
    "Qwen3_5RMSNorm": _zero_centred_norm,
    "Qwen3_5RMSNormGated": _gated_norm,
    "Qwen3_5GatedDeltaNet": _delta_net,
}
