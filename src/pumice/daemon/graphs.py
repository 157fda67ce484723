"""Builds a graph from a client's description, through the checks that tracing applies.

A description gives no node's shape or type, only those of leaves. So whatever it holds, the result
is a graph that a function could have traced, over memory of the client's own.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from pumice.compiler.pages import PagePool
from pumice.compiler.place import AUTO_FP16, POLICIES, PREFER_NPU
from pumice.compiler.view import View
from pumice.daemon import fields
from pumice.daemon.holdings import Block, Holdings, Weight
from pumice.errors import OutOfMemoryError
from pumice.graph import wire
from pumice.graph.leaves import Constant, Memory, PackedWeight, Part
from pumice.graph.node import Tensor, lift, make_node, parts
from pumice.host.call import Argument
from pumice.host.types import Array
from pumice.opset.attention import CacheLayer
from pumice.runtime.remote.protocol import check_graph_size

_T = TypeVar("_T")

LIMITS = {"matrices": 1 << 16, "heads": 1 << 12, "MACs": 1 << 40, "taps": 1 << 36}
"""Of what one node counts. The first two are planned without a pause, and the rest run without."""


class Graph:
    """Its program has one argument: the address of a mailbox of at least `extent` bytes.

    `mailbox` holds the constants now. `pace` is that of the backend, and `limit` bounds a tensor.
    """

    def __init__(
        self,
        description: dict[str, Any],
        holdings: Holdings,
        mailbox: Array,
        pace: Callable[[Iterable[object]], None],
        limit: int,
    ) -> None:
        self._holdings, self._mailbox, self._pace, self._limit = holdings, mailbox, pace, limit
        self.extent = 0
        self.handles: set[int] = set()
        self.pools: dict[PagePool, None] = {}
        """Those whose batches a run tells, in the order of their first use."""
        self._nodes: list[Tensor] = []
        self._read(**description)

    def _read(self, nodes: Any, outputs: Any, destinations: Any, policy: Any) -> None:
        if policy not in (*POLICIES, PREFER_NPU, AUTO_FP16):
            raise ValueError(f"place must be one of {', '.join(POLICIES)}")
        self.policy: str = policy
        check_graph_size(len(fields.typed(nodes, list, "nodes")), 0)
        for node in nodes:
            op, inputs, settings = fields.typed(node, list, "a node")
            op, settings = fields.typed(op, str, "an op"), fields.typed(settings, dict, "settings")
            self._nodes.append(self._node(op, self._earlier(inputs), settings))
            self._check_size(self._nodes[-1])

        self.outputs = self._earlier(outputs)
        self.destinations = [self._view(**x) for x in fields.typed(destinations, list, "results")]
        wanted = [(output.shape, output.dtype) for output in self.outputs]
        if not wanted or wanted != [(view.shape, view.dtype) for view in self.destinations]:
            raise ValueError("each output needs a destination of its shape and type")

    def _earlier(self, numbers: Any) -> list[Tensor]:
        last = len(self._nodes) - 1
        found = fields.typed(numbers, list, "a list of nodes")
        return [self._nodes[fields.integer(number, "a node's number", 0, last)] for number in found]

    def _check_size(self, node: Tensor) -> None:
        size = math.prod(max(n, 1) for n in node.shape) * node.dtype.itemsize
        if size > self._limit and not isinstance(node.op, PackedWeight):
            raise OutOfMemoryError(
                f"{node} is beyond the {self._limit:,} bytes that the daemon allows each client: "
                "compute it in parts, or raise `pumice daemon --client-memory`"
            )
        for what, count in node.op.counts(node).items():
            if count > LIMITS[what]:
                raise ValueError(
                    f"the daemon takes up to {LIMITS[what]:,} {what} in one node, for which other "
                    f"clients wait, but {node} has {count:,}: compute it in parts"
                )

    def _held(self, handle: Any, kind: type[_T]) -> _T:
        value = self._holdings.get(handle, kind)
        self.handles.add(handle)
        return value

    def _view(self, handle: Any = None, **where: Any) -> View:
        (offset, shape, strides, dtype), end = fields.place(**where)
        if handle is None:
            self.extent = max(self.extent, end)
            return View(Argument(0, offset), shape, strides, dtype)
        block = self._held(handle, Block)
        fields.require_inside(end, block.size)
        return View(block.address + offset, shape, strides, dtype, block)

    def _constant(self, where: Any) -> Array:
        """The daemon's own copy."""
        place, end = fields.place(**where)
        fields.require_inside(end, self._mailbox.size)
        shared = place.within(self._mailbox)
        self._pace([shared])
        return np.array(shared, order="C")

    def _node(self, op: str, inputs: list[Tensor], settings: dict[str, Any]) -> Tensor:
        match op:
            case Memory.name:
                view = self._view(**settings)
                return Tensor(Memory(view), view.shape, view.dtype)
            case Constant.name:
                return lift(self._constant(settings))
            case PackedWeight.name:
                weight = self._held(settings.get("handle"), Weight)
                held = weight.stored.resident
                return Tensor(PackedWeight(held.format, held), held.shape, weight.dtype)
            case Part.name:
                (whole,) = inputs
                last = len(whole.results) - 1
                return parts(whole)[fields.integer(settings.get("index"), "a result", 0, last)]
        return make_node(wire.decode(op, settings, self._setting), *inputs)

    def _setting(self, kind: str, content: Any) -> Any:
        if kind == "cache":
            handle, layer, before, after = fields.integers(content, "a cache")
            self.pools[pool := self._held(handle, PagePool)] = None
            layer = fields.integer(layer, "a layer", 0, pool.layers - 1)
            return CacheLayer(pool, layer, rows_before=before, rows_after=after)
        if kind not in ("float32", "float64"):
            raise ValueError(f"no kind of setting is called {kind[:40]!r}")
        return self._constant(content).view(kind)
