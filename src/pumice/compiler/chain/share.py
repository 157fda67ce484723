"""Shares a chain's work among the cores, which can't wait for each other.

They take tiles of rows. Where rows are too few to repay streaming every weight to every core, or
where each core has a file of its own, they take slices of the result or the hidden width.
"""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from pumice.compiler.chain.emit import MOST_ROWS
from pumice.compiler.chain.values import (
    BLOCK,
    Combine,
    Product,
    Scale,
    Slice,
    Value,
    follows_product,
    walk,
)
from pumice.compiler.target import Target
from pumice.compiler.tasks.matmul import rows_that_fit
from pumice.compiler.tasks.output import FEWEST_OPERAND_ROWS
from pumice.compiler.view import View
from pumice.host.sizes import ceil_div, cut, deal, even_step, round_up
from pumice.host.types import Precision

WAVE_BYTES = 16 << 20
"""A core's scratch in one wave. Past it, the chain takes another submit."""

_SHARED_BYTES = 32 << 10  # less work than this isn't worth another core
_INT16_ROWS = 64  # the most that ork-driver has written as int16 in a chain
_LINE_UNIT = BLOCK * FEWEST_OPERAND_ROWS
_LONGEST_LINE = 1 << 18


class Output(NamedTuple):
    """A value, and the matrix with dense rows that the CPU gathers it into, or `adds` it to."""

    value: Value
    view: View
    adds: bool = False


class Part(NamedTuple):
    output: Output
    columns: range
    depth: range | None = None


class Work(NamedTuple):
    rows: range
    height: int  # of its cubes
    parts: list[Part]


class Plan(NamedTuple):
    """Each round has at most one piece of work for each core."""

    rounds: list[list[Work]]
    split: str
    is_flat: bool = False  # whether every matrix is seen as one row


def _height(values: Sequence[Value], rows: int) -> int:
    if any("fused.operand" in value.families for value in values):
        rows = max(rows, FEWEST_OPERAND_ROWS)
    convolves = any(
        isinstance(v, Product) or (isinstance(v, Combine) and v.diagonal) for v in values
    )
    return round_up(rows, 4) if convolves else rows


def _in_rounds(works: Iterable[Work], cores: int) -> list[list[Work]]:
    listed = list(works)
    return [listed[start : start + cores] for start in range(0, len(listed), cores)]


def _flat(outputs: Sequence[Output], cores: int) -> Plan:
    """Element-wise work has no use for rows, so its shape costs no padding."""
    pieces = []
    for output in outputs:
        size = round_up(output.view.size, _LINE_UNIT)
        longest = min(max(ceil_div(size, cores) + _LINE_UNIT, _SHARED_BYTES), _LONGEST_LINE)
        lines = cut(range(size), even_step(size, longest, _LINE_UNIT))
        pieces.append([Part(output, line) for line in lines])
    works = (Work(range(1), 1, list(filter(None, parts))) for parts in zip_longest(*pieces))
    return Plan(_in_rounds(works, cores), "elements", is_flat=True)


def _most_rows(target: Target, product: Product) -> int:
    precision = product.x.precision
    most = _INT16_ROWS if product.precision is Precision.INT16 else target.forms(precision)[0].rows
    return min(most, rows_that_fit(precision, product.depth))


def _shares(output: Output, cores: int) -> list[Part]:
    value = output.value
    if isinstance(value, Product) and value.is_sums and follows_product(value.x):
        depths = deal(len(value.inner), cores, value.depth_unit)
        return [Part(output, value.columns, depth) for depth in depths]
    return [Part(output, columns) for columns in deal(len(value.columns), cores, BLOCK)]


def plan(target: Target, rows: int, groups: Sequence[Sequence[Output]]) -> Plan:
    """Groups are alike, and share no work."""
    cores, values = len(target.cores), walk(output.value for output in groups[0])
    products = [value for value in values if isinstance(value, Product)]
    reshapes = any(isinstance(v, Slice) and v.width != v.x.width for v in values)
    if not products and not reshapes and not any(isinstance(value, Scale) for value in values):
        return _flat(groups[0], cores)

    row_bytes = sum(value.precision.nbytes(len(value.columns)) for value in values)
    row_bytes += sum(len(product.inner) for product in products if product.in_rows)
    fitting = [_most_rows(target, product) for product in products]
    most = max(min(MOST_ROWS, WAVE_BYTES // row_bytes, *fitting), FEWEST_OPERAND_ROWS)
    weight_bytes = sum(
        product.x.precision.nbytes(product.x.width * product.width)
        for product in products
        if not isinstance(product.weights, np.ndarray) and product.x.width > BLOCK
    )
    by_width = rows <= most or not target.shares_memory
    if by_width and len(groups) == 1 and weight_bytes > _SHARED_BYTES:
        shares = list(zip_longest(*(_shares(output, cores) for output in groups[0])))
        rounds = [
            [Work(tile, _height(values, len(tile)), list(filter(None, parts))) for parts in shares]
            for tile in cut(range(rows), even_step(rows, most, 4))
        ]
        return Plan(rounds, "width")

    worthwhile = max(FEWEST_OPERAND_ROWS, _SHARED_BYTES // row_bytes)
    most = min(most, round_up(max(ceil_div(rows * len(groups), cores), worthwhile), 4))
    works = (
        Work(tile, _height(values, len(tile)), [Part(out, out.value.columns) for out in group])
        for group in groups
        for tile in cut(range(rows), even_step(rows, most, 4))
    )
    return Plan(_in_rounds(works, cores), "rows" if len(groups) == 1 else "heads")
