"""Chooses the order in which nodes add their steps, so that the CPU works while the NPU does.

A product pauses where it would wait for its jobs. If another node has all its operands by then, it
goes next. Otherwise, or once the jobs have probably ended, the product goes on. So independent
nodes overlap, and a chain of dependent ones keeps the order in which it was traced.
"""

import heapq
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence

from pumice.compiler.lower.route import zone_of
from pumice.compiler.target import Target
from pumice.graph.leaves import PackedWeight
from pumice.graph.node import Tensor

_MOST_PAUSED = 2  # one product for the NPU to run, and one to follow it
_REACH = 192  # nodes beyond a paused one that may go early, and so hold memory for longer


def _needs(nodes: Sequence[Tensor]) -> dict[Tensor, set[Tensor]]:
    """Beside its operands, a node may depend on others through memory."""
    needs = {node: set(node.inputs.values()) for node in nodes}
    # Handed-over sums are written out by the product that takes them.
    products = (x for x in nodes if x.op.stacked_weights)
    writers = {x.inputs["a"]: x for x in products if x.op.settings.get("takes_sums")}
    for node in nodes:
        needs[node] |= {writers[x] for x in node.inputs.values() if x in writers} - {node}
    for earlier, later in itertools.pairwise(x for x in nodes if x.op.settings.get("cache")):
        needs[later].add(earlier)
    return needs


def _zone(node: Tensor) -> int:
    return zone_of(node) if node.op.stacked_weights else 0


def interleave(
    nodes: Sequence[Tensor], target: Target, lower: Callable[[Tensor], Iterator[float]]
) -> None:
    """Runs `lower` of each node to its end. It yields for how long its jobs will be running."""
    numbers, needs = {node: i for i, node in enumerate(nodes)}, _needs(nodes)
    users, missing = defaultdict(list), Counter({x: len(own) for x, own in needs.items()})
    for node, own in needs.items():
        for x in own:
            users[x].append(node)
    ready = [i for i, node in enumerate(nodes) if not needs[node]]
    paused = deque[tuple[Tensor, Iterator[float]]]()
    spare_us = 0.0

    def may_start(node: Tensor) -> bool:
        if not paused:
            return True
        # The kernel can't switch to another zone while a job runs.
        fits = not node.on_npu or _zone(node) == _zone(paused[0][0])
        is_near = numbers[node] < numbers[paused[0][0]] + _REACH
        return fits and is_near and len(paused) < _MOST_PAUSED and spare_us > 0

    while ready or paused:
        if ready and may_start(nodes[ready[0]]):
            node = nodes[heapq.heappop(ready)]
            steps = lower(node)
            read = (x for x in node.inputs.values() if not isinstance(x.op, PackedWeight))
            if node.is_computed:
                spare_us -= sum(x.size * x.dtype.itemsize for x in read) / target.profile.host_rate
        else:
            node, steps = paused.popleft()
        if (busy_us := next(steps, None)) is not None:
            paused.append((node, steps))
            spare_us = busy_us
            continue
        for user in users[node]:
            missing[user] -= 1
            if not missing[user]:
                heapq.heappush(ready, numbers[user])
