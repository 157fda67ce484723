"""Operations that take several primitives, arranged so that fp16 and 16-bit tables lose little."""

import math
from functools import partial, reduce

import numpy as np

from pumice.compiler.chain.forms import Forms, columns, in_unit
from pumice.compiler.chain.values import BLOCK, Source, Value
from pumice.compiler.tasks import gains
from pumice.compiler.tasks.output import Operation
from pumice.compiler.tasks.tables import GATES, float_table
from pumice.host.sizes import round_up
from pumice.host.types import Array, Precision

NORM_EXPONENT = 5
"""A norm's rows come with their largest magnitude in [16, 32)."""

WIDEST_NORM = 1 << 16
WIDEST_SOFTMAX = 4096

_GATE_REACH = 16  # beyond it, a gate is 0 or 1 to 15 bits

# A row's sum fills a block of columns anyway. Each gets a slightly different multiple of it, so
# each rounds differently on the way, and the product that spreads them over the row averages that.
_DITHER = 1 + (np.arange(BLOCK) - (BLOCK - 1) / 2) / 512


def gated(forms: Forms, x: Value, name: str) -> Value:
    """SiLU or GELU as x times its gate, which is as good for tiny and huge x as for others."""
    x = x if forms.foldable(x) else forms.keep(x)
    gate = float_table(GATES[name], -_GATE_REACH, _GATE_REACH, unit=2.0**-14)
    opened = forms.look_up(x, gate)
    return forms.times(x, forms.settle(opened)) if forms.foldable(x) else forms.times(opened, x)


def _exp_from(origin: float, x: Array) -> Array:
    result: Array = np.exp(x - origin)
    return result


def exp(forms: Forms, x: Value, bound: float) -> Value:
    """A product of tables that each span a factor of 16. All but one give an exact power of two."""
    x, rung = forms.keep(x), math.log(16)
    low = bound - rung
    tables = [
        float_table(partial(_exp_from, low), low - 16, low, unit=2.0**-15),
        float_table(partial(_exp_from, bound), low, bound, unit=2.0**-15),
    ]
    for start in bound + rung * np.arange(4):
        tables.append(float_table(partial(_exp_from, start), start, start + rung, unit=2.0**-11))
    return reduce(forms.times, (forms.look_up(x, table) for table in tables))


def _coarse_root(knee: float, x: Array) -> Array:
    result: Array = 16 * np.sqrt(knee / np.maximum(x, knee))
    return result


def inverse_root(forms: Forms, x: Value, low: float, high: float, factor: float = 1) -> Value:
    """factor / sqrt(x) over [low, high].

    One table is accurate over a ratio of 32. Until x is within that, a coarse table gives an f,
    x becomes x * f**2, and f joins the result, so that f's own error cancels.
    """
    parts = []
    while high > 32 * low:
        x, knee = forms.keep(x), high / 512
        coarse = float_table(partial(_coarse_root, knee), 0, high, unit=2.0**-10)
        parts.append(forms.settle(forms.look_up(x, coarse)))
        x = forms.times(forms.times(x, parts[-1]), parts[-1])
        low, high = 0.85 * 256 * min(low, knee), 1.1 * 256 * knee
    fine = float_table(lambda v: factor / np.sqrt(v), low, high)
    return reduce(forms.times, [*parts, forms.look_up(x, fine)])


def row_max(forms: Forms, x: Value) -> Value:
    """Each row's largest value, in every column of one block."""
    x = forms.keep(x)
    join = partial(forms.combine, gains=gains.for_sum(1, 1))
    if x.width % BLOCK:
        limits = np.finfo(np.float16) if x.precision.is_float else np.iinfo(np.int8)
        ceiling = np.where(np.array(x.columns) < x.width, limits.max, limits.min)
        x = columns(x, 0, len(x.columns))
        x = join(Operation.MIN, x, forms.constant(ceiling, x))
    while x.width > BLOCK:  # halves may overlap
        half = round_up(x.width // 2, BLOCK)
        x = join(Operation.MAX, columns(x, 0, half), columns(x, x.width - half, half))
    for distance in (16, 8, 4, 2, 1):
        swapped: Value = forms.product(x, np.eye(BLOCK)[np.arange(BLOCK) ^ distance])
        if not x.precision.is_float:
            swapped = forms.requantize(swapped, gains.Gain.of(1), Precision.INT8)
        x = join(Operation.MAX, swapped, x)
    return x


def _row_sum(forms: Forms, x: Value, weight: float) -> Value:
    return forms.product(x, np.tile(weight * _DITHER, (x.width, 1)))


def norm(forms: Forms, padded: Value, weight: Source | None) -> Value:
    """RMSNorm, or without a weight the L2 norm. The square of the last column stands for eps."""
    width = padded.width - 1
    share = 2.0**-10 if width < 1 << 14 else 2.0**-13  # keeps the sum within fp16
    total = _row_sum(forms, forms.times(padded, padded), share)
    peak = share * 4.0**NORM_EXPONENT
    unit = 1 if weight else 2.0 ** -round(math.log2(width) / 2)
    count = width if weight else unit**-2
    factor = math.sqrt(count * share) / np.sum(_DITHER**-0.5)
    inverse = inverse_root(forms, total, 0.95 * peak / 4, 1.05 * peak * padded.width, factor)
    spread = forms.product(inverse, weight or np.ones((BLOCK, width)), width)
    return in_unit(forms.times(spread, columns(padded, 0, width)), unit)


def _minus_max(forms: Forms, x: Value, of: Value) -> Value:
    spread = forms.product(row_max(forms, of), -np.ones((1, x.width)))
    return forms.combine(Operation.ADD, spread, x)


def softmax(forms: Forms, x: Value, rest: Value | None = None) -> Value:
    """`rest` is what rounding x to fp16 took away.

    The table holds exp's square root. In exp itself, thousands of values too small for an entry
    could add up to a large part of the sum.
    """
    x = forms.settle(in_unit(x, 1 / 4))  # so that no difference overflows
    lowered = _minus_max(forms, x, x)
    if rest:
        rest = forms.settle(in_unit(rest, 1 / 4))
        rest = _minus_max(forms, rest, forms.combine(Operation.ADD, lowered, rest))
        lowered = forms.combine(Operation.ADD, lowered, rest)
    root = forms.look_up(lowered, float_table(lambda v: 128 * np.exp(2 * v), -8, 0, 2.0**-8))
    root = forms.settle(root)
    powers = forms.times(root, root)  # the largest is 2**14
    total = _row_sum(forms, powers, 2.0**-12)
    inverse = inverse_root(forms, total, 3.6, 4.2 * x.width, 2 / math.sqrt(np.mean(1 / _DITHER)))
    inverse = forms.settle(inverse)
    spread = forms.product(forms.times(inverse, inverse), np.full((BLOCK, x.width), 1 / BLOCK))
    return in_unit(forms.times(spread, powers), 2.0**-14)


def rope(forms: Forms, x: Value, factors: Value, half: int) -> Value:
    """One product copies x's columns and multiplies them by `factors`; a second adds them up.

    For each half of x, `factors` holds the cosines in two parts and then the sines. The first part
    is a power of two, which multiplies exactly. Ones follow, for the columns that don't turn.
    """
    lanes, rest = np.arange(half), np.arange(2 * half, x.width)
    origins = np.concatenate([np.tile(lanes, 4), np.tile(half + lanes, 4), rest])
    goals = np.concatenate([*(half * side + lanes for side in (0, 0, 1, 1, 1, 1, 0, 0)), rest])
    identity = np.eye(x.width, dtype=np.float16)
    merge = identity[goals]
    merge[6 * half : 8 * half] *= -1
    terms = forms.times(forms.product(x, identity[:, origins]), factors)
    return forms.product(terms, merge)
