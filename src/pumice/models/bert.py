"""BERT: post-norm layers over learnt positions. RoBERTa and XLM-RoBERTa differ in two details.

They number their positions from after the padding token's id, and name their classifier otherwise.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pumice import ops
from pumice.compiler.pages import Geometry
from pumice.graph.node import Tensor
from pumice.host.types import Floats
from pumice.nn.decoder import count_layers
from pumice.nn.encoder import EncoderConfig
from pumice.nn.layers import Embedding, LayerNorm, Linear
from pumice.nn.loader import Loader
from pumice.runtime.kv_cache import Pool
from pumice.store.settings import Settings

_ACTIVATIONS = {"gelu": ops.gelu, "relu": ops.relu}


@dataclass(frozen=True)
class Config(EncoderConfig):
    layers: int
    heads: int
    intermediate_size: int
    activation: str
    norm_eps: float
    token_types: int
    first_position: int
    classifier: tuple[str, str]
    """The names of its two linear modules."""

    def network(self, load: Loader) -> "Bert":
        return Bert(load, self)


class Layer:
    def __init__(self, load: Loader, config: Config) -> None:
        size, inner, eps = config.hidden_size, config.intermediate_size, config.norm_eps
        self.heads, self.activation = config.heads, _ACTIVATIONS[config.activation]
        widths = dict.fromkeys(("query", "key", "value"), size)
        self.qkv = Linear(load / "attention.self", size, widths, bias=True)
        self.output = Linear(load / "attention.output", size, {"dense": size}, bias=True)
        self.attention_norm = LayerNorm(load / "attention.output.LayerNorm", size, eps)
        self.up = Linear(load / "intermediate", size, {"dense": inner}, bias=True)
        self.down = Linear(load / "output", inner, {"dense": size}, bias=True)
        self.mlp_norm = LayerNorm(load / "output.LayerNorm", size, eps)

    def __call__(self, x: Tensor, pool: Pool | None) -> Tensor:
        qkv = self.qkv(x).reshape(len(x), 3, self.heads, -1)
        cache = pool[0] if pool else None
        mixed = ops.attention(qkv[:, 0], qkv[:, 1], qkv[:, 2], causal=False, cache=cache)
        x = self.attention_norm(x + self.output(mixed.reshape(x.shape)))
        return self.mlp_norm(x + self.down(self.activation(self.up(x))))


class Bert:
    def __init__(self, load: Loader, config: Config) -> None:
        size, first, tables = config.hidden_size, config.first_position, load / "embeddings"
        self.geometry, self.first = Geometry(1, config.heads, size // config.heads), first
        self.words = Embedding(tables / "word_embeddings", config.vocab_size, size)
        self.places = tables.array(
            "position_embeddings.weight", (first + config.context_length, size)
        )
        self.types = tables.array("token_type_embeddings.weight", (config.token_types, size))
        self.norm = LayerNorm(tables / "LayerNorm", size, config.norm_eps)
        self.layers = [Layer(load / f"encoder.layer.{i}", config) for i in range(config.layers)]
        self.classifier = [
            (load.array(f"{name}.weight", (width, size)), load.array(f"{name}.bias", (width,)))
            for name, width in zip(config.classifier, (size, config.labels), strict=True)
            if config.labels
        ]

    def embedding(self, ids: Sequence[int], types: Sequence[int] = ()) -> Floats:
        kinds = self.types[list(types) if types and len(self.types) > 1 else 0]
        rows: Floats = self.words(ids) + kinds + self.places[self.first : self.first + len(ids)]
        return rows

    def body(self, x: Tensor, pool: Pool | None) -> Tensor:
        x = self.norm(x)
        for layer in self.layers:
            x = layer(x, pool)
        return x

    def logits(self, vectors: Floats) -> Floats:
        (weight, bias), (last_weight, last_bias) = self.classifier
        logits: Floats = last_weight @ np.tanh(weight @ vectors[0] + bias) + last_bias
        return logits


def read_config(settings: Settings) -> Config:
    return _read(settings.with_defaults(vocab_size=30522), 0, ("pooler.dense", "classifier"))


def read_roberta_config(settings: Settings) -> Config:
    first = settings.count("pad_token_id", 1, least=0) + 1
    return _read(settings, first, ("classifier.dense", "classifier.out_proj"))


def _read(settings: Settings, first_position: int, classifier: tuple[str, str]) -> Config:
    if (kind := settings.word("position_embedding_type", "absolute")) != "absolute":
        raise settings.refusal(f"position_embedding_type '{kind:.60}' is not absolute.")
    if (activation := settings.word("hidden_act", "gelu")) not in _ACTIVATIONS:
        raise settings.refusal(f"hidden_act '{activation:.60}' is not {' or '.join(_ACTIVATIONS)}.")
    if settings.flag("is_decoder"):
        raise settings.refusal("is_decoder is set, but this type is supported only as an encoder.")
    size, heads = settings.count("hidden_size", 768), settings.count("num_attention_heads", 12)
    if size % heads:
        raise settings.refusal(f"{heads} heads can't share a hidden size of {size} evenly.")
    classes = settings.items("architectures", str)
    classifies = any(name.endswith("ForSequenceClassification") for name in classes)
    labels = len(settings.section("id2label").values) or settings.count("num_labels", 2)
    positions = settings.count("max_position_embeddings", 512, least=first_position + 1)
    return Config(
        vocab_size=settings.count("vocab_size"),
        hidden_size=size,
        context_length=positions - first_position,
        labels=labels if classifies else 0,
        layers=count_layers(settings.with_defaults(num_hidden_layers=12)),
        heads=heads,
        intermediate_size=settings.count("intermediate_size", 3072),
        activation=activation,
        norm_eps=settings.number("layer_norm_eps", 1e-12),
        token_types=settings.count("type_vocab_size", 2),
        first_position=first_position,
        classifier=classifier,
    )
