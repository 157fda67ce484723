"""Replaces groups of nodes that match a pattern. The patterns are in `opset/fusions.py`."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pumice.compiler.target import Target
from pumice.graph.node import Tensor
from pumice.graph.op import Access, Op
from pumice.graph.rewrite import count_uses, ordered, substituted


class Pattern(NamedTuple):
    """A node of that op, which is called `name`, and patterns or names for its first operands.

    Reshapes that keep the rows may lie between a node and an operand's pattern. With `anywhere`
    the node may be on the NPU, since the CPU prepares its operands all the same.
    """

    op: type[Op]
    name: str
    operands: tuple["Pattern | str", ...] = ()
    commutes: bool = False
    anywhere: bool = False


class Fusion(NamedTuple):
    """`fuse` gets the matched nodes by name, and gives the node that replaces them, or None."""

    pattern: Pattern
    fuse: Callable[..., Tensor | None]


FUSIONS: list[Fusion] = []
LATER_PASSES: list[Callable[[Sequence[Tensor], Target], list[Tensor]]] = []
"""Those that join fused nodes, which a pattern can't do where a node has several users."""


def _may_fuse(node: Tensor, anywhere: bool) -> bool:
    """A product takes in only work that the CPU would do in fp32."""
    is_fp32 = all(x.dtype == np.float32 for x in (node, *node.inputs.values()))
    is_placed = anywhere or not node.on_npu
    return node.op.access is Access.PRODUCT or (is_fp32 and node.size > 0 and is_placed)


class _Fuser:
    def __init__(self, outputs: Sequence[Tensor], pause: Callable[[], None]) -> None:
        nodes = ordered(outputs)
        self._uses = count_uses(nodes, outputs)
        self.new: dict[Tensor, Tensor] = {}
        for node in nodes:
            pause()
            matches = ((f, found) for f in FUSIONS for found in self._matches(f.pattern, node))
            for fusion, found in matches:
                if (fused := fusion.fuse(**found)) is not None:
                    self.new[node] = fused
                    break

    def _matches(self, pattern: Pattern, node: Tensor) -> Iterator[dict[str, Tensor]]:
        if not isinstance(node.op, pattern.op) or not _may_fuse(node, pattern.anywhere):
            return
        inputs = list(node.inputs.values())
        for order in [inputs, inputs[::-1]][: 1 + pattern.commutes]:
            ways = [{pattern.name: node}]
            for part, x in zip(pattern.operands, order, strict=False):
                ways = [way | more for way in ways for more in self._operand(part, x)]
            yield from ways

    def _operand(self, pattern: Pattern | str, x: Tensor) -> Iterator[dict[str, Tensor]]:
        """A node that is fused away must have no other user."""
        if isinstance(pattern, str):
            yield {pattern: x}
        elif self._uses[x] <= 1:
            x = self.new.get(x, x)
            if x.op.keeps_order and x.inputs["x"].shape[-1:] == x.shape[-1:]:
                yield from self._operand(pattern, x.inputs["x"])
            else:
                yield from self._matches(pattern, x)


def fused(outputs: Sequence[Tensor], target: Target, pause: Callable[[], None]) -> list[Tensor]:
    """The outputs of a placed graph, with its fusions made. `pause` lets others have a turn."""
    made = substituted(outputs, _Fuser(outputs, pause).new)
    for later in LATER_PASSES:
        pause()
        made = later(made, target)
    pause()
    return made
