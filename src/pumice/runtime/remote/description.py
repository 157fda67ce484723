"""A traced graph as data, from which the daemon builds its own.

A node is `[op, inputs, settings]`, where the inputs number earlier nodes. An array is a place:
an offset, a shape, strides and a type, in the mailbox or in the memory that a handle names.
"""

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pumice.compiler.graph import Tensor, ordered
from pumice.compiler.lower.hybrid import States
from pumice.compiler.view import View
from pumice.driver.abi import CACHE_LINE
from pumice.host.call import Argument
from pumice.host.sizes import round_up
from pumice.host.types import Array, type_name
from pumice.runtime.remote import protocol
from pumice.runtime.remote.held import RemotePages
from pumice.runtime.remote.link import Handle, Shared


class Place(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    def within(self, memory: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, memory.data, self.offset, self.strides)

    def fields(self) -> dict[str, Any]:
        return self._asdict() | {"dtype": type_name(self.dtype)}


class Layout:
    """Gives arrays their places in a mailbox."""

    def __init__(self) -> None:
        self.size = 0

    def add(self, view: View) -> Place:
        """Closes the view's gaps. Its axes keep their order in memory, so a copy is quick."""
        strides, size = [0] * len(view.shape), view.dtype.itemsize
        for axis in sorted(range(len(strides)), key=lambda i: (abs(view.strides[i]), -i)):
            if view.strides[axis] or view.shape[axis] < 2:
                strides[axis], size = size, size * view.shape[axis]
        offset, self.size = self.size, self.size + round_up(size, CACHE_LINE)
        return Place(offset, view.shape, tuple(strides), view.dtype)


def _plain(value: Any) -> Any:
    """A setting that its op has accepted, as JSON holds it."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, bool):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _index_part(part: Any) -> Any:
    if isinstance(part, slice):
        ends = part.start, part.stop, part.step
        return [end if end is None else int(operator.index(end)) for end in ends]
    return "..." if part is ... else _plain(part)


class Description:
    """`text` and `constants` are sent once. `inputs` and `results` travel at each run."""

    def __init__(
        self,
        outputs: Sequence[Tensor],
        destinations: Sequence[View],
        policy: str,
        owner: object,
        states_handle: Callable[[States], Handle],
    ) -> None:
        self._states_handle = states_handle
        self.at_build, self.at_run = Layout(), Layout()
        self.constants: list[tuple[Place, Array]] = []
        self.inputs: list[tuple[Place, int]] = []
        self.results: list[tuple[Place, int]] = []
        """Like `inputs`, each with the position of the caller's array."""
        self.resources: list[object] = [view.buffer for view in destinations if view.buffer]
        self.moving: dict[RemotePages | States, int] = {}
        """What has a position that each run must tell, and its handle."""

        nodes = ordered(outputs)
        if any(node.attributes.get("backend", owner) is not owner for node in nodes):
            raise ValueError("a weight, device array or KV cache belongs to another device")
        protocol.check_graph_size(len(nodes), 0)
        index = {node: number for number, node in enumerate(nodes)}
        graph = {
            "nodes": [[n.op, [index[x] for x in n.inputs.values()], self._node(n)] for n in nodes],
            "outputs": [index[output] for output in outputs],
            "destinations": [self._place(view, self.results) for view in destinations],
            "moving": list(self.moving.values()),
            "policy": policy,
        }
        self.text = protocol.to_json(graph)
        protocol.check_graph_size(len(nodes), len(self.text))

    def _place(self, view: View, travelling: list[tuple[Place, int]]) -> dict[str, Any]:
        if isinstance(view.address, Argument):
            travelling.append((self.at_run.add(view), view.address.position))
            return travelling[-1][0].fields()
        assert isinstance(view.buffer, Shared)
        place = Place(view.address - view.buffer.address, view.shape, view.strides, view.dtype)
        return place.fields() | {"handle": view.buffer.number}

    def _constant(self, value: Array) -> dict[str, Any]:
        self.constants.append((self.at_build.add(View.of(value)), value))
        return self.constants[-1][0].fields()

    def _node(self, node: Tensor) -> dict[str, Any]:
        attributes = node.attributes
        match node.op:
            case "input":
                return self._place(attributes["view"], self.inputs)
            case "array":
                self.resources.append(attributes["view"].buffer)
                return self._place(attributes["view"], self.inputs)
            case "constant":
                return self._constant(attributes["value"])
            case "weight":
                self.resources.append(attributes["weight"])
                return {"handle": attributes["weight"].handle.number}
            case "reshape":
                return {"shape": node.shape}
            case "transpose":
                return {"axes": _plain(attributes["axes"])}
            case "index":
                return {"key": [_index_part(part) for part in attributes["key"]]}
            case "astype":
                return {"dtype": node.dtype.name}
            case "matmul":
                return {"accumulate_on_chip": bool(attributes["on_chip"])}
            case "delta_layer":
                layer = attributes["layer"]
                self.moving[layer.states] = self._states_handle(layer.states).number
                arrays = [self._constant(x) for x in (layer.weight, layer.rate, layer.step_bias)]
                where = {"states": self.moving[layer.states], "offset": layer.offset}
                return {"shape": layer.shape, "arrays": arrays, **where}
        return {name: self._setting(node, name, value) for name, value in node.settings.items()}

    def _setting(self, node: Tensor, name: str, value: Any) -> Any:
        if name == "dtype":
            return node.dtype.name
        if name == "causal":
            return bool(value)
        if name == "cache" and value is not None:
            self.resources.append(value.pages)
            self.moving[value.pages] = value.pages.handle.number
            return [value.pages.handle.number, value.layer]
        if name == "function":  # its samples, as the bytes of float64s
            return self._constant(node.attributes["samples"].view("i1"))
        return _plain(value)
