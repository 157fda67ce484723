"""Arrays in memory that the NPU reaches, so that tasks can read and write them where they lie."""

import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from pumice.compiler.view import View
from pumice.graph.arrays import basic_index
from pumice.graph.leaves import Memory
from pumice.graph.node import Tensor, is_tracing
from pumice.host.types import Array, Precision
from pumice.runtime import dispatch
from pumice.runtime.context import Context


class _Allocation:
    """Shared by an array and its views."""

    def __init__(self, context: Context, size: int) -> None:
        self.context = context
        with context as site:
            self.buffer = site.allocate(size)
            context.arrays.add(self.buffer)
        context.tie(self, self.buffer)


class DeviceArray(NDArrayOperatorsMixin):
    """Made by `Device.asarray` and `Device.empty`.

    Slices, `transpose` and `reshape` give views. `numpy.asarray(x)` is the same memory, not a
    copy. `@` and `numpy.matmul` run on the device. NumPy computes all else, on the CPU.
    """

    def __init__(self, allocation: _Allocation, array: Array) -> None:
        self._allocation = allocation
        self._array = array

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._array.dtype

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def size(self) -> int:
        return self._array.size

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    @property
    def T(self) -> "DeviceArray":
        return self.transpose()

    def transpose(self, *axes: Any) -> "DeviceArray":
        return DeviceArray(self._allocation, self._array.transpose(*axes))

    def swapaxes(self, first: int, second: int) -> "DeviceArray":
        return DeviceArray(self._allocation, self._array.swapaxes(first, second))

    def reshape(self, *shape: Any) -> "DeviceArray":
        wanted = np.broadcast_to(np.int8(0), self.shape).reshape(*shape).shape
        if not self._view().reshape(wanted):
            raise ValueError(f"this view can't take the shape {wanted} without a copy")
        return DeviceArray(self._allocation, self._array.reshape(wanted))

    def numpy(self) -> Array:
        """A copy in ordinary memory."""
        return self.__array__(copy=True)

    def __matmul__(self, other: Any) -> Any:
        return self.__array_ufunc__(np.matmul, "__call__", self, other)

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, key: Any) -> Any:
        """A view, or as in NumPy the value of a single element."""
        view = DeviceArray(self._allocation, self._array[basic_index(key)])
        parts = key if isinstance(key, tuple) else (key,)
        if view.ndim or ... in parts or is_tracing():
            return view
        return view._values()[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        with self._context.holding_arrays():
            self._array[key] = value

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return value in self._values()

    def __bool__(self) -> bool:
        return bool(self._values())

    def __int__(self) -> int:
        return int(self._values())

    def __float__(self) -> float:
        return float(self._values())

    def __copy__(self) -> "DeviceArray":
        copied = empty(self._context, self.shape, self.dtype)
        copied[...] = self._values()
        return copied

    def __deepcopy__(self, _memo: Any) -> "DeviceArray":
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a device array can't be pickled: pickle x.numpy()")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        with self._context.holding_arrays():
            values = np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)
            if values is self._array:
                self._context.arrays.lend(self._allocation.buffer)
                return values.view()  # whose shape and flags the caller may set
        if copy is False:
            raise ValueError(f"a {self.dtype} array can't become {values.dtype} without a copy")
        return values

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return dispatch.call_ufunc(self._context, ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch.call_function(function, args, kwargs)

    def __repr__(self) -> str:
        return f"<pumice.DeviceArray {self.dtype}{list(self.shape)}>"

    @property
    def _context(self) -> Context:
        return self._allocation.context

    def _values(self) -> Array:
        """Its memory, once the calls submitted so far have ended."""
        if is_tracing():
            raise TypeError(
                "a compiled function reads a device array at each call, so NumPy can't use it "
                "there: use pumice.ops and + * @ on it, or x.numpy() for its present values"
            )
        return self.__array__()

    def _view(self) -> View:
        return View.of(self._array, self._allocation.buffer)

    def _as_tensor(self) -> Tensor:
        owner = self._context.site.owner
        return Tensor(Memory(self._view(), owner), self.shape, self.dtype)


def empty(context: Context, shape: int | Iterable[int], dtype: Any) -> DeviceArray:
    sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    if any(size < 0 for size in sizes):
        raise ValueError(f"a shape has no negative sizes, but got {sizes}")
    dtype = np.dtype(dtype)
    if dtype not in [precision.dtype for precision in Precision]:
        raise TypeError(
            f"a device array holds int4, int8, int16, int32, float16, bfloat16 or float32, "
            f"not {dtype}: cast with .astype(numpy.float32)"
        )
    size = math.prod(sizes) * dtype.itemsize
    allocation = _Allocation(context, size)
    return DeviceArray(allocation, allocation.buffer.data[:size].view(dtype).reshape(sizes))
