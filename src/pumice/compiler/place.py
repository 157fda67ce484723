"""Decides whether each node runs on the NPU or the CPU."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pumice.compiler.chain.attention import Core
from pumice.compiler.chain.expand import can_chain
from pumice.compiler.chain.forms import Refusal
from pumice.compiler.chain.group import Chain, Grouping, root
from pumice.compiler.graph import FLOATS, LEAVES, VIEWS, Tensor
from pumice.compiler.lower import attention, matmul, route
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


_ASKED = Placement(True, 'place="npu"')


def _objection(node: Tensor, target: Target) -> str:
    """Why a matmul or paged attention can't run on the NPU, or nothing."""
    if node.op == "matmul":
        precision = node.attributes["encodings"][0].precision
    else:
        precision = Precision.FLOAT16
        if node.shape[-1] > attention.NPU_HEAD_DIM:
            return f"its heads are wider than {attention.NPU_HEAD_DIM}"
    if target.forms(precision):
        return ""
    return target.objection(f"matmul.{precision.name.lower()}")


def _by_cost(npu_us: float, cpu_us: float, what: str = "") -> Placement:
    reason = f"predicted {npu_us:.0f} us on the NPU and {cpu_us:.0f} us on the CPU{what}"
    return Placement(npu_us <= cpu_us, reason)


def _place_matmul(node: Tensor, target: Target) -> Placement:
    schedule, profile = route.schedule(node, target), target.profile
    depth, columns = node.inputs["b"].shape[-2:]
    precision = schedule.form.precision
    weight_bytes = precision.nbytes(depth * columns) * (node.size // node.shape[-2] // columns)
    cpu_us = profile.on_cpu(Workload(precision, node.size * depth, 0, weight_bytes, 0))
    cost = schedule.cost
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


def _chain_cost(nodes: Sequence[Tensor], target: Target) -> Placement:
    """Compares what nodes cost as one chain and on the CPU. Their matmuls run either way."""
    profile, cores = target.profile, len(target.cores)
    npu_us, cpu_us = profile.submit_us, 0.0
    for node in nodes:
        operands = [x for x in node.inputs.values() if x.op != "weight"]
        read = sum(x.size * x.dtype.itemsize for x in operands)
        moved = read + node.size * node.dtype.itemsize
        staged = sum(x.size * x.dtype.itemsize for x in operands if root(x) not in nodes)
        npu_us += staged / profile.host_rate
        if node.op == "matmul":
            cpu_us += profile.submit_us + moved / profile.host_rate
            continue
        cpu_us += moved / profile.cpu_stream_rate
        if node.inputs.get("x", node).dtype != np.int32:  # or it is part of its matmul's task
            npu_us += profile.task_us + read / cores / profile.input_rate
    npu_us += nodes[-1].size * nodes[-1].dtype.itemsize / profile.host_rate
    has_matmul = any(node.op == "matmul" for node in nodes)
    return _by_cost(npu_us, cpu_us, ", its matmuls aside" if has_matmul else "")


class _Placer:
    def __init__(
        self, nodes: Sequence[Tensor], outputs: Sequence[Tensor], target: Target, policy: str
    ) -> None:
        self.target = target
        self.policy = policy
        self.grouping = Grouping(target, nodes, outputs)

    def place(self, node: Tensor) -> Placement:
        placement = self._settled(node)
        if not placement:
            try:
                placement = self._choose(node)
            except Refusal as refusal:
                placement = self._refuse(node, str(refusal))
        if node not in self.grouping.chains:
            self.grouping.leave_out(node, may_join=node.op == "matmul" and placement.on_npu)
        return placement

    def _settled(self, node: Tensor) -> Placement | None:
        if self.target.driver == "cpu":
            return self._refuse(node, "the device is the CPU")
        if self.policy == "cpu":
            return Placement(False, 'place="cpu"')
        if not node.size or (node.op == "matmul" and matmul.is_empty(node)):
            return Placement(False, "there is nothing to compute")
        return None

    def _refuse(self, node: Tensor, objection: str) -> Placement:
        if self.policy == "npu":
            raise PlacementError(f'{node} can\'t run on the NPU: {objection}. Use place="auto"')
        if self.policy == PREFER_NPU:
            warnings.warn(f"{node} runs on the CPU: {objection}", RuntimeWarning, stacklevel=2)
        return Placement(False, objection)

    def _choose(self, node: Tensor) -> Placement:
        if node.op == "attention" and node.attributes["bound"] is not None:
            node.attributes["core"] = Core(self.target, node)
            return Placement(True, "the bound asks for the chain")
        if node.op in ("matmul", "attention"):
            return self._product(node)
        if node.op == "astype" and (self.policy != "npu" or not self.grouping.follows_chain(node)):
            return Placement(False, "a cast on its own only moves data")
        if self.policy != "npu" and node.dtype in FLOATS:
            if node.dtype == np.float16 and node.op in ("add", "mul", "scale", "row_max"):
                return Placement(False, _chain_cost([node], self.target).reason)
            return Placement(False, "the NPU would round it to fp16, which auto never does unasked")
        self.grouping.add(node)
        return _ASKED

    def _product(self, node: Tensor) -> Placement:
        if objection := _objection(node, self.target):
            raise Refusal(objection)
        placement = _ASKED
        if self.policy == "auto":
            placement = (_place_matmul if node.op == "matmul" else _place_attention)(
                node, self.target
            )
        if node.op != "matmul" or not placement.on_npu or not can_chain(node):
            return placement
        on_chip = node.attributes["on_chip"]
        if on_chip or self.grouping.follows_chain(node):
            try:
                self.grouping.add(node, alone=on_chip and self.policy != "npu")
            except Refusal as refusal:
                return Placement(True, f"{placement.reason}; not in a chain, as {refusal}")
        return placement


def place(
    nodes: Sequence[Tensor],
    outputs: Sequence[Tensor],
    target: Target,
    policy: str,
    pace: Callable[[Sequence[object]], None] = lambda kept: None,
) -> tuple[dict[Tensor, Placement], list[Chain]]:
    """Where each computed node runs, and the chains that some of those on the NPU form."""
    placer = _Placer(nodes, outputs, target, policy)
    placements = {}
    for node in nodes:
        if node.op not in LEAVES + VIEWS:
            pace(())
            placements[node] = placer.place(node)
    chains = []
    for chain in placer.grouping.finish():
        others = [node for node in chain.members if node.op != "matmul"]
        if policy == "auto" and others:
            placements |= dict.fromkeys(others, _chain_cost(list(chain.members), target))
        if all(placements[node].on_npu for node in others):
            chains.append(chain)
    return placements, chains
