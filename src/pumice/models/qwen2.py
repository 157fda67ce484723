"""Qwen2: Llama's layers, with biases on the queries, keys and values."""

from dataclasses import replace

from pumice.models.llama import block
from pumice.nn.attention import Attention
from pumice.nn.decoder import Block, DecoderConfig
from pumice.nn.loader import Loader
from pumice.store.settings import Settings

DEFAULTS = {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}


class Config(DecoderConfig):
    def layer(self, load: Loader, index: int) -> Block:
        return block(load, self, Attention(load / "self_attn", self, qkv_bias=True))


def read_config(settings: Settings) -> DecoderConfig:
    return within_sliding_window(Config.read(settings.with_defaults(**DEFAULTS)), settings)


def within_sliding_window(config: DecoderConfig, settings: Settings) -> DecoderConfig:
    """Ends the context where a window would start to slide: up to there, attention is full."""
    if not settings.flag("use_sliding_window"):
        return config
    if "layer_types" in settings:
        slides = "sliding_attention" in settings.items("layer_types", str)
    else:
        slides = settings.count("max_window_layers", 28, least=0) < config.layers
    if not slides:
        return config
    window = settings.count("sliding_window", 4096)
    return replace(config, context_length=min(config.context_length, window))
