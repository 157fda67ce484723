"""Arrays in memory that the NPU reaches, so that tasks can read and write them where they lie."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from pumice.compiler.graph import Tensor, basic_index
from pumice.compiler.view import View
from pumice.host.types import Array, Precision
from pumice.runtime.context import Context


class _Allocation:
    """Shared by an array and its views."""

    def __init__(self, context: Context, size: int) -> None:
        self.context = context
        with context as site:
            self.buffer = site.allocate(size)
        context.tie(self, self.buffer)


class DeviceArray:
    """Made by `Device.asarray` and `Device.empty`.

    Indexing, `transpose` and `reshape` give views. `numpy.asarray(x)` is the same memory, not a
    copy, and is valid until the device closes.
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
        from pumice.runtime.compiled import matmul_on  # which imports this module

        return matmul_on(self._allocation.context, self, other)

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, key: Any) -> "DeviceArray":
        return DeviceArray(self._allocation, self._array[basic_index(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        with self._allocation.context:
            self._array[key] = value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        with self._allocation.context:
            return np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)

    def __repr__(self) -> str:
        return f"<pumice.DeviceArray {self.dtype}{list(self.shape)}>"

    def _view(self) -> View:
        return View.of(self._array, self._allocation.buffer)

    def _as_tensor(self) -> Tensor:
        owner = self._allocation.context.site.owner
        return Tensor("array", self.shape, self.dtype, view=self._view(), backend=owner)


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
