"""Chooses how a layer runs: its form of task, what the CPU does before and after, and its tiles.

The CPU may unfold each window into the channels of one pixel. That spares the NPU the 29 empty
channels of an RGB image, and turns a window that no source has run into a 1x1 convolution. The CPU
finishes a layer whose output stage the NPU lacks, or may not use: it gets the 32-bit sums.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from pumice.compiler.conv import tiling
from pumice.compiler.conv.layers import LINE, POINT, Curve, Kernels, Layer, MaxPool
from pumice.compiler.conv.scaling import Added, Scaled, added, scaled
from pumice.compiler.conv.tiling import BLOCK, Geometry, Piece, Tiling
from pumice.compiler.target import Target
from pumice.compiler.tasks.conv import Finishing
from pumice.graph.node import Tensor
from pumice.graph.op import Refusal
from pumice.graph.window import Window
from pumice.host.sizes import ceil_div, round_up
from pumice.host.types import Array, Precision
from pumice.isa.rules.window import has_run
from pumice.isa.windows import Sweep

FP16, INT8 = Precision.FLOAT16, Precision.INT8

FAINT_WEIGHT = 2.0**-10
"""The least that the largest of a layer's weights may be, if they are rounded to fp16."""

ADDITION_FAMILIES = ("elementwise.int8", "conv.int8.sums")

_LARGEST_CUBE, _MOST_TASKS = 1 << 29, 1 << 14
_IDENTITY = 64  # an int8 identity's weight, which leaves a residual six bits below a step

Sweeps = tuple[Sweep, Sweep]


class Route(NamedTuple):
    """`fold` is the part of the window that the CPU unfolds. Without `stage`, the CPU finishes."""

    geometry: Geometry
    fold: Sweeps | None
    pieces: tuple[Piece, ...]
    tiling: Tiling
    out: Precision
    stage: Scaled | Finishing | None
    families: tuple[str, ...]
    microseconds: float

    def arranged(self, weights: Array, fill: int) -> Array:
        """A layer's weights in the order that its tasks read them."""
        if self.fold:  # whose taps join the channels
            down, across = (sweep.taps for sweep in self.fold)
            spare = (0, 0), (0, 0), (0, -weights.shape[2] % down), (0, -weights.shape[3] % across)
            weights = np.pad(weights, spare, constant_values=fill)
            blocks = *weights.shape[:2], -1, down, weights.shape[3] // across, across
            weights = weights.reshape(blocks).transpose(0, 1, 3, 5, 2, 4)
        weights = weights.reshape(len(weights), -1, self.geometry.taps)
        return tiling.laid_out(self.geometry, self.pieces, weights, fill)


def sweeps(window: Window, size: tuple[int, ...]) -> Sweeps:
    outputs = window.output(size)
    down, across = (
        Sweep(
            size[axis],
            outputs[axis],
            window.kernel[axis],
            window.stride[axis] if outputs[axis] > 1 else 1,
            window.dilation[axis] if window.kernel[axis] > 1 else 1,
            window.pads[axis],
        )
        for axis in (0, 1)
    )
    return down, across


def _unfolded_size(way: tuple[Sweeps, Sweeps]) -> int:
    return math.prod(sweep.outputs * sweep.taps for sweep in way[1])


def _upright(down: Sweep, across: Sweep) -> Iterator[Sweeps]:
    """Sweeps over the same bytes. The buffer holds whole lines, so a long one may stand up."""
    if down.size == 1 < across.size and down.is_plain:
        yield across, down
        return
    yield down, across
    if down.is_plain and across.is_plain:
        pixels = down.size * across.size
        yield Sweep(pixels, pixels), Sweep(1, 1)


def _folds(sweep: Sweep) -> Iterator[Sweeps]:
    """Ways to split a sweep: what the NPU does, and what the CPU unfolds for it before.

    The CPU unfolds nothing, or all of the window, or blocks of taps that are one or two strides.
    """
    yield sweep, Sweep(sweep.size, sweep.size)
    yield Sweep(sweep.outputs, sweep.outputs), sweep
    for strides in (1, 2) if sweep.dilation == 1 else ():
        if 1 < (block := strides * sweep.stride) < sweep.taps:
            taps = ceil_div(sweep.taps, block)
            size = sweep.outputs + (taps - 1) * strides
            yield (
                Sweep(size, sweep.outputs, taps, 1, strides),
                sweep._replace(outputs=size, taps=block),
            )


def _geometries(layer: Layer, may_fold: bool) -> Iterator[tuple[Geometry, Sweeps | None]]:
    """Each form of task that fits, with what the CPU must unfold for it."""
    assert layer.kernels
    kernels, channels = layer.kernels, layer.x.tensor.shape[1]
    down, across = sweeps(kernels.window, layer.x.tensor.shape[2:])
    folds = list(product(_folds(down), _folds(across)))[1:]
    ways: list[tuple[Sweeps, Sweeps | None]] = [((down, across), None)]
    ways += sorted((((a, b), (c, d)) for (a, c), (b, d) in folds), key=_unfolded_size)
    is_depthwise = kernels.groups == channels == kernels.values.shape[0] and not layer.residual
    is_identity = kernels.window == POINT and not kernels.macs
    has_fitted = False
    for left, fold in ways:
        if not all(map(has_run, left)) or (has_fitted and not may_fold):
            continue
        depth = channels * (fold[0].taps * fold[1].taps if fold else 1)
        for depthwise in [True] * (is_depthwise and not fold and not is_identity) + [False]:
            sizes = depth, kernels.values.shape[0], kernels.groups, depthwise
            shapes = (Geometry(layer.x.precision, a, b, *sizes) for a, b in _upright(*left))
            whole = [(tiling.deepest(g), g) for g in shapes]
            most, geometry = max(whole, key=lambda pair: pair[0])
            if most:
                has_fitted = True
                yield geometry, fold


def _cap(curve: Curve) -> float | None:
    if not curve.only_clamps or (curve != LINE and curve.low != 0):
        raise Refusal("the NPU has no such activation")
    return None if curve == LINE else min(curve.high, math.inf)


def _finishing(layer: Layer) -> Finishing:
    assert layer.kernels
    bias, curve, residual = layer.kernels.bias, layer.curve, layer.residual
    is_coded = layer.codes or layer.middle or (residual and residual.codes)
    if is_coded or layer.multiplies or isinstance(bias, Tensor):
        raise Refusal("the NPU has no such output stage in fp16")
    slope = 1.0
    if curve == Curve(negative_slope=curve.negative_slope) and 2**-10 < curve.negative_slope < 1:
        slope, curve = curve.negative_slope, LINE
    return Finishing(bias is not None, slope, _cap(curve), bool(residual), _cap(layer.limits))


def _on_chip(layer: Layer, target: Target) -> tuple[Scaled | Finishing, list[str]]:
    """The NPU's own output stage, and the families that it adds."""
    stage: Scaled | Finishing
    if layer.slopes is not None:
        raise Refusal("the NPU has no slope for each channel")
    if layer.x.precision is INT8:
        stage = scaled(layer, round_up(layer.result.shape[1], 2 * BLOCK))
        families = [stage.family]
    else:
        stage = _finishing(layer)
        families = ["conv.float16.fused"] * (stage != Finishing())
    for objection in filter(None, map(target.objection, families)):
        raise Refusal(objection)
    return stage, families


def _require_fp16(weights: Array | Tensor) -> None:
    if isinstance(weights, np.ndarray):
        peak = max(abs(float(weights.max())), abs(float(weights.min())))
        if not peak < 65520 or (0 < peak < FAINT_WEIGHT and weights.dtype != np.float16):
            raise Refusal("its weights are outside fp16's range")


def _routes(layer: Layer, target: Target, stays: bool, may_fold: bool) -> Iterator[Route]:
    assert layer.kernels
    precision, images, profile = layer.x.precision, len(layer.x.tensor), target.profile
    cores = len(target.cores) if target.shares_memory else 1
    wide = Precision.FLOAT32 if precision.is_float else Precision.INT32
    stages: list[tuple[Scaled | Finishing | None, list[str]]] = []
    with suppress(Refusal):
        stages.append(_on_chip(layer, target))
    # The NPU subtracts a weight's zero point only on the way to int8.
    if not layer.kernels.zero_point and layer.table is None:
        stages.append((None, [] if precision.is_float else ["conv.int8.sums"]))
    for g, fold in _geometries(layer, may_fold):
        staged = (
            images * g.down.size * g.across.size * precision.nbytes(round_up(g.channels, BLOCK))
        )
        own = ["conv.float16" + ".depthwise" * g.depthwise] * precision.is_float
        for stage, families in stages:
            if not all(map(target.allows, own + families)) or staged > _LARGEST_CUBE:
                continue
            # A result that only the CPU reads is better left unrounded.
            if (g.depthwise and not precision.is_float and not stage) or (
                precision.is_float and stage and not stays and not g.depthwise
            ):
                continue
            out = precision if stage or g.depthwise else wide
            for share in (1,) if g.depthwise or stage else (1, 2, 4):
                pieces = tiling.pieces(g, round_up(tiling.deepest(g) // share, BLOCK) or BLOCK)
                parts = 1 + max(piece.part for piece in pieces)
                reads = bool(stage and layer.residual), layer.table is not None
                tiles = tiling.tiling(g, pieces, out, *reads, images, cores, profile)
                if not tiles or tiles.tasks > _MOST_TASKS or (stage and parts > 1):
                    continue
                finished = layer.result.size * (parts * out.nbytes(1) + precision.nbytes(1))
                host_bytes = staged * bool(fold or may_fold) + finished * (not stage)
                time = tiles.microseconds + host_bytes / profile.host_rate
                time += profile.submit_us * (not stage)
                yield Route(g, fold, pieces, tiles, out, stage, (*own, *families), time)


def route(layer: Layer, target: Target, *, stays: bool = True, is_cube: bool = False) -> Route:
    """The fastest by prediction. Raises `Refusal` if there is none.

    `stays` says that a later stage reads the result, and `is_cube` that an earlier one made x.
    """
    assert layer.kernels
    if layer.x.precision is FP16:
        _require_fp16(layer.kernels.values)
    may_fold = not is_cube and layer.x.tensor.shape[1] < BLOCK and layer.kernels.groups == 1
    found = list(_routes(layer, target, stays, may_fold))
    if not found:
        family = "conv.float16" if layer.x.precision is FP16 else "conv.int8.sums"
        raise Refusal(target.objection(family) or "no form of task fits its sizes and scales")
    # The NPU's own output stage spares the CPU, which other programs may want.
    return min(found, key=lambda each: (each.stage is None, each.microseconds))


def identity(channels: int) -> Kernels:
    """In int8."""
    return Kernels(
        np.full((channels, 1, 1, 1), _IDENTITY, np.int8), POINT, channels, (1 / _IDENTITY,)
    )


def as_convolution(layer: Layer, target: Target) -> Layer | None:
    """An int8 layer without kernels, as an identity that the NPU finishes, if it may."""
    if layer.x.precision is not INT8:
        return None
    layer = replace(layer, kernels=identity(layer.x.tensor.shape[1]))
    with suppress(Refusal):
        if route(layer, target, is_cube=True).stage:
            return layer
    return None


def as_addition(layer: Layer, target: Target) -> Added | None:
    """If a task of the output stage alone may do it. That has run only linked behind a product."""
    has_tasks = target.links and all(map(target.allows, ADDITION_FAMILIES))
    return added(layer) if has_tasks else None


def pool_objection(pool: MaxPool, target: Target) -> str:
    """Why the pooling unit can't take it, or nothing."""
    if target.driver != "rknpu":
        return "rocket never sees the pooling unit finish"
    pair = sweeps(pool.window, pool.x.tensor.shape[2:])
    fits = all(max(s.taps, s.stride) < 16 and max(s.pad, s.overhang) <= 7 for s in pair)
    if not fits or max(s.dilation for s in pair) > 1 or max(pool.x.tensor.shape[1:]) > 2048:
        return "its window or its image is outside the pooling unit's limits"
    return target.objection(f"pool.{pool.x.precision.name.lower()}")
