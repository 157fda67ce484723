"""What one client holds, by the numbers that it gave. No number reaches another client's."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from pumice.daemon import fields
from pumice.daemon.ledger import Charge
from pumice.daemon.store import Stored
from pumice.driver.base import Buffer

_T = TypeVar("_T")


@dataclass(eq=False)
class Block(Buffer):
    """Part of the client's shared memory."""

    start: int


@dataclass(eq=False)
class Weight:
    stored: Stored
    dtype: np.dtype[np.generic]
    quant: str | None


@dataclass(eq=False)
class Held:
    value: object
    charge: Charge


class Holdings:
    def __init__(self) -> None:
        self.by_number: dict[int, Held] = {}

    def unused(self, handle: object) -> int:
        if (number := fields.integer(handle, "a handle")) in self.by_number:
            raise ValueError(f"handle {number} is in use")
        return number

    def get(self, handle: object, kind: type[_T]) -> _T:
        held = self.by_number.get(fields.integer(handle, "a handle"))
        if not held or not isinstance(held.value, kind):
            raise ValueError(f"handle {handle} names no {kind.__name__} of this client")
        return held.value

    def all(self, kind: type[_T]) -> list[_T]:
        values = [held.value for held in list(self.by_number.values())]
        return [value for value in values if isinstance(value, kind)]
