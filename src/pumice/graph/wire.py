"""An op's settings as JSON, in which a graph travels to the daemon.

Numbers, strings and None are themselves, and a tuple is a list. Anything else is an object with
one key, which says what it is. The caller supplies those for arrays and handles.
"""

import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pumice.graph.op import OPS, Op
from pumice.host.types import named_type

# These two recurse, so as closures they would keep the caller's handles alive in a cycle.


def _plain(value: Any, other: Callable[[Any], dict[str, Any]]) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if isinstance(value, slice):
        ends = value.start, value.stop, value.step
        return {"slice": [end if end is None else operator.index(end) for end in ends]}
    if value is ...:
        return {"ellipsis": None}
    return [_plain(item, other) for item in value] if isinstance(value, tuple) else other(value)


def _value(given: Any, other: Callable[[str, Any], Any]) -> Any:
    if isinstance(given, list):
        return tuple(_value(item, other) for item in given)
    if not isinstance(given, dict):
        return given
    ((kind, content),) = given.items()
    if kind == "dtype":
        return named_type(content)
    if kind == "slice":
        return slice(*content)
    return ... if kind == "ellipsis" else other(kind, content)


def encode(op: Op, other: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    return {name: _plain(value, other) for name, value in op.settings.items()}


def decode(name: str, settings: dict[str, Any], other: Callable[[str, Any], Any]) -> Op:
    """Nothing here is trusted. The op checks its settings when a node is made of it."""
    if name not in OPS:
        raise ValueError(f"no op is called {name[:40]!r}")
    return OPS[name](**{key: _value(given, other) for key, given in settings.items()})
