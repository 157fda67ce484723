"""Tensors that checkpoints store in several ways, such as the matrices of a layer's experts.

A model asks for those as one matrix, with each expert's rows after the last one's. A checkpoint
may have them as one tensor [experts, rows, columns], as several such tensors that each hold some
of every expert's rows, or as modules of their own for each expert.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from pumice.host.types import Array, Floats, Shape
from pumice.store.checkpoint import Checkpoint, Derived

Spelling = tuple[str, ...]
"""The names of tensors that share each expert's rows evenly. `{}` stands for an expert's number."""


class Spellings(NamedTuple):
    choices: tuple[Spelling, ...]
    experts: int = 0
    """Or 0 for a tensor that has only other names."""

    def within(self, has: Callable[[str], bool]) -> Spelling:
        """The one that a checkpoint uses, or else the first."""
        return next((x for x in self.choices if has(x[0].format(0))), self.choices[0])


def stored_shapes(
    shapes: Mapping[str, Shape], spellings: Mapping[str, Spellings], has: Callable[[str], bool]
) -> Iterator[tuple[str, Shape]]:
    """The tensors that a checkpoint needs for those of `shapes`, given the names that it `has`."""
    for name, shape in shapes.items():
        spelt = spellings.get(name, Spellings(((name,),)))
        for part in (parts := spelt.within(has)):
            own = (shape[0] // (spelt.experts or 1) // len(parts), *shape[1:])
            if "{}" in part:
                yield from ((part.format(expert), own) for expert in range(spelt.experts))
            else:
                yield part, (spelt.experts, *own) if spelt.experts else own


class Part(NamedTuple):
    """A run of rows of one of the tensors that a model asks for."""

    tensor: str
    first_row: int
    shape: Shape
    """As it is stored. If it has the rows of all experts, the first axis counts those."""
    of_experts: bool = False


def parts_by_name(
    shapes: Mapping[str, Shape], spellings: Mapping[str, Spellings]
) -> dict[str, Part]:
    """In all spellings, since an adapter's names need not be those of its base model's files."""
    found = {name: Part(name, 0, shape) for name, shape in shapes.items()}
    for name, (choices, experts) in spellings.items():
        for choice in choices:
            rows, columns = shapes[name][0] // (experts or 1) // len(choice), shapes[name][1]
            if "{}" in choice[0]:
                own = (part.format(expert) for expert in range(experts) for part in choice)
                for index, part in enumerate(own):
                    found[part] = Part(name, index * rows, (rows, columns), of_experts=True)
            elif len(choice) == 1:
                shape = (experts, rows, columns) if experts else shapes[name]
                found[choice[0]] = Part(name, 0, shape, of_experts=experts > 0)
    return found


class Respelt(Derived):
    """A checkpoint that also has the tensors of `spellings`, under the names that a model uses."""

    def __init__(self, base: Checkpoint, spellings: Mapping[str, Spellings]) -> None:
        super().__init__(base)
        self._parts = {name: x.within(base.__contains__) for name, x in spellings.items()}
        self._experts = {name: x.experts for name, x in spellings.items() if x.experts}
        self._expert = lru_cache(1)(partial(_read_expert, base))  # for a matrix's blocks

    def shape(self, name: str) -> Shape:
        shape = self.base.shape(self._first(name))
        if name not in self._experts:
            return shape
        return self._experts[name] * len(self._parts[name]) * shape[-2], shape[-1]

    def dtype(self, name: str) -> np.dtype[Any]:
        dtypes = {self.base.dtype(part) for part in self._names(name)}
        return dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)

    def read(self, name: str, rows: range | None = None) -> Array:
        if name not in self._experts:
            return self.base.read(self._first(name), rows)
        count, columns = self.shape(name)
        rows, size = range(count) if rows is None else rows, count // self._experts[name]
        found = np.empty((len(rows), columns), self.dtype(name))
        for first in range(rows.start - rows.start % size, rows.stop, size):
            start, stop = max(first, rows.start), min(first + size, rows.stop)
            own = self._expert(self._parts[name], first // size)
            found[start - rows.start : stop - rows.start] = own[start - first : stop - first]
        return found

    def code_bits(self, name: str) -> int:
        bits = [self.base.code_bits(part) for part in self._names(name)]
        return max(bits) if all(bits) else 0

    def codes(self, name: str) -> tuple[Array, Floats]:
        parts = map(self.base.codes, self._names(name))
        codes, scales = map(np.concatenate, zip(*parts, strict=True))
        return codes, scales

    def table(self, name: str) -> Any:
        return self.base.table(name)

    def table_bytes(self, name: str) -> int:
        return self.base.table_bytes(name)

    def _first(self, name: str) -> str:
        return self._parts[name][0].format(0) if name in self._parts else name

    def _names(self, name: str) -> list[str]:
        """The stored tensors that make up one. Experts' own modules come in their rows' order."""
        if name not in self._experts:
            return [self._first(name)]
        experts = range(self._experts[name] if "{}" in self._parts[name][0] else 1)
        return [part.format(expert) for expert in experts for part in self._parts[name]]


def _read_expert(checkpoint: Checkpoint, parts: Spelling, expert: int) -> Array:
    if "{}" in parts[0]:
        found = [checkpoint.read(part.format(expert)) for part in parts]
    else:
        found = [checkpoint.read(part, range(expert, expert + 1))[0] for part in parts]
    is_mixed = len({each.dtype for each in found}) > 1
    return np.concatenate(found, dtype=np.float32 if is_mixed else None)
