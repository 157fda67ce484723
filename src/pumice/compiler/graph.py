"""The graph that tracing a function leaves behind. Each tensor is the node that computes it."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from pumice.compiler import numerics
from pumice.host.types import Array, Precision

LEAVES = ("input", "constant", "array", "weight")
VIEWS = ("reshape", "transpose", "index")

FLOATS = (Precision.FLOAT16.dtype, Precision.BFLOAT16.dtype, Precision.FLOAT32.dtype)
QUANTIZED = (Precision.INT8.dtype, Precision.INT16.dtype)
INTEGERS = (*QUANTIZED, Precision.INT32.dtype)

COMPARING_FUNCTIONS = (np.array_equal, np.array_equiv)
"""These swallow the error of an operand that can't become an array, and answer False."""

_serials = itertools.count()
_tracing = ContextVar("tracing", default=False)


class Tensor:
    """A value inside a function that is being compiled. It has a shape and a type, but no data."""

    __array_ufunc__ = None  # so that `array @ tensor` comes to __rmatmul__

    def __init__(
        self,
        op: str,
        shape: Iterable[int],
        dtype: Any,
        inputs: Mapping[str, "Tensor"] | None = None,
        **attributes: Any,
    ) -> None:
        self.op = op
        self.shape = tuple(shape)
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.inputs = dict(inputs or {})
        self.attributes = attributes
        self.settings: Mapping[str, Any] = {}
        """The keywords that its op was called with, from which the daemon can make it again."""
        self.serial = next(_serials)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    def reshape(self, *shape: Any) -> "Tensor":
        result = self._stand_in().reshape(*shape).shape
        return self if result == self.shape else Tensor("reshape", result, self.dtype, {"x": self})

    def transpose(self, *axes: Any) -> "Tensor":
        shape = self._stand_in().transpose(*axes).shape
        axes = copy.deepcopy(axes)  # they may be in a list, which the caller goes on to change
        return Tensor("transpose", shape, self.dtype, {"x": self}, axes=axes)

    def swapaxes(self, first: int, second: int) -> "Tensor":
        axes = list(range(self.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.transpose(axes)

    def astype(self, dtype: Any) -> "Tensor":
        """Rounds to another float type."""
        # A float32 tensor may stand for float64 values, which this node then rounds.
        if np.dtype(dtype) == self.dtype and (self.dtype != np.float32 or self.op == "weight"):
            return self
        if self.dtype not in FLOATS or np.dtype(dtype) not in FLOATS:
            raise TypeError(
                f"astype casts between float16, bfloat16 and float32, not {self.dtype} to "
                f"{np.dtype(dtype)}: between integers, use ops.requantize"
            )
        return Tensor("astype", self.shape, dtype, {"x": self})

    def __getitem__(self, key: Any) -> "Tensor":
        key = basic_index(key)
        return Tensor("index", self._stand_in()[key].shape, self.dtype, {"x": self}, key=key)

    def __matmul__(self, other: Any) -> "Tensor":
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> "Tensor":
        return matmul(other, self)

    def __add__(self, other: Any) -> "Tensor":
        return elementwise("add", self, other)

    def __mul__(self, other: Any) -> "Tensor":
        return elementwise("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a traced tensor has no data: use pumice.ops and + * @ on it, not NumPy")

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        if function in COMPARING_FUNCTIONS:
            self._refuse_comparison()
        return without_dispatch(function, args, kwargs)

    def __bool__(self) -> bool:
        raise TypeError("a traced tensor has no data, so a compiled function can't branch on it")

    def __len__(self) -> int:
        return len(self._stand_in())

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def _refuse_comparison(self, _other: object = None) -> NoReturn:
        raise TypeError(
            "a compiled function can't compare tensors: compute the mask with NumPy outside it, "
            "and pass it as an argument"
        )

    def __eq__(self, other: object) -> bool:
        """Once the user's function has returned, a tensor is a node, which equals only itself."""
        if is_tracing() and not isinstance(other, str | None):
            self._refuse_comparison()
        return self is other

    __hash__ = object.__hash__
    __lt__ = __le__ = __gt__ = __ge__ = __contains__ = _refuse_comparison

    def __repr__(self) -> str:
        return f"{self.op} {self.dtype}{list(self.shape)}"

    def _stand_in(self) -> Any:
        """An array of this shape that takes no memory, on which NumPy checks a view."""
        return np.broadcast_to(np.int8(0), self.shape)


def without_dispatch(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls a NumPy function as if no argument had an `__array_function__`."""
    return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)


def basic_index(key: Any) -> tuple[Any, ...]:
    """An index that gives a view, even of a single element."""
    parts = key if isinstance(key, tuple) else (key,)
    for part in parts:
        is_basic = part is None or part is ... or isinstance(part, int | np.integer | slice)
        if not is_basic or isinstance(part, bool):
            raise TypeError(f"index with integers and slices, not with {type(part).__name__}")
    return parts if ... in parts else (*parts, ...)


@contextmanager
def tracing() -> Iterator[None]:
    token = _tracing.set(True)
    try:
        yield
    finally:
        _tracing.reset(token)


def is_tracing() -> bool:
    return _tracing.get()


def as_array(value: Any) -> Array:
    """`numpy.asarray`, which would drop a mask and so use the values that it hides."""
    if type(value) is not np.ndarray and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise TypeError("a masked array has no values under its mask: pass x.filled(0) or the like")
    return np.asarray(value)


def lift(value: Any) -> Tensor:
    """A tensor for anything that an op accepts. A NumPy array is copied, as a constant.

    A float64 constant becomes float32, and keeps its own values as the attribute "exact".
    """
    if isinstance(value, Tensor):
        return value
    if hasattr(value, "_as_tensor"):  # weights and device arrays
        leaf: Tensor = value._as_tensor()
        return leaf
    given = as_array(value)
    array = np.array(numerics.native(given), order="C")
    exact = {"exact": np.array(given, np.float64)} if given.itemsize > array.itemsize else {}
    return Tensor("constant", array.shape, array.dtype, None, value=array, **exact)


def ordered(outputs: Iterable[Tensor]) -> list[Tensor]:
    """Every node that the outputs need, in the order of tracing, but each after its inputs."""
    found: set[Tensor] = set()
    pending = list(outputs)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.inputs.values()
    order: dict[Tensor, None] = {}
    # A pass adds its nodes last, and their first user brings them forward.
    pending = sorted(found, key=lambda node: -node.serial)
    while pending:
        missing = [x for x in pending[-1].inputs.values() if x not in order]
        if missing:
            pending += sorted(missing, key=lambda node: -node.serial)
        else:
            order[pending.pop()] = None
    return list(order)


def matmul(a: Any, b: Any, *, on_chip: bool = False) -> Tensor:
    """The product, by the rules of `numpy.matmul`."""
    a, b = lift(a), lift(b)
    shapes = f"{a.shape} and {b.shape}"
    if not a.ndim or not b.ndim:
        raise ValueError(f"matmul takes no scalars, but the shapes are {shapes}")
    depth = a.shape[-1]
    if depth != b.shape[-2 if b.ndim > 1 else 0]:
        raise ValueError(f"matmul: the inner sizes of {shapes} differ")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"matmul: the batches of {shapes} don't broadcast") from None
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])

    packed = b.attributes["weight"].encoding if b.op == "weight" else None
    pair = numerics.encodings(a.dtype, packed or numerics.weight_encoding(b.dtype, None), depth)
    if b.ndim == 1:
        b = b.reshape(depth, 1)
    if b.ndim == 2:  # one B for the whole batch, whose rows can then share its tasks
        a, batch = a.reshape(math.prod(a.shape[:-1]), depth), ()
    elif a.ndim == 1:
        a = a.reshape(1, depth)
    exact = not pair[0].precision.is_float and pair[0].mode is numerics.Mode.COPY
    product = (*batch, a.shape[-2], b.shape[-1])
    dtype = np.int32 if exact else np.float32
    node = Tensor("matmul", product, dtype, {"a": a, "b": b}, encodings=pair, on_chip=on_chip)
    return node.reshape(shape)


def require_arithmetic(op: str, x: Tensor) -> None:
    if x.dtype not in FLOATS + INTEGERS:
        raise TypeError(
            f"{op} takes floats, int8, int16 or int32, not {x.dtype}: cast with .astype()"
        )


def _operand(op: str, value: Any, other: Any) -> Tensor:
    """A number takes the other operand's type, if that can hold it."""
    if not isinstance(value, int | float | np.number):
        return lift(value)
    dtype = np.dtype(np.float32) if isinstance(other, int | float) else lift(other).dtype
    try:
        with np.errstate(all="ignore"):
            number = np.array(value, np.float64).astype(dtype)
    except OverflowError:
        raise ValueError(f"{op}: {dtype} can't hold an integer of that size") from None
    if dtype in FLOATS:
        # A term that rounds to zero changes no sum, but such a factor would wipe out a product.
        lost = np.isinf(number) != math.isinf(value) or (op != "add" and value and not number)
    else:
        lost = number != value
    if lost:
        raise ValueError(f"{op}: {dtype} can't hold {value}")
    may_meet_float64 = dtype == np.float32 and not isinstance(other, np.float32)
    return lift(float(value) if may_meet_float64 else number)


def _is_tiny_factor(number: Any, x: Any) -> bool:
    """Whether x is float16, and the number so small that float16 would drop its digits."""
    if not isinstance(number, float | np.floating) or isinstance(x, int | float):
        return False
    return (
        0 < abs(float(number)) < 2.0**-14
        and lift(x).dtype == np.float16
        and (float(np.float16(number)) != float(number))
    )


def elementwise(op: str, a: Any, b: Any) -> Tensor:
    """add, mul or scale."""
    for x, number in ((a, b), (b, a)):
        if op == "mul" and _is_tiny_factor(number, x):
            return elementwise(op, lift(x).astype(np.float32), number).astype(np.float16)
    a = _operand(op, a, b)
    b = _operand(op, b, a)
    require_arithmetic(op, a)
    if a.dtype != b.dtype:
        raise TypeError(f"{op}: {a.dtype} and {b.dtype} differ; cast one to the other")
    try:
        shape = np.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise ValueError(f"{op}: shapes {a.shape} and {b.shape} don't broadcast") from None
    return Tensor(op, shape, a.dtype, {"a": a, "b": b})
