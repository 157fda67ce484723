"""Qwen2: Llama's layers, with biases on the queries, keys and values."""

from dataclasses import dataclass

from pumice.models.llama import block
from pumice.nn.attention import Attention
from pumice.nn.decoder import Block, DecoderConfig, count_layers, read_windows
from pumice.nn.loader import Loader
from pumice.store.settings import Settings

DEFAULTS = {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}


@dataclass(frozen=True)
class Config(DecoderConfig):
    windows: tuple[int | None, ...]

    def layer(self, load: Loader, index: int) -> Block:
        attention = Attention(load / "self_attn", self, qkv_bias=True, window=self.windows[index])
        return block(load, self, index, attention)


def read_config(settings: Settings) -> Config:
    return Config.read(settings.with_defaults(**DEFAULTS), windows=later_windows(settings))


def later_windows(settings: Settings, first: int | None = None) -> tuple[int | None, ...]:
    """If windows are switched on, the layers from `first` on have them."""
    if not settings.flag("use_sliding_window"):
        return (None,) * count_layers(settings)
    start = settings.count("max_window_layers", 28, least=0) if first is None else first
    return read_windows(settings, 4096, lambda layer: layer >= start)
