"""Where the CPU samples a float `lut`, so that straight lines between samples follow its curve.

It starts with points that are evenly spaced and points that crowd towards zero as floats do. Then
it tries two points inside each segment, and keeps them wherever the line misses them. A segment
with no float32 inside is exact, so a step in the curve is found to the last bit.
"""

from collections.abc import Callable

import numpy as np

from pumice.host.types import Array

SEGMENTS = 1 << 14
"""Of the even spacing."""

MOST_POINTS = 1 << 17

_OCTAVES = np.exp2(np.arange(-149, 128, 1 / 4))
_TRIALS = np.array([[0.382], [0.618]])  # of a segment's width; no simple period hides from both
_NEAR_ZERO = 2.0**-40

# Errors that are allowed: a part of the larger value at a segment's ends, and a part of the curve's
# median. The second row is for functions whose own rounding errors the first would have to follow.
_TOLERANCES = ((1e-4, 0.0), (1e-3, 1e-7))

Sampler = Callable[[Array, Array], Array]
"""Gives a function's values. It may give NaN where its second argument is true, and raises else."""


def _float32(points: Array) -> Array:
    limit = np.finfo(np.float32).max
    rounded: Array = np.clip(points, -limit, limit).astype(np.float32).astype(np.float64)
    return rounded


def _sampled(sample: Sampler, points: Array) -> Array:
    """Points and values. A formula such as x / (exp(x) - 1) may fail right beside zero."""
    values = sample(points, np.abs(points) < _NEAR_ZERO)
    return np.stack([points, values])


def _away_from_zero(sample: Sampler) -> Sampler:
    """Where a formula fails beside zero, its other values there are mostly rounding error."""
    return lambda points, is_near: np.where(is_near, np.nan, sample(points, is_near))


def _joined(*parts: Array) -> Array:
    samples = np.concatenate(parts, axis=1)
    samples = samples[:, ~np.isnan(samples[1])]
    return samples.take(np.unique(samples[0], return_index=True)[1], axis=1)


def _refined(sample: Sampler, samples: Array, share: float, floor: float) -> Array | None:
    left, right, found, count = samples[:, :-1], samples[:, 1:], [samples], samples.shape[1]
    while left.size:
        trials = np.clip(_float32(left[0] + _TRIALS * (right[0] - left[0])), left[0], right[0])
        first, second = (_sampled(sample, points) for points in trials)
        lines = left[1] + (right[1] - left[1]) * ((trials - left[0]) / (right[0] - left[0]))
        allowed = share * np.maximum(np.abs(left[1]), np.abs(right[1])) + floor
        missed = (np.abs(np.stack([first[1], second[1]]) - lines) > allowed).any(axis=0)
        missed &= ((left[0] < trials) & (trials < right[0])).any(axis=0)
        ends = [x[:, missed] for x in (left, first, second, right)]
        found += ends[1:3]
        if (count := count + 2 * ends[0].shape[1]) > MOST_POINTS:
            return None
        left, right = np.concatenate(ends[:-1], axis=1), np.concatenate(ends[1:], axis=1)
        left, right = (x[:, left[0] < right[0]] for x in (left, right))
    return _joined(*found)


def follow(sample: Sampler, low: float, high: float, needed: Array) -> Array:
    """float64 [2, count]: points from `low` to `high`, with the `needed` ones, and their values."""
    even = np.append(_float32(np.linspace(low, high, SEGMENTS + 1)).clip(low, high), (low, high))
    points = np.unique(np.append(even, needed))
    values = sample(points, np.zeros(len(points), bool))
    crowded = _float32(np.append(_OCTAVES, -_OCTAVES))
    crowded = np.append(crowded[(low < crowded) & (crowded < high)], low)
    if np.isnan(_sampled(sample, crowded)[1]).any():
        sample = _away_from_zero(sample)
    samples = _joined(np.stack([points, values]), _sampled(sample, crowded))
    for share, of_median in _TOLERANCES:
        floor = of_median * np.median(np.abs(values)) + np.finfo(np.float32).smallest_subnormal
        if (refined := _refined(sample, samples, share, floor)) is not None:
            return refined
    raise ValueError(
        f"lut: {MOST_POINTS} points can't follow this function from {low:g} to {high:g}: "
        "give a narrower domain"
    )
