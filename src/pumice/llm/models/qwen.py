"""Qwen2 is Llama with biases on queries, keys and values. Qwen3 normalises each head instead."""

from dataclasses import replace

from pumice.llm.files.settings import Settings
from pumice.llm.models.llama import Config

_DEFAULTS = {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}


def read_qwen2_config(settings: Settings) -> Config:
    config = Config.read(settings.with_defaults(**_DEFAULTS), qkv_bias=True)
    return _within_sliding_window(config, settings)


def read_qwen3_config(settings: Settings) -> Config:
    bias = settings.flag("attention_bias")
    settings = settings.with_defaults(**_DEFAULTS, head_dim=128)
    config = Config.read(settings, qkv_bias=bias, output_bias=bias, qk_norm=True)
    return _within_sliding_window(config, settings)


def _within_sliding_window(config: Config, settings: Settings) -> Config:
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
