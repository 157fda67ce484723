"""Recognises what exporters spell out in several operators, and puts one op in its place.

Each function looks at the nodes behind a tensor that has just been traced, and gives its
replacement or None. The nodes that it bypasses drop out, unless something else reads them.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyadd, polymul

from pumice.graph.node import Tensor, constant_value, is_constant, make_node
from pumice.graph.op import Access
from pumice.graph.window import Pads
from pumice.host.types import FLOATS, Array, Shape
from pumice.onnx.fold import constant, folded, is_known, known, scalar
from pumice.opset.activations import Relu, Sigmoid, Tanh, gelu, gelu_tanh, silu
from pumice.opset.arithmetic import Add, Divide, Mul, Subtract
from pumice.opset.attention import Attention
from pumice.opset.convolution import Conv2d
from pumice.opset.curves import Clip, HardSigmoid, HardSwish
from pumice.opset.moves import Concat
from pumice.opset.norms import LayerNorm, Softmax, layer_norm
from pumice.opset.operands import sides
from pumice.opset.product import Matmul
from pumice.opset.quantized import Dequantize, Recode
from pumice.opset.reductions import RowSum
from pumice.opset.scalars import Apply
from pumice.opset.views import Broadcast, broadcast

IsShared = Callable[[Tensor], bool]
"""Whether the model reads a tensor more than once."""

_WIDEST_HEAD = 256
_HIDDEN = -6e4  # a mask hides a score by adding the lowest number, which fp16's is near to
_GELU_CUBIC = 0, math.sqrt(2 / math.pi), 0, 0.044715 * math.sqrt(2 / math.pi)
_DEEPEST_CURVE = 8  # nodes from a code to the next


def _is(x: Tensor, kind: type, **settings: Any) -> bool:
    return isinstance(x.op, kind) and all(_near(x.op.settings[k], v) for k, v in settings.items())


def _near(found: Any, wanted: Any) -> bool:
    """Files hold such numbers as 1/6 and the root of 2 to a float's digits, or a few less."""
    if isinstance(found, float) and not isinstance(wanted, str):
        return math.isclose(found, wanted, rel_tol=5e-6)
    return bool(found == wanted)


def _factors(x: Tensor, depth: int = 3) -> tuple[float, list[Tensor]]:
    """x as a number times a product of tensors."""
    if (value := scalar(x)) is not None:
        return value, []
    if depth and _is(x, Mul):
        (first, some), (second, more) = (_factors(each, depth - 1) for each in x.inputs.values())
        return first * second, some + more
    if depth and _is(x, Divide) and (divisor := scalar(x.inputs["b"])):
        gain, tensors = _factors(x.inputs["a"], depth - 1)
        return gain / divisor, tensors
    return 1.0, [x]


def _scaled(x: Tensor) -> tuple[float, Tensor]:
    """x as a number times one tensor of the same shape."""
    gain, tensors = _factors(x, 1)
    return (gain, tensors[0]) if [each.shape for each in tensors] == [x.shape] else (1.0, x)


def _with_constant(x: Tensor, kind: type) -> tuple[Tensor, Tensor] | None:
    """The operands of such a node, if one is known. That one comes second."""
    if not _is(x, kind) or not any(map(is_known, x.inputs.values())):
        return None
    other, value = sorted(x.inputs.values(), key=is_known)
    return (other, value) if other.shape == x.shape else None


def _shifted(x: Tensor, by: float) -> Tensor | None:
    """What x is that much more than."""
    found = _with_constant(x, Add)
    return found[0] if found and _near(scalar(found[1]), by) else None


def _polynomial(y: Tensor, x: Tensor, depth: int = 6) -> Array | None:
    """Its coefficients from the constant up, if y is sums and products of x and numbers."""
    if y is x or (value := scalar(y)) is not None:
        return np.array([0.0, 1.0] if y is x else [value])
    if not depth or not (_is(y, Add) or _is(y, Mul)):
        return None
    a, b = (_polynomial(each, x, depth - 1) for each in y.inputs.values())
    return None if a is None or b is None else (polyadd if _is(y, Add) else polymul)(a, b)


def _gate(gain: float, x: Tensor, gate: Tensor) -> Any:
    """The activation that is gain * x * gate."""
    inner = gate.inputs.get("x", gate)
    if _is(gate, Sigmoid) and inner is x and gain == 1:
        return silu(x)
    is_hard = _is(gate, HardSigmoid, slope=1 / 6, offset=0.5) and inner is x and gain == 1
    if is_hard or (
        _is(gate, Clip, low=0, high=6) and _shifted(inner, 3) is x and _near(gain, 1 / 6)
    ):
        return make_node(HardSwish(), x)
    if (curve := _shifted(gate, 1)) is None or gain != 0.5:
        return None
    if _is(curve, Apply, function="erf"):
        slope, inner = _scaled(curve.inputs["x"])
        return gelu(x) if inner is x and _near(slope, 0.5**0.5) else None
    cubic = _polynomial(curve.inputs["x"], x) if _is(curve, Tanh) else None
    is_gelu = cubic is not None and len(cubic) == 4 and all(map(_near, cubic, _GELU_CUBIC))
    return gelu_tanh(x) if is_gelu else None


def _gated(y: Tensor, is_shared: IsShared) -> Any:
    for depth in (1, 2) if _is(y, Mul) or _is(y, Divide) else ():
        gain, tensors = _factors(y, depth)
        for pair in (tensors, tensors[::-1]) if len(tensors) == 2 else ():
            if (found := _gate(gain, *pair)) is not None:
                return found
    return None


def _row_mean(x: Tensor) -> Tensor | None:
    """The tensor whose rows' means x is, with the axis kept."""
    inner = x.inputs["x"] if x.op.keeps_order else x
    is_mean = _is(inner, RowSum, averages=True) and x.shape == (*inner.shape, 1)
    return inner.inputs["x"] if is_mean else None


def _layer_norm(y: Tensor, is_shared: IsShared) -> Any:
    if not _is(y, Divide):
        return None
    centred, spread = y.inputs.values()
    if not _is(centred, Subtract) or not _is(spread, Apply, function="sqrt"):
        return None
    x, mean = centred.inputs.values()
    variance, eps = _with_constant(spread.inputs["x"], Add) or (x, None)
    squares, small = _row_mean(variance), scalar(eps)
    if _row_mean(mean) is not x or squares is None or small is None or not 0 <= small < 1:
        return None
    is_square = _is(squares, Mul) and all(each is centred for each in squares.inputs.values())
    ones, zeros = (constant(np.full(x.shape[-1], n, np.float32)) for n in (1, 0))
    return layer_norm(x, ones, zeros, small) if is_square else None


def affine(x: Tensor, gain: Tensor, offset: Tensor, is_shared: IsShared) -> Tensor | None:
    """x * gain + offset, by new weights for the convolution or the norm that makes x."""
    axis = 1 if _is(x, Conv2d) else x.ndim - 1
    if not (_is(x, Conv2d) or _is(x, LayerNorm)) or is_shared(x) or x.dtype.kind != "f":
        return None
    source, *parameters = x.inputs.values()
    if not all(map(is_known, (gain, offset, *parameters))):
        return None
    shape = tuple(size if i == axis else 1 for i, size in enumerate(x.shape))
    if np.broadcast_shapes(gain.shape, offset.shape, shape) != shape:
        return None
    gains, offsets = (np.broadcast_to(known(v).astype("f4"), shape).ravel() for v in (gain, offset))
    weight, bias = known(parameters[0]), known(parameters[1]) if parameters[1:] else 0
    scaled = parameters[0] if (gains == 1).all() else constant((weight.T * gains).T)
    return make_node(x.op, source, scaled, constant(bias * gains + offsets))


def _folded_in(y: Tensor, is_shared: IsShared) -> Tensor | None:
    if found := _with_constant(y, Mul):
        return affine(*found, constant(0.0), is_shared)
    if found := _with_constant(y, Add):
        return affine(found[0], constant(1.0), found[1], is_shared)
    return None


def _scaled_early(y: Tensor, is_shared: IsShared) -> Tensor | None:
    """Scales attention's queries in place of its scores, where that is a shorter pass."""
    gain, scores = _scaled(y) if y.dtype in FLOATS else (1, y)
    if not 0 < gain < 1 or not _is(scores, Matmul) or scores.ndim < 3 or is_shared(scores):
        return None
    q, k = scores.inputs.values()
    is_shorter = q.dtype == np.float32 and q.size < scores.size
    return make_node(scores.op, q * gain, k) if is_shorter and k.ndim > 2 else None


def _is_causal(mask: Array, queries: int, keys: int) -> bool:
    seen = np.tri(queries, keys, keys - queries, bool)
    return queries <= keys and bool(np.where(seen, mask == 0, mask <= _HIDDEN).all())


def _masked(x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Attention's scores, and any mask that is added to them."""
    operands = list(x.inputs.values()) if _is(x, Add) else []
    for scores, mask in (operands, operands[::-1]) if operands else ():
        if _is(_scaled(scores)[1], Matmul) and scores.shape == x.shape:
            return scores, mask
    return x, None


def _as_bias(mask: Tensor, shape: Shape) -> Tensor:
    """[queries, heads, keys], where every matrix of the batch is a head. Sizes of 1 stay so."""
    *batch, queries, _ = (1,) * (len(shape) - mask.ndim) + mask.shape
    batch = batch if math.prod(batch) == 1 else list(shape[:-2])
    spread = broadcast(mask, (*batch, queries, shape[-1]))
    return spread.reshape(-1, queries, shape[-1]).swapaxes(0, 1)


def _attention(y: Tensor, is_shared: IsShared) -> Any:
    """A mask that is known to hide nothing, or just the later tokens, isn't read at run time."""
    if not _is(y, Matmul) or y.ndim < 3 or not _is(odds := y.inputs["a"], Softmax):
        return None
    scores, mask = _masked(odds.inputs["x"])
    gain, scores = _scaled(scores)
    if not _is(scores, Matmul) or is_shared(odds) or not y.size or not scores.size:
        return None
    causal, bias = False, [] if mask is None else [_as_bias(mask, scores.shape)]
    if mask is not None and is_known(mask):
        causal = bool(known(mask).any()) and _is_causal(known(mask), *scores.shape[-2:])
        bias = [] if causal or not known(mask).any() else bias
    (q_gain, q), (k_gain, k), v = *map(_scaled, scores.inputs.values()), y.inputs["b"]
    k, scale = k.swapaxes(-1, -2), gain * q_gain * k_gain
    if q.shape != y.shape or k.shape != v.shape or k.shape[:-2] != q.shape[:-2]:
        return None
    if q.shape[-1] > _WIDEST_HEAD or not math.isfinite(scale):
        return None
    q, k, v = (x.reshape(-1, *x.shape[-2:]).swapaxes(0, 1) for x in (q, k, v))
    mixed = make_node(Attention(causal, scale, None, 1, None), q, k, v, *bias)
    return mixed.swapaxes(0, 1).reshape(y.shape)


def recognised(y: Tensor, is_shared: IsShared) -> Tensor:
    for idiom in (_gated, _layer_norm, _folded_in, _scaled_early, _attention):
        found: Tensor | None = idiom(y, is_shared)
        if found is not None and (found.shape, found.dtype) == (y.shape, y.dtype):
            return found
    return y


def _on_all_codes(x: Tensor, sources: set[Tensor], depth: int = _DEEPEST_CURVE) -> Tensor | None:
    """x for each of the 256 codes, if it is made of codes and numbers. `sources` gets the codes."""
    if is_known(x):
        return constant(known(x).reshape(())) if x.size == 1 else None
    if x.dtype == np.int8 and not _is(x, Recode) and depth < _DEEPEST_CURVE:
        sources.add(x)
        return constant(np.arange(-128, 128), np.int8)
    is_uniform = x.op.access is Access.ELEMENTS and len(x.op.settings.get("scales", [1])) == 1
    if not (is_uniform and depth):
        return None
    operands = [_on_all_codes(each, sources, depth - 1) for each in x.inputs.values()]
    return None if any(each is None for each in operands) else make_node(x.op, *operands)


def tabulated(codes: Tensor) -> Tensor:
    """An activation between int8 codes, such as a quantised SiLU, as one table of 256 codes.

    A clamp stays as it is, since a convolution's task can do that without a table.
    """
    values, sources = codes.inputs["x"], set[Tensor]()
    inner = values.inputs["x"] if _is(values, Clip) or _is(values, Relu) else values
    table = None if _is(inner, Dequantize) else _on_all_codes(codes, sources)
    if table is None or [x.shape for x in sources] != [codes.shape]:
        return codes
    return make_node(Recode(tuple(known(folded(table)).tolist())), *sources)


def _is_zeros(x: Tensor) -> bool:
    return not x.size or (
        _is(x, Broadcast) and is_constant(x) and not constant_value(x.inputs["x"]).any()
    )


def unpadded(image: Tensor) -> tuple[Tensor, Pads]:
    """An image without the zeros that Pad has put around it, and how many those are."""
    pads = [0, 0, 0, 0]
    while _is(image, Concat) and len(image.inputs) == 3 and (axis := image.op.settings["axis"]) > 1:
        before, inner, after = image.inputs.values()
        if not (_is_zeros(before) and _is_zeros(after) and inner.size):
            break
        pads[axis - 2] += before.shape[axis]
        pads[axis] += after.shape[axis]
        image = inner
    return image, sides(pads)
