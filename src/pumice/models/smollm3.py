"""SmolLM3: Llama's layers, of which every fourth has no rotary positions."""

from dataclasses import dataclass
from typing import Any

from pumice.models import llama
from pumice.nn.attention import Attention, UnrotatedAttention
from pumice.nn.decoder import Block, count_layers, read_windows
from pumice.nn.loader import Loader
from pumice.store.gguf.dialect import Dialect
from pumice.store.settings import Settings

_DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Config(llama.Config):
    rotates: tuple[bool, ...]
    windows: tuple[int | None, ...]

    def layer(self, load: Loader, index: int) -> Block:
        kind, bias = Attention if self.rotates[index] else UnrotatedAttention, self.attention_bias
        attention = kind(load / "self_attn", self, bias, bias, window=self.windows[index])
        return llama.block(load, self, index, attention)


def read_config(settings: Settings) -> Config:
    settings = settings.with_defaults(**_DEFAULTS)
    layers, period = count_layers(settings), settings.count("no_rope_layer_interval", 4)
    # Against its name, the list has a 1 for each layer that does rotate.
    listed = settings.items("no_rope_layers", int) or [(i + 1) % period for i in range(layers)]
    if len(listed) < layers:
        raise settings.refusal(f"no_rope_layers must have an entry for each of {layers} layers.")
    slides = settings.flag("use_sliding_window")
    windows = read_windows(settings, None, lambda layer: slides and not listed[layer])
    biases: dict[str, Any] = {key: settings.flag(key) for key in ("attention_bias", "mlp_bias")}
    return Config.read(settings, rotates=tuple(map(bool, listed)), windows=windows, **biases)


def _gguf_settings(metadata: Settings, config: dict[str, Any]) -> dict[str, Any]:
    return {"no_rope_layers": [int(x) for x in metadata.items("attention.rope_pattern", bool)]}


GGUF = Dialect("smollm3", _gguf_settings, llama.undo_gguf)
