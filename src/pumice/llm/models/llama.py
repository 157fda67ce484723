"""Llama: pre-norm layers of grouped-query attention with rotary positions, and a SwiGLU MLP.

Qwen2 and Qwen3 are this network with other switches set in its `Config`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from pumice import ops
from pumice.compiler.graph import Tensor
from pumice.llm.checkpoint import Shape
from pumice.llm.layers import Loader
from pumice.llm.rope import Rope, read_rope
from pumice.llm.settings import Settings
from pumice.runtime.kv_cache import CacheLayer, KVCache

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    context_length: int
    tied_head: bool
    end_ids: tuple[int, ...]
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    @classmethod
    def read(cls, settings: Settings, **switches: bool) -> "Config":
        """Reads the keys that the family shares. Absent ones mean what they do to transformers."""
        if settings.word("hidden_act", "silu") not in ("silu", "swish"):
            raise settings.refusal(f"hidden_act '{settings.word('hidden_act')}' is not silu.")
        hidden_size = settings.count("hidden_size", 4096)
        heads = settings.count("num_attention_heads", 32)
        kv_heads = settings.count("num_key_value_heads", heads)
        head_dim = settings.count("head_dim", hidden_size // heads)
        if heads % kv_heads:
            raise settings.refusal(f"{heads} heads can't share {kv_heads} key-value heads evenly.")
        if head_dim > 4096:
            raise settings.refusal(f"a head size of {head_dim} is beyond the limit of 4096.")
        rope = read_rope(settings, head_dim)
        return cls(
            vocab_size=settings.count("vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=settings.count("intermediate_size"),
            layers=settings.count("num_hidden_layers", 32),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            norm_eps=settings.number("rms_norm_eps", 1e-6),
            rope=rope,
            context_length=max(settings.count("max_position_embeddings"), rope.stretched_context),
            tied_head=settings.flag("tie_word_embeddings"),
            end_ids=tuple(settings.items("eos_token_id", int)),
            **switches,
        )

    def tensors(self) -> Iterator[tuple[str, Shape]]:
        """The name and shape of every tensor that a checkpoint must hold."""
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        linears = {
            "self_attn.q_proj": (queries, hidden, self.qkv_bias),
            "self_attn.k_proj": (keys, hidden, self.qkv_bias),
            "self_attn.v_proj": (keys, hidden, self.qkv_bias),
            "self_attn.o_proj": (hidden, queries, self.output_bias),
            "mlp.gate_proj": (inner, hidden, self.mlp_bias),
            "mlp.up_proj": (inner, hidden, self.mlp_bias),
            "mlp.down_proj": (hidden, inner, self.mlp_bias),
        }
        norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        if self.qk_norm:
            norms |= {"self_attn.q_norm": self.head_dim, "self_attn.k_norm": self.head_dim}
        yield EMBEDDING, (self.vocab_size, hidden)
        yield HEAD, (self.vocab_size, hidden)
        yield "norm.weight", (hidden,)
        for layer in range(self.layers):
            for name, size in norms.items():
                yield f"layers.{layer}.{name}.weight", (size,)
            for name, (outputs, inputs, has_bias) in linears.items():
                yield f"layers.{layer}.{name}.weight", (outputs, inputs)
                if has_bias:
                    yield f"layers.{layer}.{name}.bias", (outputs,)


def read_config(settings: Settings) -> Config:
    settings = settings.with_defaults(
        vocab_size=32000, intermediate_size=11008, max_position_embeddings=2048
    )
    bias = settings.flag("attention_bias")
    return Config.read(
        settings, qkv_bias=bias, output_bias=bias, mlp_bias=settings.flag("mlp_bias")
    )


class Attention:
    def __init__(self, config: Config, load: Loader) -> None:
        self.config = config
        self.qkv = load.linear("q_proj", "k_proj", "v_proj", bias=config.qkv_bias)
        self.output = load.linear("o_proj", bias=config.output_bias)
        self.q_norm = load.norm("q_norm", config.norm_eps) if config.qk_norm else None
        self.k_norm = load.norm("k_norm", config.norm_eps) if config.qk_norm else None

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, cache: CacheLayer) -> Tensor:
        rows, size = x.shape[0], self.config.head_dim
        queries, keys = self.config.heads * size, self.config.kv_heads * size
        qkv = self.qkv(x)
        q = qkv[:, :queries].reshape(rows, self.config.heads, size)
        k = qkv[:, queries : queries + keys].reshape(rows, self.config.kv_heads, size)
        v = qkv[:, queries + keys :].reshape(rows, self.config.kv_heads, size)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = ops.rope(q, cos, sin), ops.rope(k, cos, sin)
        return self.output(ops.attention(q, k, v, cache=cache).reshape(rows, queries))


class MLP:
    def __init__(self, config: Config, load: Loader) -> None:
        self.size = config.intermediate_size
        self.gate_up = load.linear("gate_proj", "up_proj", bias=config.mlp_bias)
        self.down = load.linear("down_proj", bias=config.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        gate_up = self.gate_up(x)
        return self.down(ops.silu(gate_up[:, : self.size]) * gate_up[:, self.size :])


class Layer:
    def __init__(self, config: Config, load: Loader) -> None:
        self.attention_norm = load.norm("input_layernorm", config.norm_eps)
        self.attention = Attention(config, load.within("self_attn"))
        self.mlp_norm = load.norm("post_attention_layernorm", config.norm_eps)
        self.mlp = MLP(config, load.within("mlp"))

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, cache: CacheLayer) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin, cache)
        return x + self.mlp(self.mlp_norm(x))


class Network:
    def __init__(self, config: Config, load: Loader) -> None:
        self.config = config
        self.embedding = load.checkpoint.mapped(EMBEDDING)
        # The largest tensor is packed first, while its mapped pages can't add to a full model.
        self.lm_head = load.linear("lm_head")
        self.norm = load.norm("norm", config.norm_eps)
        self.layers = [Layer(config, load.within(f"layers.{i}")) for i in range(config.layers)]

    def body(self, x: Tensor, cos: Tensor, sin: Tensor, cache: KVCache) -> Tensor:
        for index, layer in enumerate(self.layers):
            x = layer(x, cos, sin, cache[index])
        return x

    def head(self, x: Tensor) -> Tensor:
        return self.lm_head(self.norm(x))
