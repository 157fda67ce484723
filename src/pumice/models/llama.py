"""Llama: pre-norm layers of grouped-query attention with rotary positions, and a SwiGLU MLP."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.nn.attention import Attention
from pumice.nn.decoder import Block, DecoderConfig, Mixer
from pumice.nn.layers import MLP
from pumice.nn.loader import Loader
from pumice.store.gguf.dialect import Dialect, Undo
from pumice.store.settings import Settings

_DEFAULTS = {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048}


@dataclass(frozen=True)
class Config(DecoderConfig):
    attention_bias: bool
    mlp_bias: bool

    def layer(self, load: Loader, index: int) -> Block:
        bias = self.attention_bias
        attention = Attention(load / "self_attn", self, qkv_bias=bias, output_bias=bias)
        return block(load, self, index, attention)

    def mlp(self, load: Loader, index: int) -> MLP:
        return MLP(load / "mlp", self.hidden_size, self.intermediate_size, self.mlp_bias)


def block(load: Loader, config: DecoderConfig, index: int, mixer: Mixer) -> Block:
    """Llama's norms around any mixer and the config's MLP."""
    size = config.hidden_size
    return Block(
        config.norm(load / "input_layernorm", size),
        mixer,
        config.norm(load / "post_attention_layernorm", size),
        config.mlp(load, index),
    )


def read_config(settings: Settings) -> Config:
    biases: dict[str, Any] = {key: settings.flag(key) for key in ("attention_bias", "mlp_bias")}
    return Config.read(settings.with_defaults(**_DEFAULTS), **biases)


def undo_gguf(config: DecoderConfig, name: str) -> Undo:
    """llama.cpp's RoPE pairs neighbours, so its converter interleaves each head's two halves."""
    heads = {"q_proj": config.heads, "k_proj": config.kv_heads}.get(name.split(".")[-2])
    if heads is None:
        return Undo()
    return Undo(np.arange(heads * config.head_dim).reshape(heads, -1, 2).swapaxes(1, 2).ravel())


GGUF = Dialect("llama", undo=undo_gguf)
