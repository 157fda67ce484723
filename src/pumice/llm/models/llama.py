"""Llama: pre-norm layers of grouped-query attention with rotary positions, and a SwiGLU MLP.

Qwen2 and Qwen3 are this network with other switches set in its `Config`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from pumice import ops
from pumice.compiler.graph import Tensor
from pumice.host.types import Shape
from pumice.llm.files.settings import Settings
from pumice.llm.models.layers import Loader, RMSNorm
from pumice.llm.models.recurrence import Recurrence
from pumice.llm.models.rope import Rope, read_rope
from pumice.runtime.kv_cache import CacheLayer, KVCache

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"

# What passes information between tokens. It is called with x, cos, sin and a layer of the cache.
Mixer = Callable[[Tensor, Tensor, Tensor, CacheLayer], Tensor]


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
    zero_centred_norms: bool = False

    @classmethod
    def read(cls, settings: Settings, partial_rope: bool = False, **switches: bool) -> "Config":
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
        rope = read_rope(settings, head_dim, partial_rope)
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

    @property
    def kv_layers(self) -> int:
        return self.layers

    @property
    def state_size(self) -> int:
        """The floats that recurrent layers remember."""
        return 0

    def kinds(self) -> list[tuple["Config", int]]:
        """A one-layer config for each kind of layer, and how many there are of it."""
        return [(replace(self, layers=1), self.layers)]

    def network(self, load: Loader) -> "Network":
        return Network(self, load)

    def norm(self, load: Loader, name: str) -> RMSNorm:
        norm = load.norm(name, self.norm_eps)
        return replace(norm, weight=1 + norm.weight) if self.zero_centred_norms else norm

    def tensors(self) -> Iterator[tuple[str, Shape]]:
        """The name and shape of every tensor that a checkpoint must hold."""
        hidden, inner = self.hidden_size, self.intermediate_size
        shared = [
            ("input_layernorm.weight", (hidden,)),
            ("post_attention_layernorm.weight", (hidden,)),
            *_linear_tensors("mlp.gate_proj", inner, hidden, self.mlp_bias),
            *_linear_tensors("mlp.up_proj", inner, hidden, self.mlp_bias),
            *_linear_tensors("mlp.down_proj", hidden, inner, self.mlp_bias),
        ]
        yield EMBEDDING, (self.vocab_size, hidden)
        yield HEAD, (self.vocab_size, hidden)
        yield "norm.weight", (hidden,)
        for layer in range(self.layers):
            for name, shape in (*shared[:2], *self.mixer_tensors(layer), *shared[2:]):
                yield f"layers.{layer}.{name}", shape

    def mixer_tensors(self, layer: int) -> Iterator[tuple[str, Shape]]:
        hidden, size = self.hidden_size, self.head_dim
        if self.qk_norm:
            yield from ((f"self_attn.{name}_norm.weight", (size,)) for name in "qk")
        for name, heads in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads)):
            yield from _linear_tensors(
                f"self_attn.{name}_proj", heads * size, hidden, self.qkv_bias
            )
        yield from _linear_tensors("self_attn.o_proj", hidden, self.heads * size, self.output_bias)


def _linear_tensors(
    name: str, outputs: int, inputs: int, bias: bool
) -> Iterator[tuple[str, Shape]]:
    yield f"{name}.weight", (outputs, inputs)
    if bias:
        yield f"{name}.bias", (outputs,)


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
        self.q_norm = config.norm(load, "q_norm") if config.qk_norm else None
        self.k_norm = config.norm(load, "k_norm") if config.qk_norm else None

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, cache: CacheLayer) -> Tensor:
        rows, queries = x.shape[0], self.config.heads * self.config.head_dim
        qkv = self.qkv(x)
        q = qkv[:, :queries].reshape(rows, self.config.heads, -1)
        return self.output(self.attend(q, qkv[:, queries:], cos, sin, cache).reshape(rows, queries))

    def attend(self, q: Tensor, kv: Tensor, cos: Tensor, sin: Tensor, cache: CacheLayer) -> Tensor:
        kv = kv.reshape(kv.shape[0], 2, self.config.kv_heads, -1)
        k, v = kv[:, 0], kv[:, 1]
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        mixed: Tensor = ops.attention(ops.rope(q, cos, sin), ops.rope(k, cos, sin), v, cache=cache)
        return mixed


class MLP:
    def __init__(self, config: Config, load: Loader) -> None:
        self.size = config.intermediate_size
        self.gate_up = load.linear("gate_proj", "up_proj", bias=config.mlp_bias)
        self.down = load.linear("down_proj", bias=config.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        gate_up = self.gate_up(x)
        return self.down(ops.silu(gate_up[:, : self.size]) * gate_up[:, self.size :])


class Layer:
    def __init__(self, config: Config, load: Loader, mixer: Mixer, cache_layer: int) -> None:
        self.mixer_norm = config.norm(load, "input_layernorm")
        self.mixer, self.cache_layer = mixer, cache_layer
        self.mlp_norm = config.norm(load, "post_attention_layernorm")
        self.mlp = MLP(config, load.within("mlp"))

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, cache: CacheLayer) -> Tensor:
        x = x + self.mixer(self.mixer_norm(x), cos, sin, cache)
        return x + self.mlp(self.mlp_norm(x))


class Network:
    def __init__(self, config: Config, load: Loader) -> None:
        self.config = config
        self.embedding = load.checkpoint.table(EMBEDDING)
        # The largest matrix is packed first, while its temporary copies can't add to a full model.
        self.lm_head = load.linear("lm_head")
        self.norm = config.norm(load, "norm")
        self.recurrence = Recurrence(config.state_size) if config.state_size else None
        loaders = enumerate(load.within(f"layers.{i}") for i in range(config.layers))
        self.layers = [Layer(config, each, *self.mixer(i, each)) for i, each in loaders]

    def mixer(self, layer: int, load: Loader) -> tuple[Mixer, int]:
        """A layer's mixer, and its layer of the key-value cache."""
        return Attention(self.config, load.within("self_attn")), layer

    def body(self, x: Tensor, cos: Tensor, sin: Tensor, cache: KVCache) -> Tensor:
        for layer in self.layers:
            x = layer(x, cos, sin, cache[layer.cache_layer])
        return x

    def head(self, x: Tensor) -> Tensor:
        return self.lm_head(self.norm(x))
