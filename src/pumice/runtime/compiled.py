"""A Python function that runs as one program of the C executor."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np

from pumice.compiler.place import AUTO_FP16, PREFER_NPU
from pumice.compiler.view import View
from pumice.graph.arrays import as_array, native
from pumice.graph.node import is_tracing
from pumice.host.types import Array
from pumice.opset.attention import CacheLayer
from pumice.opset.product import matmul
from pumice.runtime.arrays import DeviceArray
from pumice.runtime.context import Context
from pumice.runtime.float64 import is_wide
from pumice.runtime.graphs import Graph, Graphs
from pumice.runtime.traced import Traced
from pumice.runtime.weight import Weight


def _prepared(value: Any, widens: bool) -> Any:
    """Plain Python values are part of the program; anything else is data."""
    is_plain = value is None or type(value) in (bool, int, float, str, CacheLayer)
    if is_plain or isinstance(value, Weight | DeviceArray):
        return value
    array = as_array(value)
    return array if widens and is_wide(array) else native(array)


def _kind(value: Any) -> object:
    """What a graph depends on."""
    if isinstance(value, np.ndarray | DeviceArray):
        return value.shape, value.dtype
    if isinstance(value, Weight):
        return value.shape, value.dtype, value._resident.format
    return _signature(value)


def _signature(value: Any) -> object:
    """What a program depends on. Device addresses are written into its tasks."""
    if isinstance(value, np.ndarray):
        return value.shape, value.strides, value.dtype
    if isinstance(value, DeviceArray):
        return value._view()
    if isinstance(value, float):  # 0.0 equals -0.0, and NaN equals nothing
        return float, value.hex()
    return value._resident if isinstance(value, Weight) else (type(value), value)


class Compiled:
    """Made by `Device.compile`. It is traced once for each set of shapes and types.

    Called while another function is being traced, it becomes part of that one's program.
    """

    def __init__(
        self, context: Context, function: Callable[..., Any], policy: str, token: object = None
    ) -> None:
        """Programs are cached under `token`. Without one, they live as long as this does.

        A function with a token must close over nothing that can change.
        """
        self._context = context
        self._function = function
        self._policy = policy
        self._token = token or object()
        self._widens = policy in ("auto", "cpu", AUTO_FP16) and function is not matmul
        self._graphs = None if token else Graphs()
        if self._graphs:
            context.tie(self, self._token)
            context.watch(self._graphs)

    def __call__(self, *arguments: Any, out: Any = None) -> Any:
        """Returns NumPy arrays, or `out`, which may be a NumPy array or a device array."""
        if is_tracing():
            if out is not None:
                raise TypeError("out= can't be used inside a compiled function")
            return self._function(*arguments)
        values = [_prepared(value, self._widens) for value in arguments]
        with self._context as site:
            if out is None:
                return site.with_room(lambda: self._traced(values).run(values, None))
            site.with_room(lambda: self._run_into(values, out))
        return out

    def submit(self, *arguments: Any) -> "Future[Any]":
        """Starts a call on the device's own thread. NumPy arguments are copied first."""
        values = [_prepared(value, self._widens) for value in arguments]
        values = [value.copy() if isinstance(value, np.ndarray) else value for value in values]
        if not self._context.has((self._token, None, *map(_signature, values))):
            with self._context as site:  # so that a wrong call raises here
                site.with_room(lambda: self._traced(values))
        return self._context.submit(self, *values)

    def explain(self, *arguments: Any) -> str:
        """Says where each node of such a call runs and why, without running it."""
        values = [_prepared(value, self._widens) for value in arguments]
        with self._context as site:
            return site.with_room(lambda: self._traced(values)).explain()

    def _traced(self, values: Sequence[Any], out: Any = None) -> Traced:
        target = out if out is None or isinstance(out, View) else _signature(out)
        return self._context.program(
            (self._token, target, *map(_signature, values)),
            lambda: Traced(
                self._context.site, self._graph(values), values, self._policy, out, self._token
            ),
        )

    def _graph(self, values: Sequence[Any]) -> Graph:
        trace = partial(Graph, self._function, values, self._widens)
        return self._graphs.get(tuple(map(_kind, values)), trace) if self._graphs else trace()

    def _run_into(self, values: Sequence[Any], out: Any) -> None:
        if not isinstance(out, np.ndarray | DeviceArray):
            raise TypeError(
                f"out must be a NumPy array or a device array, not {type(out).__name__}"
            )
        array = out._values() if isinstance(out, DeviceArray) else np.asarray(out)
        if not array.flags.writeable:
            raise ValueError("out is read-only")
        destination: Array | View = array
        if isinstance(out, DeviceArray) and out._allocation.context is self._context:
            destination = out._view()
        traced = self._traced(values, destination)
        inputs = [value for value in values if isinstance(value, np.ndarray)] + traced.arrays
        if not array.flags.aligned or any(np.may_share_memory(array, x) for x in inputs):
            array[...] = self._traced(values).run(values, None)
        elif (result := traced.run(values, destination)) is not None:
            array[...] = result


def matmul_on(context: Context, a: Any, b: Any, out: Any = None) -> Any:
    """`Device.matmul`, which is also the `@` of weights and device arrays."""
    policy = PREFER_NPU if context.site.cores else "cpu"
    result = Compiled(context, matmul, policy, token=matmul)(a, b, out=out)
    return result[()] if isinstance(result, np.ndarray) and not result.ndim else result
