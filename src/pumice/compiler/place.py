"""Decides whether each node runs on the NPU or the CPU."""

import warnings
from typing import NamedTuple

from pumice.compiler.graph import Tensor
from pumice.compiler.lower import attention, matmul
from pumice.compiler.target import Target
from pumice.errors import PlacementError
from pumice.host.types import Precision
from pumice.isa.geometry import Workload

POLICIES = ("auto", "npu", "cpu")

PREFER_NPU = "prefer"
"""The policy of `Device.matmul`: the NPU, unless this board has failed the self-test for it."""


class Placement(NamedTuple):
    on_npu: bool
    reason: str


def _objection(node: Tensor, target: Target) -> str:
    """Why a node can't run on the NPU, or nothing."""
    if node.op == "matmul":
        precision = node.attributes["encodings"][0].precision
    elif node.op == "attention":
        precision = Precision.FLOAT16
        if node.shape[-1] > attention.NPU_HEAD_DIM:
            return f"its heads are wider than {attention.NPU_HEAD_DIM}"
    else:
        return "it has no NPU program"
    if target.forms(precision):
        return ""
    return target.objection(f"matmul.{precision.name.lower()}")


def _by_cost(npu_us: float, cpu_us: float, what: str = "") -> Placement:
    reason = f"predicted {npu_us:.0f} us on the NPU and {cpu_us:.0f} us on the CPU{what}"
    return Placement(npu_us <= cpu_us, reason)


def _place_matmul(node: Tensor, target: Target) -> Placement:
    schedule, profile = matmul.schedule(node, target), target.profile
    depth, columns = node.inputs["b"].shape[-2:]
    precision = schedule.form.precision
    weight_bytes = precision.nbytes(depth * columns) * (node.size // node.shape[-2] // columns)
    cpu_us = profile.on_cpu(Workload(precision, node.size * depth, 0, weight_bytes, 0))
    cost = schedule.cost()
    if not schedule.resident:
        # Either side lays the operands out and collects the sums, so that part decides nothing.
        return _by_cost(cost.device_us, cpu_us)

    # Packing a weight says that it is for the NPU, so it stays there unless the CPU is the faster
    # at a steady rate: submits and loads aren't held against a small one.
    cores = len(target.cores)
    rows = schedule.matrices(node.shape[0], depth, columns)[0].rows
    share = Workload(precision, rows * depth * columns // cores, 0, weight_bytes // cores, 0)
    return _by_cost(max(profile.limits(share, cores).values()), cpu_us, ", fixed costs aside")


def _place_attention(node: Tensor, target: Target) -> Placement:
    if node.attributes["pages"]:
        if node.shape[0] == 1:
            return Placement(False, "one query can't repay two submits for each page")
        return Placement(True, "prefill")
    tokens = node.inputs["k"].shape[0]
    cpu_us = target.profile.on_cpu(Workload(Precision.FLOAT16, 2 * node.size * tokens, 0, 0, 0))
    # Either side pays for the softmax.
    return _by_cost(attention.npu_cost(node, target, 0, tokens).npu_us, cpu_us)


def place(node: Tensor, target: Target, policy: str) -> Placement:
    if target.driver == "cpu" and policy != "npu":
        return Placement(False, "the device is the CPU")
    if policy == "cpu":
        return Placement(False, 'place="cpu"')
    if not node.size or (node.op == "matmul" and matmul.is_empty(node)):
        return Placement(False, "there is nothing to compute")
    if objection := "the device is the CPU" if target.driver == "cpu" else _objection(node, target):
        if policy == "npu":
            raise PlacementError(f'{node} can\'t run on the NPU: {objection}. Use place="auto"')
        if policy == PREFER_NPU:
            warnings.warn(f"{node} runs on the CPU: {objection}", RuntimeWarning, stacklevel=2)
        return Placement(False, objection)
    if policy != "auto":
        return Placement(True, 'place="npu"')
    return _place_matmul(node, target) if node.op == "matmul" else _place_attention(node, target)
