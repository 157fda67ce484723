"""Arrays in memory that the NPU reaches, so that tasks can read and write them where they lie."""

import ctypes
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from pumice.compiler.view import View
from pumice.errors import DeviceError
from pumice.graph.arrays import basic_index, is_basic, stand_in
from pumice.graph.leaves import Memory
from pumice.graph.node import Tensor, is_tracing
from pumice.host.types import ELEMENTS, Array, Precision
from pumice.runtime import dispatch
from pumice.runtime.context import Context

# From dlpack.h: the codes of the CPU and of bfloat16, and where each capsule has its type's code.
_DLPACK_CPU, _DLPACK_BFLOAT = 1, 4
_DLPACK_TYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}


def _mark_as_bfloat16(capsule: object) -> None:
    """NumPy can't export bfloat16, so it exports the bits as uint16, and this corrects the type."""
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    ctypes.c_uint8.from_address(address + _DLPACK_TYPE_OFFSETS[name]).value = _DLPACK_BFLOAT


def _forward(name: str) -> Callable[..., Any]:
    """NumPy's method of that name. While a function is being traced, a tensor's if there is one."""

    def method(self: "DeviceArray", *args: Any, **kwargs: Any) -> Any:
        is_traced = is_tracing() and hasattr(Tensor, name)
        return getattr(self._as_tensor() if is_traced else self._values(), name)(*args, **kwargs)

    method.__name__, method.__doc__ = name, f"As `numpy.ndarray.{name}`."
    return method


class _Allocation:
    """Shared by an array and its views."""

    def __init__(self, context: Context, size: int) -> None:
        self.context = context
        with context as site:
            self.buffer = site.allocate(size)
            context.arrays.add(self.buffer)
        context.tie(self, self.buffer)


class DeviceArray(NDArrayOperatorsMixin):
    """Made by `Device.asarray`, `Device.zeros` and `Device.empty`.

    Slices, `transpose` and `reshape` give views. `numpy.asarray(x)` is the same memory, not a
    copy. `@` and `numpy.matmul` run on the device. NumPy computes all else, on the CPU.
    While a function is being traced, its operators and methods are those of a tensor.
    """

    sum, mean, max, min = _forward("sum"), _forward("mean"), _forward("max"), _forward("min")
    argmax, argmin = _forward("argmax"), _forward("argmin")
    all, any, item, tolist = _forward("all"), _forward("any"), _forward("item"), _forward("tolist")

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

    def reshape(self, *shape: Any) -> Any:
        wanted = stand_in(self.shape).reshape(*shape).shape
        if self._view().reshape(wanted):
            return DeviceArray(self._allocation, self._array.reshape(wanted))
        if is_tracing():
            return self._as_tensor().reshape(wanted)
        raise ValueError(f"this view can't take the shape {wanted} without a copy: use x.copy()")

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        """A copy of that type on the device. If the device is closed, or can't hold the type, it
        is a NumPy array."""
        if is_tracing():
            return self._as_tensor().astype(dtype)
        if not copy and self.dtype == dtype:
            return self
        if self._context.closed or np.dtype(dtype) not in ELEMENTS:
            return self._values().astype(dtype)
        copied = empty(self._context, self.shape, dtype)
        copied[...] = self._array
        return copied

    def copy(self) -> Any:
        """A dense copy on the device, or a NumPy array if the device is closed."""
        return self.astype(self.dtype)

    def numpy(self) -> Array:
        """A copy in ordinary memory."""
        with self._context.holding_arrays():
            return np.array(self._array)

    def __matmul__(self, other: Any) -> Any:
        return self.__array_ufunc__(np.matmul, "__call__", self, other)

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, key: Any) -> Any:
        """A view, or as in NumPy the value of a single element, or a copy of what arrays pick."""
        parts = key if isinstance(key, tuple) else (key,)
        if not all(map(is_basic, parts)):
            return (self._as_tensor() if is_tracing() else self._values())[key]
        view = DeviceArray(self._allocation, self._array[basic_index(key)])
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

    __copy__ = copy

    def __deepcopy__(self, _memo: Any) -> Any:
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a device array can't be pickled: pickle x.numpy()")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if is_tracing():
            raise TypeError(
                "a compiled function reads a device array at each call, so NumPy can't use it "
                "there: use pumice.ops and operators on it, or x.numpy() for its present values"
            )
        with self._context.holding_arrays():
            values = np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)
            if values is self._array:
                self._context.arrays.lend(self._allocation.buffer)
                return values.view()  # whose shape and flags the caller may set
        if copy is False:
            raise ValueError(f"a {self.dtype} array can't become {values.dtype} without a copy")
        return values

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0

    def __dlpack__(self, **options: Any) -> Any:
        """Shares its memory, as `numpy.asarray` does, unless it runs backwards."""
        values = self._values()
        if min(values.strides, default=0) < 0:  # on which PyTorch aborts the process
            if options.get("copy") is False:
                raise BufferError("a reversed device array can't be exported without a copy")
            values = values.copy()
        if self.dtype != Precision.BFLOAT16.dtype:
            return values.__dlpack__(**options)
        capsule = values.view(np.uint16).__dlpack__(**options)
        _mark_as_bfloat16(capsule)
        return capsule

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return dispatch.call_ufunc(self._context, ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch.call_function(function, args, kwargs)

    def __repr__(self) -> str:
        title = f"pumice.DeviceArray {self.dtype}{list(self.shape)}"
        try:
            with self._context.holding_arrays():
                return f"<{title}\n{self._array}>"
        except DeviceError:  # as in a forked child
            return f"<{title}>"

    @property
    def _context(self) -> Context:
        return self._allocation.context

    def _values(self) -> Array:
        """Its memory, once the calls submitted so far have ended."""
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
    if dtype not in ELEMENTS:
        names = ", ".join(map(str, ELEMENTS))
        raise TypeError(f"a device array can't hold {dtype}: cast it to one of {names}")
    size = math.prod(sizes) * dtype.itemsize
    allocation = _Allocation(context, size)
    return DeviceArray(allocation, allocation.buffer.data[:size].view(dtype).reshape(sizes))
