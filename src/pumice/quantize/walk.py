"""Takes sequences through a float model one matmul at a time, so that one matrix is in memory.

The network is traced once, and its graph is cut before each product with a weight. The caller
computes the products, and the graph's interpreter computes what lies between them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pumice.graph.formats import SCALED
from pumice.graph.interpret import interpret
from pumice.graph.leaves import Memory, PackedWeight
from pumice.graph.node import Tensor, lift, tracing
from pumice.graph.rewrite import ordered
from pumice.host.types import Array, Floats
from pumice.nn.decoder import Decoder, DecoderConfig
from pumice.nn.encoder import EncoderConfig
from pumice.nn.loader import Loader
from pumice.store.checkpoint import Checkpoint, row_blocks

Stream = list[Array]
"""A sequence at a cut: the input of the next product, then all else that is still needed."""

_FLOAT = np.dtype(np.float32)


@dataclass(frozen=True)
class Weights:
    """The matrices that one matmul joins. They stay in their file until they are asked for."""

    checkpoint: Checkpoint
    names: tuple[str, ...]

    def blocks(self) -> Iterator[Array]:
        """Runs of the [N, K] rows, in their stored type."""
        for name in self.names:
            for rows in row_blocks(self.checkpoint.shape(name)):
                yield self.checkpoint.read(name, rows)

    def read(self) -> Floats:
        """As [K, N], which is how the interpreter asks."""
        count = sum(self.checkpoint.shape(name)[0] for name in self.names)
        rows, start = np.empty((count, self.checkpoint.shape(self.names[0])[1]), np.float32), 0
        for block in self.blocks():
            rows[start : (start := start + len(block))] = block
        return rows.T


class Cut(NamedTuple):
    weights: Weights
    shape: tuple[int, int]
    """[K, N]."""
    product: Tensor
    held: list[Tensor]
    """The nodes whose values a `Stream` has here."""

    @property
    def has_experts(self) -> bool:
        return "chosen" in self.product.inputs

    @property
    def used_columns(self) -> int:
        """How many of its N a token meets."""
        return self.product.size // len(self.product.inputs.get("chosen", self.product))

    def by_expert(self, streams: Sequence[Stream], weights: Array) -> Floats:
        """The products of some streams, one after another, with the experts' [N, K] weights."""
        places = 0, self.held.index(self.product.inputs["chosen"])
        x, chosen = (np.concatenate([stream[at] for stream in streams]) for at in places)
        products: Floats = self.product.op.reference(x, weights.T, chosen)
        return products


class Rows(NamedTuple):
    """A tensor of which only the rows that are looked up are read."""

    checkpoint: Checkpoint
    name: str

    def __getitem__(self, rows: Sequence[int]) -> Array:  # type: ignore[override]
        return np.concatenate([self.checkpoint.read(self.name, range(r, r + 1)) for r in rows])


class _Unread:
    """A checkpoint whose tables stay in its files."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self.read, self.float32 = checkpoint, checkpoint.read, checkpoint.float32

    def table(self, name: str) -> Rows:
        return Rows(self._checkpoint, name)


class Walk:
    """For sequences of `length` tokens. The last of its `cuts` lies before the head."""

    def __init__(
        self, config: DecoderConfig | EncoderConfig, checkpoint: Checkpoint, length: int
    ) -> None:
        def unread(names: Sequence[str], shape: tuple[int, int]) -> Tensor:
            return Tensor(PackedWeight(SCALED, Weights(checkpoint, tuple(names))), shape, _FLOAT)

        self._network = network = config.network(Loader(_Unread(checkpoint), unread))
        self._x = Tensor(Memory(), (length, config.hidden_size), _FLOAT)
        with tracing():
            if isinstance(network, Decoder):
                cos, sin = map(lift, network.config.rope.cos_sin(0, length))
                result = network.head(network.body(self._x, cos, sin, None))
            else:
                result = network.body(self._x, None)
        self.cuts = list(_cuts(self._x, ordered([result])))

    def start(self, ids: Sequence[int]) -> Stream:
        return interpret(self.cuts[0].held, {self._x: self._network.embedding(ids)})

    def advanced(self, index: int, stream: Stream, product: Floats) -> Stream:
        """The stream at the next cut, given the result of the product at this one."""
        cut = self.cuts[index]
        given = dict(zip(cut.held, stream, strict=True)) | {cut.product: product}
        # A view would keep the whole of the product in memory.
        values = interpret(self.cuts[index + 1].held, given)
        return [value if value.base is None else value.copy() for value in values]


def _cuts(x: Tensor, nodes: list[Tensor]) -> Iterator[Cut]:
    last_use = {operand: node for node in nodes for operand in node.inputs.values()}
    live = [x]  # the nodes that depend on the tokens, and have a user yet to come
    for node in nodes:
        if set(node.inputs.values()).isdisjoint(live):
            continue
        if node.op.stacked_weights:
            a, b = node.inputs["a"], node.inputs["b"]
            if isinstance(weights := b.op.resource, Weights):
                others = [each for each in live if each is not a]
                yield Cut(weights, (b.shape[0], b.shape[1]), node, [a, *others])
        live = [each for each in (*live, node) if last_use.get(each, node) is not node]
