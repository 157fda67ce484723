"""Matrices that another tool has rounded with one scale for each column. They keep their codes."""

from collections.abc import Mapping

import numpy as np

from pumice.compiler.tiles import Tiles
from pumice.graph.formats import FORMATS
from pumice.host.types import Array
from pumice.nn.loader import Listing
from pumice.quantize.choice import NARROW, WIDE
from pumice.runtime.packs.balanced import Balance, Matrix
from pumice.store.checkpoint import Checkpoint

_BY_BITS = {4: "w4a8-unrotated", 8: "w8a8-unrotated"}


def own_formats(checkpoint: Checkpoint, tensors: Listing) -> dict[str, str]:
    """Of the matrices that can keep their codes. Those of one matmul take the widest among them."""
    formats: dict[str, str] = {}
    for names in tensors.joined:
        if all(bits := [checkpoint.code_bits(name) for name in names]):
            formats |= dict.fromkeys(names, _BY_BITS[max(bits)])
    return formats


def own_quant(formats: Mapping[str, str]) -> str:
    """The precision in which these matrices keep their codes."""
    return NARROW if _BY_BITS[4] in formats.values() else WIDE


def outliers_only(scales: Array) -> Array:
    """Codes that are fixed can't be balanced, but an outlier can still go around them."""
    return np.asarray(scales != 0, scales.dtype)


def imported_matrix(checkpoint: Checkpoint, name: str, format: str, scales: Array | None) -> Matrix:
    """`scales` are those of its inputs, each 0 or 1."""
    codes, steps = checkpoint.codes(name)
    tiles = Tiles.from_codes(codes, steps, FORMATS[format], dtype=checkpoint.dtype(name))
    balance = None if scales is None else Balance(scales, codes[:, scales == 0] * steps[:, None])
    return Matrix(tiles, balance)
