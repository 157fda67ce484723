"""Gives layers their tensors, and lists what they ask for.

A layer asks a `Loader` for each tensor by name and shape. That request is the only place where the
tensor is named. A dry run builds the network over a loader that has no checkpoint, and leaves the
`Listing` from which checks, packs, adapters and memory estimates work.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from pumice.errors import ModelError
from pumice.host.types import Array, Floats, Shape
from pumice.store.spellings import Spelling, Spellings, stored_shapes

# A dry run has no file whose size would bound what a mistyped config makes it allocate.
_MOST_ARRAY_VALUES = 1 << 26


class Table(Protocol):
    """A tensor whose rows are looked up by number."""

    def __getitem__(self, rows: Sequence[int], /) -> Array: ...


class Tensors(Protocol):
    """A checkpoint or a pack."""

    def read(self, name: str) -> Array: ...

    def table(self, name: str) -> Table: ...

    def float32(self, name: str) -> Floats: ...


@dataclass
class Listing:
    """What layers have asked for, in their order."""

    shapes: dict[str, Shape] = field(default_factory=dict)
    """Of every tensor, as a checkpoint stores it unless it has `spellings`."""
    matrices: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The [K, N] of those that are packed for a matmul."""
    joined: list[tuple[str, ...]] = field(default_factory=list)
    """The names of the matrices that make up each weight."""
    tables: list[str] = field(default_factory=list)
    spellings: dict[str, Spellings] = field(default_factory=dict)
    """Of the tensors that a checkpoint may hold under other names, or in parts."""
    array_values: int = 0

    def experts(self, name: str) -> int:
        """How many experts' matrices stand side by side in that one."""
        return self.spellings[name].experts or 1 if name in self.spellings else 1

    def stored(self, has: Callable[[str], bool]) -> dict[str, Shape]:
        """What a checkpoint must hold, given the names that it `has`."""
        return dict(stored_shapes(self.shapes, self.spellings, has))


@dataclass(frozen=True)
class Loader:
    """Gives the tensors whose names start with `prefix`. Without a checkpoint they are zeros."""

    checkpoint: Tensors | None = None
    pack: Callable[[Sequence[str], tuple[int, int]], Any] = lambda names, shape: None
    """Joins the named matrices side by side, into the operand of a matmul with that [K, N]."""
    prefix: str = ""
    listing: Listing = field(default_factory=Listing)

    def __truediv__(self, name: str) -> "Loader":
        """`load / "mlp"` gives the tensors of the module `mlp`."""
        return replace(self, prefix=f"{self.prefix}{name}.")

    def matrix(self, inputs: int, outputs: Mapping[str, int]) -> Any:
        """One weight for a matmul, made of the named [outputs, inputs] matrices side by side."""
        parts = {self._ask(name, (size, inputs)): (inputs, size) for name, size in outputs.items()}
        self.listing.matrices |= parts
        self.listing.joined.append(tuple(parts))
        return self.pack(list(parts), (inputs, sum(outputs.values())))

    def spell(self, name: str, choices: Sequence[Spelling], experts: int = 0) -> None:
        """Says how checkpoints may store a tensor, or the matrix of so many `experts`."""
        full = tuple(tuple(self.prefix + part for part in choice) for choice in choices)
        self.listing.spellings[self.prefix + name] = Spellings(full, experts)

    def table(self, name: str, shape: Shape) -> Table:
        """A tensor that stays in this process, in its stored type."""
        self.listing.tables.append(name := self._ask(name, shape))
        return self.checkpoint.table(name) if self.checkpoint else np.zeros(0)

    def array(self, name: str, shape: Shape) -> Floats:
        """A small tensor, such as a bias, in float32."""
        name = self._ask(name, shape)
        if self.checkpoint:
            return self.checkpoint.float32(name)
        self.listing.array_values += math.prod(shape)
        if self.listing.array_values > _MOST_ARRAY_VALUES:
            raise ModelError(
                f"config.json calls for '{name}' of shape {list(shape)}, which takes the model's "
                "norms and biases beyond the limit of 2^26 values. Check its sizes."
            )
        return np.zeros(shape, np.float32)

    def _ask(self, name: str, shape: Shape) -> str:
        self.listing.shapes[self.prefix + name] = shape
        return self.prefix + name
