"""What encoders share: every token attends to the whole text, and nothing is kept between texts.

The rest of pumice knows an encoder only as an `EncoderConfig` and the `Encoder` that it builds.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Protocol

from pumice.compiler.pages import Geometry
from pumice.graph.node import Tensor
from pumice.host.types import Floats
from pumice.nn.loader import Listing, Loader
from pumice.runtime.kv_cache import Pool


class Encoder(Protocol):
    geometry: Geometry
    """That of its pool, whose one layer holds the keys and values of each layer in turn."""

    def embedding(self, ids: Sequence[int], types: Sequence[int] = ()) -> Floats:
        """One text's rows, looked up on the host. `types` says which text of a pair each is in."""

    def body(self, x: Tensor, pool: Pool | None) -> Tensor:
        """A vector for each token. Without a pool, the rows are one text."""

    def logits(self, vectors: Floats) -> Floats:
        """Its classifier's, from the vectors of one text. They are computed on the host."""


@dataclass(frozen=True)
class EncoderConfig(ABC):
    vocab_size: int
    hidden_size: int
    context_length: int
    labels: int
    """The outputs of its classifier, or 0 if it has none."""

    tied_head: ClassVar[bool] = False
    end_ids: ClassVar[tuple[int, ...]] = ()

    @abstractmethod
    def network(self, load: Loader) -> Encoder: ...

    @cached_property
    def tensors(self) -> Listing:
        """What a checkpoint must hold, found by building the network without data."""
        self.network(load := Loader())
        return load.listing
