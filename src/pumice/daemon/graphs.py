"""Builds a graph from a client's description, through the checks that tracing applies.

A description gives no node's shape or type, only those of leaves. So whatever it holds, the result
is a graph that a function could have traced, over memory of the client's own.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from pumice import ops
from pumice.compiler.graph import Tensor, lift, tracing
from pumice.compiler.lower.hybrid import DeltaLayer, DeltaShape, States, sigmoid_gate
from pumice.compiler.pages import Pages
from pumice.compiler.place import POLICIES, PREFER_NPU
from pumice.compiler.view import View
from pumice.daemon import fields
from pumice.daemon.holdings import Block, Holdings, Weight
from pumice.errors import OutOfMemoryError
from pumice.host.call import Argument
from pumice.host.sizes import round_up
from pumice.host.types import Array, named_type
from pumice.runtime.kv_cache import CacheLayer
from pumice.runtime.remote.protocol import check_graph_size

_T = TypeVar("_T")

MOST_MATRICES = 1 << 16
MOST_HEADS = 1 << 12
"""In the batch of one matmul, and in one attention, which are planned without a pause."""

MOST_MACS = 1 << 40
"""Of one node, which may run without a pause."""


def _macs(node: Tensor) -> int:
    if node.op == "matmul":
        return node.size * node.inputs["a"].shape[-1]
    if node.op == "attention":
        rows, heads, head_dim = node.shape
        return 2 * rows * heads * round_up(head_dim, 32) * node.inputs["k"].shape[0]
    if node.op == "delta_layer":
        shape: DeltaShape = node.attributes["layer"].shape
        return 3 * shape.key_dim * node.size
    return 0


def _index_part(part: Any) -> Any:
    if isinstance(part, list) and len(part) == 3:
        return slice(*(end if end is None else fields.typed(end, int, "a slice") for end in part))
    return ... if part == "..." else part


def _reshape(x: Tensor, *, shape: Any) -> Tensor:
    return x.reshape(fields.integers(shape, "a shape"))


def _transpose(x: Tensor, *, axes: Any) -> Tensor:
    return x.transpose(*fields.typed(axes, list, "axes"))


def _index(x: Tensor, *, key: Any) -> Tensor:
    return x[tuple(map(_index_part, fields.typed(key, list, "an index")))]


_CONSTRUCTORS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(ops, name) for name in ops.__all__},
    "reshape": _reshape,
    "transpose": _transpose,
    "index": _index,
    "astype": Tensor.astype,
    "sigmoid_gate": sigmoid_gate,
}
_OPERANDS = {
    **dict.fromkeys(("matmul", "add", "mul", "scale", "rms_norm", "sigmoid_gate"), 2),
    **dict.fromkeys(("rope", "attention"), 3),
}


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
        self._stateful: dict[int, Pages | States] = {}
        self._nodes: list[Tensor] = []
        with tracing():
            self._read(**description)

    def _read(self, nodes: Any, outputs: Any, destinations: Any, moving: Any, policy: Any) -> None:
        if policy not in (*POLICIES, PREFER_NPU):
            raise ValueError(f"place must be one of {', '.join(POLICIES)}")
        self.policy: str = policy
        check_graph_size(len(fields.typed(nodes, list, "nodes")), 0)
        for node in nodes:
            op, inputs, settings = fields.typed(node, list, "a node")
            op, settings = fields.typed(op, str, "an op"), fields.typed(settings, dict, "settings")
            self._nodes.append(self._node(op, self._earlier(inputs), settings))
            self._check_size(self._nodes[-1])
            kept = self._nodes[-1].attributes
            entries = kept["table"].entries if "table" in kept else None
            self._pace([entries, kept.get("results"), kept.get("samples")])

        self.outputs = self._earlier(outputs)
        self.destinations = [self._view(**x) for x in fields.typed(destinations, list, "results")]
        wanted = [(output.shape, output.dtype) for output in self.outputs]
        if not wanted or wanted != [(view.shape, view.dtype) for view in self.destinations]:
            raise ValueError("each output needs a destination of its shape and type")
        numbers = [fields.integer(x, "a handle") for x in fields.typed(moving, list, "moving")]
        if sorted(numbers) != sorted(self._stateful):
            raise ValueError("a graph must list each cache and state that it uses, once")
        self.moving = [self._stateful[number] for number in numbers]
        """Those whose positions a run tells, in order."""

    def _earlier(self, numbers: Any) -> list[Tensor]:
        last = len(self._nodes) - 1
        found = fields.typed(numbers, list, "a list of nodes")
        return [self._nodes[fields.integer(number, "a node's number", 0, last)] for number in found]

    def _check_size(self, node: Tensor) -> None:
        size = math.prod(max(n, 1) for n in node.shape) * node.dtype.itemsize
        if size > self._limit and node.op != "weight":
            raise OutOfMemoryError(
                f"{node} is beyond the {self._limit:,} bytes that the daemon allows each client: "
                "compute it in parts, or raise `pumice daemon --client-memory`"
            )
        if node.op == "reshape":  # as a matmul may come back
            node = node.inputs["x"]
        if node.op == "matmul" and math.prod(node.shape[:-2]) > MOST_MATRICES:
            raise ValueError(
                f"the daemon takes batches of up to {MOST_MATRICES:,} matrices: split {node}"
            )
        if node.op == "attention" and node.shape[1] > MOST_HEADS:
            raise ValueError(f"the daemon takes up to {MOST_HEADS:,} heads: split {node}")
        if _macs(node) > MOST_MACS:
            raise ValueError(
                f"the daemon takes up to {MOST_MACS:,} MACs in one node, for which other clients "
                f"wait, but {node} has {_macs(node):,}: compute it in parts"
            )

    def _held(self, handle: Any, kind: type[_T]) -> _T:
        value = self._holdings.get(handle, kind)
        self.handles.add(handle)
        if isinstance(value, Pages | States):
            self._stateful[handle] = value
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
            case "input" | "array":
                view = self._view(**settings)
                return Tensor(
                    "array" if view.buffer else "input", view.shape, view.dtype, view=view
                )
            case "constant":
                return lift(self._constant(settings))
            case "weight":
                weight = self._held(settings.get("handle"), Weight)
                resident = weight.stored.resident
                return Tensor("weight", resident.shape, weight.dtype, weight=resident)
            case "delta_layer":
                return self._delta_layer(**settings)(*inputs)
        if op not in _CONSTRUCTORS:
            raise ValueError(f"no op is called {op[:40]!r}")
        # Operands come as inputs alone, so that each is a tensor whose size was checked.
        if len(inputs) != (count := _OPERANDS.get(op, 1)):
            raise TypeError(f"{op} takes {count} operand(s), not {len(inputs)}")
        return _CONSTRUCTORS[op](*inputs, **{k: self._setting(k, v) for k, v in settings.items()})

    def _setting(self, name: str, value: Any) -> Any:
        if name == "dtype":
            return named_type(value)
        if name == "cache" and value is not None:
            handle, layer = fields.integers(value, "a cache")
            pages = self._held(handle, Pages)
            return CacheLayer(pages, fields.integer(layer, "a layer", 0, pages.layers - 1))
        if name == "function":
            points, values = self._constant(value).view(np.float64).reshape(2, -1)
            return lambda x: np.interp(x, points, values)
        return value

    def _delta_layer(self, shape: Any, arrays: Any, states: Any, offset: Any) -> DeltaLayer:
        weight, rate, step_bias = fields.typed(arrays, list, "a layer's arrays")
        return DeltaLayer(
            DeltaShape(*fields.integers(shape, "a layer's size", 1, 1 << 20)),
            self._constant(weight),
            self._constant(rate),
            self._constant(step_bias),
            self._held(states, States),
            fields.integer(offset, "an offset"),
        )
