"""A model's matrices as `Tiles`: packed from a checkpoint, joined, and unpacked again.

Packs hold each matrix by itself, under its name in the checkpoint. A column has a scale of its own,
so joining them is exact, and a pack outlives any change in which layers an architecture fuses.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pumice.compiler.numerics import QUANTS, ROTATION, Mode
from pumice.compiler.tiles import NO_FAINT, TILE_DEPTH, Tiles
from pumice.errors import ModelError
from pumice.host.types import Array, Floats
from pumice.nn.loader import Listing
from pumice.runtime.packs.weights import WeightForm
from pumice.store.checkpoint import Checkpoint, row_blocks

DEFAULT_QUANT = "w8a8"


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
        tiles = joined([Tiles.of([block], matrix_format(name, quant)) for block in blocks])
    except ValueError as error:
        raise ModelError(f"Can't pack {name} of {checkpoint.folder}: {error}") from error
    return replace(tiles, faint=NO_FAINT)  # a model's pack has none, and gives its folder's logits


def joined(parts: Sequence[Tiles]) -> Tiles:
    """What packing their matrices side by side gives."""
    first = parts[0]
    if len(parts) == 1:
        return first
    shape = (first.shape[0], sum(part.shape[1] for part in parts))
    group = first.encoding.precision.group
    if not any(part.shape[1] % group for part in parts[:-1]):
        data = np.concatenate([part.data for part in parts])
    else:
        columns = np.concatenate([_columns(part) for part in parts])
        columns = np.pad(columns, ((0, -len(columns) % group), (0, 0), (0, 0)))
        data = columns.reshape(-1, group, *columns.shape[1:]).swapaxes(1, 2)
        data = np.ascontiguousarray(data).reshape(len(data), *first.data.shape[1:])
    scales = np.concatenate([part.scales for part in parts])
    return Tiles(shape, first.dtype, first.quant, data, scales)


def unpacked(tiles: Tiles) -> Floats:
    """The [N, K] values that quantised tiles stand for."""
    precision, mode = tiles.encoding
    values: Floats = _columns(tiles).view(precision.dtype).astype(np.float32)
    if mode is Mode.QUANTIZE:
        rotation = np.ones((1, 1), np.float32)
        while len(rotation) < ROTATION:
            rotation = np.block([[rotation, rotation], [rotation, -rotation]])
        values = values.reshape(-1, ROTATION) @ (rotation / ROTATION**0.5)  # its own inverse
    values = values.reshape(tiles.shape[1], tiles.data.shape[1] * TILE_DEPTH)
    values *= tiles.scales[:, None]
    return values[:, : tiles.shape[0]]


def _columns(tiles: Tiles) -> Array:
    """The bytes as [N][K / 32][a column's run in a tile]."""
    groups, depth, _ = tiles.data.shape
    group = tiles.encoding.precision.group
    columns = tiles.data.reshape(groups, depth, group, -1).swapaxes(1, 2)
    return columns.reshape(groups * group, depth, -1)[: tiles.shape[1]]
