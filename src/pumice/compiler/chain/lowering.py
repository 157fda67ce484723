"""Lowers a finished chain: checks its operands, runs its tasks, and checks its results."""

import math

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.chain import guards
from pumice.compiler.chain.forms import FP16
from pumice.compiler.chain.group import Chain, root
from pumice.compiler.chain.guards import Guard
from pumice.compiler.chain.run import Run
from pumice.compiler.chain.share import Output
from pumice.compiler.chain.sources import FP32_MAX
from pumice.compiler.chain.values import Bounds, Input, Lookup, Product, Value, walk
from pumice.compiler.graph import FLOATS, Tensor
from pumice.compiler.tasks.tables import INDICES, STEP
from pumice.compiler.view import View

_FAINT = 2.0**-17  # below it, fp16 keeps fewer than 8 bits
_FAINT_FACTOR = 2.0**-16  # a product needs the smaller values of a row too, not just the largest
_FAINT_EXP = 2.0**-12  # exp's tables are 2% off there


def _factors(chain: Chain) -> int:
    """The most operands that are multiplied together in any of a chain's results."""
    counts: dict[Tensor, int] = {}
    for node in chain.members:
        found = [counts.get(root(x), 1) for x in node.inputs.values()]
        counts[node] = sum(found) if node.op in ("mul", "scale", "matmul") else max(found)
    return max(counts.values())


def _vanishing(node: Tensor, factors: int) -> float:
    """From operands that are this small, a row of zeros may be an underflow and not the answer."""
    if node.op == "lut":
        low, high = node.attributes["domain"]
        return float(min((high - low) / (len(INDICES) - 1), 1))
    return float(min(2.0 ** (-22 / factors), 2.0**-4))


def _faintest(node: Tensor, value: Value) -> float:
    """The least that the largest value of a result's row must be, for the row to be right."""
    if node.op == "lut":
        tables = [v.table for v in walk([value]) if isinstance(v, Lookup | Product) and v.table]
        return max(table.least_resolved for table in tables) * STEP * value.unit
    rounds = any(v.precision is FP16 and not isinstance(v, Input) for v in walk([value]))
    if not rounds or node.dtype == np.float16:
        return 0
    return _FAINT_EXP if node.op == "exp" else _FAINT * value.unit


class Lowering:
    """A chain, as the graph holds it once its members have left."""

    def __init__(self, chain: Chain) -> None:
        self.name = chain.name
        self._rows = chain.forms.rows
        self._results = {node: chain.members[node] for node in chain.exported}
        self._faintest = {node: _faintest(node, value) for node, value in self._results.items()}
        members = [x for node in chain.members for x in (node, *node.inputs.values())]
        self._narrows = any(x.dtype in FLOATS and x.dtype != np.float16 for x in members)
        values = walk(self._results.values())
        families = {name for value in values for name in value.families}
        # Lone fp16 adders and multipliers treat infinity and NaN as NumPy does.
        is_plain = families <= {"elementwise.float16", "scale"} and "row_max" not in self.name
        has_floats = any(value.precision.is_float for value in values)
        self._checks = has_floats and (self._narrows or not is_plain)
        factors = _factors(chain)
        self._vanishing = {node: _vanishing(node, factors) for node in self._results}
        self._overflow = f"{self.name} overflowed on the NPU, which holds values in fp16"

    def lower(self, builder: Builder) -> dict[Tensor, View]:
        views = {node: builder.result(node) for node in self._results}
        outputs = []
        for node, value in self._results.items():
            as_stored = value.unit == 1 and value.precision.dtype == node.dtype
            view = views[node]
            if not as_stored and node.dtype != np.float32:
                view = builder.temporary(node.shape, np.float32)
            outputs.append(Output(value, builder.reshaped(view, (self._rows, value.width))))
        least = None
        if self._checks:
            values = self._results.values()
            least = guards.check_operands(builder, values, self.name, rows=self._rows)
        inner = Bounds(tiny=_FAINT_FACTOR * self._narrows)
        guard = Guard(inner, self._overflow, f"an intermediate result of {self.name}")
        Run(builder, self._rows, [outputs], guard).lower()
        for (value, view, _), (node, result) in zip(outputs, views.items(), strict=True):
            if least and value.precision.is_float:
                self._check(builder, node, view, least)
            if view.address != result.address:
                builder.copy(view, builder.reshaped(result, view.shape))
        return views

    def _check(self, builder: Builder, node: Tensor, view: View, least: View) -> None:
        """An infinity is the right fp16 result, unless it stands for an fp32 that is finite."""
        limit = FP32_MAX if self._narrows else math.inf
        bounds = Bounds(-limit, limit, self._faintest[node])
        guard = Guard(bounds, self._overflow, f"the result of {self.name}")
        rows = guards.rows_to_judge(view, self._rows)
        operands = least.address if rows == self._rows and bounds.tiny else None
        guard.check(builder, view, rows, operands=operands, vanishing=self._vanishing[node])
