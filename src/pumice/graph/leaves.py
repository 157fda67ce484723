"""The nodes that no op computes: those that hold data, and the parts of a node's results."""

from dataclasses import dataclass
from typing import Any

from pumice.graph.op import Access, Op
from pumice.host.types import Array


class Leaf(Op):
    access = Access.LEAF
    operands = ()

    @property
    def is_placeholder(self) -> bool:
        """Whether it stands for an argument of a traced function, whose data comes later."""
        return False

    def placeholder(self) -> "Leaf":
        """What stands for it as an argument: all that tracing may depend on, without the data."""
        return Memory()


@dataclass(frozen=True, eq=False)
class Memory(Leaf):
    """An array at the address of a `View`: a NumPy argument, or a device array of `device`."""

    view: Any = None
    device: object = None
    name = "array"

    @property
    def is_placeholder(self) -> bool:
        return self.view is None

    @property
    def resource(self) -> object:
        return self.view and self.view.buffer

    @property
    def owner(self) -> object:
        return self.device


@dataclass(frozen=True, eq=False)
class Constant(Leaf):
    """`exact` has the values of a float64 constant, which `value` holds as float32."""

    value: Array
    exact: Array | None = None
    name = "constant"

    def reference(self) -> Array:
        return self.value


@dataclass(frozen=True, eq=False)
class PackedWeight(Leaf):
    """A matrix that `device` holds in the NPU's layout, with that `format`."""

    format: Any
    held: Any = None
    device: object = None
    name = "weight"

    @property
    def is_placeholder(self) -> bool:
        return self.held is None

    def placeholder(self) -> Leaf:
        return PackedWeight(self.format)

    @property
    def resource(self) -> object:
        return self.held

    @property
    def owner(self) -> object:
        return self.device

    def reference(self) -> Any:
        return self.held.read()


@dataclass(frozen=True, eq=False)
class Part(Op):
    index: int
    access = Access.PART
    name = "result"
    keeps_float64 = True

    def reference(self, results: tuple[Array, ...]) -> Array:
        return results[self.index]
