"""Qwen3: Llama's layers, with a norm on each head's queries and keys."""

from dataclasses import dataclass

from pumice.models.llama import block
from pumice.models.qwen2 import DEFAULTS, later_windows
from pumice.nn.attention import Attention
from pumice.nn.decoder import Block, DecoderConfig
from pumice.nn.loader import Loader
from pumice.store.settings import Settings


@dataclass(frozen=True)
class Config(DecoderConfig):
    attention_bias: bool
    windows: tuple[int | None, ...]

    def layer(self, load: Loader, index: int) -> Block:
        bias, window = self.attention_bias, self.windows[index]
        attention = Attention(load / "self_attn", self, bias, bias, head_norms=True, window=window)
        return block(load, self, index, attention)


def read_config(settings: Settings) -> Config:
    settings = settings.with_defaults(**DEFAULTS, head_dim=128)
    bias = settings.flag("attention_bias")
    return Config.read(settings, attention_bias=bias, windows=later_windows(settings))
