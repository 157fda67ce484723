"""The matrix product, alone and with the work around it that the compiler has fused into it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.chain import sources
from pumice.compiler.chain.expand import Expansion
from pumice.compiler.chain.values import Value
from pumice.compiler.lower import matmul as lowering
from pumice.compiler.lower import route
from pumice.compiler.place import by_cost, require_forms
from pumice.compiler.target import CPU, Target
from pumice.compiler.view import View
from pumice.graph.formats import Mode
from pumice.graph.node import Tensor, lift, make_node, method
from pumice.graph.op import Access, Op, Placement, Type, Work
from pumice.host.types import FLOATS, Array
from pumice.isa.geometry import Workload
from pumice.opset.activations import Silu
from pumice.opset.norms import RmsNorm

_BLOCK = 4096  # columns of B that the reference widens at a time
_FLOAT_BYTES = 4


def _batch(a: Tensor, b: Tensor) -> tuple[int, ...]:
    shapes = f"{a.shape} and {b.shape}"
    if not a.ndim or not b.ndim:
        raise ValueError(f"matmul takes no scalars, but the shapes are {shapes}")
    if a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ValueError(f"matmul: the inner sizes of {shapes} differ")
    try:
        return np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"matmul: the batches of {shapes} don't broadcast") from None


@dataclass(frozen=True, eq=False)
class Matmul(Op):
    """Of two matrices, or of two batches of them."""

    on_chip: bool = False
    name = "matmul"
    operands = ("a", "b")
    access = Access.PRODUCT
    examples = (
        (lambda a, b: a @ b, "float32[3, 5, 70]", "float32[70, 37]"),
        (lambda a, b: a @ b, "int8[2, 1, 5, 70]", "int4[3, 70, 37]"),
        (lambda a, b: matmul(a, b, accumulate_on_chip=True), "float16[70]", "float16[70, 37]"),
    )

    def infer(self, a: Tensor, b: Tensor) -> Type:
        batch = _batch(a, b)
        if min(a.ndim, b.ndim) < 2 or (b.ndim == 2 < a.ndim):
            raise ValueError(f"matmul: {a} and {b} must be reshaped to matrices first")
        if self.on_chip and a.dtype not in FLOATS:
            raise TypeError(f"matmul: accumulate_on_chip is for floats, not {a.dtype}")
        if self.on_chip and b.ndim > 2:
            raise ValueError(f"matmul: accumulate_on_chip takes one matrix as b, not {b.shape}")
        format = route.formats(a, b)[0]
        exact = not format.precision.is_float and format.mode is Mode.COPY
        return Type((*batch, a.shape[-2], b.shape[-1]), np.int32 if exact else np.float32)

    def reference(self, a: Array, b: Array) -> Any:
        a = a if a.dtype.kind == "f" else a.astype(np.float64)  # which is exact for integers
        starts = range(0, b.shape[-1], _BLOCK) or [0]
        return np.concatenate([a @ b[..., i : i + _BLOCK].astype(a.dtype) for i in starts], -1)

    def npu(self, chain: Expansion) -> Value:
        b, chain.multiplies = chain.node.inputs["b"], True
        weights = route.resident(b) or sources.matrix(b, b.shape)
        product = chain.forms.product(chain.operand("a"), weights, b.shape[1])
        return chain.forms.narrow(product) if self.on_chip else product

    def weigh(self, node: Tensor, target: Target) -> Placement:
        precision = route.formats_of(node)[1].precision
        require_forms(target, precision)
        schedule, profile = route.schedule(node, target), target.profile
        depth, columns = node.inputs["b"].shape[-2:]
        weight_bytes = precision.nbytes(depth * columns) * math.prod(node.shape[:-2])
        cpu_us = profile.on_cpu(Workload(precision, node.size * depth, 0, weight_bytes, 0))
        if not schedule.resident:
            # Either side lays the operands out and collects the sums, so that decides nothing.
            return by_cost(schedule.cost.device_us, cpu_us)

        # Packing a weight says that it is for the NPU, so it stays there unless the CPU is the
        # faster at a steady rate: submits and loads aren't held against a small one.
        cores = len(target.cores)
        rows = schedule.matrices(node.shape[0], depth, columns)[0].rows
        share = Workload(precision, rows * depth * columns // cores, 0, weight_bytes // cores, 0)
        return by_cost(max(profile.limits(share, cores).values()), cpu_us, ", fixed costs aside")

    def lower(self, builder: Builder, node: Tensor) -> list[View]:
        return [lowering.lower(builder, node)]

    def work(self, node: Tensor, target: Target, tokens: range) -> Work:
        profile, a = target.profile, node.inputs["a"]
        schedule = route.schedule(node, target if node.on_npu else CPU)
        precision, cost = schedule.form.precision, schedule.cost
        names = ("addend",) if self.settings.get("takes_sums") else ("a", "gate", "addend")
        floats = [node.inputs[name] for name in names if name in node.inputs]
        read = sum(x.size for x in floats) * _FLOAT_BYTES
        if not node.on_npu:
            work = Workload(precision, node.size * a.shape[-1], 0, cost.weight_bytes, 0)
            read += node.size * _FLOAT_BYTES
            cpu_us = profile.on_cpu(work) + read / profile.host_rate
            return Work(cpu_us=cpu_us, streamed=cost.weight_bytes)
        # The schedule's own host time has A once, in the NPU's type.
        read -= precision.nbytes(a.size) * schedule.form.halves
        host_us = cost.call_us - cost.device_us + read / profile.host_rate
        return Work(cost.device_us, host_us, cost.tasks, cost.submits, len(schedule.waves))

    def counts(self, node: Tensor) -> dict[str, int]:
        macs = node.size * node.inputs["a"].shape[-1]
        return {"matrices": math.prod(node.shape[:-2]), "MACs": macs}


@method
def matmul(a: Any, b: Any, *, accumulate_on_chip: bool = False) -> Any:
    """As `numpy.matmul`. `b` may be a packed weight.

    With `accumulate_on_chip`, the NPU adds up the slices of a deep float product itself. That
    spares the CPU a pass, but rounds to fp16 after each slice.
    """
    a, b = lift(a), lift(b)
    shape, depth = (*_batch(a, b), *a.shape[-2:-1], *b.shape[1:][-1:]), a.shape[-1]
    if b.ndim == 1:
        b = b.reshape(depth, 1)
    if b.ndim == 2:  # one B for the whole batch, whose rows can then share its tasks
        a = a.reshape(math.prod(a.shape[:-1]), depth)
    elif a.ndim == 1:
        a = a.reshape(1, depth)
    return make_node(Matmul(bool(accumulate_on_chip)), a, b).reshape(shape)


FUSED = {
    "norm_weight": "rms_norm",
    "gate": "swiglu",
    "input_scales": "scale",
    "bias": "bias",
    "addend": "add",
}
"""The operands that fusion can give a product, and what `explain` calls each."""


@dataclass(frozen=True, eq=False)
class FusedMatmul(Matmul):
    """A is normalised or gated while it is staged, and the sums get a bias and an addend.

    `fused` names its operands after A and B. Only the compiler makes this op.
    """

    fused: tuple[str, ...] = ()
    eps: float = 0
    leaves_sums: bool = False
    takes_sums: bool = False
    """These two say that sums pass between products, which `handover.py` explains."""

    def title(self, node: Tensor) -> str:
        a, b = (list(node.inputs[name].shape) for name in "ab")
        names = " + ".join([self.name, *(FUSED[name] for name in self.fused)])
        return f"{names} {a} {b} -> {'sums for the next' if self.leaves_sums else node.dtype}"

    def reference(self, a: Array, b: Array, *others: Array) -> Any:
        given = dict(zip(self.fused, others, strict=True))
        if "norm_weight" in given:
            a = RmsNorm(self.eps).reference(a, given["norm_weight"]).astype(a.dtype)
        if "gate" in given:
            a = a * Silu(None, None).reference(given["gate"])
        if "input_scales" in given:
            a = a * given["input_scales"]
        return super().reference(a, b) + given.get("bias", 0) + given.get("addend", 0)
