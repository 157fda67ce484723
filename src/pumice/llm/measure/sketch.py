"""A network without data, whose graphs the compiler's own passes place, fuse and schedule."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TypeVar

import numpy as np

from pumice.compiler.compile import planned
from pumice.compiler.pages import PagePool
from pumice.compiler.planner import resident_packing
from pumice.compiler.pricing import planned_weight
from pumice.compiler.target import Target
from pumice.compiler.timeline import Played
from pumice.compiler.view import View
from pumice.graph.formats import format_of
from pumice.graph.leaves import Memory, PackedWeight
from pumice.graph.node import Tensor, tracing
from pumice.graph.op import Work
from pumice.graph.rewrite import ordered
from pumice.llm.measure.rehearsal import Rehearsal, Stage
from pumice.nn.decoder import Block, DecoderConfig
from pumice.nn.loader import Loader
from pumice.opset.attention import CacheLayer, Remembering

_FLOAT = np.dtype(np.float32)
_Cost = TypeVar("_Cost", Work, Played)


def _rows(*shape: int) -> Tensor:
    return Tensor(Memory(View.dense(0, shape, _FLOAT)), shape, _FLOAT)


class Sketch:
    """Of the layers that are alike, the first stands for the others."""

    def __init__(self, config: DecoderConfig, formats: Mapping[str, str], target: Target) -> None:
        self.config, self.target, self.weight_bytes = config, target, 0
        self._stage = Stage(target)
        self.network = config.network(Loader(pack=partial(self._weight, formats)))
        self._pool = PagePool(self._stage, self.network.geometry._replace(layers=1))
        self.has_floats = False
        kinds: dict[object, list[Block]] = {}
        for layer in self.network.layers:
            nodes = ordered([self._trace([layer], 1)])
            used = [x.op.format for x in nodes if isinstance(x.op, PackedWeight)]
            self.has_floats |= any(each.precision.is_float for each in used)
            kinds.setdefault((layer.state, *map(repr, nodes), *used), []).append(layer)
        self._kinds = list(kinds.values())
        self._graph = cache(self._planned)
        self._rehearsal = cache(partial(Rehearsal, pool=self._pool))

    def _weight(
        self, formats: Mapping[str, str], names: Sequence[str], shape: tuple[int, int]
    ) -> Tensor:
        format = format_of(_FLOAT, formats[names[0]])
        experts = self.config.tensors.experts(names[0])
        packing = resident_packing(self.target, (shape[0], shape[1] // experts), format)
        elements = experts * sum(len(depth) * len(columns) for depth, columns in packing.shares)
        self.weight_bytes += format.precision.nbytes(elements) + _FLOAT.itemsize * shape[1]
        self.weight_bytes += _FLOAT.itemsize * shape[0] * bool(format.rotation)  # input scales
        return planned_weight(self.target, shape, format, _FLOAT, experts, self._stage)

    def _trace(self, layers: list[Block], rows: int) -> Tensor:
        """Without layers, it is the head."""
        x = _rows(rows, self.config.hidden_size)
        angles = _rows(rows, len(self.config.rope.frequencies))
        memories = [(CacheLayer(self._pool, 0), 0)] * len(layers)
        with tracing():
            if not layers:
                return self.network.head(x)
            return self.network.through(layers, memories, x, angles, angles, has_npu=True)

    def _planned(self, kind: int, count: int, rows: int) -> Tensor:
        output = self._trace(self._kinds[kind][:1] * count, rows)
        return planned([output], self.target, "auto")[0][0]

    def _all_layers(self, rows: int, cost: Callable[[Tensor], _Cost], total: _Cost) -> _Cost:
        for kind, layers in enumerate(self._kinds):
            one = cost(self._graph(kind, 1, rows))
            total = total.plus(one)
            if len(layers) > 1:  # a layer costs less after another, whose sums it can take
                two = cost(self._graph(kind, 2, rows))
                total = total.plus(two.plus(one, -1), len(layers) - 1)
        return total

    def _priced(self, output: Tensor, tokens: range, own: bool, shared: bool) -> Work:
        total = Work()
        for node in ordered([output]):
            if node.is_computed and (own if isinstance(node.op, Remembering) else shared):
                total = total.plus(node.op.work(node, self.target, tokens))
        return total

    def body(self, rows: int, tokens: range, *, own: bool = True, shared: bool = True) -> Work:
        """The nodes that use a sequence's `own` memory, and those whose rows can be `shared`."""
        return self._all_layers(rows, lambda x: self._priced(x, tokens, own, shared), Work())

    def head(self, rows: int = 1) -> Work:
        return self._priced(self._graph(0, 0, rows), range(0), own=True, shared=True)

    def played_body(self, rows: int, tokens: range) -> Played:
        return self._all_layers(rows, lambda x: self._rehearsal(x).play(tokens), Played())

    def played_head(self) -> Played:
        return self._rehearsal(self._graph(0, 0, 1)).play(range(1))
