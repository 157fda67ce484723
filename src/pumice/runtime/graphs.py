"""The graphs that a function has traced, which outlive the programs made from them.

A program goes when the cache needs room or a weight moves, and it serves only one layout of its
arguments. The next one is made from the same graph, without calling the function again. So a call's
answer doesn't change with whatever the function closes over, however its programs come and go.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from pumice.errors import PumiceError
from pumice.graph.leaves import Constant, Leaf, Memory
from pumice.graph.node import Tensor, tracing
from pumice.graph.op import Access
from pumice.graph.overwrites import Overwrites
from pumice.graph.rewrite import ordered, substituted
from pumice.host.types import Array
from pumice.runtime.appends import Appends
from pumice.runtime.float64 import WidePart, exact_value, is_wide

_GRAPHS = 1024
_CONSTANT_BYTES = 256 << 20  # beyond those of the newest graph


def _leaf(value: Any) -> Tensor | None:
    """What stands for an argument while the function runs, or None if it gets the value itself."""
    if isinstance(value, np.ndarray):
        return Tensor(
            Memory(), value.shape, np.dtype(np.float32) if is_wide(value) else value.dtype
        )
    if not hasattr(value, "_as_tensor"):
        return None
    leaf = value._as_tensor()
    return Tensor(leaf.op.placeholder(), leaf.shape, leaf.dtype)


def _trace(function: Callable[..., Any], arguments: list[Any]) -> tuple[Any, Overwrites]:
    with tracing() as overwrites:
        return function(*arguments), overwrites


def _appended_layers(nodes: Iterable[Tensor]) -> list[tuple[Appends, frozenset[int]]]:
    found: dict[Appends, dict[int, tuple[int, int]]] = {}
    for node in nodes:
        if (cache := node.op.settings.get("cache")) and cache.appends and node.size:
            source = id(node.inputs["k"]), id(node.inputs["v"])
            if found.setdefault(cache.appends, {}).setdefault(cache.layer, source) != source:
                raise ValueError(
                    f"attention: the function appends twice to layer {cache.layer} of a cache, "
                    "with other keys or values. Give each attention a layer of its own"
                )
    return [(appends, frozenset(layers)) for appends, layers in found.items()]


class Graph:
    """What a function did with arguments of certain shapes and types. It holds none of them.

    With `widens`, NumPy computes what needs float64. Otherwise all of that is float32.
    """

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], widens: bool = False
    ) -> None:
        self.leaves = [_leaf(value) for value in arguments]
        pairs = list(zip(self.leaves, arguments, strict=True))
        # The flag is set in a copy of the context, so that Ctrl-C can't leave it on.
        returned, overwrites = copy_context().run(
            _trace, function, [value if leaf is None else leaf for leaf, value in pairs]
        )
        self.is_sequence = isinstance(returned, tuple | list)
        self.outputs: list[Tensor] = list(returned) if self.is_sequence else [returned]
        if not self.outputs or not all(isinstance(output, Tensor) for output in self.outputs):
            raise TypeError(
                "a compiled function must return a tensor, or a tuple of them, computed from its "
                f"arguments with pumice.ops and operators; it returned {returned!r}"
            )
        for output in self.outputs:
            overwrites.check(output)
        self._nodes = ordered(self.outputs)
        own = {leaf for leaf in self.leaves if leaf is not None}
        closed_over = [node for node in self._nodes if node not in own]
        if any(isinstance(node.op, Leaf) and node.op.is_placeholder for node in closed_over):
            raise TypeError(
                "a compiled function uses a tensor from another trace, which has no data here: "
                "pass the value as an argument"
            )
        given = {
            x: is_wide(value) for x, value in pairs if x is not None and isinstance(x.op, Memory)
        }
        self.wide = WidePart(self._nodes if widens else [], self.outputs, given)
        # To save memory, a float64 array that NumPy won't need is kept only as float32.
        spare = [x for x in closed_over if x.size > 1 and x not in self.wide.nodes]
        if narrow := {x: _narrowed(x) for x in spare if exact_value(x) is not None}:
            self.outputs = substituted(self.outputs, narrow)
            self._nodes = ordered(self.outputs)
            self.wide = WidePart(self._nodes if widens else [], self.outputs, given)
        self.appended = _appended_layers(self._nodes)
        self.holds = frozenset(id(x.op.resource) for x in closed_over if x.op.resource is not None)
        """The ids of the weights, buffers and pages that the function closes over."""
        self.sizes: dict[int, int] = {}
        """The bytes of each constant, by its id."""

    def with_leaves(
        self, outputs: Sequence[Tensor], leaves: Mapping[Tensor, Tensor]
    ) -> list[Tensor]:
        """What the compiler gets. float64 is gone there, so a cast to a node's own type is too."""
        casts = [(x, x.inputs["x"]) for x in self._nodes if x.op.access is Access.CAST]
        return substituted(
            outputs, {cast: x for cast, x in casts if cast.dtype == x.dtype} | dict(leaves)
        )

    def share_arrays(self, pool: WeakValueDictionary[bytes, Array]) -> None:
        """Makes all the graphs of a pool hold each constant once, and fills `sizes`."""
        for node in self._nodes:
            for name, value in node.op.settings.items():
                if isinstance(value, np.ndarray):
                    shared = pool.setdefault(_array_digest(value), value)
                    object.__setattr__(node.op, name, shared)  # which changes no value
                    self.sizes[id(shared)] = shared.nbytes

    def digest(self) -> bytes:
        """Differs between two graphs that could give different answers."""
        numbers = {node: -1 - i for i, node in enumerate(self.leaves) if node is not None}
        numbers = {node: i for i, node in enumerate(self._nodes)} | numbers
        digest = hashlib.sha256(repr([numbers[output] for output in self.outputs]).encode())
        for node in self._nodes:
            parts = [type(node.op), node, [numbers[x] for x in node.inputs.values()]]
            for value in node.op.settings.values():
                parts.append(_array_digest(value) if isinstance(value, np.ndarray) else value)
            digest.update(repr(parts).encode())
        return digest.digest()


def _narrowed(constant: Tensor) -> Tensor:
    return replace(constant, op=Constant(constant.op.reference()))


def _array_digest(array: Array) -> bytes:
    digest = hashlib.sha256(repr((array.shape, array.dtype)).encode())
    digest.update(array.ravel().view(np.uint8).data)
    return digest.digest()


class Graphs:
    """Those of one function, by the shapes and types of its arguments.

    To bound memory, the least recently used leave only a digest. If the function later traces
    differently for their arguments, the call raises.
    """

    def __init__(self) -> None:
        self._kept: OrderedDict[Hashable, Graph] = OrderedDict()
        self._digests: dict[Hashable, bytes] = {}
        self._arrays = WeakValueDictionary[bytes, Array]()

    def get(self, key: Hashable, trace: Callable[[], Graph]) -> Graph:
        kept = self._kept
        if key in kept:
            kept.move_to_end(key)
            return kept[key]
        graph = trace()
        if key in self._digests and self._digests[key] != graph.digest():
            raise PumiceError(
                "something that the function closes over has changed since its first call with "
                "these shapes, and the old value is gone: pass it as an argument, or compile again"
            )
        graph.share_arrays(self._arrays)
        limit = _CONSTANT_BYTES + sum(graph.sizes.values())
        kept[key] = graph
        while len(kept) > _GRAPHS or (len(kept) > 1 and self._bytes() > limit):
            oldest = next(iter(kept))
            self._digests[oldest] = kept[oldest].digest()
            del kept[oldest]
        return graph

    def _bytes(self) -> int:
        return sum({k: v for graph in self._kept.values() for k, v in graph.sizes.items()}.values())

    def drop(self, resource: int | None) -> None:
        """Drops those that close over the resource with this id, or with None all."""
        for key, graph in list(self._kept.items()):
            if resource is None or resource in graph.holds:
                del self._kept[key]
