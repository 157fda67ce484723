"""A mixture of experts: many small MLPs, of which a router chooses a few for each token."""

from functools import partial
from typing import NamedTuple

from pumice import ops
from pumice.compiler.tiles import EXPERT_COLUMNS
from pumice.graph.node import Tensor, lift
from pumice.nn.layers import product
from pumice.nn.loader import Loader
from pumice.opset.experts import MOST_EXPERTS, bypass_by_expert, matmul_by_expert, mix, route
from pumice.store.settings import Settings

# transformers' present names come first. The others are those of published models and GGUF files.
_GATE_UP = (
    ("experts.gate_up_proj",),
    ("experts.{}.gate_proj.weight", "experts.{}.up_proj.weight"),
    ("input_linear.weight",),
    ("experts.gate_proj", "experts.up_proj"),
)
_DOWN = (("experts.down_proj",), ("experts.{}.down_proj.weight",), ("output_linear.weight",))
_ROUTER = (("gate.weight",), ("router.weight",), ("router.layer.weight",))


class Mixture(NamedTuple):
    experts: int
    top: int
    """How many of them a token uses."""
    inner: int
    normalises: bool = True
    """Whether the weights of those are scaled to add up to 1."""

    @staticmethod
    def read(settings: Settings, inner: str, normalises: bool = True) -> "Mixture":
        """`inner` is the key of an expert's intermediate size."""
        key = "num_local_experts" if "num_local_experts" in settings else "num_experts"
        experts, top = settings.count(key), settings.count("num_experts_per_tok")
        if not top <= experts <= MOST_EXPERTS:
            raise settings.refusal(f"'{key}' must be from num_experts_per_tok to {MOST_EXPERTS}.")
        for name, unit in (("hidden_size", EXPERT_COLUMNS), (inner, EXPERT_COLUMNS // 2)):
            if settings.count(name) % unit:
                raise settings.refusal(f"with experts, '{name}' must be a multiple of {unit}.")
        return Mixture(experts, top, settings.count(inner), normalises)


class Experts:
    def __init__(self, load: Loader, size: int, mixture: Mixture) -> None:
        self.mixture, experts, inner = mixture, mixture.experts, mixture.inner
        load.spell("gate.weight", _ROUTER)
        load.spell("experts.gate_up_proj", _GATE_UP, experts)
        load.spell("experts.down_proj", _DOWN, experts)
        # It stays float32. All programs share this node, where each would copy an array.
        self.router = lift(load.array("gate.weight", (experts, size)))
        self.gate_up = load.matrix(size, {"experts.gate_up_proj": experts * 2 * inner})
        self.down = load.matrix(inner, {"experts.down_proj": experts * size})

    def __call__(self, x: Tensor) -> Tensor:
        experts, top, inner, normalises = self.mixture
        chosen, weights = route(x, self.router, top, normalises=normalises)
        by_expert = partial(
            product,
            multiply=partial(matmul_by_expert, chosen=chosen, experts=experts),
            multiply_outliers=partial(bypass_by_expert, chosen=chosen, experts=experts),
        )
        gate_up = by_expert(x, self.gate_up)
        gated = ops.silu(gate_up[:, :inner]) * gate_up[:, inner:]
        return mix(by_expert(gated, self.down), weights)
