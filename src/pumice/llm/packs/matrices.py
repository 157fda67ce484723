"""A model's matrices as `Tiles`, packed from a checkpoint.

Packs hold each matrix by itself, under its name in the checkpoint. A column has a scale of its own,
so joining them is exact, and a pack outlives any change in which layers an architecture fuses.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pumice.compiler.tiles import NO_FAINT, Tiles
from pumice.errors import ModelError
from pumice.nn.loader import Listing
from pumice.runtime.packs.weights import WeightForm
from pumice.store.checkpoint import Checkpoint, row_blocks

DEFAULT_QUANT = "w8a8"
QUANTS = (DEFAULT_QUANT, "f16")


def check_quant(quant: str | None) -> None:
    if quant not in (None, *QUANTS):
        raise ValueError(f"quant must be {' or '.join(QUANTS)}, not {quant!r}.")


def matrix_format(name: str, quant: str) -> str:
    """The format of one matrix in a model of that precision. Every matrix has the model's.

    Loading, packs, memory estimates and predictions all ask here. Matrices that a `Linear` joins
    must get the same answer.
    """
    return quant


def matrix_forms(
    tensors: Listing, quant: str, dtype: Callable[[str], np.dtype[Any]]
) -> dict[str, WeightForm]:
    return {
        name: WeightForm(shape, dtype(name), matrix_format(name, quant))
        for name, shape in tensors.matrices.items()
    }


def tiles_of(checkpoint: Checkpoint, name: str, quant: str) -> Tiles:
    """Packs a block of rows at a time, so that the unpacked matrix is never in memory whole."""
    blocks = (checkpoint.read(name, rows).T for rows in row_blocks(checkpoint.shape(name)))
    try:
        tiles = Tiles.joined([Tiles.of([block], matrix_format(name, quant)) for block in blocks])
    except ValueError as error:
        raise ModelError(f"Can't pack {name} of {checkpoint.folder}: {error}") from error
    return replace(tiles, faint=NO_FAINT)  # a model's pack has none, and gives its folder's logits
