"""Where a tensor's elements lie while a program runs."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pumice.driver.base import Buffer, Span
from pumice.host.call import Argument
from pumice.host.types import Array, Precision

Address = int | Argument

_ANCHOR = np.zeros(1, np.uint8)


def shifted(address: Address, offset: int) -> Address:
    if isinstance(address, Argument):
        return Argument(address.position, address.offset + offset)
    return address + offset


class View(NamedTuple):
    """A strided array. `buffer` is the memory behind it, unless the caller supplies that."""

    address: Address
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    buffer: Buffer | None = None

    @staticmethod
    def dense(
        address: Address, shape: tuple[int, ...], dtype: Any, buffer: Buffer | None = None
    ) -> "View":
        dtype = np.dtype(dtype)
        strides = tuple(dtype.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape)))
        return View(address, shape, strides, dtype, buffer)

    @staticmethod
    def of(array: Array, buffer: Buffer | None = None) -> "View":
        return View(array.ctypes.data, array.shape, array.strides, array.dtype, buffer)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def precision(self) -> Precision:
        return Precision.of(self.dtype)

    @property
    def has_dense_rows(self) -> bool:
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] == self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        return [stride for _, stride in self._runs()] in ([], [self.dtype.itemsize])

    def at(self, *index: int) -> Address:
        """The address of an element, or with fewer indices of a part."""
        return shifted(self.address, sum(map(int.__mul__, index, self.strides)))

    def span(self) -> Span:
        """The part of its buffer from its lowest byte to its highest."""
        assert self.buffer and isinstance(self.address, int)
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low = self.address - self.buffer.address + sum(min(reach, 0) for reach in reaches)
        return self.buffer.span(low, sum(map(abs, reaches)) + self.dtype.itemsize)

    def index(self, key: Any) -> "View":  # type: ignore[override]
        return self._like(self._stand_in()[key])

    def transpose(self, *axes: Any) -> "View":
        return self._like(self._stand_in().transpose(*axes))

    def broadcast(self, shape: tuple[int, ...]) -> "View":
        return self if shape == self.shape else self._like(np.broadcast_to(self._stand_in(), shape))

    def reshape(self, shape: tuple[int, ...]) -> "View | None":
        """The same elements in another shape, or None if that takes a copy."""
        if not self.size:
            return View.dense(self.address, shape, self.dtype, self.buffer)
        runs = self._runs()
        strides: list[int] = []
        left, stride = 1, self.dtype.itemsize
        for length in reversed(shape):
            if left == 1 and length > 1:
                left, stride = runs.pop()
            if left % length:
                return None
            strides.insert(0, stride)
            left, stride = left // length, stride * length
        return self._replace(shape=shape, strides=tuple(strides))

    def _runs(self) -> list[tuple[int, int]]:
        """Length and stride of each axis, after joining those that continue one another."""
        runs: list[tuple[int, int]] = []
        for length, stride in zip(self.shape, self.strides, strict=True):
            if runs and runs[-1][1] == length * stride:
                runs[-1] = (runs[-1][0] * length, stride)
            elif length > 1:
                runs.append((length, stride))
        return runs

    def _stand_in(self) -> Array:
        """An array with these strides that is never read, on which NumPy does the arithmetic."""
        return as_strided(_ANCHOR, self.shape, self.strides)

    def _like(self, array: Array) -> "View":
        address = shifted(self.address, array.ctypes.data - _ANCHOR.ctypes.data)
        return self._replace(address=address, shape=array.shape, strides=array.strides)
