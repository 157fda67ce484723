"""Mistral and Ministral: Llama's layers, of which all, some or none have a sliding window.

Ministral 3 also sharpens attention far into a text, by making its queries longer there.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pumice import ops
from pumice.graph.node import Tensor
from pumice.host.types import Floats
from pumice.models.llama import block, undo_gguf
from pumice.nn.attention import Attention
from pumice.nn.decoder import Block, DecoderConfig, read_windows
from pumice.nn.loader import Loader
from pumice.nn.rope import Rope, RopePair, half, rope_settings
from pumice.store.gguf.dialect import Dialect
from pumice.store.settings import Settings

_DEFAULTS = {
    "vocab_size": 32000,
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
}


@dataclass(frozen=True)
class Config(DecoderConfig):
    windows: tuple[int | None, ...]

    def layer(self, load: Loader, index: int) -> Block:
        kind = _SharpenedAttention if isinstance(self.rope, RopePair) else Attention
        return block(load, self, index, kind(load / "self_attn", self, window=self.windows[index]))


class _SharpenedAttention(Attention):
    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        keys = ops.rope(k, half(cos, False), half(sin, False))
        return ops.rope(q, half(cos, True), half(sin, True)), keys


@dataclass(frozen=True, eq=False, kw_only=True)
class _QueryRope(Rope):
    """Turns as `keys` does. It also scales, by more after each `period` of tokens."""

    keys: Rope
    beta: float
    period: int

    def cos_sin(self, start: int, count: int, prompt: int | None = None) -> tuple[Floats, Floats]:
        cos, sin = self.keys.cos_sin(start, count, prompt)
        periods = np.arange(start, start + count)[:, None] // self.period
        scale = (1 + self.beta * np.log1p(periods, dtype=np.float32)).astype(np.float32)
        return cos * scale, sin * scale


def read_config(settings: Settings) -> Config:
    return Config.read(settings.with_defaults(**_DEFAULTS), windows=read_windows(settings, 4096))


def read_ministral3(settings: Settings) -> Config:
    sizes = {"vocab_size": 131072, "max_position_embeddings": 262144, "num_hidden_layers": 34}
    settings = settings.with_defaults(**_DEFAULTS | sizes, head_dim=128, rms_norm_eps=1e-5)
    config = Config.read(settings, windows=read_windows(settings, None))
    rope = rope_settings(settings)
    if rope.values.get("llama_4_scaling_beta") == 0:
        return config
    beta = rope.number("llama_4_scaling_beta")
    period = rope.count("original_max_position_embeddings")
    queries = _QueryRope(config.rope.frequencies, keys=config.rope, beta=beta, period=period)
    return replace(config, rope=RopePair.of(config.rope, queries))


def _gguf_settings(metadata: Settings, config: dict[str, Any]) -> dict[str, Any]:
    own = {
        "llama_4_scaling_beta": metadata.values.get("attention.temperature_scale", 0),
        "mscale": 1,
        "mscale_all_dim": metadata.values.get("rope.scaling.yarn_log_multiplier"),
    }
    return {"rope_scaling": config["rope_scaling"] | own}


GGUF = Dialect("ministral3", _gguf_settings, undo_gguf)
"""llama.cpp stores the earlier models as Llama, without their windows."""
