"""What all decoders share: an embedding, a stack of layers, a last norm and a head.

The rest of pumice knows a language model only as a `DecoderConfig` and the `Decoder` it builds.
An architecture subclasses the config, and says how one layer is made.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from pumice.compiler.lower.page_walk import BLOCK_ROWS
from pumice.compiler.pages import Geometry
from pumice.graph.node import Tensor
from pumice.host.sizes import cut
from pumice.nn.layers import MLP, Embedding, Linear, RMSNorm
from pumice.nn.loader import Listing, Loader
from pumice.nn.rope import Rope, read_rope
from pumice.opset.attention import CacheLayer
from pumice.opset.moves import concat
from pumice.runtime.kv_cache import Pool
from pumice.store.settings import Settings

# The two tensors that a model with a tied head stores only once.
EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"

_MOST_LAYERS = 4096
_FULL, _SLIDING = "full_attention", "sliding_attention"
_Config = TypeVar("_Config", bound="DecoderConfig")


class KeysAndValues(NamedTuple):
    """The state of a layer that remembers tokens. It is given a layer of the KV cache."""

    heads: int
    head_dim: int
    window: int | None = None
    """How many of the last tokens it sees, if not all. A model has one size of window."""


class Recurrent(NamedTuple):
    """The state of a layer that remembers `size` floats. It is given a cache and an offset."""

    size: int


class Mixer(Protocol):
    """It passes information between tokens, as attention does.

    It declares what it remembers between calls, and is called with the memory for that.
    """

    @property
    def state(self) -> KeysAndValues | Recurrent: ...

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, memory: Any, /) -> Tensor: ...


@dataclass(frozen=True)
class Block:
    """A layer. `mix` passes information between tokens, and `feed_forward` takes each alone."""

    mixer_norm: RMSNorm
    mixer: Mixer
    mlp_norm: RMSNorm
    mlp: Callable[[Tensor], Tensor]

    @property
    def state(self) -> KeysAndValues | Recurrent:
        return self.mixer.state

    def mix(self, x: Tensor, cos: Tensor, sin: Tensor, memory: Any) -> Tensor:
        return x + self.mixer(self.mixer_norm(x), cos, sin, memory)

    def feed_forward(self, x: Tensor) -> Tensor:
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
    embedding_scale: float = field(default=1, kw_only=True)
    activations: ClassVar[tuple[str, ...]] = ("silu", "swish")
    """The names of what its MLP computes."""

    @classmethod
    def read(
        cls: type[_Config],
        settings: Settings,
        partial_rope: bool = False,
        rope: Callable[[Settings, int, bool], Rope] = read_rope,
        **own: Any,
    ) -> _Config:
        """Reads the shared keys, with transformers' defaults. `own` has the subclass's fields."""
        if (given := settings.word("hidden_act", cls.activations[0])) not in cls.activations:
            raise settings.refusal(f"hidden_act '{given}' is not {cls.activations[0]}.")
        hidden_size = settings.count("hidden_size", 4096)
        heads = settings.count("num_attention_heads", 32)
        kv_heads = settings.count("num_key_value_heads", heads)
        head_dim = settings.count("head_dim", hidden_size // heads)
        if heads % kv_heads:
            raise settings.refusal(f"{heads} heads can't share {kv_heads} key-value heads evenly.")
        if head_dim > 4096:
            raise settings.refusal(f"a head size of {head_dim} is beyond the limit of 4096.")
        angles = rope(settings, head_dim, partial_rope)
        return cls(
            vocab_size=settings.count("vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=settings.count("intermediate_size"),
            layers=count_layers(settings),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            norm_eps=settings.number("rms_norm_eps", 1e-6),
            rope=angles,
            context_length=max(settings.count("max_position_embeddings"), angles.stretched_context),
            tied_head=settings.flag("tie_word_embeddings"),
            end_ids=tuple(settings.items("eos_token_id", int)),
            **own,
        )

    @abstractmethod
    def layer(self, load: Loader, index: int) -> Block: ...

    def norm(self, load: Loader, size: int) -> RMSNorm:
        return RMSNorm(load, size, self.norm_eps)

    def mlp(self, load: Loader, index: int) -> Callable[[Tensor], Tensor]:
        """Of the layer whose tensors `load` gives."""
        return MLP(load / "mlp", self.hidden_size, self.intermediate_size)

    def logits(self, products: Tensor) -> Tensor:
        """From the head's products."""
        return products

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


def read_windows(
    settings: Settings, size: int | None, slides: Callable[[int], bool] = lambda layer: True
) -> tuple[int | None, ...]:
    """Each layer's window, if it has one. `size` and `slides` hold where the config is silent."""
    layers, kinds = count_layers(settings), settings.items("layer_types", str)
    if "layer_types" in settings and (len(kinds) != layers or not set(kinds) <= {_FULL, _SLIDING}):
        raise settings.refusal(f"layer_types must be {_FULL} or {_SLIDING} for {layers} layers.")
    if settings.is_null("sliding_window") or not (size or "sliding_window" in settings):
        return (None,) * layers
    size = settings.count("sliding_window", size)
    return tuple(
        size if (kinds[layer] == _SLIDING if kinds else slides(layer)) else None
        for layer in range(layers)
    )


class Decoder:
    def __init__(self, load: Loader, config: DecoderConfig) -> None:
        self.config, hidden = config, config.hidden_size
        self.embedding = Embedding(
            load / "embed_tokens", config.vocab_size, hidden, config.embedding_scale
        )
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
        self.geometry = Geometry(len(cached), cached[0].heads, cached[0].head_dim, state_size)
        """That of a pool for all its layers, which needs at least one."""
        windows = [x.window for x in cached if x.window and x.window < config.context_length]
        self.window, self.sliding_layers = max(windows, default=0), len(windows)

    def body(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        pool: Pool | None,
        recent: Pool | None = None,
        *,
        has_npu: bool = False,
    ) -> Tensor:
        """From embeddings to the head's input. Without a pool, the rows are a whole sequence.

        If `recent` is given, the layers with a window use that pool, and the others `pool`.
        """
        memories: list[tuple[CacheLayer | None, int]] = []
        cache_layer = recent_layer = offset = 0
        for layer in self.layers:
            if isinstance(layer.state, Recurrent):
                memories.append((pool[0], offset) if pool else (None, 0))
                offset += layer.state.size
            elif recent and layer.state.window:
                memories.append((recent[recent_layer], 0))
                recent_layer += 1
            else:
                memories.append((pool[cache_layer] if pool else None, 0))
                cache_layer += 1
        return self.through(self.layers, memories, x, cos, sin, has_npu=has_npu)

    def through(
        self,
        layers: Sequence[Block],
        memories: Sequence[tuple[CacheLayer | None, int]],
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        *,
        has_npu: bool,
    ) -> Tensor:
        """Applies layers, each with its cache and the offset of any recurrent state in that.

        The second half of the model's last layer is left to `head`.

        With an NPU, many rows go as two chunks, so that the CPU has one while the NPU has the
        other. A mixture's rows stay together, or each chunk would stream its experts anew.
        """
        rows, tensors = len(x), self.config.tensors
        is_cut = has_npu and rows > BLOCK_ROWS and all(cache for cache, _ in memories)
        is_cut = is_cut and all(tensors.experts(name) == 1 for name in tensors.shapes)
        parts = cut(range(rows), BLOCK_ROWS) if is_cut else [range(rows)]
        chunks, cosines, sines = (
            [y[part.start : part.stop] for part in parts] if is_cut else [y] for y in (x, cos, sin)
        )
        for layer, (cache, offset) in zip(layers, memories, strict=True):
            for i, part in enumerate(parts):
                own = cache and replace(cache, rows_before=part.start, rows_after=rows - part.stop)
                memory = (own, offset) if isinstance(layer.state, Recurrent) else own
                chunks[i] = layer.mix(chunks[i], cosines[i], sines[i], memory)
                if layer is not self.layers[-1]:
                    chunks[i] = layer.feed_forward(chunks[i])
        return concat(chunks) if is_cut else chunks[0]

    def head(self, x: Tensor) -> Tensor:
        """All that follows the last mixer. Only the rows whose result is wanted need it."""
        x = self.norm(self.layers[-1].feed_forward(x))
        return self.config.logits(self.lm_head(x)) if self.lm_head else x
