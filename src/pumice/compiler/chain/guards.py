"""What the CPU checks around a chain, so that fp16's narrow range never gives a wrong result.

Each check is a step of the program, which raises `PumiceError`.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.chain.forms import held
from pumice.compiler.chain.values import CURE, Bounds, Input, Value, walk
from pumice.compiler.view import Address, View
from pumice.errors import PumiceError
from pumice.host.call import Call
from pumice.host.types import FLOATS

_TINY, _LOW = 2, 3  # as check_range reports them


class Guard(NamedTuple):
    """Bounds on an array, and what to say when a value is outside them or a row is too small."""

    bounds: Bounds
    problem: str
    subject: str = "an operand"
    cure: str = CURE

    def of_overflow(self) -> "Guard":
        """The same guard, but one that lets small rows pass."""
        return self._replace(bounds=self.bounds._replace(tiny=0))

    def check(
        self, builder: Builder, view: View, rows: int = 1, **fields: Address | float | None
    ) -> None:
        """`fields` are the optional ones of the kernel `check_range`."""
        view = builder.dense(view)
        sizes = {"rows": rows, "width": view.size // rows, **self.bounds._asdict()}
        call = Call("check_range", x=view.address, type=view.precision, **sizes, **fields)
        where = "has a row with" if rows > 1 else "has"
        tiny = f"{self.subject} {where} only values below {self.bounds.tiny:.2g}"
        low = f"{self.subject} {where} only values below {self.bounds.crest:.2g}"
        messages = {_TINY: f"{tiny}, which fp16 would lose", _LOW: f"{low}, too low for fp16"}
        call.explain = lambda code: PumiceError(f"{messages.get(code, self.problem)}: {self.cure}")
        builder.steps.append(call)


def rows_to_judge(view: View, rows: int) -> int:
    """Each row of a chain is judged alone, but a column of single values is judged as a whole."""
    return rows if view.shape and view.size == rows * view.shape[-1] > rows else 1


def check_operands(
    builder: Builder, results: Iterable[Value], name: str, cure: str = CURE, rows: int = 1
) -> View:
    """Gives for each row the least, over the operands, of that row's largest magnitude."""
    least = builder.temporary((rows,), np.float32)
    builder.copy(held(builder, np.array(math.inf, np.float32)).broadcast(least.shape), least)
    demands = {
        (x, source.bounds, isinstance(value, Input)): None
        for value in walk(results)
        for source in value.sources
        for x in source.tensors
        if x.dtype in FLOATS
    }
    for x, bounds, has_rows in demands:
        limits = f"[{bounds.low:.6g}, {bounds.high:.6g}]"
        problem = f"{name} on the NPU got a NaN, or a value outside {limits}"
        view = builder.views[x]
        count = rows_to_judge(view, rows) if has_rows else 1
        lowered = least.address if has_rows and count == rows else None
        Guard(bounds, problem, cure=cure).check(builder, view, count, least=lowered)
    return least
