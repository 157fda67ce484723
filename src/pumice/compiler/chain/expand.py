"""What an op's `npu` method works with, to express one node as primitives of a chain."""

import math

from pumice.compiler.chain import sources
from pumice.compiler.chain.forms import FP16, Forms
from pumice.compiler.chain.values import FP16_MAX, Bounds, Input, Source, Value
from pumice.compiler.lower.route import formats_of
from pumice.graph.node import Tensor
from pumice.graph.op import Access, Refusal
from pumice.host.types import FLOATS, INTEGERS, Precision

_LARGEST_REST = 16  # half the gap between the largest fp16 values


def domain(node: Tensor) -> tuple[int, ...]:
    """The shape whose leading axes are a node's rows."""
    return (node.inputs["x"] if node.op.access is Access.REDUCTION else node).shape or (1,)


def can_chain(product: Tensor) -> bool:
    """Whether a matmul has one B, and operands that need no rotation."""
    return product.inputs["b"].ndim == 2 and not formats_of(product)[1].is_rounded


def _precision(x: Tensor) -> Precision:
    if x.dtype in FLOATS:
        return FP16
    if x.dtype not in (*INTEGERS, Precision.INT4.dtype):
        raise Refusal(f"the NPU has no {x.dtype}")
    return Precision.INT8 if x.dtype == Precision.INT4.dtype else Precision.of(x.dtype)


class Expansion:
    """`inside` has the operands that are in the chain. `is_last`: only the CPU wants the result.

    The op may set the other attributes, which tell the CPU what to check.
    """

    multiplies = False
    """Whether its result shrinks with each of its operands."""
    hides_nan = False
    """Whether a NaN in an operand may not reach the result."""
    faintest: float | None = None
    """The least that a row's largest result must be, if fp16's range isn't the only limit."""
    vanishing: float | None = None
    """From operands that are this small, a row of zeros may be an underflow and not the answer."""
    is_positive = False
    """Whether each result is above zero, so that a row of zeros is always an underflow."""

    def __init__(self, forms: Forms, node: Tensor, inside: dict[str, Value], is_last: bool) -> None:
        self.forms, self.node, self.inside, self.is_last = forms, node, inside, is_last
        self.value: Value = node.op.npu(self)

    def operand(self, name: str = "x", limits: Bounds | None = None) -> Value:
        """`limits` are what the CPU demands of it, by default that fp16 can hold it."""
        if name in self.inside:
            return self.inside[name]
        x = self.node.inputs[name]
        shape = x.shape if self.node.op.access is Access.PRODUCT else domain(self.node)
        source = sources.matrix(x, shape, limits)
        return Input(precision=_precision(x), width=shape[-1], source=source)

    def vector(
        self, name: str, limits: Bounds | None = None, always: bool = False
    ) -> Source | None:
        """An operand from outside that is the same for every row.

        A lone row counts only if it is broadcast, or with `always`.
        """
        x, node = self.node.inputs[name], self.node
        repeats = x.size < node.size or x.ndim < node.ndim or always
        if name in self.inside or not repeats or math.prod(x.shape[:-1]) > 1:
            return None
        return sources.matrix(x, domain(node)[-1:], limits)

    def fp16_parts(self) -> list[Value]:
        """A float32 x as fp16, and what that leaves."""
        x, width = self.node.inputs["x"], domain(self.node)[-1]
        return [
            Input(precision=FP16, width=width, source=sources.fp16_part(x, part), largest=largest)
            for part, largest in enumerate((FP16_MAX, _LARGEST_REST))
        ]
