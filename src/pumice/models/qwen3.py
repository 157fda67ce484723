"""Qwen3: Llama's layers, with a norm on each head's queries and keys."""

from dataclasses import dataclass

from pumice.models.llama import block
from pumice.models.qwen2 import DEFAULTS, within_sliding_window
from pumice.nn.attention import Attention
from pumice.nn.decoder import Block, DecoderConfig
from pumice.nn.loader import Loader
from pumice.store.settings import Settings


@dataclass(frozen=True)
class Config(DecoderConfig):
    attention_bias: bool

    def layer(self, load: Loader, index: int) -> Block:
        bias = self.attention_bias
        return block(load, self, Attention(load / "self_attn", self, bias, bias, head_norms=True))


def read_config(settings: Settings) -> DecoderConfig:
    settings = settings.with_defaults(**DEFAULTS, head_dim=128)
    config = Config.read(settings, attention_bias=settings.flag("attention_bias"))
    return within_sliding_window(config, settings)
