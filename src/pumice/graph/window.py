"""The geometry of a window that slides over an image, as convolution and pooling share it.

An image is [batch, channels, height, width]. A pair is (along the height, along the width).
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pumice.host.types import Array

Pair = tuple[int, int]
Pads = tuple[int, int, int, int]
"""Top, left, bottom and right."""

CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
"""The transposes that put an image's channels after its pixels, and back."""


class Window(NamedTuple):
    """Along an axis, tap k of output i reads input i * stride - the first pad + k * dilation."""

    kernel: Pair
    stride: Pair = (1, 1)
    pads: Pads = (0, 0, 0, 0)
    dilation: Pair = (1, 1)

    def extent(self, axis: int) -> int:
        """The pixels from its first tap to its last."""
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def output(self, size: tuple[int, ...]) -> Pair:
        """The result's height and width, given the image's."""
        height, width = (
            (size[axis] + sum(self.pads[axis::2]) - self.extent(axis)) // self.stride[axis] + 1
            for axis in (0, 1)
        )
        return height, width

    def taps(self, x: Array, padding: float) -> Iterator[tuple[Pair, Array]]:
        """Each tap of the kernel, and the pixel that it reads for every pixel of the result."""
        sides = [(0, 0), (0, 0), self.pads[0::2], self.pads[1::2]]
        padded = np.pad(x, sides, constant_values=padding)
        (height, width), (down, across) = self.output(x.shape[2:]), self.stride
        for row, column in np.ndindex(self.kernel):
            rest = padded[:, :, row * self.dilation[0] :: down, column * self.dilation[1] :: across]
            yield (row, column), rest[:, :, :height, :width]
