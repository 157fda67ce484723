"""Lowers a finished chain: checks its operands, runs its tasks, and checks its results."""

import math

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.chain import guards
from pumice.compiler.chain.expand import Expansion
from pumice.compiler.chain.forms import FP16
from pumice.compiler.chain.group import Chain
from pumice.compiler.chain.guards import Guard
from pumice.compiler.chain.run import Run
from pumice.compiler.chain.share import Output
from pumice.compiler.chain.sources import FP32_MAX
from pumice.compiler.chain.values import Bounds, Input, walk
from pumice.compiler.view import View
from pumice.graph.node import Tensor, root
from pumice.graph.op import Access, Op
from pumice.host.types import FLOATS

_FAINT = 2.0**-17  # below it, fp16 keeps fewer than 8 bits
_FAINT_FACTOR = 2.0**-16  # a product needs the smaller values of a row too, not just the largest


def _factors(chain: Chain) -> int:
    """The most operands that are multiplied together in any of a chain's results."""
    counts: dict[Tensor, int] = {}
    for node, member in chain.members.items():
        found = [counts.get(root(x), 1) for x in node.inputs.values()]
        counts[node] = sum(found) if member.multiplies else max(found)
    return max(counts.values())


def _faintest(member: Expansion) -> float:
    """The least that the largest value of a result's row must be, for the row to be right."""
    if member.faintest is not None:
        return member.faintest
    rounds = any(v.precision is FP16 and not isinstance(v, Input) for v in walk([member.value]))
    return _FAINT * member.value.unit if rounds and member.node.dtype != np.float16 else 0


class Chained(Op):
    """The op of the one node that takes the place of a chain's members.

    Its operands are `chain.tensors()`, and its results are the members that other nodes read.
    """

    name = "chain"

    def __init__(self, chain: Chain) -> None:
        self.members = sorted(chain.members, key=lambda member: member.serial)
        self._name, self._rows, self._read = chain.name, chain.forms.rows, chain.tensors()
        self._results = [chain.members[node] for node in chain.exported]
        # What follows a table could magnify its rounding, so the CPU checks its results too.
        self._tables = [
            member
            for node, member in chain.members.items()
            if member.faintest and node not in chain.exported
        ]
        touched = [x for node in chain.members for x in (node, *node.inputs.values())]
        self._narrows = any(x.dtype in FLOATS and x.dtype != np.float16 for x in touched)
        values = walk(result.value for result in self._results)
        families = {name for value in values for name in value.families}
        # Lone fp16 adders and multipliers treat infinity and NaN as NumPy does.
        is_plain = families <= {"elementwise.float16", "scale"} and not any(
            member.hides_nan or node.op.access is Access.REDUCTION
            for node, member in chain.members.items()
        )
        has_floats = any(value.precision.is_float for value in values)
        self._checks = has_floats and (self._narrows or not is_plain)
        self._vanishing = min(2.0 ** (-22 / _factors(chain)), 2.0**-4)
        self._overflow = f"{self._name} overflowed on the NPU, which holds values in fp16"

    def title(self, node: Tensor) -> str:
        return "\n     ".join(["one chain:", *(x.op.title(x) for x in self.members)])

    def lower(self, builder: Builder, node: Tensor) -> list[View]:
        # The chain's values still name the tensors that it was made of, which passes have replaced.
        pairs = zip(self._read, node.inputs.values(), strict=True)
        builder.views |= {old: builder.views[new] for old, new in pairs if new in builder.views}
        results, outputs = builder.results(node), []
        for member, view in zip(self._results, results, strict=True):
            value = member.value
            as_stored = value.unit == 1 and value.precision.dtype == view.dtype
            if not as_stored and view.dtype != np.float32:
                view = builder.temporary(view.shape, np.float32)
            outputs.append(Output(value, builder.reshaped(view, (self._rows, value.width))))
        for value in (member.value for member in self._tables):
            outputs.append(Output(value, builder.temporary((self._rows, value.width), np.float32)))
        least = None
        if self._checks:
            values = [member.value for member in self._results]
            least = guards.check_operands(builder, values, self._name, rows=self._rows)
        inner = Bounds(tiny=_FAINT_FACTOR * self._narrows)
        guard = Guard(inner, self._overflow, f"an intermediate result of {self._name}")
        Run(builder, self._rows, [outputs], guard).lower()
        for (value, view, _), member in zip(outputs, self._results + self._tables, strict=True):
            if least and value.precision.is_float:
                self._check(builder, member, view, least)
        for (_, view, _), result in zip(outputs, results, strict=False):
            if view.address != result.address:
                builder.copy(view, builder.reshaped(result, view.shape))
        return results

    def _check(self, builder: Builder, member: Expansion, view: View, least: View) -> None:
        """An infinity is the right fp16 result, unless it stands for an fp32 that is finite."""
        limit = FP32_MAX if self._narrows else math.inf
        tiny = _faintest(member)
        bounds = Bounds(-limit, limit, tiny, crest=tiny * member.is_positive)
        name = member.node.op.name if member in self._tables else self._name
        guard = Guard(bounds, self._overflow, f"the result of {name}")
        rows = guards.rows_to_judge(view, self._rows)
        operands = least.address if rows == self._rows and bounds.tiny else None
        vanishing = member.vanishing or self._vanishing
        guard.check(builder, view, rows, operands=operands, vanishing=vanishing)
