"""Gathers nodes into chains.

Nodes join in the order of tracing. A chain has one number of rows, and closes once anything outside
it reads one of its results, so no chain ever waits for work that waits for it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from pumice.compiler.builder import Builder
from pumice.compiler.chain import run
from pumice.compiler.chain.expand import Expansion, can_chain, domain, reads_from_chain
from pumice.compiler.chain.forms import FP16, Forms, columns
from pumice.compiler.chain.share import Output
from pumice.compiler.chain.sources import FP32_MAX
from pumice.compiler.chain.values import BLOCK, CURE, Bounds, Input, Product, Value, walk
from pumice.compiler.graph import FLOATS, VIEWS, Tensor
from pumice.compiler.target import Target
from pumice.compiler.view import View
from pumice.host.types import Precision

_GENERATIONS = 128  # emitting a value recurses into its operands, with up to four frames for each
_FAINT = 2.0**-17  # below it, fp16 keeps fewer than 8 bits
_TABLE_REACH = 2**31 - 2**16  # a little below where the index of a table with a slope saturates


class Chain:
    def __init__(self, target: Target, rows: int) -> None:
        self.forms = Forms(target, rows)
        self.members: dict[Tensor, Value] = {}
        self.exported: list[Tensor] = []

    @property
    def name(self) -> str:
        return ", ".join(dict.fromkeys(node.op for node in self.members))

    def tensors(self) -> list[Tensor]:
        """What it reads of the graph."""
        values = walk(self.members[node] for node in self.exported)
        read = [x for value in values for source in value.sources for x in source.tensors]
        weights = [x for node in self.members for x in node.inputs.values() if x.op == "weight"]
        return list(dict.fromkeys([*read, *weights]))


class Lowering:
    """A chain, as the graph holds it once its members have left."""

    def __init__(self, chain: Chain) -> None:
        self.name = chain.name
        self._rows = chain.forms.rows
        self._results = {node: chain.members[node] for node in chain.exported}
        members = [x for node in chain.members for x in (node, *node.inputs.values())]
        self._narrows = any(x.dtype in FLOATS and x.dtype != np.float16 for x in members)
        families = {name for value in walk(self._results.values()) for name in value.families}
        # Lone fp16 adders and multipliers treat infinity and NaN as NumPy does.
        is_plain = families <= {"elementwise.float16", "scale"} and "row_max" not in self.name
        self._checks = self._narrows or not is_plain

    def lower(self, builder: Builder) -> dict[Tensor, View]:
        views = {node: builder.result(node) for node in self._results}
        outputs = []
        for node, value in self._results.items():
            as_stored = value.unit == 1 and value.precision.dtype == node.dtype
            view = views[node]
            if not as_stored and node.dtype != np.float32:
                view = builder.temporary(node.shape, np.float32)
            outputs.append(Output(value, builder.reshaped(view, (self._rows, value.width))))
        if self._checks:
            run.check_operands(builder, outputs, self.name, CURE)
        run.Run(builder, self._rows, [outputs]).lower()
        for (value, view, _), (node, result) in zip(outputs, views.items(), strict=True):
            if self._checks and value.precision.is_float:
                self._check(builder, node, value, view)
            if view.address != result.address:
                builder.copy(view, builder.reshaped(result, view.shape))
        return views

    def _check(self, builder: Builder, node: Tensor, value: Value, view: View) -> None:
        """An infinity is the right fp16 result, unless it stands for an fp32 that is finite."""
        limit = FP32_MAX if self._narrows else math.inf
        if isinstance(value, Product) and value.table and value.table.slope:
            limit = _TABLE_REACH * value.unit
        rounds = any(v.precision is FP16 and not isinstance(v, Input) for v in walk([value]))
        tiny = _FAINT * value.unit if rounds and node.dtype != np.float16 else 0
        problem = f"{self.name} overflowed on the NPU, which holds values in fp16"
        subject = f"the result of {self.name}"
        run.check(builder, view, Bounds(-limit, limit, tiny), problem, CURE, subject)


def root(x: Tensor) -> Tensor:
    while x.op in VIEWS:
        x = x.inputs["x"]
    return x


def _first_column(view: Tensor) -> int | None:
    """Where a view starts, if it keeps its operand's rows and begins on a block of columns."""
    x = view.inputs["x"]
    if not x.ndim or not view.ndim or view.op == "transpose":
        return None
    if view.op == "reshape":
        return 0 if view.shape[-1] == x.shape[-1] else None
    whole = View.dense(0, x.shape, np.int8)
    part = whole.index(view.attributes["key"])
    assert isinstance(part.address, int)
    keeps_rows = part.shape[:-1] == x.shape[:-1] and part.strides == whole.strides
    return part.address if keeps_rows and part.address % BLOCK == 0 else None


def _ends_chain(node: Tensor, value: Value) -> bool:
    """Whether a member lies in a form that only the CPU reads, or at the end of a long path."""
    in_rows = isinstance(value, Product) and value.precision is Precision.INT16
    is_deep = value.generation >= _GENERATIONS and value.precision is not Precision.INT32
    return in_rows or is_deep or node.op == "row_max"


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
        waits = node.op == "astype" and root(x) in self._waiting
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

        joined: dict[Tensor, Value] = {}
        operands = {name: self._value(node.inputs[name], chain, joined) for name in inside}
        joined[node] = Expansion(chain.forms, node, operands, self._is_last(node)).value()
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
            value = chain.members.get(root(x)) if chain else None
            is_fresh = not value or (isinstance(value, Product) and isinstance(value.x, Input))
            takes = node.op != "matmul" or root(x) not in self._waiting
            if takes and self._reaches(x, chain) and reads_from_chain(node, name, is_fresh):
                names.append(name)
        # A matmul that the CPU must also hand over can't be part of the chain that it feeds.
        staged = {root(x) for name, x in node.inputs.items() if name not in names}
        return [name for name in names if root(node.inputs[name]) not in staged]

    def _reaches(self, x: Tensor, chain: Chain | None) -> bool:
        while x.op in VIEWS:
            if _first_column(x) is None:
                return False
            x = x.inputs["x"]
        if chain and x in chain.members:
            return not _ends_chain(x, chain.members[x])
        return x in self._waiting

    def _value(self, x: Tensor, chain: Chain, joined: dict[Tensor, Value]) -> Value:
        path = [x]
        while (x := path[-1]).op in VIEWS:
            path.append(x.inputs["x"])
        if x in chain.members:
            value = chain.members[x]
        else:
            value = joined[x] = joined.get(x) or Expansion(chain.forms, x, {}, False).value()
        for x in reversed(path):
            if x.op in VIEWS and x.shape[-1] != value.width:
                value = columns(chain.forms.narrow(value), _first_column(x) or 0, x.shape[-1])
            if len(self._users[x]) + self._outputs[x] > 1:
                chain.forms.shared.add(value)
        return value

    def _is_last(self, node: Tensor) -> bool:
        users = list(self._users[node])
        while users:
            if (user := users.pop()).op not in ("astype", "reshape"):
                return False
            users += self._users[user]
        return True
