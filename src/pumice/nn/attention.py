"""A decoder's causal attention, with rotary positions and groups of heads that share keys."""

from typing import Any

from pumice import ops
from pumice.graph.node import Tensor
from pumice.nn.decoder import DecoderConfig, KeysAndValues
from pumice.nn.layers import Linear
from pumice.nn.loader import Loader
from pumice.opset.attention import CacheLayer


class Attention:
    """With `head_norms`, each head's queries and keys are normalised before they are rotated.

    `window`, `scale` and `soft_cap` are those of `ops.attention`. `joined` names the one module in
    which a checkpoint has the queries, keys and values, if it does.
    """

    query_parts = 1
    """How many vectors `q_proj` gives for each head."""

    def __init__(
        self,
        load: Loader,
        config: DecoderConfig,
        qkv_bias: bool = False,
        output_bias: bool = False,
        head_norms: bool = False,
        *,
        window: int | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        joined: str | None = None,
    ) -> None:
        hidden, size = config.hidden_size, config.head_dim
        self.heads, self.state = config.heads, KeysAndValues(config.kv_heads, size, window)
        self.options: dict[str, Any] = {"window": window, "scale": scale, "soft_cap": soft_cap}
        self.q_width, kv_width = self.query_parts * config.heads * size, config.kv_heads * size
        widths = {"q_proj": self.q_width, "k_proj": kv_width, "v_proj": kv_width}
        widths = {joined: sum(widths.values())} if joined else widths
        self.qkv = Linear(load, hidden, widths, qkv_bias)
        self.output = Linear(load, config.heads * size, {"o_proj": hidden}, output_bias)
        self.q_norm = config.norm(load / "q_norm", size) if head_norms else None
        self.k_norm = config.norm(load / "k_norm", size) if head_norms else None

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, cache: CacheLayer | None) -> Tensor:
        qkv = self.qkv(x)
        q = qkv[:, : self.q_width].reshape(len(x), self.heads, -1)
        kv = qkv[:, self.q_width :].reshape(len(x), 2, self.state.heads, -1)
        return self.output(self.attend(q, kv[:, 0], kv[:, 1], cos, sin, cache).reshape(len(x), -1))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, cache: CacheLayer | None
    ) -> Tensor:
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        mixed: Tensor = ops.attention(*self.rotate(q, k, cos, sin), v, cache=cache, **self.options)
        return mixed

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return ops.rope(q, cos, sin), ops.rope(k, cos, sin)


class UnrotatedAttention(Attention):
    """It knows of positions only through the causal mask."""

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return q, k
