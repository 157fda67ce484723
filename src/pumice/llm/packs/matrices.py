"""A model's packed matrices, wherever they come from, and the format that each one has.

Packs hold each matrix by itself, under its name in the checkpoint. A column has a scale of its own,
so joining them is exact.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pumice.compiler.tiles import NO_FAINT, Tiles
from pumice.errors import ModelError
from pumice.graph.formats import FORMATS
from pumice.host.types import Array, Floats
from pumice.nn.decoder import HEAD
from pumice.nn.loader import Listing
from pumice.quantize.choice import NARROW, WIDE, choose_formats, default_share
from pumice.runtime.packs.balanced import Balance, Matrix, balance_specs, balanced, unbalanced
from pumice.runtime.packs.container import Spec
from pumice.runtime.packs.weights import WeightForm, WeightReader
from pumice.store.checkpoint import Checkpoint, row_blocks

DEFAULT_QUANT = WIDE
QUANTS = (WIDE, NARROW, "f16")
"""The precisions of a model. A matrix's format is a row of `FORMATS`."""


def check_quant(quant: str | None) -> None:
    if quant not in (None, *QUANTS):
        raise ValueError(f"quant must be {WIDE}, {NARROW} or f16, not {quant!r}.")


def expected_formats(tensors: Listing, quant: str, share: float | None = None) -> dict[str, str]:
    """The format of each matrix. At 4 bits, calibration may keep others of the same bytes at 8."""
    if quant != NARROW:
        return dict.fromkeys(tensors.matrices, quant)
    return choose_formats(tensors, default_share(tensors) if share is None else share)


def matrix_forms(
    tensors: Listing, formats: Mapping[str, str], dtype: Callable[[str], np.dtype[Any]]
) -> dict[str, WeightForm]:
    shapes = tensors.matrices
    return {name: WeightForm(shapes[name], dtype(name), formats[name]) for name in shapes}


class Matrices(NamedTuple):
    """All that is known of them before one is read."""

    forms: Mapping[str, WeightForm]
    read: Callable[[str], Matrix]
    input_scales: Mapping[str, Array] = {}
    """Those that a file must have room for."""
    embeds_by_head: bool = False
    """Whether the head's rounded rows also serve as the embedding."""

    @staticmethod
    def of_file(file: WeightReader) -> "Matrices":
        return Matrices(file.forms, file.matrix, {}, file.about.get("embedding") == HEAD)

    @property
    def about(self) -> dict[str, str]:
        return {"embedding": HEAD} if self.embeds_by_head else {}

    @property
    def balance_specs(self) -> dict[str, Spec]:
        specs: dict[str, Spec] = {}
        for name, scales in self.input_scales.items():
            specs |= balance_specs(name, self.forms[name].shape[1], scales)
        return specs


def fault_of(forms: Mapping[str, WeightForm], tensors: Listing, quant: str) -> str | None:
    """Why a file's matrices can't be those of this model in this precision."""
    for name, shape in tensors.matrices.items():
        if name not in forms:
            return f"it lacks '{name}'"
        if forms[name].shape != shape:
            return f"'{name}' isn't of the shape that its config calls for"
    for names in tensors.joined:
        first, *others = (FORMATS.get(forms[name].quant or "") for name in names)
        if not first or first.is_rounded != FORMATS[quant].is_rounded or {*others} - {first}:
            return f"its matrices aren't all {quant}"
    return None


def matrix_of(checkpoint: Checkpoint, name: str, format: str, scales: Array | None) -> Matrix:
    """Packs a block of rows at a time, so that the unpacked matrix is never in memory whole."""

    def packed(rows: range) -> Matrix:
        block = checkpoint.read(name, rows)
        values, balance = (block, None) if scales is None else balanced(block, scales)
        return Matrix(Tiles.of([values.T], format), balance)

    try:
        tiles, balance = Matrix.joined([*map(packed, row_blocks(checkpoint.shape(name)))])
    except ValueError as error:
        raise ModelError(f"Can't pack {name} of {checkpoint.folder}: {error}") from error
    # A model's pack has no faint values, and gives its folder's logits.
    return Matrix(replace(tiles, dtype=checkpoint.dtype(name), faint=NO_FAINT), balance)


class RoundedRows:
    """Looks rows up in a rounded matrix, which takes half the memory of its floats."""

    def __init__(self, matrix: Matrix) -> None:
        tiles, self._balance = matrix
        self._format, self._depth = tiles.format, tiles.shape[0]
        self._codes, self._scales = tiles.codes(), tiles.scales

    def __getitem__(self, rows: Sequence[int]) -> Floats:
        rows = list(rows)
        lines = self._format.dequantize(self._codes[rows], self._scales[rows])
        balance = self._balance and Balance(self._balance.scales, self._balance.outliers[rows])
        return unbalanced(lines[:, : self._depth], balance)
