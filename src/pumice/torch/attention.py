"""`scaled_dot_product_attention` with its two products on the NPU, and the softmax in float32.

Queries go in blocks, which bounds the scores and lets a causal block skip the keys after it. The
heads that share a key are stacked into one matrix, so that the key is packed once.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pumice.host.sizes import round_up
from pumice.torch import operators
from pumice.torch.engine import padded
from pumice.torch.kernels.softmax import causal_softmax
from pumice.torch.patch import Patch

_BLOCK = 512

_OUTLYING_TERM = 32
"""If a term of a score may be larger, rounding its factors to fp16 would show in the softmax."""


class AttentionPatch(Patch):
    """For a module that calls `scaled_dot_product_attention` itself."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with Redirection(self):
            return self.__wrapped__(*args, **kwargs)

    def placement(self) -> tuple[bool, str]:
        if self.cpu_macs:
            return True, "both products; a lone query and some other calls ran in PyTorch"
        return True, "both products"


class Redirection(TorchFunctionMode):
    """Inside it, PyTorch's attention function is this module's."""

    def __init__(self, patch: Patch) -> None:
        self._patch = patch

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.scaled_dot_product_attention:
            return attend(self._patch, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def attend(
    patch: Patch,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    dtype = operators.result_dtype(query, key, value)
    is_one_mask = attn_mask is None or (type(attn_mask) is Tensor and not is_causal)
    if dtype is None or not is_one_mask or not _suits(query, key, value, enable_gqa):
        result = functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
        patch.cpu_macs += 0 if query.is_nested else _macs(query, key, value)
        return result

    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if attn_mask is not None:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.ndim)]
        attn_mask = attn_mask.expand(-1, -1, query.shape[2], key.shape[2])
    blocks = []
    for index, queries in enumerate(torch.split(query, _BLOCK, 2)):
        start, q = index * _BLOCK, queries.float() * scale
        seen = slice(start + q.shape[2] if is_causal else None)
        k, v = key[:, :, seen], value[:, :, seen]
        mask = None if attn_mask is None else attn_mask[:, :, start : start + _BLOCK]
        patch.npu_macs += _macs(q, k, v)
        blocks.append(_block(q, k, v, start if is_causal else mask, dropout_p, patch.handle))
    return torch.cat(blocks, dim=2).to(dtype)


def _suits(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    """Whether these are [batch, heads, tokens, size], with more than one query."""
    if not query.ndim == key.ndim == value.ndim == 4 or key.shape[:3] != value.shape[:3]:
        return False
    heads = query.shape[1] % key.shape[1] == 0 if grouped else query.shape[1] == key.shape[1]
    return heads and query.shape[::3] == key.shape[::3] and query.shape[2] > 1


def _macs(query: Tensor, key: Tensor, value: Tensor) -> int:
    return math.prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])


def _largest_terms(q: Tensor, k: Tensor) -> Tensor:
    """A bound on what each dimension adds to a score, for each head."""
    q, k = (x.detach().abs().amax(2, keepdim=True).float() for x in (q, k))
    return (q * k).nan_to_num(0, 0)


def _is_moderate(q: Tensor, k: Tensor) -> bool:
    """Whether no term of a score is outlying. The largest values alone often settle that."""
    q_top, k_top = (torch.stack(x.detach().aminmax()).abs().max().float() for x in (q, k))
    return bool(q_top * k_top <= _OUTLYING_TERM or _largest_terms(q, k).max() <= _OUTLYING_TERM)


def _rounding_error(x: Tensor) -> Tensor:
    """What x loses in the 11 bits of fp16."""
    fraction, exponent = torch.frexp(x)
    return torch.ldexp(fraction - fraction.half(), exponent.clamp(max=127))


def _without_outliers(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Operands with the same softmax that suit fp16, even with biases as large as Qwen2.5's."""
    # A graph that is being recorded can't ask about values, so it treats every dimension as large.
    recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if not recorded and _is_moderate(q, k):
        return q, k
    # A softmax ignores what all keys share. Taking off the smallest can't swamp any of them.
    k = k.float()
    k = k - k.detach().gather(2, k.detach().abs().argmin(2, keepdim=True)).nan_to_num(0, 0, 0)
    big_q, big_k = (x.detach().nan_to_num(0, 0, 0) for x in (q, k))
    if not recorded:
        terms = _largest_terms(q, k)
        count = round_up(int((terms > _OUTLYING_TERM).sum(3).max()), 16)
        dims = terms.topk(min(count, q.shape[3])).indices
        big_q, big_k = (x.take_along_dim(dims, 3) for x in (big_q, big_k))
    # Further dimensions give back what rounding takes from those that are still large.
    q = torch.cat([q, _rounding_error(big_q), big_q], dim=3)
    return q, torch.cat([k, big_k, _rounding_error(big_k)], dim=3)


def _block(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | int | None, dropout: float, handle: int
) -> Tensor:
    """A causal `mask` is given as the position of the first query."""
    (batch, heads, rows, _), keys = q.shape, k.shape[2]
    stacked, k = _without_outliers(q.reshape(batch, k.shape[1], -1, q.shape[3]), k)
    k, v = padded(k), padded(v)
    stacked_rows = stacked.shape[2]
    scores = operators.matmul(padded(stacked), k.mT, handle)
    scores = scores[:, :, :stacked_rows, :keys].reshape(batch, heads, rows, keys)

    blind = None
    if isinstance(mask, Tensor):
        bias = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
        # A query that may see no key gives zeros, where a softmax would give NaN.
        blind = bias.isneginf().all(-1, keepdim=True)
        scores = scores + bias.masked_fill(blind, 0.0)
    if isinstance(mask, int):
        odds = causal_softmax(scores, mask)
    else:
        odds = scores.softmax(-1, dtype=torch.float32)
    odds = functional.dropout(odds, dropout)

    odds = odds.reshape(batch, k.shape[1], stacked_rows, keys)
    if keys < k.shape[2]:
        odds = functional.pad(odds, (0, k.shape[2] - keys))
    mixed: Tensor = operators.matmul(padded(odds), v, handle)
    mixed = mixed[:, :, :stacked_rows].reshape(batch, heads, rows, -1)
    return mixed if blind is None else mixed.masked_fill(blind, 0.0)
