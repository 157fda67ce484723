"""Attention, and the rotary embedding that precedes it."""

from typing import Any

import numpy as np

from pumice.compiler.graph import Tensor, lift
from pumice.ops import checks
from pumice.ops.eager import op
from pumice.runtime.kv_cache import CacheLayer


@op
def rope(x: Any, cos: Any, sin: Any) -> Any:
    """Rotates x [tokens, heads, D] by cos and sin [tokens, R / 2], pairing i with i + R / 2."""
    x, cos, sin = (checks.floats("rope", value) for value in (x, cos, sin))
    fits = x.ndim == 3 and cos.ndim == 2 and cos.shape == sin.shape and cos.shape[0] == x.shape[0]
    if not fits or not 0 < 2 * cos.shape[1] <= x.shape[2]:
        raise ValueError(
            "rope takes x [tokens, heads, D] and cos, sin [tokens, R / 2] with R up to D, "
            f"not {x.shape}, {cos.shape} and {sin.shape}"
        )
    return Tensor("rope", x.shape, x.dtype, {"x": x, "cos": cos, "sin": sin})


@op
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = True,
    scale: float | None = None,
    cache: CacheLayer | None = None,
    bound: float | None = None,
    q_scale: float = 1,
    k_scale: float = 1,
    v_scale: float = 1,
) -> Any:
    """softmax(q k^T * scale) v for each head, as float32 [queries, heads, D].

    q is [queries, heads, D], and k and v are [tokens, kv_heads, D], where each KV head serves
    heads / kv_heads consecutive heads. The queries are the last of the tokens. `scale` defaults to
    1 / sqrt(D). With `cache`, a layer of a `KVCache`, k and v are appended to it and the queries
    attend to all that it holds.

    `bound` promises that no scaled score is larger, and that each row's come near it. The NPU then
    runs the whole core as one chain, and raises if the promise is broken. That chain also takes
    int8 operands, which stand for q * q_scale, k * k_scale and v * v_scale.
    """
    q, k, v = lift(q), lift(k), lift(v)
    shapes = f"q {q.shape}, k {k.shape} and v {v.shape}"
    scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    if bound is None or any(x.dtype != np.int8 for x in (q, k, v)):
        q, k, v = (checks.floats("attention", x) for x in (q, k, v))
        checks.unscaled("attention", q.dtype, 1, **scales)
    q_scale, k_scale, v_scale = (checks.positive("attention", *item) for item in scales.items())
    if bound is not None:
        bound = checks.finite("attention", "bound", bound)
        if cache is not None:
            raise ValueError("attention takes a bound or a cache, not both")
    if q.ndim != 3 or k.ndim != 3 or k.shape != v.shape or q.shape[2] != k.shape[2]:
        raise ValueError(
            f"attention takes q [queries, heads, D] and k, v [tokens, kv_heads, D], not {shapes}"
        )
    if not all(k.shape[1:]) or q.shape[1] % k.shape[1]:
        raise ValueError(f"attention: the heads aren't a multiple of the KV heads in {shapes}")
    if q.shape[0] > k.shape[0] and (causal or not k.shape[0]):
        raise ValueError(f"attention: there are more queries than tokens in {shapes}")
    scale = q.shape[2] ** -0.5 if scale is None else checks.finite("attention", "scale", scale)

    where: dict[str, Any] = {"pages": None, "layer": 0}
    if cache is not None:
        if not isinstance(cache, CacheLayer):
            raise TypeError("attention: give one layer of a KV cache, as cache[layer]")
        held = (q.shape[0], cache.pages.heads, cache.pages.head_dim)
        if k.shape != held:
            raise ValueError(f"attention: this cache takes k and v of shape {held}, not {k.shape}")
        where = {"pages": cache.pages, "layer": cache.layer}
        if cache.context:
            where["backend"] = cache.context.site.owner
    inputs = {"q": q, "k": k, "v": v}
    scale *= q_scale * k_scale
    settings = {"causal": bool(causal), "scale": scale, "bound": bound, "v_scale": v_scale}
    return Tensor("attention", q.shape, np.float32, inputs, **settings, **where)
