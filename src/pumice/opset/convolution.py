"""Convolutions of images, with shapes as in PyTorch."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.lower import windows
from pumice.compiler.target import Target
from pumice.compiler.view import View
from pumice.graph.node import Tensor, make_node
from pumice.graph.op import Op, Type, Work
from pumice.graph.window import Pads, Pair, Window
from pumice.host.types import FLOATS, Array, Precision
from pumice.isa.geometry import Workload
from pumice.opset import checks
from pumice.opset.operands import pair, sides

_DEEPEST_INT8 = 131071  # products in a sum that can't overflow int32


@dataclass(frozen=True, eq=False)
class _Convolution(Op):
    """Floats are multiplied and summed in fp32 on the CPU. int8 gives exact int32."""

    stride: Pair
    pads: Pads
    dilation: Pair
    groups: int
    operands = ("x", "weight", "bias")

    def operand_names(self, count: int) -> tuple[str, ...]:
        return self.operands[:2] if count == 2 else super().operand_names(count)

    def window(self, weight: Tensor | Array) -> Window:
        return Window((weight.shape[2], weight.shape[3]), self.stride, self.pads, self.dilation)

    def _channels(self, weight: Tensor) -> Pair:
        """Those that the weight takes and gives."""
        raise NotImplementedError

    def _size(self, x: Tensor, weight: Tensor) -> Pair:
        raise NotImplementedError

    def infer(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Type:
        name, groups = self.name, checks.integer(self.name, "groups", self.groups)
        checks.image(name, x)
        if weight.ndim != 4 or groups < 1 or weight.shape[0] % groups:
            raise ValueError(f"{name}: {weight.shape} is no weight's shape for {groups} group(s)")
        taken, given = self._channels(weight)
        if x.shape[1] != taken:
            raise ValueError(
                f"{name}: a weight of shape {weight.shape} in {groups} group(s) takes {taken} "
                f"channels, but the image's shape is {x.shape}"
            )
        if bias is not None and bias.shape != (given,):
            raise ValueError(f"{name}: the bias must have the shape {(given,)}, not {bias.shape}")
        types = [each.dtype for each in (x, weight, bias) if each is not None]
        is_float = all(dtype in FLOATS for dtype in types)
        if not is_float and types != [np.int8, np.int8, np.int32][: len(types)]:
            found = ", ".join(map(str, types))
            raise TypeError(f"{name} takes floats, or int8 with an int32 bias, not {found}")
        if not is_float and weight.size > _DEEPEST_INT8 * given:
            raise ValueError(f"{name}: a sum of over {_DEEPEST_INT8} products could overflow int32")
        return Type((len(x), given, *self._size(x, weight)), x.dtype if is_float else np.int32)

    def _times(self, kernels: Array, pixels: Array) -> Array:
        """Multiplies an image by one tap's [groups, outputs, inputs]."""
        batch, channels, height, width = pixels.shape
        grouped = pixels.reshape(batch, self.groups, channels // self.groups, height * width)
        product: Array = kernels.astype(pixels.dtype) @ grouped
        return product.reshape(batch, self.groups * kernels.shape[1], height, width)

    def _grouped(self, weight: Array) -> Array:
        return weight.reshape(self.groups, len(weight) // self.groups, *weight.shape[1:])

    def work(self, node: Tensor, target: Target, tokens: range) -> Work:
        precision = Precision.FLOAT32 if node.dtype in FLOATS else Precision.INT8
        x, weight = (precision.nbytes(node.inputs[name].size) for name in ("x", "weight"))
        work = Workload(precision, self.counts(node)["MACs"], x, weight, 4 * node.size)
        return Work(cpu_us=target.profile.on_cpu(work))


def _summable(x: Array) -> Array:
    """Integers become float64, which holds their sums exactly."""
    return x if x.dtype.kind == "f" else x.astype(np.float64)


def _biased(sums: Any, bias: Array | None) -> Any:
    return sums if bias is None else sums + bias[:, None, None]


class Conv2d(_Convolution):
    name = "conv2d"
    examples: ClassVar[Any] = (
        (
            lambda x, w, b: conv2d(x, w, b, stride=(2, 1), padding=(1, 0, 2, 1), groups=2),
            *("float32[2, 6, 9, 7]", "float32[34, 3, 3, 2]", "float32[34]"),
        ),
        (
            lambda x, w: conv2d(x, w, padding=2, dilation=2, groups=37),
            *("float16[1, 37, 6, 5]", "float16[37, 1, 3, 3]"),
        ),
        (lambda x, w: conv2d(x, w, padding=1), "int8[1, 32, 5, 6]", "int8[40, 32, 3, 3]"),
    )

    @property
    def clamp(self) -> tuple[float, float]:
        return -math.inf, math.inf

    def _channels(self, weight: Tensor) -> Pair:
        return weight.shape[1] * self.groups, weight.shape[0]

    def _size(self, x: Tensor, weight: Tensor) -> Pair:
        return checks.slid(self.name, self.window(weight), x)

    def reference(self, x: Array, weight: Array, bias: Array | None = None) -> Any:
        kernels, taps = self._grouped(weight), self.window(weight).taps(_summable(x), 0)
        return _biased(sum(self._times(kernels[..., i, j], read) for (i, j), read in taps), bias)

    def lower(self, builder: Builder, node: Tensor) -> list[View]:
        window = self.window(node.inputs["weight"])
        return windows.convolve(builder, node, window, self.groups, self.clamp)

    def counts(self, node: Tensor) -> dict[str, int]:
        macs = node.size * math.prod(node.inputs["weight"].shape[1:])
        return {"matrices": self.groups, "MACs": macs}


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Pair = 1,
    padding: int | Pair | Pads = 0,
    dilation: int | Pair = 1,
    groups: int = 1,
) -> Any:
    """As `torch.nn.functional.conv2d`. `padding` may also be (top, left, bottom, right)."""
    op = Conv2d(pair(stride), sides(padding), pair(dilation), groups)
    return make_node(op, x, weight, *([] if bias is None else [bias]))


@dataclass(frozen=True, eq=False)
class FusedConv2d(Conv2d):
    """On the CPU, the sums get an addend and are then clamped. Only the compiler makes this op.

    `fused` names its operands after the weight. A limit of None is no limit.
    """

    fused: tuple[str, ...] = ()
    limits: tuple[float | None, float | None] | None = None

    @property
    def clamp(self) -> tuple[float, float]:
        low, high = self.limits or (None, None)
        return -math.inf if low is None else low, math.inf if high is None else high

    def title(self, node: Tensor) -> str:
        x, weight = (list(node.inputs[name].shape) for name in ("x", "weight"))
        names = [self.name, *["add"] * ("addend" in self.fused), *["clip"] * bool(self.limits)]
        return f"{' + '.join(names)} {x} {weight} -> {node.dtype}"

    def reference(self, x: Array, weight: Array, *others: Array) -> Any:  # type: ignore[override]
        given = dict(zip(self.fused, others, strict=True))
        sums = super().reference(x, weight, given.get("bias")) + given.get("addend", 0)
        return np.clip(sums, *self.clamp)


class ConvTranspose2d(_Convolution):
    """The pads are cut off the result. A negative one adds pixels that hold only the bias."""

    name = "conv_transpose2d"
    examples = (
        (
            lambda x, w, b: conv_transpose2d(x, w, b, (2, 3), 1, (1, 2), groups=2, dilation=(2, 1)),
            *("float32[2, 6, 5, 4]", "float32[6, 17, 3, 2]", "float32[34]"),
        ),
        (
            lambda x, w: conv_transpose2d(x, w, stride=2, groups=9),
            *("float16[1, 9, 4, 5]", "float16[9, 1, 4, 1]"),
        ),
        (lambda x, w: conv_transpose2d(x, w, stride=2), "int8[1, 32, 3, 4]", "int8[32, 5, 2, 2]"),
    )

    def _channels(self, weight: Tensor) -> Pair:
        return weight.shape[0], weight.shape[1] * self.groups

    def _size(self, x: Tensor | Array, weight: Tensor | Array) -> Pair:
        window = checks.window(self.name, self.window(weight), -(2**24))
        height, width = (
            (size - 1) * self.stride[axis] + window.extent(axis) - sum(self.pads[axis::2])
            for axis, size in enumerate(x.shape[2:])
        )
        if min(height, width) < 1:
            raise ValueError(f"{self.name}: the padding {self.pads} leaves nothing of the result")
        return height, width

    def reference(self, x: Array, weight: Array, bias: Array | None = None) -> Any:
        x, size, kernels = _summable(x), self._size(x, weight), self._grouped(weight).swapaxes(1, 2)
        sums = np.zeros((len(x), self.groups * weight.shape[1], *size), x.dtype)
        for tap in np.ndindex(weight.shape[2:]):
            rows, columns = (
                np.arange(x.shape[2 + i]) * self.stride[i]
                + tap[i] * self.dilation[i]
                - self.pads[i]
                for i in (0, 1)
            )
            down, across = np.ix_(
                (rows >= 0) & (rows < size[0]), (columns >= 0) & (columns < size[1])
            )
            terms = self._times(kernels[..., tap[0], tap[1]], x)
            sums[:, :, rows[down], columns[across]] += terms[:, :, down, across]
        return _biased(sums, bias)

    def lower(self, builder: Builder, node: Tensor) -> list[View]:
        window = self.window(node.inputs["weight"])
        return windows.convolve_transposed(builder, node, window, self.groups)

    def counts(self, node: Tensor) -> dict[str, int]:
        macs = node.inputs["x"].size * math.prod(node.inputs["weight"].shape[1:])
        phases = math.prod(map(min, self.stride, node.shape[2:]))
        return {"matrices": self.groups * phases, "MACs": macs}


def conv_transpose2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Pair = 1,
    padding: int | Pair | Pads = 0,
    output_padding: int | Pair = 0,
    groups: int = 1,
    dilation: int | Pair = 1,
) -> Any:
    """As `torch.nn.functional.conv_transpose2d`. `padding` may be (top, left, bottom, right)."""
    name = ConvTranspose2d.name
    top, left, bottom, right = checks.integers(name, "padding", sides(padding), 4, 0)
    taller, wider = checks.integers(name, "output_padding", pair(output_padding), 2, 0)
    pads = top, left, bottom - taller, right - wider
    op = ConvTranspose2d(pair(stride), pads, pair(dilation), groups)
    return make_node(op, x, weight, *([] if bias is None else [bias]))
