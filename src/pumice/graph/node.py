"""The graph that tracing a function leaves behind. Each tensor is the node that computes it.

A node never changes. A pass makes new nodes, with `rewrite.substituted`.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import numpy as np

from pumice.graph.arrays import COMPARING_FUNCTIONS, as_array, native, stand_in, without_dispatch
from pumice.graph.leaves import Constant, Part
from pumice.graph.op import Access, Op, Placement, Type
from pumice.graph.overwrites import Overwrites
from pumice.host.types import Array, Shape

_Function = TypeVar("_Function", bound=Callable[..., Any])

_METHODS: dict[str, Callable[..., "Tensor"]] = {}
_serials = itertools.count()
_tracing: ContextVar[Overwrites | None] = ContextVar("tracing", default=None)


def method(function: _Function) -> _Function:
    """Marks the function of `pumice.opset` that stands behind a method or operator of `Tensor`."""
    _METHODS[function.__name__] = function
    return function


def _forward(name: str) -> Callable[..., "Tensor"]:
    return lambda self, *args, **kwargs: _METHODS[name](self, *args, **kwargs)


def _reflected(name: str) -> Callable[..., "Tensor"]:
    return lambda self, other: _METHODS[name](other, self)


def _in_place(name: str) -> Callable[..., "Tensor"]:
    def operator(self: "Tensor", other: Any) -> "Tensor":
        result = _METHODS[name](self, other)
        if overwrites := _tracing.get():
            overwrites.note(self)
        return result

    return operator


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A value inside a function that is being compiled. It has a shape and a type, but no data."""

    op: Op
    shape: Shape
    dtype: np.dtype[Any]
    inputs: Mapping[str, "Tensor"] = field(default_factory=dict)
    results: tuple[Type, ...] = ()
    """If it has several. Then each is read through a node of its own, whose op is a `Part`."""
    placement: Placement | None = None
    serial: int = field(default_factory=_serials.__next__)
    """Nodes run in the order of tracing, so one that replaces another takes over its number."""

    __array_ufunc__ = None  # so that `array @ tensor` comes to __rmatmul__

    reshape, transpose, astype = _forward("reshape"), _forward("transpose"), _forward("astype")
    sum, mean, max = _forward("total"), _forward("mean"), _forward("largest")
    __getitem__ = _forward("index")
    __matmul__, __rmatmul__ = _forward("matmul"), _reflected("matmul")
    __add__, __radd__ = _forward("add"), _forward("add")
    __mul__, __rmul__ = _forward("mul"), _forward("mul")
    __sub__, __rsub__, __neg__ = _forward("subtract"), _reflected("subtract"), _forward("negative")
    __truediv__, __rtruediv__ = _forward("divide"), _reflected("divide")
    __lt__, __gt__ = _forward("less"), _reflected("less")
    __le__, __ge__ = _forward("less_equal"), _reflected("less_equal")
    __and__ = __rand__ = _forward("logical_and")
    __or__ = __ror__ = _forward("logical_or")
    __invert__ = _forward("logical_not")
    __iadd__, __isub__, __imul__ = _in_place("add"), _in_place("subtract"), _in_place("mul")
    __itruediv__, __imatmul__ = _in_place("divide"), _in_place("matmul")
    __iand__, __ior__ = _in_place("logical_and"), _in_place("logical_or")
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        """Once the user's function has returned, a tensor is a node, which equals only itself."""
        compares = is_tracing() and not isinstance(other, str | None)
        return _METHODS["equal"](self, other) if compares else self is other

    def __ne__(self, other: object) -> Any:
        same = self == other
        return ~same if isinstance(same, Tensor) else not same

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    @property
    def is_computed(self) -> bool:
        """Whether it takes steps, as data and views don't."""
        return self.op.access not in (Access.LEAF, Access.PART, Access.VIEW)

    @property
    def on_npu(self) -> bool:
        return bool(self.placement and self.placement.on_npu)

    def swapaxes(self, first: int, second: int) -> "Tensor":
        axes = list(range(self.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.transpose(axes)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a traced tensor has no data: use pumice.ops and operators on it, not NumPy"
        )

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        if function in COMPARING_FUNCTIONS:
            self.__bool__()
        return without_dispatch(function, args, kwargs)

    def __bool__(self, *_: object) -> NoReturn:
        raise TypeError(
            "a traced tensor has no data, so a compiled function can't branch on it: use ops.where"
        )

    __contains__ = __bool__

    def __len__(self) -> int:
        return len(stand_in(self.shape))

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"{self.op.name} {self.dtype}{list(self.shape)}"


@contextmanager
def tracing() -> Iterator[Overwrites]:
    token = _tracing.set(overwrites := Overwrites())
    try:
        yield overwrites
    finally:
        _tracing.reset(token)


def is_tracing() -> bool:
    return _tracing.get() is not None


def lift(value: Any) -> Tensor:
    """A tensor for anything that an op accepts. A NumPy array is copied, as a constant."""
    if isinstance(value, Tensor):
        return value
    if hasattr(value, "_as_tensor"):  # weights and device arrays
        leaf: Tensor = value._as_tensor()
        return leaf
    given = as_array(value)
    array = np.array(native(given), order="C")
    exact = np.array(given, np.float64) if given.itemsize > array.itemsize else None
    return Tensor(Constant(array, exact), array.shape, array.dtype)


def make_node(op: Op, *operands: Any) -> Tensor:
    """The node of an op, once the op has checked its operands."""
    inputs = dict(zip(op.operand_names(len(operands)), map(lift, operands), strict=True))
    if (overwrites := _tracing.get()) and op.access is not Access.VIEW:
        for x in inputs.values():
            overwrites.check(x)
    found = op.infer(*inputs.values())
    if isinstance(found, Type):
        return Tensor(op, tuple(found.shape), np.dtype(found.dtype), inputs)
    results = tuple(Type(tuple(shape), np.dtype(dtype)) for shape, dtype in found)
    return Tensor(op, *results[0], inputs, results)


def parts(node: Tensor) -> tuple[Tensor, ...]:
    """A tensor for each result of a node that has several."""
    return tuple(Tensor(Part(i), *result, {"x": node}) for i, result in enumerate(node.results))


def root(x: Tensor) -> Tensor:
    """The tensor of which this one is a view, or else itself."""
    while x.op.access is Access.VIEW:
        x = x.inputs["x"]
    return x


def is_constant(x: Tensor) -> bool:
    """Whether it is a constant, or a view of one."""
    return isinstance(root(x).op, Constant)


def constant_value(x: Tensor) -> Array:
    """The values of a tensor that is computed from constants alone. A view is not copied."""
    value: Array = x.op.reference(*map(constant_value, x.inputs.values()))
    return value
