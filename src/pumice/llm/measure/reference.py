"""The forward pass in plain float32 NumPy, which `pumice verify` holds a device against.

It shares no arithmetic with the compiled network, and reads one weight at a time.
"""

import math
from collections.abc import Sequence

import numpy as np

from pumice.host.types import Floats
from pumice.models import qwen3_5
from pumice.nn.decoder import EMBEDDING, HEAD, DecoderConfig
from pumice.nn.loader import Tensors

# Rows of a weight that are converted to float32 at a time.
_BLOCK = 4096


def _sigmoid(x: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-x)), np.float32)


class Reference:
    def __init__(self, config: DecoderConfig, checkpoint: Tensors) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self._names = config.tensors.shapes

    def logits(self, ids: Sequence[int]) -> Floats:
        x = self._checkpoint.table(EMBEDDING)[list(ids)].astype(np.float32)
        for index in range(self._config.layers):
            layer = f"layers.{index}"
            x += self._mix(self._norm(x, f"{layer}.input_layernorm"), index)
            x += self._mlp(self._norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
        return self._linear(self._norm(x, "norm"), HEAD.removesuffix(".weight"))

    def _mix(self, x: Floats, layer: int) -> Floats:
        if isinstance(self._config, qwen3_5.Config) and self._config.recurrent[layer]:
            return self._delta_net(self._config, x, f"layers.{layer}.linear_attn")
        return self._attention(x, f"layers.{layer}.self_attn")

    def _delta_net(self, config: qwen3_5.Config, x: Floats, name: str) -> Floats:
        taps, key_heads, heads, key_dim, value_dim = config.delta
        qkv, z, b, a = (
            self._linear(x, f"{name}.in_proj_{part}") for part in ("qkv", "z", "b", "a")
        )
        conv, a_log, dt_bias, norm = (
            self._checkpoint.float32(f"{name}.{part}")
            for part in ("conv1d.weight", "A_log", "dt_bias", "norm.weight")
        )
        qkv = np.pad(qkv, ((taps - 1, 0), (0, 0)))
        qkv = np.sum([qkv[tap : tap + len(x)] * conv[:, 0, tap] for tap in range(taps)], axis=0)
        qk, v = np.split(qkv * _sigmoid(qkv), [2 * key_heads * key_dim], axis=1)
        qk = qk.reshape(len(x), -1, 1, key_dim)
        qk = qk / np.sqrt(np.sum(qk * qk, axis=-1, keepdims=True) + 1e-6)
        q, k = np.split(np.repeat(qk, heads // key_heads, axis=1), 2, axis=1)
        v = v.reshape(len(x), heads, 1, value_dim)
        decay, beta = np.exp(-np.exp(a_log) * np.logaddexp(a + dt_bias, 0)), _sigmoid(b)
        state, out = np.zeros((heads, key_dim, value_dim), np.float32), np.empty_like(v)
        for t in range(len(x)):
            state *= decay[t, :, None, None]
            state += k[t].swapaxes(1, 2) * (beta[t, :, None, None] * (v[t] - k[t] @ state))
            out[t] = q[t] @ state / math.sqrt(key_dim)
        gated = (self._unit(out) * norm).reshape(z.shape) * z * _sigmoid(z)
        return self._linear(gated, f"{name}.out_proj")

    def _attention(self, x: Floats, name: str) -> Floats:
        config = self._config
        q, k, v = (
            self._linear(x, f"{name}.{part}_proj").reshape(len(x), -1, config.head_dim)
            for part in "qkv"
        )
        gate = None
        if isinstance(config, qwen3_5.Config):
            q, gate = q[:, ::2], q[:, 1::2]
        if f"{name}.q_norm.weight" in self._names:
            q, k = self._norm(q, f"{name}.q_norm"), self._norm(k, f"{name}.k_norm")
        q, k = self._rotate(q), self._rotate(k)
        future = np.triu(np.full((len(x), len(x)), -np.inf, np.float32), 1)
        mixed = np.empty_like(q)
        for head in range(config.heads):
            shared = head // (config.heads // config.kv_heads)
            scores = q[:, head] @ k[:, shared].T / math.sqrt(config.head_dim) + future
            odds = np.exp(scores - scores.max(axis=1, keepdims=True))
            mixed[:, head] = odds @ v[:, shared] / odds.sum(axis=1, keepdims=True)
        if gate is not None:
            mixed *= _sigmoid(gate)
        return self._linear(mixed.reshape(len(x), -1), f"{name}.o_proj")

    def _rotate(self, x: Floats) -> Floats:
        cos, sin = (table[:, None] for table in self._config.rope.cos_sin(0, len(x)))
        first, second, rest = np.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def _mlp(self, x: Floats, name: str) -> Floats:
        gate = self._linear(x, f"{name}.gate_proj")
        gate *= _sigmoid(gate)
        gate *= self._linear(x, f"{name}.up_proj")
        return self._linear(gate, f"{name}.down_proj")

    def _norm(self, x: Floats, name: str) -> Floats:
        weight = self._checkpoint.float32(f"{name}.weight")
        return self._unit(x) * (1 + weight if isinstance(self._config, qwen3_5.Config) else weight)

    def _unit(self, x: Floats) -> Floats:
        unit: Floats = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self._config.norm_eps)
        return unit

    def _linear(self, x: Floats, name: str) -> Floats:
        weight = self._checkpoint.read(f"{name}.weight")
        result = np.empty((len(x), len(weight)), np.float32)
        for start in range(0, len(weight), _BLOCK):
            block = slice(start, start + _BLOCK)
            result[:, block] = x @ weight[block].astype(np.float32).T
        if f"{name}.bias" in self._names:
            result += self._checkpoint.float32(f"{name}.bias")
        return result
