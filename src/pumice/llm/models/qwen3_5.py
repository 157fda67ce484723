"""Qwen3.5: most layers mix tokens by Gated DeltaNet, and the rest by attention with a gate.

Norms store their weight less one. RoPE turns only the start of a head; its three multimodal axes
all count tokens in text, which makes it the plain kind.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pumice import ops
from pumice.compiler.graph import Tensor
from pumice.compiler.lower.hybrid import MOST_TAPS, DeltaLayer, DeltaShape, sigmoid_gate
from pumice.host.types import Shape
from pumice.llm.files.settings import Settings
from pumice.llm.models import llama
from pumice.llm.models.layers import Loader
from pumice.llm.models.recurrence import Recurrence
from pumice.runtime.kv_cache import CacheLayer

_KINDS = {"linear_attention": True, "full_attention": False}
_MOST_LAYERS = 4096
_DEFAULTS = {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "max_position_embeddings": 32768,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
}


@dataclass(frozen=True, kw_only=True)
class Config(llama.Config):
    delta: DeltaShape
    recurrent: tuple[bool, ...]
    """For each layer, whether it is Gated DeltaNet."""

    @property
    def kv_layers(self) -> int:
        return self.recurrent.count(False)

    @property
    def state_size(self) -> int:
        return self.recurrent.count(True) * self.delta.state_size

    def kinds(self) -> list[tuple[llama.Config, int]]:
        return [
            (replace(self, layers=1, recurrent=(kind,)), self.recurrent.count(kind))
            for kind in sorted(set(self.recurrent))
        ]

    def network(self, load: Loader) -> llama.Network:
        return Network(self, load)

    def mixer_tensors(self, layer: int) -> Iterator[tuple[str, Shape]]:
        if not self.recurrent[layer]:
            for name, shape in super().mixer_tensors(layer):
                yield name, (2 * shape[0], *shape[1:]) if ".q_proj." in name else shape
            return
        delta, hidden = self.delta, self.hidden_size
        outputs = {"qkv": delta.channels, "z": delta.values, "b": delta.heads, "a": delta.heads}
        for name, size in outputs.items():
            yield f"linear_attn.in_proj_{name}.weight", (size, hidden)
        yield "linear_attn.out_proj.weight", (hidden, delta.values)
        yield "linear_attn.conv1d.weight", (delta.channels, 1, delta.taps)
        yield "linear_attn.norm.weight", (delta.value_dim,)
        yield "linear_attn.A_log", (delta.heads,)
        yield "linear_attn.dt_bias", (delta.heads,)


def read_config(settings: Settings) -> Config:
    settings, bias = settings.with_defaults(**_DEFAULTS), settings.flag("attention_bias")
    delta = DeltaShape(
        taps=settings.count("linear_conv_kernel_dim", 4),
        key_heads=settings.count("linear_num_key_heads", 16),
        heads=settings.count("linear_num_value_heads", 32),
        key_dim=settings.count("linear_key_head_dim", 128),
        value_dim=settings.count("linear_value_head_dim", 128),
    )
    if delta.heads % delta.key_heads:
        raise settings.refusal(f"{delta.heads} heads can't share {delta.key_heads} keys evenly.")
    if delta.taps > MOST_TAPS:
        raise settings.refusal(f"linear_conv_kernel_dim is beyond the limit of {MOST_TAPS}.")
    if max(delta.channels, delta.key_dim * delta.values // 64) > 1 << 20:
        raise settings.refusal("its linear_* sizes are beyond 2^20 channels or a state of 2^26.")
    switches = {"qkv_bias": bias, "output_bias": bias, "qk_norm": True, "zero_centred_norms": True}
    shared = llama.Config.read(settings, partial_rope=True, **switches)
    return Config(**vars(shared), delta=delta, recurrent=_read_kinds(settings, shared.layers))


def _read_kinds(settings: Settings, layers: int) -> tuple[bool, ...]:
    if layers > _MOST_LAYERS:
        raise settings.refusal(f"num_hidden_layers is beyond the limit of {_MOST_LAYERS}.")
    if "layer_types" not in settings:
        period = settings.count("full_attention_interval", 4)
        return tuple((layer + 1) % period != 0 for layer in range(layers))
    kinds = settings.items("layer_types", str)
    if len(kinds) != layers or not set(kinds) <= set(_KINDS):
        raise settings.refusal(f"layer_types must be {' or '.join(_KINDS)} for {layers} layers.")
    return tuple(_KINDS[kind] for kind in kinds)


class GatedAttention(llama.Attention):
    """Each head's query is followed by the gate on its output."""

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, cache: CacheLayer) -> Tensor:
        rows, heads, size = x.shape[0], self.config.heads, self.config.head_dim
        qkv = self.qkv(x)
        pairs = qkv[:, : 2 * heads * size].reshape(rows, heads, 2, size)
        mixed = self.attend(pairs[:, :, 0], qkv[:, 2 * heads * size :], cos, sin, cache)
        return self.output(sigmoid_gate(mixed, pairs[:, :, 1]).reshape(rows, -1))


class DeltaNet:
    def __init__(self, config: Config, load: Loader, recurrence: Recurrence, place: int) -> None:
        self.inputs = load.linear(*(f"in_proj_{name}" for name in ("qkv", "z", "b", "a")))
        self.rule = DeltaLayer(
            config.delta,
            weight=load.float32("conv1d.weight")[:, 0].T.copy(),
            rate=np.exp(load.float32("A_log")),
            step_bias=load.float32("dt_bias"),
            states=recurrence.states,
            offset=place * config.delta.state_size,
        )
        self.norm = load.norm("norm", config.norm_eps)
        self.output = load.linear("out_proj")

    def __call__(self, x: Tensor, *_: object) -> Tensor:
        projected, shape = self.inputs(x), self.rule.shape
        gate = projected[:, shape.channels : shape.channels + shape.values]
        return self.output(ops.silu(gate) * self.norm(self.rule(projected)).reshape(gate.shape))


class Network(llama.Network):
    config: Config

    def mixer(self, layer: int, load: Loader) -> tuple[llama.Mixer, int]:
        earlier = self.config.recurrent[:layer]
        if not self.config.recurrent[layer]:
            return GatedAttention(self.config, load.within("self_attn")), earlier.count(False)
        assert self.recurrence
        return DeltaNet(self.config, load.within("linear_attn"), self.recurrence, sum(earlier)), 0
