"""The types from which the register table is built."""

from typing import ClassVar, NamedTuple


class Field(NamedTuple):
    """Some bits of a register."""

    offset: int
    low: int
    bits: int
    name: str  # BLOCK.REGISTER.FIELD

    @property
    def mask(self) -> int:
        return ((1 << self.bits) - 1) << self.low

    def extract(self, word: int) -> int:
        return word >> self.low & (1 << self.bits) - 1

    def insert(self, word: int, value: int) -> int:
        """`word` with this field replaced. A negative value is stored in two's complement."""
        if not -(1 << self.bits - 1) <= value < 1 << self.bits:
            raise ValueError(f"{value} does not fit the {self.bits} bits of {self.name}")
        return word & ~self.mask | value << self.low & self.mask


class Register:
    """A 32-bit register. Its fields are attributes, given as one bit or as (high, low)."""

    def __init__(self, offset: int, /, **bits: int | tuple[int, int]) -> None:
        self.offset = offset
        self._bits = bits

    def __set_name__(self, block: type["Block"], name: str) -> None:
        self.block = block
        self.name = f"{block.__name__}.{name}"
        self.fields: dict[str, Field] = {}
        for field, bits in self._bits.items():
            high, low = (bits, bits) if isinstance(bits, int) else bits
            full_name = f"{self.name}.{field.upper()}"
            self.fields[field] = Field(self.offset, low, high - low + 1, full_name)
        vars(self).update(self.fields)
        REGISTERS[self.offset] = self

    def __getattr__(self, field: str) -> Field:
        raise AttributeError(f"{vars(self).get('name')} has no field {field}")

    def __repr__(self) -> str:
        return self.name


class Block:
    """A unit of an NPU core."""

    target: ClassVar[int]
    """The top 16 bits of a command that writes one of its registers."""


REGISTERS: dict[int, Register] = {}
"""Every register, by offset."""
