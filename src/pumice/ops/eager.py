"""Lets an op run at once when it is called outside a compiled function."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import numpy as np

from pumice.graph.node import is_tracing
from pumice.runtime.compiled import Compiled
from pumice.runtime.opening import context_for

P = ParamSpec("P")


def _setting(value: Any) -> Any:
    """The value in a form that can be part of a program's key."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(_setting, value)) if type(value) in (list, tuple) else value


def _is_fixed(setting: Any) -> bool:
    """Whether a setting means the same at each call. A user's function may read what changes."""
    return not callable(setting) or isinstance(setting, type | np.ufunc)


def eager(build: Callable[P, Any]) -> Callable[P, Any]:
    """Wraps a function of `pumice.opset`, which adds its node to the graph that is being traced.

    Parameters of type `Any` are operands, and so are the items of a `Sequence[Any]`. The others
    are settings, which are compiled in.
    """
    untyped: Callable[..., Any] = build
    signature = inspect.signature(build)
    types = {name: known.annotation for name, known in signature.parameters.items()}
    operands = [name for name, kind in types.items() if kind in (Any, Sequence[Any])]
    takes_list = types[operands[0]] is not Any

    @functools.wraps(build)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        values = [given.pop(name, None) for name in operands]  # a bias may be left out
        values = list(values[0]) if takes_list else values
        settings = {name: _setting(value) for name, value in given.items()}

        def function(*tensors: Any) -> Any:
            return untyped(*[tensors] if takes_list else tensors, **settings)

        if is_tracing():
            return function(*values)
        token = None
        if all(map(_is_fixed, settings.values())):
            token = (build, *((name, type(value), value) for name, value in settings.items()))
        context = context_for([*values, *settings.values()])
        return Compiled(context, function, "auto", token=token)(*values)

    call.__module__ = "pumice.ops"
    return call
