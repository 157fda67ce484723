"""Granite 3, its mixtures of experts, and the models of Granite 4 without Mamba layers.

They are Llama's layers with four fixed multipliers: on the embeddings, on attention's scores, on
what each layer adds to the residual, and on the logits.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from pumice.graph.node import Tensor
from pumice.models.llama import undo_gguf
from pumice.nn.attention import Attention, UnrotatedAttention
from pumice.nn.decoder import Block, DecoderConfig, count_layers
from pumice.nn.experts import Experts, Mixture
from pumice.nn.layers import MLP
from pumice.nn.loader import Loader
from pumice.store.gguf.dialect import Dialect
from pumice.store.settings import Settings

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
}


@dataclass(frozen=True)
class _Block(Block):
    residual_scale: float

    def mix(self, x: Tensor, cos: Tensor, sin: Tensor, memory: Any) -> Tensor:
        return x + self.mixer(self.mixer_norm(x), cos, sin, memory) * self.residual_scale

    def feed_forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(self.mlp_norm(x)) * self.residual_scale


@dataclass(frozen=True)
class Config(DecoderConfig):
    attention_scale: float
    residual_scale: float
    logits_divisor: float
    attention_bias: bool
    mlp_bias: bool
    rotates: bool = True
    mixture: Mixture | None = None
    shared_size: int = 0
    """Of Granite 4's MLP, which stands beside any experts."""

    def layer(self, load: Loader, index: int) -> Block:
        kind, bias = Attention if self.rotates else UnrotatedAttention, self.attention_bias
        return _Block(
            self.norm(load / "input_layernorm", self.hidden_size),
            kind(load / "self_attn", self, bias, bias, scale=self.attention_scale),
            self.norm(load / "post_attention_layernorm", self.hidden_size),
            self.mlp(load, index),
            self.residual_scale,
        )

    def mlp(self, load: Loader, index: int) -> Callable[[Tensor], Tensor]:
        size = self.hidden_size
        experts = self.mixture and Experts(load / "block_sparse_moe", size, self.mixture)
        if not self.shared_size:
            return experts or MLP(load / "mlp", size, self.intermediate_size, self.mlp_bias)
        names = ("input_linear", "output_linear")
        shared = MLP(load / "shared_mlp", size, self.shared_size, names=names)
        return (lambda x: experts(x) + shared(x)) if experts else shared

    def logits(self, products: Tensor) -> Tensor:
        return products / self.logits_divisor


def read_config(settings: Settings) -> Config:
    return Config.read(settings.with_defaults(**_DEFAULTS), **_multipliers(settings))


def read_mixture(settings: Settings) -> Config:
    mixed = settings.with_defaults(**_DEFAULTS, num_local_experts=8, num_experts_per_tok=2)
    return replace(read_config(settings), mixture=Mixture.read(mixed, "intermediate_size"))


def read_granite4(settings: Settings) -> Config:
    kinds = settings.items("layer_types", str)
    if len(kinds) != count_layers(settings) or not set(kinds) <= {"attention", "full_attention"}:
        raise settings.refusal(
            "it has Mamba layers, which are not supported. Use a Granite 4 model without '-h-' in "
            "its name."
        )
    read = read_mixture if settings.count("num_local_experts", 8, least=0) else read_config
    return replace(
        read(settings),
        rotates=settings.word("position_embedding_type", "") == "rope",
        shared_size=settings.count("shared_intermediate_size", 1024),
    )


def _multipliers(settings: Settings) -> dict[str, Any]:
    return {
        "embedding_scale": settings.number("embedding_multiplier", 1),
        "attention_scale": settings.number("attention_multiplier", 1),
        "residual_scale": settings.number("residual_multiplier", 1),
        "logits_divisor": settings.number("logits_scaling", 1),
        **{key: settings.flag(key) for key in ("attention_bias", "mlp_bias")},
    }


def _gguf_settings(metadata: Settings, config: dict[str, Any]) -> dict[str, Any]:
    if not metadata.flag("rope.scaling.finetuned", True):
        raise metadata.refusal("a Granite file without RoPE is not supported.")
    return {
        "embedding_multiplier": metadata.number("embedding_scale", 1),
        "attention_multiplier": metadata.number("attention.scale", config["head_dim"] ** -0.5),
        "residual_multiplier": metadata.number("residual_scale", 1),
        "logits_scaling": metadata.number("logit_scale"),
    }


GGUF = Dialect("granite", _gguf_settings, undo_gguf)
MIXTURE_GGUF = GGUF._replace(model_type="granitemoe", has_experts=True)
