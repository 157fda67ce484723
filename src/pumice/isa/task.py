"""A task: the register writes that make a core do one piece of work."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntFlag

from pumice.isa.fields import Field, Register


class Enable(IntFlag):
    """The blocks that a task's last command starts."""

    CNA = 1 << 0
    CORE = 1 << 2
    DPU = 1 << 3
    RDMA = 1 << 4
    PPU = 1 << 5
    PPU_RDMA = 1 << 6


@dataclass
class Task:
    """Register values by offset, the order in which they are written, and the blocks to start.

    `order` may name a register twice, as the vendor's programs do. `table_writes` follow it: they
    are (offset, value) writes to the lookup table's two ports, where every write counts.

    `waived` names verifier rules that this task may break, because the self-test is trying its form
    or has passed it on this board. It isn't encoded, so the emulator still logs those warnings.
    """

    enable: Enable
    order: tuple[int, ...] = ()
    values: dict[int, int] = field(default_factory=dict)
    table_writes: tuple[tuple[int, int], ...] = ()
    waived: frozenset[str] = frozenset()

    @staticmethod
    def blank(enable: Enable, registers: Iterable[Register]) -> "Task":
        """A task that writes zero to each of `registers`, in that order."""
        order = tuple(register.offset for register in registers)
        return Task(enable, order, dict.fromkeys(order, 0))

    def set(self, register: Register, /, **fields: int) -> None:
        """Changes the named fields. A register that the task didn't write joins its end."""
        if register.offset not in self.values:
            self.order += (register.offset,)
        word = self.values.get(register.offset, 0)
        for name, value in fields.items():
            word = register.fields[name].insert(word, value)
        self.values[register.offset] = word

    def __getitem__(self, key: Field) -> int:
        """A field's value, unsigned. An unwritten register reads as zero."""
        return key.extract(self.values.get(key.offset, 0))

    def signed(self, key: Field) -> int:
        value = self[key]
        return value - (value >> key.bits - 1 << key.bits)

    def copy(self) -> "Task":
        return Task(self.enable, self.order, self.values.copy(), self.table_writes, self.waived)
