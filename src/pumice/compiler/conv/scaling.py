"""A quantised layer's real scales, as the integer arithmetic of the NPU's output stage.

BS adds each channel's bias, with the input's zero point folded in. If the channels' scales differ,
it also multiplies each by 16 bits. The converter's one gain then gives the result's codes.
"""

import math
from typing import NamedTuple

import numpy as np

from pumice.compiler.conv.layers import LINE, Codes, Curve, Kernels, Layer
from pumice.compiler.tasks import gains
from pumice.compiler.tasks.conv import Clamp, Residual, Scaling
from pumice.compiler.tasks.gains import Gain, Gains
from pumice.compiler.tasks.tables import steps_table
from pumice.graph.op import Refusal
from pumice.host.types import Array

_ROOM = 2**30  # half of int32's, so that a residual can join a sum
_TRIALS = 1 << 19  # multipliers that are tried in the search for a gain
_DEAD_MULTIPLIER = 1 << 14
_FINE = 256  # steps of the sums in one of the result or the residual, where those are added


class Scaled(NamedTuple):
    """`vectors` is what BS reads, in rows of 8 channels. A `dead` channel's weights are dropped."""

    family: str
    scaling: Scaling
    vectors: Array
    dead: Array


class Added(NamedTuple):
    """The sum of two images, in a task of its own."""

    gains: Gains
    zero_points: tuple[int, int]
    out_zero_point: int


class Sums(NamedTuple):
    """For each channel: the real value of a unit of its sum, and its real bias."""

    units: Array
    bias: Array
    offsets: Array  # what the input's zero point adds
    reach: Array  # the most that a sum can be
    spread: Array  # the most that it is likely to stray: four deviations, if inputs have 64

    @staticmethod
    def of(x: Codes, kernels: Kernels) -> "Sums":
        assert isinstance(kernels.values, np.ndarray)
        weights = kernels.values.reshape(len(kernels.values), -1).astype(np.int32)
        weights -= kernels.zero_point
        units = np.broadcast_to(x.scale * np.array(kernels.scales, np.float64), len(weights))
        bias = kernels.bias if isinstance(kernels.bias, np.ndarray) else np.zeros(len(weights))
        offsets = -x.zero_point * weights.sum(1, dtype=np.int64)
        reach = 128 * np.abs(weights).sum(1, dtype=np.int64)
        spread = 256 * np.sqrt(np.square(weights).sum(1, dtype=np.float64))
        return Sums(units, bias.astype(np.float64), offsets, reach, spread)


def _gain(scale: float) -> Gain:
    if not gains.SMALLEST <= scale <= gains.LARGEST:
        raise Refusal("its scales are too far apart for the NPU's gains")
    return Gain.of(scale)


def _steps(curve: Curve, codes: Codes) -> tuple[int, int]:
    """The least and the most that a clamp lets through, in steps from the zero point."""
    ends = np.rint(np.array([curve.low, curve.high]) / codes.scale) + codes.zero_point
    low, high = (np.clip(ends, -128, 127) - codes.zero_point).astype(int).tolist()
    return low, high


def _is_free(curve: Curve, codes: Codes) -> bool:
    """Whether saturating to int8 does all that a clamp would."""
    return _steps(curve, codes) == _steps(LINE, codes)


def _padded(values: Array, dtype: type, count: int) -> Array:
    padded: Array = np.zeros(count, dtype)
    padded[: len(values)] = values
    return padded.reshape(-1, 8).view(np.uint8)


def _addends(sums: Sums, count: int) -> Array | None:
    """If every channel has the same unit, and the bias fits."""
    addends = np.rint(sums.bias / sums.units) + sums.offsets
    fits = np.ptp(sums.units) == 0 and (np.abs(addends) + sums.reach < _ROOM).all()
    return _padded(addends, np.int32, count) if fits else None


def _best_gain(sums: Sums, step: float) -> float:
    """The converter's gain, less its shift, with which the multipliers lose least to rounding."""
    wanted = sums.units / step
    largest = np.linspace(2**15 - 1, 2**14, min(2**14, _TRIALS // len(wanted) + 2))
    exponents = np.frexp(wanted.max() / largest)[1] - 15
    # The gain has 15 bits itself. A power of two is among them, for scales that have few bits.
    trials = np.ldexp(np.ceil(np.ldexp(wanted.max() / largest, -exponents)), exponents)
    trials = np.append(2.0 ** -_gain(wanted.max()).shift, trials)
    multipliers = wanted / trials[:, None]
    losses = np.abs(np.rint(multipliers) - multipliers) @ sums.spread * trials
    return math.frexp(trials[losses.argmin()])[0]


def _records(sums: Sums, unit: float, step: float, count: int) -> tuple[Array, Array, int, int]:
    """Records that turn sums into multiples of `unit` after a shift, within one `step`.

    Also gives the dead channels, that shift, and the least shift that keeps a product in int32.
    """
    shift = _gain(sums.units.max() / unit).shift
    wanted, bias = np.ldexp(sums.units / unit, shift), np.ldexp(sums.bias / unit, shift)
    multipliers = np.rint(wanted)
    # Trained networks have channels whose weights are a millionth of the others'.
    dead = np.abs(bias) >= (_ROOM / 2) * multipliers
    strays = np.abs(np.where(dead, 0, multipliers) - wanted)
    misses = np.minimum(np.ldexp(strays * sums.spread, -shift) * unit / step, 256 * strays / wanted)
    multipliers[dead] = _DEAD_MULTIPLIER
    addends = np.rint(bias / multipliers) + np.where(dead, 0, sums.offsets)
    largest = np.abs(addends) + np.where(dead, 0, sums.reach)
    if not (misses.max() <= 1 and largest.max() < _ROOM):
        raise Refusal("its channels' scales are too far apart for 16-bit multipliers")
    least = max(0, math.frexp((largest * multipliers).max() / _ROOM)[1])
    parts = (addends, np.int32), (np.zeros(0), np.int16), (multipliers, np.int16)
    return np.hstack([_padded(x, dtype, count) for x, dtype in parts]), dead, shift, least


def _plain(layer: Layer, sums: Sums, codes: Codes, count: int) -> Scaled | None:
    """The forms that Mesa and rocket-userspace run, if the layer needs no more than those."""
    residual, unit = layer.residual and layer.residual.codes, float(sums.units[0])
    clamp = layer.limits if residual else layer.curve
    if layer.middle or not _is_free(clamp, codes) or (residual and layer.curve != LINE):
        return None
    addends, alive = _addends(sums, count), np.zeros(len(sums.units), bool)
    if addends is not None and not residual:
        scaling = Scaling(_gain(unit / codes.scale), codes.zero_point)
        return Scaled("conv.int8", scaling, addends, alive)
    if not residual:
        gain = _best_gain(sums, codes.scale)
        records, dead, shift, least = _records(sums, gain * codes.scale, codes.scale, count)
        scaling = Scaling(_gain(math.ldexp(gain, least - shift)), codes.zero_point, least)
        return Scaled("conv.int8.channels", scaling, records, dead)
    if addends is None or residual.scale / unit > gains.LARGEST or 8 * unit > codes.scale:
        return None
    operand = Residual(_gain(residual.scale / unit), -residual.zero_point, offset_first=True)
    scaling = Scaling(_gain(unit / codes.scale), codes.zero_point, residual=operand)
    return Scaled("conv.int8.add", scaling, addends, alive)


def _fused(layer: Layer, sums: Sums, codes: Codes, count: int) -> Scaled:
    """BS rounds the sums to steps, BN clamps them, and EW adds the residual and clamps again."""
    residual = layer.residual and layer.residual.codes
    middle = layer.middle if residual else codes
    if not residual:
        assert middle
        low, high = _steps(layer.curve, middle)
        records, dead, shift, _ = _records(sums, codes.scale, codes.scale, count)
        scaling = Scaling(gains.ONE, codes.zero_point + low, shift, Clamp(1, -low, high - low))
        return Scaled("conv.int8.fused", scaling, records, dead)
    if not middle and layer.curve != LINE:
        raise Refusal("the NPU clamps only sums that it has rounded")
    step = middle.scale if middle else codes.scale / _FINE
    records, dead, shift, least = _records(
        sums, step, middle.scale if middle else codes.scale, count
    )
    finer, low, clamp = 1, 0, None
    if middle:  # whose steps BN multiplies, so that the residual isn't rounded to them
        finer = 1 << min(14, max(0, math.frexp(gains.LARGEST * step / residual.scale)[1] - 1))
        low, high = _steps(layer.curve, middle)
        clamp = Clamp(finer, -low * finer, (high - low) * finer)
    unit, cap = step / finer, None
    if not _is_free(layer.limits, codes):
        cap = round(min(layer.limits.high / unit, 2**31 - 1))
    if shift < least or 8 * unit > codes.scale or (cap is not None and layer.limits.low):
        raise Refusal("the NPU's gains and clamps can't express it")
    gain = _gain(residual.scale / unit)
    offset = low * finer - round(math.ldexp(residual.zero_point * gain.multiplier, -gain.shift))
    operand = Residual(gain, offset, offset_first=False, cap=cap)
    scaling = Scaling(_gain(unit / codes.scale), codes.zero_point, shift, clamp, operand)
    return Scaled("conv.int8.fused", scaling, records, dead)


def _looked_up(table: Array, clamp: Curve, sums: Sums, codes: Codes, count: int) -> Scaled:
    """BS rounds the sums to steps, each of which has an entry of the table."""
    records, dead, shift, _ = _records(sums, codes.scale, codes.scale, count)
    low, high = (end + codes.zero_point + 128 for end in _steps(clamp, codes))
    entries = steps_table(table[np.arange(256).clip(low, high)], codes.zero_point)
    return Scaled("conv.int8.table", Scaling(gains.ONE, 0, shift, table=entries), records, dead)


def scaled(layer: Layer, count: int) -> Scaled:
    """For `count` channels, spare ones included. Raises `Refusal` if the CPU must finish it."""
    kernels, residual = layer.kernels, layer.residual
    assert kernels and layer.x.codes
    is_known = isinstance(kernels.values, np.ndarray) and isinstance(
        kernels.bias, np.ndarray | None
    )
    is_coded = layer.codes and (not residual or residual.codes)
    if not (is_known and is_coded and layer.curve.only_clamps) or layer.multiplies:
        raise Refusal("the NPU has no such output stage in int8")
    assert layer.codes
    sums = Sums.of(layer.x.codes, kernels)
    if layer.table is not None:
        return _looked_up(layer.table, layer.curve, sums, layer.codes, count)
    return _plain(layer, sums, layer.codes, count) or _fused(layer, sums, layer.codes, count)


def added(layer: Layer) -> Added | None:
    """If the layer only adds two int8 images, with scales that the NPU's gains can hold."""
    a, b, out = layer.x.codes, layer.residual and layer.residual.codes, layer.codes
    is_plain = not (layer.kernels or layer.multiplies) and layer.curve == LINE
    if not (is_plain and a and b and out and _is_free(layer.limits, out)):
        return None
    scales = a.scale / out.scale, b.scale / out.scale
    if not all(2**-12 <= scale <= 2**12 for scale in scales):
        return None
    return Added(gains.for_sum(*scales), (a.zero_point, b.zero_point), out.zero_point)
