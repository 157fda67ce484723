"""Keeps `x += y` from meaning less in a compiled function than it does in NumPy.

A node never changes, so `+=` only gives the name a new one. In NumPy, other names and views of the
same elements would see the new values too. So a trace that uses one of those afterwards raises.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from pumice.graph.op import Access
from pumice.host.types import Array


class Overwrites:
    """Those of one trace. NumPy tells whether two views overlap, on memory that nothing touches."""

    def __init__(self) -> None:
        self._memory: dict[Any, Array] = {}
        self._written: dict[Any, list[Array]] = defaultdict(list)

    def note(self, x: Any) -> None:
        whole = _path(x)[0]
        self._memory.setdefault(whole, np.empty(whole.shape, np.int8))
        self._written[whole].append(self._elements(x))

    def check(self, x: Any) -> None:
        written = self._written and self._written.get(_path(x)[0])
        if written and any(np.shares_memory(self._elements(x), part) for part in written):
            raise TypeError(
                "a compiled function can't change a tensor in place while another name or view of "
                "it is still in use: write x = x + y in place of x += y"
            )

    def _elements(self, x: Any) -> Array:
        whole, *views = _path(x)
        elements = self._memory[whole]
        for view in views:
            elements = view.op.reference(elements)
        return elements


def _path(x: Any) -> list[Any]:
    """The tensor of which x is a view, and the views that lead from there to x."""
    path = [x]
    while path[-1].op.access is Access.VIEW:
        path.append(path[-1].inputs["x"])
    return path[::-1]
