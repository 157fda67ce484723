"""Folds the CPU nodes around a matmul into the passes that it makes over its operands anyway.

A norm or a SwiGLU gate happens while A is staged, and a bias or a residual while sums are gathered.
Each keeps its fp32 arithmetic, so fusing changes no accuracy.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from pumice.compiler.graph import Tensor, ordered
from pumice.compiler.place import Placement


class _Fuser:
    def __init__(self, outputs: Sequence[Tensor], placements: dict[Tensor, Placement]) -> None:
        self.nodes = ordered(outputs)
        self.placements = placements
        self.uses = Counter([*outputs, *(x for n in self.nodes for x in n.inputs.values())])

    def on_host(self, node: Tensor, op: str) -> bool:
        """Whether a node is an fp32 `op` on the CPU."""
        if node.op != op or self.placements[node].on_npu or not node.size:
            return False
        return all(x.dtype == np.float32 for x in (node, *node.inputs.values()))

    def can_absorb(self, node: Tensor, op: str) -> bool:
        return self.on_host(node, op) and self.uses[node] == 1

    def fuse_prologue(self, product: Tensor) -> None:
        a = product.inputs["a"]
        if product.ndim != 2 or not product.attributes["encodings"][0].mode:
            return
        if self.can_absorb(a, "rms_norm"):
            product.inputs.update(a=a.inputs["x"], norm_weight=a.inputs["weight"])
            product.attributes["eps"] = a.attributes["eps"]
        elif self.can_absorb(a, "mul") and not a.attributes:
            for gated, other in (a.inputs.values(), reversed(a.inputs.values())):
                if self.can_absorb(gated, "silu") and gated.shape == other.shape:
                    product.inputs.update(a=other, gate=gated.inputs["x"])
                    return

    def fuse_epilogue(self, node: Tensor) -> None:
        """The add becomes the matmul, so that its own users needn't change."""
        if not self.on_host(node, "add") or node.ndim != 2:
            return
        for product, other in (node.inputs.values(), reversed(node.inputs.values())):
            if product.op != "matmul" or self.uses[product] > 1 or product.shape != node.shape:
                continue
            name = {node.shape: "addend", node.shape[-1:]: "bias"}.get(other.shape)
            if not name or {name, "addend"} & set(product.inputs) or not product.inputs["a"].size:
                continue
            node.op, node.attributes = product.op, product.attributes
            node.inputs = {**product.inputs, name: other}
            self.placements[node] = self.placements[product]
            return


def fuse(outputs: Sequence[Tensor], placements: dict[Tensor, Placement]) -> None:
    """Rewrites the graph in place."""
    fuser = _Fuser(outputs, placements)
    for node in fuser.nodes:
        if node.op == "matmul":
            fuser.fuse_prologue(node)
        else:
            fuser.fuse_epilogue(node)
