"""The record that defines an op. Everything that pumice knows of one is in its subclass of `Op`.

The compiler, the interpreter, the daemon and the predictor call these methods, and know no op by
name. The subclasses are in `pumice.opset`. A method's argument has the type `Any` here if its real
type belongs to the compiler, which lies above this package.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

from pumice.host.types import FLOATS, Shape

OPS: dict[str, type["Op"]] = {}
"""Every op that a function can trace, by name. These are the ones that have `examples`."""


class Refusal(Exception):
    """Why something can't run on the NPU."""


class Access(Enum):
    """How an op's result depends on its operands, which decides what it can be joined with."""

    LEAF = auto()  # it has no operands
    PART = auto()  # it is one result of a node that has several
    VIEW = auto()  # the same elements, in another order or shape
    CAST = auto()  # the same elements, in another type
    ELEMENTS = auto()  # each element from the same place in the operands
    ROWS = auto()  # each row from the same row
    REDUCTION = auto()  # one value from each row
    PRODUCT = auto()  # each row from the same row of `a`, and from all of `b`
    WHOLE = auto()


class Type(NamedTuple):
    shape: Shape
    dtype: Any


class Placement(NamedTuple):
    on_npu: bool
    reason: str


class Work(NamedTuple):
    """Predicted for a board. `waits` counts submits in a row: several cores' at once are one.

    `streamed` is the bytes of weights or of a cache that the CPU reads.
    """

    npu_us: float = 0.0
    cpu_us: float = 0.0
    tasks: int = 0
    submits: int = 0
    waits: int = 0
    streamed: int = 0

    def plus(self, other: "Work", times: int = 1) -> "Work":
        sums: list[Any] = [own + times * more for own, more in zip(self, other, strict=True)]
        return Work(*sums)


@dataclass(frozen=True, eq=False)
class Op:
    """An instance is the op with its settings, which are the dataclass's fields.

    A new op needs `name`, `infer`, `reference`, `cpu` and `examples`. The rest has defaults.
    """

    name: ClassVar[str]
    operands: ClassVar[tuple[str, ...]] = ("x",)
    access: ClassVar[Access] = Access.WHOLE

    examples: ClassVar[Sequence[tuple[Any, ...]]] = ()
    """Each is a function that uses the op, then the types of its arguments, as "int8[4, 32]"."""

    keeps_float64: ClassVar[bool] = False
    """Whether `reference` computes it when all operands are float64, to spare them rounding."""

    keeps_order: ClassVar[bool] = False
    """Whether it is a view that changes only the shape."""

    exact_in_fp16: ClassVar[bool] = False
    """Whether the NPU's fp16 result is the correctly rounded one."""

    is_table: ClassVar[bool] = False
    """Whether the NPU looks its results up in a table."""

    def __init_subclass__(cls) -> None:
        if "examples" in vars(cls):
            OPS[cls.name] = cls

    @property
    def settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def resource(self) -> object:
        """The weight, device buffer or cache that a program must hold for it, if any."""
        return None

    @property
    def owner(self) -> object:
        """What tells the device of its resource from any other."""
        return None

    @property
    def stacked_weights(self) -> int:
        """How many experts' matrices its operand `b` holds, if that may be a packed weight."""
        return int(self.access is Access.PRODUCT)

    def operand_names(self, count: int) -> tuple[str, ...]:
        if count != len(self.operands):
            raise TypeError(f"{self.name} takes {len(self.operands)} operand(s), not {count}")
        return self.operands

    def title(self, node: Any) -> str:
        """The node as `explain` shows it."""
        shapes = " ".join(str(list(x.shape)) for x in node.inputs.values())
        return f"{self.name} {shapes} -> {node.dtype}"

    def infer(self, *operands: Any, **_: Any) -> Type | list[Type]:
        """Checks the operands and the settings, and gives the type of each result.

        The daemon relies on these checks for settings that a client has sent.
        """
        raise NotImplementedError

    def reference(self, *operands: Any, **_: Any) -> Any:
        """The result in NumPy, or a tuple of them. Narrow floats arrive as float32."""
        raise NotImplementedError

    def locate(self, builder: Any, view: Any) -> Any:
        """For a view: where it lies, given where its operand does."""
        raise NotImplementedError

    def cpu(self, cpu: Any) -> None:
        """Adds the calls of C kernels, through a `lower.host.Cpu`."""
        raise NotImplementedError

    def npu(self, chain: Any) -> Any:
        """Gives the result as a value of a chain, through a `chain.expand.Expansion`."""
        raise Refusal("the NPU has no task for it")

    def reads_chain(self, node: Any, name: str, is_fresh_product: bool) -> bool:
        """Whether that operand may be a value of the node's own chain, and so never leave the NPU.

        A fresh product is one whose operands the CPU has just checked.
        """
        return name == self.operands[0]

    def npu_loses(self, node: Any) -> str:
        """How the NPU's result is less exact than the CPU's, if it is."""
        return "the NPU would round it to fp16" if node.dtype in FLOATS else ""

    def weigh(self, node: Any, target: Any) -> Placement | None:
        """For an op with tasks of its own: where it is faster. Raises `Refusal` if it has none."""
        return None

    def lower(self, builder: Any, node: Any) -> list[Any] | None:
        """For an op with tasks of its own: adds its steps on either side, and gives its results."""
        return None

    def work(self, node: Any, target: Any, tokens: range) -> Work:
        """Its predicted time. `tokens` are the positions that the call adds to a context."""
        read = sum(x.size * x.dtype.itemsize for x in node.inputs.values())
        return Work(cpu_us=read / target.profile.host_rate)

    def counts(self, node: Any) -> dict[str, int]:
        """Its "MACs", and the "matrices" or "heads" that are planned one by one, if it has any."""
        return {}
