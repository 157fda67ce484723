"""The ops of a mixture of experts: choose experts, multiply by them, and mix the results.

A pair is a token and one of its `top` experts. Pair `top * t + i` has token t's i-th choice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.lower import experts as lowering
from pumice.compiler.lower.host import Cpu
from pumice.compiler.lower.route import formats, formats_of
from pumice.compiler.place import by_cost, require_forms
from pumice.compiler.schedule import INT8_DEPTH
from pumice.compiler.target import Target
from pumice.compiler.tiles import EXPERT_COLUMNS
from pumice.compiler.view import View
from pumice.graph.node import Tensor, make_node, parts
from pumice.graph.op import Op, Placement, Refusal, Type, Work
from pumice.host.types import Array
from pumice.opset import checks

MOST_EXPERTS = 4096

_FLOAT_BYTES = 4


def _matrix(op: str, name: str, x: Tensor) -> Tensor:
    if checks.floats(op, x).ndim != 2 or not x.shape[1]:
        raise ValueError(f"{op}: {name} must be a matrix with columns, not of shape {x.shape}")
    return x


@dataclass(frozen=True, eq=False)
class Route(Op):
    top: int
    normalises: bool
    name = "route"
    operands = ("x", "router")
    examples = tuple(
        (lambda x, r, n=n: route(x / 8, r, 3, normalises=n), "float32[5, 37]", "float32[6, 37]")
        for n in (False, True)
    )

    def infer(self, x: Tensor, router: Tensor) -> list[Type]:
        if _matrix(self.name, "x", x).shape[1] != _matrix(self.name, "router", router).shape[1]:
            raise ValueError(f"route: x {x.shape} and the router {router.shape} differ in width")
        if not 0 < checks.integer(self.name, "top", self.top) <= len(router) <= MOST_EXPERTS:
            raise ValueError(f"route: can't choose {self.top} of {len(router)} experts")
        return [Type((len(x), self.top), dtype) for dtype in (np.int32, np.float32)]

    def reference(self, x: Array, router: Array) -> tuple[Array, Array]:
        scores = x @ router.T
        chosen = np.argsort(-scores, axis=1, kind="stable")[:, : self.top]
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        kept = np.take_along_axis(odds, chosen, axis=1)
        weights = kept / (kept if self.normalises else odds).sum(axis=1, keepdims=True)
        return np.where(x.any(axis=1, keepdims=True), chosen, -1), weights

    def cpu(self, cpu: Cpu) -> None:
        experts = cpu.view("router").shape[0]
        cpu.call(
            self.name,
            **cpu.rows(),
            router=cpu.dense("router"),
            experts=experts,
            top=self.top,
            normalises=bool(self.normalises),
            scores=cpu.builder.temporary((len(cpu.node), experts), np.float32).address,
            chosen=cpu.out(0).address,
            weights=cpu.out(1).address,
        )

    def work(self, node: Tensor, target: Target, tokens: range) -> Work:
        profile, size = target.profile, node.inputs["router"].size
        reading_us = size * _FLOAT_BYTES / profile.cpu_stream_rate
        return Work(cpu_us=max(reading_us, len(node) * size / profile.cpu_float_macs))

    def counts(self, node: Tensor) -> dict[str, int]:
        return {"MACs": len(node) * node.inputs["router"].size}


def route(x: Any, router: Any, top: int, *, normalises: bool) -> tuple[Tensor, ...]:
    """The `top` likeliest experts of each row of x, and their weights, both [tokens, top].

    The probabilities are softmax(x @ router.T), in float32. If it `normalises`, those of the chosen
    are scaled to add up to 1. A row of zeros, as padding is, needs no expert, and gets -1.
    """
    return parts(make_node(Route(top, normalises), x, router))


def _example(multiply: Callable[..., Tensor], a: Tensor, tokens: int) -> Tensor:
    chosen = np.arange(2 * tokens, dtype=np.int32).reshape(tokens, 2) % 5 % 4 - 1
    stack = np.arange(70 * 3 * EXPERT_COLUMNS, dtype=np.float32).reshape(70, -1) % 7 - 3
    return multiply(a, stack, chosen, 3)


@dataclass(frozen=True, eq=False)
class _ByExpert(Op):
    experts: int
    operands = ("a", "b", "chosen")

    def infer(self, a: Tensor, b: Tensor, chosen: Tensor) -> Type:
        experts = checks.integer(self.name, "experts", self.experts)
        if chosen.dtype != np.int32 or chosen.ndim != 2 or not chosen.size:
            raise ValueError(f"{self.name}: the choices must be int32 [tokens, top], not {chosen}")
        (rows, depth), shapes = _matrix(self.name, "a", a).shape, f"{a.shape} and {b.shape}"
        if rows not in (len(chosen), chosen.size):
            raise ValueError(f"{self.name}: a needs a row for each token or pair of {chosen}")
        if _matrix(self.name, "b", b).shape[0] != depth or depth > INT8_DEPTH:
            raise ValueError(f"{self.name}: the inner sizes of {shapes} differ, or are too large")
        if not 0 < experts <= MOST_EXPERTS or b.shape[1] % (experts * EXPERT_COLUMNS):
            raise ValueError(
                f"{self.name}: b {b.shape} isn't {experts} experts of a multiple of "
                f"{EXPERT_COLUMNS} columns"
            )
        return Type((chosen.size, b.shape[1] // experts), np.float32)

    def reference(self, a: Array, b: Array, chosen: Array) -> Array:
        columns = b.shape[1] // self.experts
        out = np.zeros((chosen.size, columns), np.float32)
        for expert in np.unique(chosen[chosen >= 0]).tolist():
            pairs, own = np.flatnonzero(chosen == expert), b[:, expert * columns :][:, :columns]
            out[pairs] = a[pairs // (chosen.size // len(a))] @ own.astype(np.float32)
        return out

    def counts(self, node: Tensor) -> dict[str, int]:
        return {"MACs": node.size * node.inputs["a"].shape[1]}


class MatmulByExpert(_ByExpert):
    name = "matmul_by_expert"
    examples = (
        (lambda a: _example(matmul_by_expert, a, 1), "float32[1, 70]"),
        (lambda a: _example(matmul_by_expert, a, 11), "float32[22, 70]"),
    )

    @property
    def stacked_weights(self) -> int:
        return self.experts

    def infer(self, a: Tensor, b: Tensor, chosen: Tensor) -> Type:
        found = super().infer(a, b, chosen)
        if not all(format.mode for format in formats(a, b)):
            raise TypeError(f"{self.name} takes float32 rows and scaled weights, not {a} and {b}")
        return found

    def weigh(self, node: Tensor, target: Target) -> Placement:
        """As for any packed weight, submits and loads aren't held against the NPU."""
        require_forms(target, formats_of(node)[1].precision)
        if objection := target.objection("rewritten"):
            raise Refusal(objection)
        npu_us, cpu_us = (lowering.Visits(node, target, npu).steady_us for npu in (True, False))
        return by_cost(npu_us, cpu_us, ", fixed costs aside")

    def lower(self, builder: Builder, node: Tensor) -> list[View]:
        return [lowering.lower(builder, node)]

    def work(self, node: Tensor, target: Target, tokens: range) -> Work:
        return lowering.Visits(node, target, node.on_npu).work()


def matmul_by_expert(a: Any, b: Any, chosen: Any, experts: int) -> Tensor:
    """Each pair's row times its expert's matrix, as float32 [pairs, N].

    `a` has a row for each token or for each pair. `b` is a packed weight or a constant, with the
    matrices of all `experts` side by side. Only those that are `chosen` are read.
    """
    return make_node(MatmulByExpert(experts), a, b, chosen)


class BypassByExpert(_ByExpert):
    name = "bypass_by_expert"
    examples = tuple(
        (lambda a: _example(bypass_by_expert, a, 3), f"float32[{rows}, 70]") for rows in (3, 6)
    )

    def cpu(self, cpu: Cpu) -> None:
        (pairs, columns), rows = cpu.node.shape, cpu.rows("a")
        choice = {
            "chosen": cpu.dense("chosen"),
            "experts": self.experts,
            "top": pairs // rows["rows"],
        }
        weights = {"weights": cpu.dense("b"), "columns": columns}
        cpu.call("bypass", **rows, **weights, **choice, out=cpu.out().address)


def bypass_by_expert(a: Any, b: Any, chosen: Any, experts: int) -> Tensor:
    """As `matmul_by_expert`, for the few inputs that `opset/bypass.py` describes."""
    return make_node(BypassByExpert(experts), a, b, chosen)


class Mix(Op):
    name = "mix"
    operands = ("x", "weights")
    examples = ((lambda x, weights: mix(x, weights), "float32[15, 37]", "float32[5, 3]"),)

    def infer(self, x: Tensor, weights: Tensor) -> Type:
        if len(_matrix(self.name, "x", x)) != _matrix(self.name, "weights", weights).size:
            raise ValueError(
                f"mix: x {x.shape} needs a row for each of the weights {weights.shape}"
            )
        return Type((len(weights), x.shape[1]), np.float32)

    def reference(self, x: Array, weights: Array) -> Any:
        return (x.reshape(*weights.shape, -1) * weights[..., None]).sum(axis=1)

    def cpu(self, cpu: Cpu) -> None:
        (rows, width), operands = cpu.node.shape, {name: cpu.dense(name) for name in self.operands}
        top = cpu.view("weights").shape[1]
        cpu.call(self.name, **operands, rows=rows, top=top, width=width, out=cpu.out().address)


def mix(x: Any, weights: Any) -> Tensor:
    """Adds up the rows of each token's pairs, times their `weights` [tokens, top]."""
    return make_node(Mix(), x, weights)
