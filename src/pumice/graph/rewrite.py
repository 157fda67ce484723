"""Walks a graph, and makes a new one in which some nodes are replaced."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

from pumice.graph.node import Tensor


def ordered(outputs: Iterable[Tensor], given: Container[Tensor] = ()) -> list[Tensor]:
    """Every node that the outputs need, in the order of tracing, but each after its inputs.

    The nodes that are `given` need nothing.
    """

    def needs(node: Tensor) -> Iterable[Tensor]:
        return () if node in given else node.inputs.values()

    found: set[Tensor] = set()
    pending = list(outputs)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += needs(node)
    order: dict[Tensor, None] = {}
    # A node that a pass adds has a late number, and its first user brings it forward.
    pending = sorted(found, key=lambda node: -node.serial)
    while pending:
        if missing := [x for x in needs(pending[-1]) if x not in order]:
            pending += sorted(missing, key=lambda node: -node.serial)
        else:
            order[pending.pop()] = None
    return list(order)


def count_uses(nodes: Iterable[Tensor], outputs: Iterable[Tensor]) -> Counter[Tensor]:
    return Counter([*outputs, *(x for node in nodes for x in node.inputs.values())])


def substituted(outputs: Sequence[Tensor], new: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """The outputs of a graph in which each key of `new` has become its value.

    A new node may read old ones, which are replaced in their turn. A node whose inputs have
    changed is copied, and the rest are shared with the old graph.
    """
    done: dict[Tensor, Tensor] = {}
    pending = list(outputs)
    while pending:
        node = pending[-1]
        needed = [new[node]] if node in new else node.inputs.values()
        if missing := [x for x in needed if x not in done]:
            pending += missing
        elif pending.pop() in done:
            continue
        elif node in new:
            done[node] = done[new[node]]
        elif all(done[x] is x for x in needed):
            done[node] = node
        else:
            done[node] = replace(node, inputs={name: done[x] for name, x in node.inputs.items()})
    return [done[output] for output in outputs]
