"""The table of operators.

An operator's function takes the node's inputs by position, with None for one that is left out, and
its attributes by name. An attribute that the function lacks makes the model fail to load. A
parameter called `node` gets a `Setting`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from pumice.graph.node import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}
"""By name. That of an operator outside the standard starts with its domain."""


class Setting(NamedTuple):
    """What an operator may know beyond its inputs and attributes."""

    opset: int
    outputs: int
    """How many results the model uses."""
    packed: Callable[[Tensor], Tensor]
    """Gives the right operand of a matmul as a resident weight, if it is one of the model's."""
    is_shared: Callable[[Tensor], bool]
    """Whether the model reads a tensor more than once."""


def operator(*names: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register
