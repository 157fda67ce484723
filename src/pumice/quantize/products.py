"""The large float products of calibration."""

from collections.abc import Callable
from functools import partial

import numpy as np

from pumice.host.types import Floats
from pumice.runtime.device import Device

Multiply = Callable[[Floats, Floats], Floats]

# A block of the result, which bounds the scratch that the device needs.
_ROWS, _COLUMNS = 1024, 2048
# A product with a shorter side doesn't repay laying its operands out.
_SHORTEST_SIDE = 128


def multiplier(device: Device) -> Multiply:
    """A real NPU multiplies in fp16. Without one, NumPy's float32 is the fastest."""
    return partial(on_device, device) if device.cores and not device.emulated else np.matmul


def on_device(device: Device, a: Floats, b: Floats) -> Floats:
    if min(*a.shape, b.shape[1]) < _SHORTEST_SIDE:
        return a @ b
    result = np.empty((len(a), b.shape[1]), np.float32)
    for row in range(0, len(a), _ROWS):
        for column in range(0, b.shape[1], _COLUMNS):
            rows, columns = slice(row, row + _ROWS), slice(column, column + _COLUMNS)
            result[rows, columns] = device.matmul(a[rows], b[:, columns])
    return result
