"""Lets an op run at once when it is called outside a compiled function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

from pumice.compiler.graph import is_tracing
from pumice.runtime.arrays import DeviceArray
from pumice.runtime.compiled import Compiled
from pumice.runtime.context import Context
from pumice.runtime.opening import default_device
from pumice.runtime.weight import Weight

P = ParamSpec("P")


def _context(values: list[Any]) -> Context:
    for value in values:
        if isinstance(value, Weight):
            return value._context
        if isinstance(value, DeviceArray):
            return value._allocation.context
    return default_device()._context


def op(build: Callable[P, Any]) -> Callable[P, Any]:
    """Marks a function that checks its operands and adds their node to the graph."""
    signature = inspect.signature(build)

    def by_position(*values: Any) -> Any:
        return build(**dict(zip(signature.parameters, values, strict=True)))  # type: ignore[call-arg]

    @functools.wraps(build)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        if is_tracing():
            return build(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        values = list(bound.arguments.values())
        return Compiled(_context(values), by_position, "auto", token=build)(*values)

    return call
