"""A traced graph as data, from which the daemon builds its own.

A node is `[op, inputs, settings]`, where the inputs number earlier nodes. An array is a place:
an offset, a shape, strides and a type, in the mailbox or in the memory that a handle names.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pumice.compiler.view import View
from pumice.driver.abi import CACHE_LINE
from pumice.graph import wire
from pumice.graph.leaves import Constant, Memory, PackedWeight
from pumice.graph.node import Tensor
from pumice.graph.rewrite import ordered
from pumice.host.call import Argument
from pumice.host.sizes import round_up
from pumice.host.types import Array, type_name
from pumice.opset.attention import CacheLayer
from pumice.runtime.remote import protocol
from pumice.runtime.remote.held import RemotePool
from pumice.runtime.remote.link import Shared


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


class Description:
    """`text` and `constants` are sent once. `inputs` and `results` travel at each run."""

    def __init__(
        self,
        outputs: Sequence[Tensor],
        destinations: Sequence[View],
        policy: str,
        owner: object,
    ) -> None:
        self.at_build, self.at_run = Layout(), Layout()
        self.constants: list[tuple[Place, Array]] = []
        self.inputs: list[tuple[Place, int]] = []
        self.results: list[tuple[Place, int]] = []
        """Like `inputs`, each with the position of the caller's array."""
        self.resources: list[object] = [view.buffer for view in destinations if view.buffer]
        self.pools: dict[RemotePool, None] = {}
        """Those whose batches each run must tell, in the order of their first use."""

        nodes = ordered(outputs)
        if any((node.op.owner or owner) is not owner for node in nodes):
            raise ValueError("a weight, device array or KV cache belongs to another device")
        protocol.check_graph_size(len(nodes), 0)
        index = {node: number for number, node in enumerate(nodes)}
        graph = {
            "nodes": [
                [n.op.name, [index[x] for x in n.inputs.values()], self._node(n)] for n in nodes
            ],
            "outputs": [index[output] for output in outputs],
            "destinations": [self._place(view, self.results) for view in destinations],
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
        op = node.op
        if op.resource is not None:
            self.resources.append(op.resource)
        if isinstance(op, Memory):
            return self._place(op.view, self.inputs)
        if isinstance(op, Constant):
            return self._constant(op.value)
        if isinstance(op, PackedWeight):
            return {"handle": op.held.handle.number}
        return wire.encode(op, self._setting)

    def _setting(self, value: Array | CacheLayer) -> dict[str, Any]:
        if isinstance(value, CacheLayer):
            self.pools[value.pool] = None
            rows = value.rows_before, value.rows_after
            return {"cache": [value.pool.handle.number, value.layer, *rows]}
        return {value.dtype.name: self._constant(value.view("i1"))}
