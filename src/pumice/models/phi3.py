"""Phi-3 and Phi-4: Llama's layers, stored with their matrices joined.

The models for long texts use LongRoPE, and Phi-4-mini turns only the start of each head.
"""

from dataclasses import dataclass
from typing import Any

from pumice.models.llama import block
from pumice.nn.attention import Attention
from pumice.nn.decoder import Block, DecoderConfig, read_windows
from pumice.nn.layers import MLP
from pumice.nn.loader import Loader
from pumice.nn.rope import Rope, rope_of, rope_settings
from pumice.store.gguf.dialect import Dialect
from pumice.store.settings import Settings

_DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


@dataclass(frozen=True)
class Config(DecoderConfig):
    windows: tuple[int | None, ...]

    def layer(self, load: Loader, index: int) -> Block:
        window = self.windows[index]
        attention = Attention(load / "self_attn", self, window=window, joined="qkv_proj")
        return block(load, self, index, attention)

    def mlp(self, load: Loader, index: int) -> MLP:
        names = ("gate_up_proj", "down_proj")
        return MLP(load / "mlp", self.hidden_size, self.intermediate_size, names=names)


def read_config(settings: Settings) -> Config:
    settings = settings.with_defaults(**_DEFAULTS)
    windows = read_windows(settings, None)
    return Config.read(settings, partial_rope=True, rope=_read_rope, windows=windows)


def _read_rope(settings: Settings, head_dim: int, partial: bool) -> Rope:
    """The first configs had other names for LongRoPE."""
    rope = rope_settings(settings)
    if rope.word("rope_type", rope.word("type", "")) in ("su", "yarn"):
        rope.values["rope_type"] = "longrope"
    return rope_of(rope, head_dim, partial)


def _gguf_settings(metadata: Settings, config: dict[str, Any]) -> dict[str, Any]:
    original = metadata.values.get("rope.scaling.original_context_length")
    window = metadata.count("attention.sliding_window", 0, least=0)
    return {"original_max_position_embeddings": original, "sliding_window": window or None}


GGUF = Dialect("phi3", _gguf_settings)
