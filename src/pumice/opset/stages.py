"""The patterns that gather a network's nodes into stages for the NPU's convolution planner.

A convolution or a pooling begins a stage, and takes in the activation, the residual and the
rounding to int8 that follow it. Other ops become stages only if a network holds their operand.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from pumice.compiler.conv.layers import (
    LINE,
    Codes,
    Curve,
    Image,
    Join,
    Kernels,
    Layer,
    MaxPool,
    Part,
    Repeat,
    Stage,
)
from pumice.compiler.conv.network import BEGINNINGS, Finder
from pumice.compiler.conv.route import as_addition, as_convolution, pool_objection, route, sweeps
from pumice.compiler.conv.tiling import BLOCK
from pumice.compiler.place import by_cost
from pumice.graph.arrays import basic_index
from pumice.graph.node import Tensor, constant_value, is_constant
from pumice.graph.op import Refusal
from pumice.host.types import FLOATS, Array
from pumice.opset.activations import Relu, Sigmoid, Silu
from pumice.opset.arithmetic import Add, Mul
from pumice.opset.convolution import Conv2d, ConvTranspose2d
from pumice.opset.curves import Ramped
from pumice.opset.logic import Compare, Where
from pumice.opset.moves import Concat
from pumice.opset.pooling import AvgPool2d, MaxPool2d
from pumice.opset.quantized import Dequantize, Quantize, Recode
from pumice.opset.resizing import Upsample
from pumice.opset.views import Index

_UNASKED = "the NPU would round it to fp16, which auto never does unasked"
_LARGEST_POOL = 256  # taps, as the kernel `cube_pool` has room for
_CURVES: dict[type, Curve] = {
    Relu: Curve(low=0),
    Sigmoid: Curve(logistic=True),
    Silu: Curve(gates=True, logistic=True),
}


def image_of(x: Tensor) -> Image:
    """The codes behind x, if it has been dequantised."""
    if isinstance(x.op, Dequantize) and len(x.op.scales) == 1:
        return Image(x.inputs["x"], Codes(x.op.scales[0], x.op.zero_point))
    return Image(x)


def codes_of(node: Tensor | None) -> Codes | None:
    is_rounding = node is not None and isinstance(node.op, Quantize)
    return Codes(**node.op.settings) if node is not None and is_rounding else None


def _curve(node: Tensor | None) -> Curve | None:
    if node is None or node.dtype not in FLOATS:
        return None
    return node.op.ramp if isinstance(node.op, Ramped) else _CURVES.get(type(node.op))


def values_of(x: Tensor) -> Array | Tensor:
    """Its values, if they are constant."""
    is_coded = isinstance(x.op, Dequantize) and is_constant(x.inputs["x"])
    return constant_value(x) if is_coded or is_constant(x) else x


def _other(node: Tensor | None, x: Tensor, finder: Finder) -> Image | None:
    """What a node adds to x, or multiplies it by, if that is an image like x."""
    if node is None or type(node.op) not in (Add, Mul) or node.dtype not in FLOATS:
        return None
    a, b = node.inputs.values()
    other = image_of(b if a is x else a)
    fits = a.shape == b.shape and a.dtype == b.dtype
    return other if fits and (other.codes or finder.target.may_round) else None


def _grown(layer: Layer, node: Tensor, **changes: Any) -> Layer:
    return replace(layer, members=(*layer.members, node), **changes)


def _by_channel(node: Tensor | None, kind: type, x: Tensor) -> Array | None:
    """If a node of that kind joins x with a constant for each channel, those constants."""
    if node is None or type(node.op) is not kind or (node.shape, node.dtype) != (x.shape, x.dtype):
        return None
    a, b = node.inputs.values()
    if x.dtype not in FLOATS or not is_constant(other := b if a is x else a):
        return None
    if np.broadcast_shapes(other.shape, shape := (1, x.shape[1], 1, 1)) != shape:
        return None
    return np.broadcast_to(constant_value(other).astype(np.float32), shape).ravel()


def _with_slopes(layer: Layer, finder: Finder) -> Layer:
    """PReLU, which is where(x < 0, x * slopes, x)."""
    if len(users := finder.users(x := layer.result)) != 3 or not layer.kernels:
        return layer
    less, product, choice = users
    is_sign = isinstance(less.op, Compare) and less.op.relation == "<" and less.inputs["a"] is x
    if not (is_sign and is_constant(zero := less.inputs["b"]) and less.shape == x.shape):
        return layer
    is_choice = isinstance(choice.op, Where) and [*choice.inputs.values()] == [less, product, x]
    is_whole = is_choice and finder.user(less) is finder.user(product) is choice
    slopes = _by_channel(product, Mul, x)
    if not is_whole or slopes is None or constant_value(zero).any():
        return layer
    return replace(layer, members=(*layer.members, *users), slopes=slopes)


def _with_residual(layer: Layer, finder: Finder) -> Layer:
    """Also through a rounding to int8, if the NPU may do it all in one task."""
    through, user = layer, finder.user(layer.result)
    if user is not None and (middle := codes_of(user)) and finder.target.allows("conv.int8.fused"):
        back = finder.user(user)
        if back is not None and image_of(back).codes == middle and layer.x.codes and layer.kernels:
            through = _grown(_grown(layer, user), back, middle=middle)
            user = finder.user(back)
    other = _other(user, through.result, finder)
    if user is None or not other or (layer.kernels and isinstance(user.op, Mul)):
        return layer
    return _grown(through, user, residual=other, multiplies=isinstance(user.op, Mul))


def _completed(layer: Layer, finder: Finder, *, may_add: bool = True) -> Layer:
    """Takes in what follows a layer, for as long as nothing else reads it."""
    if layer.result.dtype not in FLOATS:
        return layer
    if not layer.residual and layer.curve == LINE:
        user = finder.user(layer.result)
        if user is not None and (curve := _curve(user)):
            layer = _grown(layer, user, curve=curve)
        elif not layer.x.codes:
            layer = _with_slopes(layer, finder)
    is_depthwise = layer.kernels and layer.kernels.values.shape[1] == 1 < layer.kernels.groups
    if may_add and not (layer.residual or is_depthwise):
        layer = _with_residual(layer, finder)
    user = finder.user(layer.result)
    if user is not None and layer.residual and (curve := _curve(user)) and curve.only_clamps:
        layer = _grown(layer, user, limits=curve)
        user = finder.user(user)
    return (
        _grown(layer, user, codes=codes)
        if user is not None and (codes := codes_of(user))
        else layer
    )


def _with_table(layer: Layer, finder: Finder) -> Layer:
    """If the NPU may look its codes up in the same task."""
    user, is_cube = finder.user(layer.result), finder.holds(layer.x.tensor)
    if user is not None and isinstance(user.op, Recode) and layer.x.codes and not layer.residual:
        with suppress(Refusal):
            route(grown := _grown(layer, user, table=user.op.codes), finder.target, is_cube=is_cube)
            return grown
    return layer


def _accepted(begun: Layer, finder: Finder) -> Layer:
    """Raises `Refusal` if the NPU can't run it. Constant weights say that it is for the NPU."""
    target, is_cube = finder.target, finder.holds(begun.x.tensor)
    if not (begun.x.codes or target.may_round):
        raise Refusal(_UNASKED)
    try:
        way = route(layer := _completed(begun, finder), target, is_cube=is_cube)
    except Refusal:
        way = route(layer := _completed(begun, finder, may_add=False), target, is_cube=is_cube)
    kernels, node = layer.kernels, layer.members[0]
    assert kernels
    is_given = isinstance(kernels.values, Tensor)
    if not finder.is_asked and (is_given or (way.fold and kernels.groups > 1)):
        packing = is_given * 8 * kernels.values.size / target.profile.host_rate
        cpu_us = node.op.work(node, target, range(0)).cpu_us
        if not (placement := by_cost(way.microseconds + packing, cpu_us)).on_npu:
            raise Refusal(placement.reason)
    return _with_table(layer, finder)


def _convolution(node: Tensor, finder: Finder) -> Stage | None:
    if isinstance(node.op, ConvTranspose2d):  # which `expansions.py` has left as it was
        raise Refusal(_UNASKED)
    if not isinstance(op := node.op, Conv2d):
        return None
    x, weight = node.inputs["x"], node.inputs["weight"]
    if not x.size:
        return None
    bias = values_of(node.inputs["bias"]) if "bias" in node.inputs else None
    kernels = Kernels(
        weight, op.window(weight), op.groups, bias=bias, macs=weight.size // len(weight)
    )
    image = image_of(x)
    if image.codes and isinstance(weight.op, Dequantize) and is_constant(weight.inputs["x"]):
        coded = kernels._replace(values=constant_value(weight.inputs["x"]), **weight.op.settings)
        try:
            return _accepted(Layer((node,), image, coded), finder)
        except Refusal:
            if not finder.target.may_round:
                raise
    image = Image(x, Codes() if x.dtype == np.int8 else None)
    return _accepted(Layer((node,), image, kernels._replace(values=values_of(weight))), finder)


def _average(node: Tensor, finder: Finder) -> Stage | None:
    """As a depthwise convolution, since the pooling unit can't requantise or run under rocket."""
    if not isinstance(op := node.op, AvgPool2d):
        return None
    image, shape = image_of(node.inputs["x"]), (node.shape[1], 1, *op.kernel)
    if not finder.is_asked and (not finder.holds(image.tensor) or node.dtype == np.int8):
        raise Refusal("its image isn't on the NPU, or its ties would round otherwise there")
    divisors = op.divisors(image.tensor.shape[2:])
    if np.ptp(divisors):
        raise Refusal("its windows at the border have fewer pixels than the others")
    share, codes = 1 / float(divisors[0, 0]), Codes() if node.dtype == np.int8 else None
    kernels = Kernels(np.full(shape, share, np.float32), op.window, shape[0])
    if image.codes or codes:
        image = image._replace(codes=image.codes or codes)
        kernels = kernels._replace(values=np.ones(shape, np.int8), scales=(share,))
    return _accepted(Layer((node,), image, kernels, codes=codes), finder)


def _moved(node: Tensor, finder: Finder) -> tuple[tuple[Tensor, ...], Image] | None:
    """The members and the operand of an op that only picks values, and so can pick codes."""
    x, user = node.inputs["x"], finder.user(node)
    if user is not None and (image := image_of(x)).codes and codes_of(user) == image.codes:
        return (node, user), image
    can_hold = x.dtype == np.int8 or (x.dtype in FLOATS and finder.target.may_round)
    return ((node,), Image(x)) if can_hold else None


def _max_pool(node: Tensor, finder: Finder) -> Stage | None:
    if not isinstance(op := node.op, MaxPool2d):
        return None
    if not (moved := _moved(node, finder)):
        raise Refusal(_UNASKED)
    pool = MaxPool(*moved, op.window)
    pair = sweeps(op.window, pool.x.tensor.shape[2:])
    is_dense = all(s.dilation == 1 and max(s.pad, s.overhang) < s.taps for s in pair)
    objection = pool_objection(pool, finder.target)
    if not is_dense or math.prod(op.kernel) > _LARGEST_POOL:
        raise Refusal("its window is outside the pooling unit's limits")
    if (finder.is_asked and objection) or not (finder.is_asked or finder.holds(pool.x.tensor)):
        raise Refusal(objection or "its image isn't on the NPU")
    return pool


def _upsample(node: Tensor, finder: Finder) -> Stage | None:
    """Even if the CPU does it, it does so on cubes, and the network goes on."""
    if not isinstance(node.op, Upsample) or not (moved := _moved(node, finder)):
        return None
    if finder.is_asked and (objection := finder.target.objection("conv.repeat")):
        raise Refusal(objection)
    return Repeat(*moved) if finder.holds(moved[1].tensor) else None


def _split(node: Tensor, finder: Finder) -> Stage | None:
    if not isinstance(node.op, Index) or not (moved := _moved(node, finder)):
        return None
    x = moved[1].tensor
    if not finder.holds(x) or (len(node), *node.shape[2:]) != (len(x), *x.shape[2:]):
        return None
    numbers = np.arange(x.shape[1], dtype=np.int32).reshape(1, -1, 1, 1)
    key = basic_index(node.op.key)
    if not all(part is ... or (isinstance(part, slice) and part.step in (None, 1)) for part in key):
        return None
    first = int(np.broadcast_to(numbers, x.shape)[key][0, 0, 0, 0])
    return None if first % BLOCK else Part(*moved, first)


def _concat(node: Tensor, finder: Finder) -> Stage | None:
    if not isinstance(node.op, Concat) or node.op.axis % 4 != 1:
        return None
    members, user = (node,), finder.user(node)
    images, codes = tuple(map(image_of, node.inputs.values())), codes_of(user)
    if any(x.tensor.shape[1] % BLOCK for x in images[:-1]) or not all(
        x.tensor.size for x in images
    ):
        return None
    if not any(finder.holds(x.tensor) for x in images) or node.dtype not in (np.int8, *FLOATS):
        return None
    if user is not None and codes and all(x.codes for x in images):
        return Join((*members, user), images, codes)
    if node.dtype == np.int8:
        return Join(members, tuple(Image(x.tensor, Codes()) for x in images), Codes())
    return Join(members, images, None) if finder.target.may_round else None


def _elements(node: Tensor, finder: Finder) -> Stage | None:
    """An activation, a sum, a product or a new rounding of images that a network holds."""
    x = next(iter(node.inputs.values()), None)
    if x is None or x.shape != node.shape:
        return None
    image, other, curve = image_of(x), _other(node, x, finder), _curve(node)
    is_held = finder.holds(image.tensor) or (other and finder.holds(other.tensor))
    if not (other or curve or codes_of(node)) or not is_held:
        return None
    if not (image.codes or finder.target.may_round):
        return None
    layer = Layer((node,), image, None, curve or LINE, None, other, isinstance(node.op, Mul))
    layer = replace(layer, codes=codes_of(node)) if codes_of(node) else _completed(layer, finder)
    return _if_allowed(layer, finder)


def _affine(node: Tensor, finder: Finder) -> Stage | None:
    """A batch normalisation that follows no convolution. The CPU does it, on cubes."""
    x = next((each for each in node.inputs.values() if finder.holds(each)), None)
    if x is None or finder.is_asked or not finder.target.may_round:
        return None
    user = finder.user(node)
    gains, bias = _by_channel(node, Mul, x), _by_channel(user, Add, node)
    if user is None or gains is None or bias is None:
        return None
    return _completed(Layer((node, user), Image(x), affine=(gains, bias)), finder)


def _recode(node: Tensor, finder: Finder) -> Stage | None:
    if not isinstance(node.op, Recode) or not finder.holds(x := node.inputs["x"]):
        return None
    return _if_allowed(
        Layer((node,), Image(x, Codes()), codes=Codes(), table=node.op.codes), finder
    )


def _if_allowed(layer: Layer, finder: Finder) -> Layer | None:
    """A layer without kernels, unless the NPU was asked for and can't do it."""
    forms = (form(layer, finder.target) for form in (as_convolution, as_addition))
    return layer if not finder.is_asked or any(forms) else None


BEGINNINGS += [_convolution, _average, _max_pool, _upsample, _split, _concat, _elements]
BEGINNINGS += [_affine, _recode]
