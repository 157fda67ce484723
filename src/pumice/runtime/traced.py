"""A function traced and compiled for one set of argument shapes."""

import math
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any

import numpy as np

from pumice.compiler.graph import Tensor, lift, ordered, tracing
from pumice.compiler.view import View
from pumice.errors import OutOfMemoryError
from pumice.host.call import Argument
from pumice.host.types import Array
from pumice.runtime.site import Site


def _resource(argument: Any) -> object:
    """The memory behind an argument, which the program's key holds even if no node uses it."""
    if not isinstance(argument, Tensor):
        return getattr(argument, "pages", None)
    return argument.attributes.get("weight") or argument.attributes["view"].buffer


class Traced:
    """The program's arguments are the addresses of the NumPy inputs, then those of the results.

    `out`, if given, is where the only result goes: a NumPy array of that layout, or a device array.
    """

    def __init__(
        self,
        site: Site,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        policy: str,
        out: Array | View | None,
        owner: object,
    ) -> None:
        inputs, position = [], 0
        for value in arguments:
            if isinstance(value, np.ndarray):
                view = View.of(value)._replace(address=Argument(position))
                value, position = Tensor("input", view.shape, view.dtype, view=view), position + 1
            inputs.append(lift(value) if hasattr(value, "_as_tensor") else value)
        # The flag is set in a copy of the context, so that Ctrl-C can't leave it on.
        returned = copy_context().run(tracing()(function), *inputs)

        self.is_sequence = isinstance(returned, tuple | list)
        outputs = list(returned) if self.is_sequence else [returned]
        if not outputs or not all(isinstance(output, Tensor) for output in outputs):
            raise TypeError(
                "a compiled function must return a tensor, or a tuple of them, "
                f"computed from its arguments with pumice.ops and + * @; it returned {returned!r}"
            )
        self._results = [(output.shape, output.dtype) for output in outputs]
        if out is None:
            self._allocate()  # a result that no memory holds would take hours to compile
            views = [View.dense(Argument(position + i), *r) for i, r in enumerate(self._results)]
        else:
            views = [self._destination(out, position)]
        spans = [
            n.attributes["view"].span() for n in ordered(outputs) if n.op == "array" and n.size
        ]
        self.arrays = [buffer.data[offset : offset + size] for buffer, offset, size in spans]
        """The bytes of device arrays that it reads."""
        self.program = site.compile(outputs, views, policy)

        # Holding them keeps their ids from being reused while this is cached.
        self._held = [*self.program.resources, *map(_resource, inputs), owner]
        self.holds = frozenset(map(id, self._held))

    def _destination(self, out: Array | View, position: int) -> View:
        if self.is_sequence:
            raise ValueError("out= takes one array, but the function returns several")
        shape, dtype = self._results[0]
        if out.shape != shape:
            raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
        if out.dtype != dtype:
            raise TypeError(f"out is {out.dtype}, but the result is {dtype}")
        return out if isinstance(out, View) else View.of(out)._replace(address=Argument(position))

    def _allocate(self) -> list[Array]:
        try:
            return [np.empty(shape, dtype) for shape, dtype in self._results]
        except MemoryError:
            size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._results)
            raise OutOfMemoryError(
                f"no memory for a result of {size:,} bytes: compute it in parts"
            ) from None

    def run(self, arguments: Sequence[Any], out: Array | View | None) -> Any:
        results = self._allocate() if out is None else []
        if isinstance(out, np.ndarray):
            results = [out]
        arrays = [value for value in arguments if isinstance(value, np.ndarray)] + results
        self.program.run(arrays)
        if out is not None:
            return None
        return tuple(results) if self.is_sequence else results[0]
