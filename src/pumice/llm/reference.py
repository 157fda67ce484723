"""The forward pass in plain float32 NumPy, which `pumice verify` holds a device against.

It shares no arithmetic with the compiled network, and reads one weight at a time.
"""

import math
from collections.abc import Sequence

import numpy as np

from pumice.llm.checkpoint import Checkpoint
from pumice.llm.models.llama import EMBEDDING, HEAD, Config
from pumice.llm.rope import Floats

# Rows of a weight that are converted to float32 at a time.
_BLOCK = 4096


class Reference:
    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self._config = config
        self._checkpoint = checkpoint

    def logits(self, ids: Sequence[int]) -> Floats:
        x = self._checkpoint.mapped(EMBEDDING)[list(ids)].astype(np.float32)
        for index in range(self._config.layers):
            layer = f"layers.{index}"
            x += self._attention(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
            x += self._mlp(self._norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
        return self._linear(self._norm(x, "norm"), HEAD.removesuffix(".weight"), bias=False)

    def _attention(self, x: Floats, name: str) -> Floats:
        config = self._config
        q, k, v = (
            self._linear(x, f"{name}.{part}_proj", config.qkv_bias).reshape(
                len(x), -1, config.head_dim
            )
            for part in "qkv"
        )
        if config.qk_norm:
            q, k = self._norm(q, f"{name}.q_norm"), self._norm(k, f"{name}.k_norm")
        q, k = self._rotate(q), self._rotate(k)
        future = np.triu(np.full((len(x), len(x)), -np.inf, np.float32), 1)
        mixed = np.empty_like(q)
        for head in range(config.heads):
            shared = head // (config.heads // config.kv_heads)
            scores = q[:, head] @ k[:, shared].T / math.sqrt(config.head_dim) + future
            odds = np.exp(scores - scores.max(axis=1, keepdims=True))
            mixed[:, head] = odds @ v[:, shared] / odds.sum(axis=1, keepdims=True)
        return self._linear(mixed.reshape(len(x), -1), f"{name}.o_proj", config.output_bias)

    def _rotate(self, x: Floats) -> Floats:
        cos, sin = (table[:, None] for table in self._config.rope.cos_sin(0, len(x)))
        first, second = np.split(x, 2, axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def _mlp(self, x: Floats, name: str) -> Floats:
        bias = self._config.mlp_bias
        gate = self._linear(x, f"{name}.gate_proj", bias)
        with np.errstate(over="ignore"):
            gate /= 1 + np.exp(-gate)
        gate *= self._linear(x, f"{name}.up_proj", bias)
        return self._linear(gate, f"{name}.down_proj", bias)

    def _norm(self, x: Floats, name: str) -> Floats:
        root = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self._config.norm_eps)
        normed: Floats = x / root * self._checkpoint.float32(f"{name}.weight")
        return normed

    def _linear(self, x: Floats, name: str, bias: bool) -> Floats:
        weight = self._checkpoint.mapped(f"{name}.weight")
        result = np.empty((len(x), len(weight)), np.float32)
        for start in range(0, len(weight), _BLOCK):
            block = slice(start, start + _BLOCK)
            result[:, block] = x @ weight[block].astype(np.float32).T
        if bias:
            result += self._checkpoint.float32(f"{name}.bias")
        return result
