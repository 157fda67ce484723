"""Qwen3.5-MoE: Qwen3.5's layers, with a mixture of experts beside one that every token uses."""

from dataclasses import dataclass

from pumice import ops
from pumice.graph.node import Tensor
from pumice.models import qwen3_5
from pumice.nn.experts import Experts, Mixture
from pumice.nn.layers import MLP
from pumice.nn.loader import Loader
from pumice.store.settings import Settings

_DEFAULTS = {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
}


@dataclass(frozen=True)
class Config(qwen3_5.Config):
    mixture: Mixture
    shared_size: int

    def mlp(self, load: Loader, index: int) -> "_SharedAndChosen":
        return _SharedAndChosen(load / "mlp", self)


class _SharedAndChosen:
    def __init__(self, load: Loader, config: Config) -> None:
        self.chosen = Experts(load, config.hidden_size, config.mixture)
        self.shared = MLP(load / "shared_expert", config.hidden_size, config.shared_size)
        self.shared_gate = load.array("shared_expert_gate.weight", (1, config.hidden_size))

    def __call__(self, x: Tensor) -> Tensor:
        share: Tensor = ops.sigmoid((x * self.shared_gate).sum(axis=1)).reshape(-1, 1)
        return self.chosen(x) + share * self.shared(x)


def read_config(settings: Settings) -> qwen3_5.Config:
    settings = settings.with_defaults(**_DEFAULTS)
    return qwen3_5.read_config(
        settings,
        Config,
        mixture=Mixture.read(settings, "moe_intermediate_size"),
        shared_size=settings.count("shared_expert_intermediate_size", 512),
    )


GGUF = qwen3_5.GGUF._replace(model_type="qwen3_5_moe_text", has_experts=True)
