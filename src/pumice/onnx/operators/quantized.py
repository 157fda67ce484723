"""Quantised operators. Each becomes the float operator between `Dequantize` and `Quantize` nodes.

The NPU's codes are int8. A uint8 code stands for the same value as the int8 code that is 128 lower,
with a zero point that is 128 lower too. The conversions cancel between two layers.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pumice.errors import ModelError
from pumice.graph.node import Tensor, make_node
from pumice.graph.op import Access
from pumice.onnx.elements import element_type
from pumice.onnx.fold import constant, folded, is_known, known, scalar
from pumice.onnx.idioms import tabulated
from pumice.onnx.operators import images, products
from pumice.onnx.operators.arithmetic import add, cast, like, maximum, minimum, multiply, subtract
from pumice.onnx.operators.shapes import moved
from pumice.onnx.operators.table import OPERATORS, Setting, operator
from pumice.opset.curves import clip
from pumice.opset.logic import where
from pumice.opset.moves import take
from pumice.opset.quantized import Dequantize, Quantize
from pumice.opset.scalars import Pairwise, Truncate, apply, pairwise

_CODES = (np.int8, np.uint8)


def _unsigned(codes: Tensor) -> Tensor:
    return cast(pairwise("xor", codes, like(codes, -128)), np.uint8)


def _signed(codes: Tensor) -> Tensor:
    if codes.dtype != np.uint8:
        return codes
    if codes.op.access is Access.VIEW:
        return make_node(codes.op, _signed(codes.inputs["x"]))
    inner = codes.inputs["x"] if isinstance(codes.op, Truncate) else codes
    is_flip = isinstance(inner.op, Pairwise) and inner.op.function == "xor"
    if (
        is_flip
        and inner.dtype == np.int8
        and inner.inputs["b"].shape == ()
        and scalar(inner.inputs["b"]) == -128
    ):
        return inner.inputs["a"]
    flipped = cast(pairwise("xor", codes, like(codes, 128)), np.int8)
    return folded(flipped) if is_known(codes) else flipped


def _one_zero_point(zero_point: Tensor | None, dtype: np.dtype[Any]) -> int | None:
    """As an int8 code, if it is known and the same for all channels."""
    if dtype not in _CODES or (zero_point is not None and not is_known(zero_point)):
        return None
    values = np.unique(0 if zero_point is None else known(zero_point))
    return int(values[0]) - 128 * (dtype == np.uint8) if len(values) == 1 else None


def _spread(values: Tensor | None, x: Tensor, axis: int, block_size: int) -> Any:
    """Scales or zero points, as float32 that broadcasts to x."""
    if values is None or values.size == 1:
        return constant(0, np.float32) if values is None else cast(values, np.float32).reshape(())
    if block_size:
        return take(cast(values, np.float32), np.arange(x.shape[axis]) // block_size, axis)
    return cast(values, np.float32).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = element_type(output_dtype or 2) if zero_point is None else zero_point.dtype
    if dtype.kind not in "iu":
        raise ModelError(f"pumice quantises to integers of 8 bits or more, not to {dtype}")
    x, step, zero = cast(x, np.float32), scalar(scale), _one_zero_point(zero_point, dtype)
    if step is not None and step > 0 and zero is not None:
        codes = tabulated(make_node(Quantize(step, zero), x))
        return _unsigned(codes) if dtype == np.uint8 else codes
    steps, zeros = (_spread(each, x, axis, block_size) for each in (scale, zero_point))
    limits = np.iinfo(dtype)
    return cast(clip(apply("round", x / steps) + zeros, limits.min, limits.max), dtype)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    zero = _one_zero_point(zero_point, x.dtype)
    if zero is not None and is_known(scale) and not block_size and (known(scale) > 0).all():
        op, codes = Dequantize(tuple(map(float, known(scale).ravel())), zero), _signed(x)
        if scale.size == 1:
            return cast(make_node(op, codes), dtype)
        codes = folded(moved(codes, axis, 0)) if is_known(x) else moved(codes, axis, 0)
        return cast(moved(make_node(op, codes), 0, axis), dtype)
    steps, zeros = (_spread(each, x, axis, block_size) for each in (scale, zero_point))
    values = cast((cast(x, np.float32) - zeros) * steps, dtype)
    is_fixed = all(each is None or is_known(each) for each in (x, scale, zero_point))
    return folded(values) if is_fixed else values


@operator("DynamicQuantizeLinear")
def quantize_by_range(x: Tensor) -> list[Tensor]:
    high, low = maximum(x.max(), like(x, 0)), minimum(-(-x).max(), like(x, 0))
    scale = where(high == low, like(x, 1), (high - low) / 255)
    zero_point = cast(apply("round", clip(-low / scale, 0, 255)), np.uint8)
    return [quantize(x, scale, zero_point), scale, zero_point]


@operator("MaxPool")
@functools.wraps(images.max_pool)
def max_pool(x: Tensor, **attributes: Any) -> Tensor:
    codes = _signed(x)
    if isinstance(op := codes.op, Quantize):  # as a QDQ file has it
        values = make_node(Dequantize((op.scale,), op.zero_point), codes)
        result = make_node(op, images.max_pool(values, **attributes))
    else:
        result = images.max_pool(codes, **attributes)
    return _unsigned(result) if x.dtype == np.uint8 else result


def _offset(zero_point: Tensor | None, codes: Tensor) -> Tensor:
    """The zero point of the signed codes, as int32."""
    return cast(_signed(like(codes, 0) if zero_point is None else zero_point), np.int32)


@operator("MatMulInteger")
def matmul_integer(
    a: Tensor,
    b: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    *,
    node: Setting,
) -> Tensor:
    """The sum of (a - p)(b - q) is that of ab, less q sum(a) and p (sum(b) - K q)."""
    p, q, (a, b) = _offset(a_zero, a), _offset(b_zero, b), map(_signed, (a, b))
    p = p[:, None] if p.ndim == 1 else p
    columns = cast(b.sum(-2, keepdims=True), np.int32)
    columns = subtract(
        folded(columns) if is_known(b) else columns, multiply(q, like(q, b.shape[-2]))
    )
    rows = cast(a.sum(-1, keepdims=True), np.int32)
    return subtract(a @ node.packed(b), add(multiply(q, rows), multiply(p, columns)))


@operator("ConvInteger")
def convolution_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    node: Setting,
    **how: Any,
) -> Tensor:
    """As `matmul_integer`. Convolving ones gives sums over just the taps that aren't padding."""
    p, q, (x, weight) = _offset(x_zero, x), _offset(w_zero, weight), map(_signed, (x, weight))
    q, ones = q.reshape(-1, *[1] * (x.ndim - 2)), like(x, np.ones(weight.shape))

    def by_weight_less_q(image: Tensor) -> Tensor:
        sums = images.convolution(image, ones, node=node, **how)
        return subtract(images.convolution(image, weight, node=node, **how), multiply(q, sums))

    flat = like(x, np.ones((1, *x.shape[1:])))
    return subtract(by_weight_less_q(x), multiply(p, by_weight_less_q(flat)))


def _real_bias(bias: Tensor | None, x_scale: Tensor, w_scale: Tensor) -> Tensor | None:
    if bias is None:
        return None
    real = cast(bias, np.float32) * (x_scale.reshape(()) * w_scale.reshape(-1))
    return folded(real) if all(map(is_known, (bias, x_scale, w_scale))) else real


@operator("QLinearConv")
def linear_convolution(*inputs: Any, node: Setting, **how: Any) -> Tensor:
    x, weight = dequantize(*inputs[:3]), dequantize(*inputs[3:6], axis=0)
    bias = _real_bias((*inputs, None)[8], inputs[1], inputs[4])
    return quantize(images.convolution(x, weight, bias, node=node, **how), *inputs[6:8])


@operator("QLinearMatMul")
def linear_matmul(*inputs: Tensor, node: Setting) -> Tensor:
    a, b = dequantize(*inputs[:3], axis=-2), dequantize(*inputs[3:6], axis=-1)
    return quantize(products.matmul(a, b, node=node), *inputs[6:])


@operator("com.microsoft.QGemm")
def linear_gemm(
    *inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0, node: Setting
) -> Any:
    a, b = dequantize(*inputs[:3]), dequantize(*inputs[3:6], axis=0 if transB else 1)
    bias = _real_bias((*inputs, None)[6], inputs[1], inputs[4])
    sums = products.gemm(
        a, b, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB, node=node
    )
    return quantize(sums, *inputs[7:]) if inputs[7:] else sums


def _between_codes(name: str, count: int) -> Callable[..., Tensor]:
    """Each of its `count` operands, and then its result, has a scale and a zero point."""

    def linear(*inputs: Tensor, channels_last: int = 0, **attributes: Any) -> Tensor:
        if channels_last:
            raise ModelError("pumice takes images with their channels first")
        operands = [dequantize(*inputs[3 * i : 3 * i + 3]) for i in range(count)]
        scale, zero_point = (*inputs, None)[3 * count : 3 * count + 2]
        assert scale is not None
        zero_point = like(inputs[0], 0) if zero_point is None else zero_point
        return quantize(OPERATORS[name](*operands, **attributes), scale, zero_point)

    return linear


for _name in ("Add", "Mul", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"):
    OPERATORS[f"com.microsoft.QLinear{_name}"] = _between_codes(
        _name, 1 + (_name in ("Add", "Mul"))
    )


@operator("com.microsoft.QLinearSoftmax")
def linear_softmax(*inputs: Tensor, axis: int = -1, opset: int, node: Setting) -> Tensor:
    return _between_codes("Softmax", 1)(*inputs, axis=axis, node=node._replace(opset=opset))


@operator("com.microsoft.QLinearConcat")
def linear_concat(scale: Tensor, zero_point: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    parts = [dequantize(*inputs[i : i + 3]) for i in range(0, len(inputs), 3)]
    return quantize(OPERATORS["Concat"](*parts, axis=axis), scale, zero_point)
