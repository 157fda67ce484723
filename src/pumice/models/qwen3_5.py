"""Qwen3.5: most layers mix tokens by Gated DeltaNet, and the rest by attention with a gate.

Norms store their weight less one. RoPE turns only the start of a head; its three multimodal axes
all count tokens in text, which makes it the plain kind.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice import ops
from pumice.graph.node import Tensor
from pumice.models.llama import block
from pumice.nn.attention import Attention
from pumice.nn.decoder import Block, DecoderConfig, Recurrent, count_layers
from pumice.nn.layers import Linear, RMSNorm
from pumice.nn.loader import Loader
from pumice.opset.attention import CacheLayer
from pumice.opset.hybrid import MOST_TAPS, DeltaLayer, DeltaShape, sigmoid_gate
from pumice.store.gguf.dialect import Dialect, Undo
from pumice.store.settings import Settings

_KINDS = {"linear_attention": True, "full_attention": False}
_DEFAULTS = {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "max_position_embeddings": 32768,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
}


@dataclass(frozen=True)
class Config(DecoderConfig):
    attention_bias: bool
    delta: DeltaShape
    recurrent: tuple[bool, ...]
    """For each layer, whether it is Gated DeltaNet."""

    def layer(self, load: Loader, index: int) -> Block:
        if self.recurrent[index]:
            return block(load, self, index, DeltaNet(load / "linear_attn", self))
        bias = self.attention_bias
        attention = GatedAttention(load / "self_attn", self, bias, bias, head_norms=True)
        return block(load, self, index, attention)

    def norm(self, load: Loader, size: int) -> RMSNorm:
        return RMSNorm(load, size, self.norm_eps, zero_centred=True)


class GatedAttention(Attention):
    """Each head's query is followed by the gate on its output."""

    query_parts = 2

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, cache: CacheLayer | None
    ) -> Tensor:
        pairs = q.reshape(len(q), self.heads, 2, -1)
        return sigmoid_gate(super().attend(pairs[:, :, 0], k, v, cos, sin, cache), pairs[:, :, 1])


class DeltaNet:
    def __init__(self, load: Loader, config: Config) -> None:
        self.shape = shape = config.delta
        self.state = Recurrent(shape.state_size)
        widths = {"qkv": shape.channels, "z": shape.values, "b": shape.heads, "a": shape.heads}
        self.inputs = Linear(
            load, config.hidden_size, {f"in_proj_{name}": n for name, n in widths.items()}
        )
        self.taps = load.array("conv1d.weight", (shape.channels, 1, shape.taps))[:, 0].T.copy()
        self.rate = np.exp(load.array("A_log", (shape.heads,)))
        self.step_bias = load.array("dt_bias", (shape.heads,))
        self.norm = RMSNorm(load / "norm", shape.value_dim, config.norm_eps)
        self.output = Linear(load, shape.values, {"out_proj": config.hidden_size})

    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, memory: tuple[CacheLayer | None, int]
    ) -> Tensor:
        projected, shape = self.inputs(x), self.shape
        rule = DeltaLayer(shape, self.taps, self.rate, self.step_bias, *memory)
        gate = projected[:, shape.channels : shape.channels + shape.values]
        return self.output(ops.silu(gate) * self.norm(rule(projected)).reshape(gate.shape))


def read_config(settings: Settings, kind: type[Config] = Config, **own: Any) -> Config:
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
    recurrent = _read_kinds(settings, count_layers(settings))
    return kind.read(
        settings, partial_rope=True, attention_bias=bias, delta=delta, recurrent=recurrent, **own
    )


def _read_kinds(settings: Settings, layers: int) -> tuple[bool, ...]:
    if "layer_types" not in settings:
        period = settings.count("full_attention_interval", 4)
        return tuple((layer + 1) % period != 0 for layer in range(layers))
    kinds = settings.items("layer_types", str)
    if len(kinds) != layers or not set(kinds) <= set(_KINDS):
        raise settings.refusal(f"layer_types must be {' or '.join(_KINDS)} for {layers} layers.")
    return tuple(_KINDS[kind] for kind in kinds)


def _gguf_settings(metadata: Settings, config: dict[str, Any]) -> dict[str, Any]:
    heads, kinds = metadata.count("ssm.time_step_rank"), {v: k for k, v in _KINDS.items()}
    layers = metadata.count("block_count") - metadata.count("nextn_predict_layers", 0, least=0)
    recurrent = metadata.values.get("attention.recurrent_layers")
    return {
        "linear_conv_kernel_dim": metadata.count("ssm.conv_kernel"),
        "linear_num_key_heads": metadata.count("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": metadata.count("ssm.state_size"),
        "linear_value_head_dim": metadata.count("ssm.inner_size") // heads,
        "full_attention_interval": metadata.count("full_attention_interval", 4),
        "layer_types": [kinds.get(each) for each in recurrent[:layers]]
        if isinstance(recurrent, list)
        else None,
    }


def _undo_gguf(config: Config, name: str) -> Undo:
    """llama.cpp lists the first value head of every key head, then each one's second, and so on."""
    _, inside, part = name.partition("linear_attn.")
    if not inside:
        return Undo(values=(lambda weight: weight - 1) if name.endswith("norm.weight") else None)
    shape = config.delta
    heads = np.arange(shape.heads).reshape(-1, shape.key_heads).T.ravel()
    values = np.arange(shape.values).reshape(shape.heads, -1)[heads].ravel()
    keys = shape.channels - shape.values
    channels = np.concatenate([np.arange(keys), keys + values])
    return {
        "in_proj_qkv.weight": Undo(channels),
        "conv1d.weight": Undo(channels),
        "in_proj_z.weight": Undo(values),
        "out_proj.weight": Undo(columns=values),
        "A_log": Undo(heads, values=lambda rate: np.log(-rate)),
        "norm.weight": Undo(),
    }.get(part, Undo(heads))


GGUF = Dialect("qwen3_5_text", _gguf_settings, _undo_gguf)
