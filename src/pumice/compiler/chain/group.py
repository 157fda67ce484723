"""Gathers nodes into chains.

Nodes join in the order of tracing. A chain has one number of rows, and closes once anything outside
it reads one of its results, so no chain ever waits for work that waits for it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from pumice.compiler.chain.expand import Expansion, can_chain, domain
from pumice.compiler.chain.forms import Forms, columns
from pumice.compiler.chain.values import BLOCK, Input, Product, Value, is_int16_in_rows, walk
from pumice.compiler.lower.route import resident
from pumice.compiler.target import Target
from pumice.compiler.view import View
from pumice.graph.node import Tensor, root
from pumice.graph.op import Access
from pumice.host.types import Precision

_GENERATIONS = 128  # emitting a value recurses into its operands, with up to five frames for each


class Chain:
    def __init__(self, target: Target, rows: int) -> None:
        self.forms = Forms(target, rows)
        self.members: dict[Tensor, Expansion] = {}
        self.exported: list[Tensor] = []

    @property
    def name(self) -> str:
        return ", ".join(dict.fromkeys(node.op.name for node in self.members))

    def tensors(self) -> list[Tensor]:
        """What it reads of the graph."""
        values = walk(self.members[node].value for node in self.exported)
        read = [x for value in values for source in value.sources for x in source.tensors]
        weights = [x for node in self.members for x in node.inputs.values() if resident(x)]
        return list(dict.fromkeys([*read, *weights]))


def _first_column(view: Tensor) -> int | None:
    """Where a view starts, if it keeps its operand's rows and begins on a block of columns."""
    x = view.inputs["x"]
    if not x.ndim or not view.ndim:
        return None
    if view.op.keeps_order:
        return 0 if view.shape[-1] == x.shape[-1] else None
    whole = View.dense(0, x.shape, np.int8)
    part = view.op.locate(None, whole)
    keeps_rows = part.shape[:-1] == x.shape[:-1] and part.strides == whole.strides
    return part.address if keeps_rows and part.address % BLOCK == 0 else None


def _is_view(x: Tensor) -> bool:
    return x.op.access is Access.VIEW


def _ends_chain(node: Tensor, value: Value) -> bool:
    """Whether a member lies in a form that only the CPU reads, or at the end of a long path."""
    is_deep = value.generation >= _GENERATIONS and value.precision is not Precision.INT32
    return is_deep or node.op.access is Access.REDUCTION


class Grouping:
    def __init__(self, target: Target, nodes: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._target = target
        self._users: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
        for node in nodes:
            for x in node.inputs.values():
                self._users[x].append(node)
        self._outputs = Counter(outputs)
        self._open: dict[int, Chain] = {}
        self._waiting: set[Tensor] = set()  # matmuls that their first user may take along
        self._read: set[Tensor] = set(map(root, outputs))
        self.chains: dict[Tensor, Chain] = {}

    def follows_chain(self, node: Tensor) -> bool:
        """Whether the node's first operand is in an open chain, or for a cast could be."""
        x = next(iter(node.inputs.values()))
        chain = self._open.get(math.prod(domain(node)[:-1]))
        waits = node.op.access is Access.CAST and root(x) in self._waiting
        return self._reaches(x, chain) and (waits or root(x) not in self._waiting)

    def leave_out(self, node: Tensor, *, may_join: bool = False) -> None:
        self._note_reads(list(node.inputs.values()), None)
        if may_join and can_chain(node):
            self._waiting.add(node)

    def add(self, node: Tensor, *, alone: bool = False) -> None:
        """Raises `Refusal`, and changes nothing, if the node has no primitives."""
        rows = math.prod(domain(node)[:-1])
        chain = None if alone else self._open.get(rows)
        inside = [] if alone else self._inside(node, chain)
        outside = [x for name, x in node.inputs.items() if name not in inside]
        if chain and any(root(x) in chain.members for x in outside):
            chain = None
            inside = self._inside(node, None)
        chain = chain or Chain(self._target, rows)

        joined: dict[Tensor, Expansion] = {}
        operands = {name: self._value(node.inputs[name], chain, joined) for name in inside}
        joined[node] = Expansion(chain.forms, node, operands, self._is_last(node))
        chain.members |= joined
        self.chains |= dict.fromkeys(joined, chain)
        self._waiting -= set(joined)
        self._note_reads([x for name, x in node.inputs.items() if name not in inside], chain)
        if not alone:
            self._open[rows] = chain

    def finish(self) -> list[Chain]:
        chains = list(dict.fromkeys(self.chains.values()))
        for chain in chains:
            chain.exported = [node for node in chain.members if node in self._read]
        return chains

    def _note_reads(self, operands: list[Tensor], reader: Chain | None) -> None:
        for x in map(root, operands):
            self._read.add(x)
            self._waiting.discard(x)
            chain = self.chains.get(x)
            if chain and chain is not reader and self._open.get(chain.forms.rows) is chain:
                del self._open[chain.forms.rows]

    def _inside(self, node: Tensor, chain: Chain | None) -> list[str]:
        names = []
        for name, x in node.inputs.items():
            member = chain.members.get(root(x)) if chain else None
            value = member.value if member else None
            is_fresh = not value or (isinstance(value, Product) and isinstance(value.x, Input))
            takes = node.op.access is not Access.PRODUCT or root(x) not in self._waiting
            if value and is_int16_in_rows(value):
                takes = node.op.is_table
            if takes and self._reaches(x, chain) and node.op.reads_chain(node, name, is_fresh):
                names.append(name)
        # A matmul that the CPU must also hand over can't be part of the chain that it feeds.
        staged = {root(x) for name, x in node.inputs.items() if name not in names}
        return [name for name in names if root(node.inputs[name]) not in staged]

    def _reaches(self, x: Tensor, chain: Chain | None) -> bool:
        while _is_view(x):
            if _first_column(x) is None:
                return False
            x = x.inputs["x"]
        if chain and x in chain.members:
            return not _ends_chain(x, chain.members[x].value)
        return x in self._waiting

    def _value(self, x: Tensor, chain: Chain, joined: dict[Tensor, Expansion]) -> Value:
        path = [x]
        while _is_view(x := path[-1]):
            path.append(x.inputs["x"])
        if x not in chain.members and x not in joined:
            joined[x] = Expansion(chain.forms, x, {}, False)
        value = (chain.members.get(x) or joined[x]).value
        for x in reversed(path):
            if _is_view(x) and x.shape[-1] != value.width:
                value = columns(chain.forms.narrow(value), _first_column(x) or 0, x.shape[-1])
            if len(self._users[x]) + self._outputs[x] > 1:
                chain.forms.shared.add(value)
        return value

    def _is_last(self, node: Tensor) -> bool:
        users = list(self._users[node])
        while users:
            user = users.pop()
            if user.op.access is not Access.CAST and not user.op.keeps_order:
                return False
            users += self._users[user]
        return True
