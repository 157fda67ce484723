"""A function traced and compiled for one set of argument shapes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pumice.compiler.view import View
from pumice.errors import OutOfMemoryError
from pumice.graph.arrays import native
from pumice.graph.leaves import Memory
from pumice.graph.node import Tensor
from pumice.graph.rewrite import ordered
from pumice.host.call import Argument
from pumice.host.types import Array
from pumice.runtime.float64 import is_wide
from pumice.runtime.graphs import Graph
from pumice.runtime.site import Site


def _travels(value: Any) -> bool:
    """Whether the program reads this argument at the address that each run gives it."""
    return isinstance(value, np.ndarray) and not is_wide(value)


class Traced:
    """The program's arguments are the addresses of the NumPy inputs, then those of the results.

    `function` may be given as the graph that it has already traced. `out`, if given, is where the
    only result goes: a NumPy array of that layout, or a device array.
    """

    def __init__(
        self,
        site: Site,
        function: Callable[..., Any] | Graph,
        arguments: Sequence[Any],
        policy: str,
        out: Array | View | None,
        owner: object,
    ) -> None:
        graph = function if isinstance(function, Graph) else Graph(function, arguments)
        self.is_sequence, self._appended = graph.is_sequence, graph.appended
        self._graph = graph if graph.wide.nodes else None  # which a run needs only for float64
        self._is_wide = graph.outputs[0] in graph.wide.nodes

        leaves: dict[Tensor, Tensor] = {}
        held, position = [owner], 0
        for leaf, value in zip(graph.leaves, arguments, strict=True):
            if leaf is None:
                held.append(getattr(value, "pool", None))
            elif _travels(value):
                view = View.of(value)._replace(address=Argument(position))
                leaves[leaf] = Tensor(Memory(view), view.shape, view.dtype)
                position += 1
            elif not is_wide(value):
                leaves[leaf] = value._as_tensor()
                held.append(leaves[leaf].op.resource)  # the key holds it even if no node uses it
        for node in graph.wide.fed:
            view = View.dense(Argument(position), node.shape, node.dtype)
            leaves[node] = Tensor(Memory(view), view.shape, view.dtype)
            position += 1
        outputs = graph.with_leaves([x for x in graph.outputs if x not in graph.wide.nodes], leaves)

        self._results = [(output.shape, output.dtype) for output in outputs]
        if out is not None:
            self._check_out(out, graph.outputs[0])
        if out is None or self._is_wide:
            self._allocate()  # a result that no memory holds would take hours to compile
            views = [View.dense(Argument(position + i), *r) for i, r in enumerate(self._results)]
        else:
            views = [
                out if isinstance(out, View) else View.of(out)._replace(address=Argument(position))
            ]
        read = [x.op.view for x in ordered(outputs) if isinstance(x.op, Memory) and x.size]
        spans = [view.span() for view in read if view.buffer]
        self.arrays = [buffer.data[offset : offset + size] for buffer, offset, size in spans]
        """The bytes of device arrays that it reads."""
        self._has_program = bool(outputs)
        if outputs:
            self.program = site.compile(outputs, views, policy)
            held += self.program.resources

        self._held = held  # which keeps their ids from being reused while this is cached
        self.holds = frozenset(map(id, held))

    def explain(self) -> str:
        before = self._graph.wide.explain() if self._graph else ""
        return before + self.program.explain() if self._has_program else before.rstrip()

    def _check_out(self, out: Array | View, result: Tensor) -> None:
        if self.is_sequence:
            raise ValueError("out= takes one array, but the function returns several")
        if out.shape != result.shape:
            raise ValueError(f"out has shape {out.shape}, but the result has shape {result.shape}")
        if out.dtype != result.dtype and not (self._is_wide and out.dtype == np.float64):
            raise TypeError(f"out is {out.dtype}, but the result is {result.dtype}")

    def _allocate(self) -> list[Array]:
        try:
            return [np.empty(shape, dtype) for shape, dtype in self._results]
        except MemoryError:
            size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._results)
            raise OutOfMemoryError(
                f"no memory for a result of {size:,} bytes: compute it in parts"
            ) from None

    def run(self, arguments: Sequence[Any], out: Array | View | None) -> Any:
        """Returns the results, or None if the program has written its result to `out`."""
        inputs = [value for value in arguments if _travels(value)]
        if graph := self._graph:
            given = zip(graph.leaves, arguments, strict=True)
            wide = graph.wide.compute({leaf: x for leaf, x in given if leaf is not None})
            inputs += [np.asarray(native(wide[x]), order="C") for x in graph.wide.fed]
        results = self._allocate() if out is None else [out] if isinstance(out, np.ndarray) else []
        if self._has_program:
            for appends, layers in self._appended:
                appends.check(layers)
            self.program.run(inputs + results)
            for appends, layers in self._appended:
                appends.note(layers)
        if out is not None and not self._is_wide:
            return None
        if graph:
            rest = iter(results)
            results = [wide[x].copy() if x in wide else next(rest) for x in graph.outputs]
        return tuple(results) if self.is_sequence else results[0]
