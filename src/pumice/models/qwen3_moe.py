"""Qwen3-MoE: Qwen3's layers, with a mixture of experts in place of the MLP."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pumice.graph.node import Tensor
from pumice.models import qwen3
from pumice.models.qwen2 import later_windows
from pumice.nn.experts import Experts, Mixture
from pumice.nn.loader import Loader
from pumice.store.gguf.dialect import Dialect
from pumice.store.settings import Settings

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


@dataclass(frozen=True)
class Config(qwen3.Config):
    mixture: Mixture
    sparse_step: int
    dense_layers: frozenset[int]

    def mlp(self, load: Loader, index: int) -> Callable[[Tensor], Tensor]:
        if index in self.dense_layers or (index + 1) % self.sparse_step:
            return super().mlp(load, index)
        return Experts(load / "mlp", self.hidden_size, self.mixture)


def read_config(settings: Settings) -> Config:
    settings = settings.with_defaults(**_DEFAULTS)
    return Config.read(
        settings,
        attention_bias=settings.flag("attention_bias"),
        windows=later_windows(settings, first=0),
        mixture=Mixture.read(settings, "moe_intermediate_size", settings.flag("norm_topk_prob")),
        sparse_step=settings.count("decoder_sparse_step", 1),
        dense_layers=frozenset(settings.items("mlp_only_layers", int)),
    )


def _gguf_settings(metadata: Settings, config: dict[str, Any]) -> dict[str, Any]:
    """llama.cpp always normalises the weights, as the published models do."""
    return {"norm_topk_prob": True}


GGUF = Dialect("qwen3_moe", _gguf_settings, has_experts=True)
