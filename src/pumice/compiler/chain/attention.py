"""The attention core as one chain: q k^T, exp, and the products with v and with ones.

The caller's bound on the scores stands in for each row's maximum, and cancels when the CPU divides
by the sum. A score above it, or a row too far below it, raises.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pumice.compiler.builder import Builder
from pumice.compiler.chain import guards, sources
from pumice.compiler.chain.forms import FP16, Forms, fixed
from pumice.compiler.chain.guards import Guard
from pumice.compiler.chain.run import Run
from pumice.compiler.chain.share import Output
from pumice.compiler.chain.values import Bounds, Input, Source, Value
from pumice.compiler.target import Target
from pumice.compiler.tasks import gains
from pumice.compiler.tasks.output import Operation
from pumice.compiler.tasks.tables import float_table, integer_table
from pumice.compiler.view import View
from pumice.errors import PumiceError
from pumice.graph.node import Tensor
from pumice.graph.op import Refusal
from pumice.host.call import Call
from pumice.host.types import Array, Precision

INT8 = Precision.INT8

MOST_TOKENS = 1 << 15
_LARGEST_BOUND = 1 << 14  # beyond it, fp32 can't hold a table's index to a whole step

# How far below the bound the mean of a row's exponentials may lie, as a power of e. There, the
# tables' rounding can reach 1% of the sum.
_FP16_DEPTH, _INT8_DEPTH = 10, 6.5

_STEPS = 24  # int8 codes for each unit of a score
_AT_BOUND = 126  # the code above it stands for any larger score
_PLANE = 127  # int8 weights come in two planes, the first in this many of the second's units

_CURE = "set the bound to the largest score, or leave it out for attention that suits any scores"


class _Head(NamedTuple):
    """Sums to add up, each in its own unit. `alarm` counts the scores above the bound."""

    mixes: list[Value]
    totals: list[Value]
    alarm: Value | None


class Core:
    """The primitives of one attention node. Raises `Refusal` if the target lacks any."""

    def __init__(self, target: Target, node: Tensor) -> None:
        self._node = node
        self._q, self._k, self._v = (node.inputs[name] for name in "qkv")
        (rows, heads, head_dim), (tokens, kv_heads, _) = node.shape, self._k.shape
        self._forms = Forms(target, rows)
        self._precision = INT8 if self._q.dtype == np.int8 else FP16
        if tokens > MOST_TOKENS or head_dim > 2048:
            raise Refusal(f"the chain takes up to {MOST_TOKENS} tokens, in heads up to 2048 wide")
        self._ones = np.ones((tokens, 1), self._precision.dtype)
        self._visible = np.arange(rows) + tokens - rows + 1
        if not node.op.settings["causal"]:
            self._visible = np.full(rows, tokens)
        keys = [self._matrix(self._k, head, transposed=True) for head in range(kv_heads)]
        values = [self._matrix(self._v, head) for head in range(kv_heads)]
        build = self._int8_head if self._precision is INT8 else self._fp16_head
        self._heads = []
        for head in range(heads):
            q = Input(precision=self._precision, width=head_dim, source=self._matrix(self._q, head))
            kv_head = head * kv_heads // heads
            self._heads.append(
                build(self._forms.product(q, keys[kv_head], tokens), values[kv_head])
            )

    @staticmethod
    def _matrix(x: Tensor, head: int, *, transposed: bool = False) -> Source:
        axes = (1, 0) if transposed else (0, 1)
        key = (slice(None), head)
        return Source((x,), lambda _, view: view.index(key).transpose(axes), sources.bounds(x))

    def _mask(self, seen: float, hidden: float) -> Value:
        """A value for each query and token. Its rows are windows on a single line."""
        rows, tokens = self._node.shape[0], self._k.shape[0]
        line = np.full(tokens + rows - 1, hidden, self._precision.dtype)
        line[: tokens if self._node.op.settings["causal"] else None] = seen
        mask = sliding_window_view(line, tokens)[::-1]
        return Input(precision=self._precision, width=tokens, source=fixed(mask), largest=seen)

    def _sums(self, planes: dict[Value, float], v: Source, alarm: Value | None = None) -> _Head:
        forms, width = self._forms, self._node.shape[2]
        v_scale = self._node.op.settings["v_scale"]
        head = _Head([], [], alarm and forms.product(alarm, self._ones))
        for x, unit in planes.items():
            head.mixes.append(replace(forms.product(x, v, width), unit=unit * v_scale))
            head.totals.append(replace(forms.product(x, self._ones), unit=unit))
        return head

    def _fp16_head(self, scores: Value, v: Source) -> _Head:
        """The table holds exp's square root. Its top entry squares to infinity, as an alarm."""
        forms, settings = self._forms, self._node.op.settings
        scale, bound = settings["scale"], settings["bound"]
        if not 2.0**-20 < abs(scale) < 32:
            raise Refusal("its scale is beyond what a table's index can apply")
        if abs(bound) > _LARGEST_BOUND:
            raise Refusal(
                f"its bound is beyond {_LARGEST_BOUND}, which a table's index can't reach"
            )
        low, high = sorted(((bound - 22) / scale, (bound + 2) / scale))
        table = float_table(lambda s: np.exp((s * scale - bound) / 2), low, high, unit=2.0**-14)
        root = forms.look_up(scores, table.raised(0))  # the square of one step weighs nothing
        weights = forms.times(forms.times(root, self._mask(2.0**14, 0)), root)
        return self._sums({weights: 2.0**-14}, v)

    def _int8_head(self, scores: Value, v: Source) -> _Head:
        forms, settings = self._forms, self._node.op.settings
        gain, zero_point = settings["scale"] * _STEPS, _AT_BOUND - settings["bound"] * _STEPS
        if not gains.SMALLEST <= gain <= gains.LARGEST or abs(zero_point) >= 2**15:
            raise Refusal("its scales or its bound are beyond the output converter's range")
        codes = forms.requantize(scores, gains.Gain.of(gain), INT8, math.floor(zero_point))
        # A hidden token gets the lowest code, which weighs nothing.
        codes = forms.combine(Operation.MIN, codes, self._mask(127, -128), gains.for_sum(1, 1))

        def weight(code: Array) -> Array:
            return np.where(code > -128, _PLANE * np.exp((code - _AT_BOUND) / _STEPS), 0)

        curves = (
            lambda code: np.rint(weight(code)),
            lambda code: _PLANE * (weight(code) - np.rint(weight(code))),
            lambda code: code > _AT_BOUND,
        )
        coarse, fine, alarm = (forms.look_up(codes, integer_table(f, INT8.dtype)) for f in curves)
        return self._sums({coarse: 1 / _PLANE, fine: _PLANE**-2}, v, alarm)

    def lower(self, builder: Builder) -> View:
        rows, heads, head_dim = self._node.shape
        out = builder.result(self._node)
        totals, alarms = (builder.temporary((rows, heads, 1), np.float32) for _ in range(2))
        groups = []
        for number, head in enumerate(self._heads):
            key = (slice(None), number)
            group = [Output(x, out.index(key), i > 0) for i, x in enumerate(head.mixes)]
            group += [Output(x, totals.index(key), i > 0) for i, x in enumerate(head.totals)]
            groups.append(group + ([Output(head.alarm, alarms.index(key))] if head.alarm else []))
        guards.check_operands(builder, (x.value for x in groups[0]), "attention", _CURE)
        guard = Guard(Bounds(), "attention: a score is above the bound", cure=_CURE)
        Run(builder, rows, groups, guard).lower()

        is_int8 = self._precision is INT8
        if is_int8:
            guard._replace(bounds=Bounds(0, 0)).check(builder, alarms)
        floors = self._visible * math.exp(-(_INT8_DEPTH if is_int8 else _FP16_DEPTH))
        division = Call(
            "divide_rows",
            x=out.address,
            divisors=totals.address,
            floors=np.repeat(floors, heads).astype(np.float32),
            rows=rows * heads,
            width=head_dim,
        )
        problem = "attention: a row's sum underflows, as its scores are far below the bound"
        division.explain = lambda _: PumiceError(f"{problem}: {_CURE}")
        builder.steps.append(division)
        return out
