"""Gemma 2, and the text part of Gemma 3.

A layer has a norm on either side of its attention and of its MLP, whose gate is GELU. Norms store
their weight less one. Layers with a sliding window alternate with layers that see all tokens.

Gemma 2 caps attention's scores and the logits softly. Gemma 3 normalises queries and keys instead,
and its two kinds of layer have a RoPE each.
"""

import math
from dataclasses import dataclass
from typing import Any

from pumice import ops
from pumice.graph.node import Tensor
from pumice.nn.attention import Attention
from pumice.nn.decoder import Block, DecoderConfig, read_windows
from pumice.nn.layers import MLP, RMSNorm
from pumice.nn.loader import Loader
from pumice.nn.rope import Rope, RopePair, half, read_rope
from pumice.opset.activations import gelu_tanh
from pumice.store.gguf.dialect import Dialect, Undo
from pumice.store.settings import Settings

_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class _Block(Block):
    after_mixer: RMSNorm
    after_mlp: RMSNorm

    def mix(self, x: Tensor, cos: Tensor, sin: Tensor, memory: Any) -> Tensor:
        return x + self.after_mixer(self.mixer(self.mixer_norm(x), cos, sin, memory))

    def feed_forward(self, x: Tensor) -> Tensor:
        return x + self.after_mlp(self.mlp(self.mlp_norm(x)))


class _LocalOrGlobalAttention(Attention):
    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        is_local = bool(self.state.window)
        return super().rotate(q, k, half(cos, is_local), half(sin, is_local))


@dataclass(frozen=True)
class Config(DecoderConfig):
    generation: int
    attention_bias: bool
    attention_scale: float
    attention_cap: float | None
    logits_cap: float | None
    windows: tuple[int | None, ...]
    activations = ("gelu_pytorch_tanh", "gelu_new")

    def layer(self, load: Loader, index: int) -> Block:
        size, is_third = self.hidden_size, self.generation == 3
        attention = (_LocalOrGlobalAttention if is_third else Attention)(
            load / "self_attn",
            self,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            head_norms=is_third,
            window=self.windows[index],
            scale=self.attention_scale,
            soft_cap=self.attention_cap,
        )
        return _Block(
            mixer_norm=self.norm(load / "input_layernorm", size),
            mixer=attention,
            after_mixer=self.norm(load / "post_attention_layernorm", size),
            mlp_norm=self.norm(load / "pre_feedforward_layernorm", size),
            mlp=MLP(load / "mlp", size, self.intermediate_size, activation=gelu_tanh),
            after_mlp=self.norm(load / "post_feedforward_layernorm", size),
        )

    def norm(self, load: Loader, size: int) -> RMSNorm:
        return RMSNorm(load, size, self.norm_eps, zero_centred=True)

    def logits(self, products: Tensor) -> Tensor:
        cap = self.logits_cap
        return ops.tanh(products / cap) * cap if cap else products


def read_gemma2(settings: Settings) -> Config:
    settings = settings.with_defaults(**_DEFAULTS, vocab_size=256000, max_position_embeddings=8192)
    return _read(
        settings,
        generation=2,
        attention_cap=_cap(settings, "attn_logit_softcapping", 50),
        logits_cap=_cap(settings, "final_logit_softcapping", 30),
        windows=read_windows(settings, 4096, lambda layer: layer % 2 == 0),
    )


def read_gemma3(settings: Settings) -> Config:
    settings = settings.with_defaults(
        **_DEFAULTS, vocab_size=262208, max_position_embeddings=131072
    )
    period = settings.count("sliding_window_pattern", 6)
    return _read(
        settings,
        generation=3,
        rope=_read_both_ropes,
        attention_cap=None,
        logits_cap=_cap(settings, "final_logit_softcapping", None),
        windows=read_windows(settings, 4096, lambda layer: (layer + 1) % period != 0),
    )


def _read(settings: Settings, **own: Any) -> Config:
    if settings.flag("use_bidirectional_attention"):
        raise settings.refusal("use_bidirectional_attention is not supported.")
    settings.values["hidden_act"] = settings.word("hidden_activation", Config.activations[0])
    return Config.read(
        settings,
        embedding_scale=math.sqrt(settings.count("hidden_size")),
        attention_scale=settings.number("query_pre_attn_scalar", 256) ** -0.5,
        attention_bias=settings.flag("attention_bias"),
        **own,
    )


def _cap(settings: Settings, key: str, default: float | None) -> float | None:
    is_off = settings.is_null(key) or not (default or key in settings)
    return None if is_off else settings.number(key, default)


def _read_both_ropes(settings: Settings, head_dim: int, partial: bool) -> Rope:
    """Older configs have `rope_theta` and `rope_scaling` for the layers that see all tokens."""
    kinds, context = settings.section("rope_parameters"), settings.count("max_position_embeddings")

    def read(kind: str, theta: float, scaling: dict[str, Any]) -> Rope:
        own = {"rope_theta": theta, "rope_parameters": kinds.section(kind).values | scaling}
        return read_rope(
            Settings(own | {"max_position_embeddings": context}, kinds.source), head_dim
        )

    scaling = settings.section("rope_scaling").values
    return RopePair.of(
        read("full_attention", settings.number("rope_theta", 1e6), scaling),
        read("sliding_attention", settings.number("rope_local_base_freq", 1e4), {}),
    )


def _gguf_settings(metadata: Settings, config: dict[str, Any]) -> dict[str, Any]:
    """A file doesn't state the scores' scale. It differs from the usual in the 27B models."""
    is_27b = config["num_hidden_layers"] == (46 if config["model_type"] == "gemma2" else 62)
    size = config["hidden_size"] / config["num_attention_heads"] if is_27b else config["head_dim"]
    names = {
        "attn_logit_softcapping": "attn_logit_softcapping",
        "final_logit_softcapping": "final_logit_softcapping",
        "attention.sliding_window": "sliding_window",
        "rope.freq_base_swa": "rope_local_base_freq",
    }
    found = {new: metadata.values[old] for old, new in names.items() if old in metadata}
    if isinstance(pattern := metadata.values.get("attention.sliding_window_pattern"), list):
        found["layer_types"] = [f"{'sliding' if x else 'full'}_attention" for x in pattern]
    elif config["model_type"] != "gemma2":
        found["sliding_window_pattern"] = pattern if "sliding_window" in found else 1
    return found | {"query_pre_attn_scalar": size}


def _undo_gguf(config: Config, name: str) -> Undo:
    return Undo(values=(lambda weight: weight - 1) if name.endswith("norm.weight") else None)


GGUF2, GGUF3 = (Dialect(name, _gguf_settings, _undo_gguf) for name in ("gemma2", "gemma3_text"))
