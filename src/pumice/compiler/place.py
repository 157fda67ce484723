"""Decides whether each node runs on the NPU or the CPU."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from pumice.compiler.chain.expand import can_chain
from pumice.compiler.chain.group import Chain, Grouping
from pumice.compiler.chain.lowering import Chained
from pumice.compiler.lower.route import resident
from pumice.compiler.target import Target
from pumice.errors import PlacementError
from pumice.graph.node import Tensor, parts, root
from pumice.graph.op import Access, Op, Placement, Refusal, Type
from pumice.graph.rewrite import ordered, substituted
from pumice.host.types import FLOATS, Precision

POLICIES = ("auto", "npu", "cpu")

PREFER_NPU = "prefer"
"""The policy of `Device.matmul`: the NPU, unless this board has failed the self-test for it."""

AUTO_FP16 = "auto:float16"
"""As "auto", with the permission to hold floats in fp16 between ops: `Target.may_round`."""

ONLY_MOVES = Placement(False, "it only moves data")
"""For a node that the compiler has added, which any policy leaves to the CPU."""

_ASKED = Placement(True, 'place="npu"')


def require_forms(target: Target, precision: Precision) -> None:
    """Raises `Refusal` if the target may not multiply matrices of this type."""
    if not target.forms(precision):
        raise Refusal(target.objection(f"matmul.{precision.name.lower()}"))


def by_cost(npu_us: float, cpu_us: float, what: str = "") -> Placement:
    reason = f"predicted {npu_us:.0f} us on the NPU and {cpu_us:.0f} us on the CPU{what}"
    return Placement(npu_us <= cpu_us, reason)


def _is_product(node: Tensor) -> bool:
    return node.op.access is Access.PRODUCT


def _chain_cost(nodes: Sequence[Tensor], target: Target) -> Placement:
    """Compares what nodes cost as one chain and on the CPU. Their matmuls run either way."""
    profile, cores = target.profile, len(target.cores)
    npu_us, cpu_us, members = profile.submit_us, 0.0, set(nodes)
    for node in nodes:
        operands = [x for x in node.inputs.values() if not resident(x)]
        read = sum(x.size * x.dtype.itemsize for x in operands)
        moved = read + node.size * node.dtype.itemsize
        staged = sum(x.size * x.dtype.itemsize for x in operands if root(x) not in members)
        npu_us += staged / profile.host_rate
        if _is_product(node):
            cpu_us += profile.submit_us + moved / profile.host_rate
            continue
        cpu_us += moved / profile.cpu_stream_rate
        if node.inputs.get("x", node).dtype != np.int32:  # or it is part of its matmul's task
            npu_us += profile.task_us + read / cores / profile.input_rate
    npu_us += nodes[-1].size * nodes[-1].dtype.itemsize / profile.host_rate
    has_matmul = any(map(_is_product, nodes))
    return by_cost(npu_us, cpu_us, ", its matmuls aside" if has_matmul else "")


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
            self.grouping.leave_out(node, may_join=_is_product(node) and placement.on_npu)
        return placement

    def _settled(self, node: Tensor) -> Placement | None:
        if self.target.driver == "cpu":
            return self._refuse(node, "the device is the CPU")
        if self.policy == "cpu":
            return Placement(False, 'place="cpu"')
        if known := node.placement:  # the planner of convolutions has taken it, or refused it
            return (
                known if known.on_npu or known is ONLY_MOVES else self._refuse(node, known.reason)
            )
        if not node.size or (_is_product(node) and not node.inputs["a"].size):
            return Placement(False, "there is nothing to compute")
        return None

    def _refuse(self, node: Tensor, objection: str) -> Placement:
        if self.policy == "npu":
            raise PlacementError(f'{node} can\'t run on the NPU: {objection}. Use place="auto"')
        if self.policy == PREFER_NPU:
            warnings.warn(f"{node} runs on the CPU: {objection}", RuntimeWarning, stacklevel=2)
        return Placement(False, objection)

    def _choose(self, node: Tensor) -> Placement:
        op, is_asked = node.op, self.policy == "npu"
        if weighed := op.weigh(node, self.target):
            placement = weighed if self.policy == "auto" else _ASKED
            return self._product(node, placement) if _is_product(node) else placement
        if op.access is Access.CAST:
            of_floats = node.dtype in FLOATS and node.inputs["x"].dtype in FLOATS
            if not (is_asked and of_floats and self.grouping.follows_chain(node)):
                return Placement(False, "a cast on its own only moves data")
        if type(op).npu is Op.npu:
            raise Refusal("the NPU has no task for it")
        if not is_asked and (loss := op.npu_loses(node)):
            if node.dtype == np.float16 and op.exact_in_fp16:
                return Placement(False, _chain_cost([node], self.target).reason)
            return Placement(False, f"{loss}, which auto never does unasked")
        self.grouping.add(node)
        return _ASKED

    def _product(self, node: Tensor, placement: Placement) -> Placement:
        on_chip = node.op.settings["on_chip"]
        if placement.on_npu and can_chain(node) and (on_chip or self.grouping.follows_chain(node)):
            try:
                self.grouping.add(node, alone=on_chip and self.policy != "npu")
            except Refusal as refusal:
                return Placement(True, f"{placement.reason}; not in a chain, as {refusal}")
        return placement


def _contracted(chain: Chain, placement: Placement) -> dict[Tensor, Tensor]:
    """Puts one node in a chain's place. The members that others read become its results."""
    inputs = {str(number): x for number, x in enumerate(chain.tensors())}
    results = tuple(Type(member.shape, member.dtype) for member in chain.exported)
    node = Tensor(Chained(chain), *results[0], inputs, results, placement)
    pairs = zip(chain.exported, parts(node), strict=True)
    return {member: replace(part, serial=member.serial) for member, part in pairs}


def placed(
    outputs: Sequence[Tensor],
    target: Target,
    policy: str,
    pace: Callable[[Sequence[object]], None] = lambda kept: None,
) -> list[Tensor]:
    """The outputs of a graph whose computed nodes have placements, and whose chains are nodes."""
    nodes = ordered(outputs)
    placer, placements = _Placer(nodes, outputs, target, policy), {}
    for node in nodes:
        if node.is_computed:
            pace(())
            placements[node] = placer.place(node)
    chained: dict[Tensor, Tensor] = {}
    for chain in placer.grouping.finish():
        members = sorted(chain.members, key=lambda member: member.serial)
        others = [node for node in members if not _is_product(node)]
        if policy == "auto" and others:
            placements |= dict.fromkeys(others, _chain_cost(list(chain.members), target))
        if all(placements[node].on_npu for node in others):
            chained |= _contracted(chain, placements[(others or members)[0]])
    alone = {node: replace(node, placement=where) for node, where in placements.items()}
    return substituted(outputs, alone | chained)
