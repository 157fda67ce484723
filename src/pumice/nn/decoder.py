"""What all decoders share: an embedding, a stack of layers, a last norm and a head.

The rest of pumice knows a language model only as a `DecoderConfig` and the `Decoder` it builds.
An architecture subclasses the config, and says how one layer is made.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

from pumice.compiler.pages import Geometry
from pumice.graph.node import Tensor
from pumice.nn.layers import MLP, Embedding, Linear, RMSNorm
from pumice.nn.loader import Listing, Loader
from pumice.nn.rope import Rope, read_rope
from pumice.runtime.kv_cache import Pool
from pumice.store.settings import Settings

# The two tensors that a model with a tied head stores only once.
EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"

_MOST_LAYERS = 4096
_Config = TypeVar("_Config", bound="DecoderConfig")


class KeysAndValues(NamedTuple):
    """The state of a layer that remembers every token. It is given a layer of the KV cache."""

    heads: int
    head_dim: int


class Recurrent(NamedTuple):
    """The state of a layer that remembers `size` floats. It is given a cache and an offset."""

    size: int


class Layer(Protocol):
    """A layer declares what it remembers between calls, and is called with the memory for it."""

    @property
    def state(self) -> KeysAndValues | Recurrent: ...

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, memory: Any, /) -> Tensor: ...


@dataclass(frozen=True)
class Block:
    """The usual layer. Its `mixer`, such as attention, passes information between tokens."""

    mixer_norm: RMSNorm
    mixer: Layer
    mlp_norm: RMSNorm
    mlp: MLP

    @property
    def state(self) -> KeysAndValues | Recurrent:
        return self.mixer.state

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, memory: Any) -> Tensor:
        x = x + self.mixer(self.mixer_norm(x), cos, sin, memory)
        return x + self.mlp(self.mlp_norm(x))


@dataclass(frozen=True)
class DecoderConfig(ABC):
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
    has_head: bool = field(default=True, kw_only=True)
    """An embedder has none, and ends with the last norm."""

    @classmethod
    def read(
        cls: type[_Config], settings: Settings, partial_rope: bool = False, **own: Any
    ) -> _Config:
        """Reads the shared keys, with transformers' defaults. `own` has the subclass's fields."""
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
            layers=count_layers(settings),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            norm_eps=settings.number("rms_norm_eps", 1e-6),
            rope=rope,
            context_length=max(settings.count("max_position_embeddings"), rope.stretched_context),
            tied_head=settings.flag("tie_word_embeddings"),
            end_ids=tuple(settings.items("eos_token_id", int)),
            **own,
        )

    @abstractmethod
    def layer(self, load: Loader, index: int) -> Layer: ...

    def norm(self, load: Loader, size: int) -> RMSNorm:
        return RMSNorm(load, size, self.norm_eps)

    def network(self, load: Loader) -> "Decoder":
        return Decoder(load, self)

    @cached_property
    def tensors(self) -> Listing:
        """What a checkpoint must hold, found by building the network without data."""
        self.network(load := Loader())
        return load.listing


def count_layers(settings: Settings) -> int:
    if (layers := settings.count("num_hidden_layers", 32)) > _MOST_LAYERS:
        raise settings.refusal(f"num_hidden_layers is beyond the limit of {_MOST_LAYERS}.")
    return layers


class Decoder:
    def __init__(self, load: Loader, config: DecoderConfig) -> None:
        self.config, hidden = config, config.hidden_size
        self.embedding = Embedding(load / "embed_tokens", config.vocab_size, hidden)
        # The largest matrix is packed first, while its temporary copies can't add to a full model.
        self.lm_head = (
            Linear(load, hidden, {"lm_head": config.vocab_size}) if config.has_head else None
        )
        self.norm = config.norm(load / "norm", hidden)
        self.layers = [config.layer(load / f"layers.{i}", i) for i in range(config.layers)]

        states = [layer.state for layer in self.layers]
        cached = [state for state in states if isinstance(state, KeysAndValues)]
        cached = cached or [KeysAndValues(config.kv_heads, config.head_dim)]
        state_size = sum(state.size for state in states if isinstance(state, Recurrent))
        self.geometry = Geometry(len(cached), *cached[0], state_size)
        """That of its pool, which needs at least one layer."""

    def body(self, x: Tensor, cos: Tensor, sin: Tensor, pool: Pool | None) -> Tensor:
        """From embeddings to the head's input. Without a pool, the rows are a whole sequence."""
        cache_layer = offset = 0
        for layer in self.layers:
            if isinstance(layer.state, Recurrent):
                x = layer(x, cos, sin, (pool[0], offset) if pool else (None, 0))
                offset += layer.state.size
            else:
                x = layer(x, cos, sin, pool and pool[cache_layer])
                cache_layer += 1
        return x

    def head(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return self.lm_head(x) if self.lm_head else x
