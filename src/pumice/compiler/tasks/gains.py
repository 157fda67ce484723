"""Real scales as the NPU applies them to integers: a 15-bit multiplier and a right shift."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

SMALLEST, LARGEST = 2.0**-32, 2.0**14
"""The scales that an integer op accepts."""

_BITS = 15
_LONGEST_SHIFT = 47


class Gain(NamedTuple):
    multiplier: int
    shift: int

    @staticmethod
    def of(scale: float) -> "Gain":
        """The nearest gain, within 1 part in 2**15."""
        shift = min(_BITS - math.frexp(scale)[1], _LONGEST_SHIFT)
        multiplier = round(math.ldexp(scale, shift))
        return Gain(multiplier // 2, shift - 1) if multiplier >> _BITS else Gain(multiplier, shift)


ONE = Gain(1, 0)


class Gains(NamedTuple):
    """Those of an operation's two operands and of its result. Each rounds to an integer."""

    a: Gain = ONE
    b: Gain = ONE
    out: Gain = ONE


PLAIN = Gains()


@lru_cache(maxsize=256)
def for_sum(a_scale: float, b_scale: float) -> Gains:
    """a * a_scale + b * b_scale.

    The operands are raised by up to 2**15, so that their rounding is lost in the result's. Three
    multipliers make two scales, so the result's is free to be the one that suits both best.
    """
    shift = Gain.of(max(a_scale, b_scale)).shift + _BITS - 1
    candidates = np.arange(1 << _BITS - 1, 1 << _BITS)
    errors = np.zeros(len(candidates))
    for scale in (a_scale, b_scale):
        fractions, _ = np.frexp(math.ldexp(scale, shift) / candidates)
        exact = np.ldexp(fractions, _BITS)
        errors += scale * np.abs(np.rint(exact) / exact - 1)
    multiplier = int(candidates[errors.argmin()])
    a, b = (Gain.of(math.ldexp(scale, shift) / multiplier) for scale in (a_scale, b_scale))
    return Gains(a, b, Gain(multiplier, shift))
