"""A packed matrix whose inputs are scaled before they are rounded, and its tensors in a pack.

A row of activations is rounded with one step, so a few large inputs leave few bits to the others.
A balanced matrix takes each input times a scale, and holds that input's weights divided by it. An
input that is too large even for that is an outlier. Its scale is zero, and its weights stay floats.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pumice.compiler.tiles import Tiles
from pumice.host.types import Array, Floats
from pumice.runtime.packs.container import Reader, Spec, Writer
from pumice.runtime.packs.safetensors import DTYPES

MOST_OUTLIERS = 16


class Balance(NamedTuple):
    scales: Array
    """float16 [K]."""
    outliers: Floats
    """[N, count]: the weights of the inputs whose scale is zero."""


class Matrix(NamedTuple):
    tiles: Tiles
    balance: Balance | None = None

    def values(self) -> Floats:
        """The [N, K] weights that it stands for."""
        return unbalanced(self.tiles.values(), self.balance)

    @staticmethod
    def joined(parts: Sequence["Matrix"]) -> "Matrix":
        """Side by side. Raises `ValueError` unless they share their format and input scales."""
        tiles = Tiles.joined([part.tiles for part in parts])
        balances = [part.balance for part in parts if part.balance]
        if not balances:
            return Matrix(tiles)
        if len(balances) < len(parts) or len({each.scales.tobytes() for each in balances}) > 1:
            raise ValueError("matrices that read the same input scale it differently")
        outliers = np.concatenate([each.outliers for each in balances])
        return Matrix(tiles, Balance(balances[0].scales, outliers))


def balanced(weights: Array, scales: Array) -> tuple[Floats, Balance]:
    """What is left to round of [N, K] weights whose inputs get these scales, and the rest."""
    factors = np.divide(1, scales, np.zeros(len(scales), np.float32), where=scales != 0, dtype="f4")
    values = weights.astype(np.float32)
    outliers = values[:, scales == 0]
    values *= factors
    return values, Balance(scales, outliers)


def unbalanced(values: Floats, balance: Balance | None) -> Floats:
    """Undoes `balanced`, in place."""
    if balance:
        values *= balance.scales.astype(np.float32)
        values[:, balance.scales == 0] = balance.outliers
    return values


def balance_specs(name: str, columns: int, scales: Array) -> dict[str, Spec]:
    specs = {f"inputs/{name}": Spec(DTYPES["F16"], scales.shape)}
    if count := int(np.count_nonzero(scales == 0)):
        specs[f"outliers/{name}"] = Spec(DTYPES["F32"], (columns, count))
    return specs


def write_balance(file: Writer, name: str, balance: Balance | None) -> None:
    if balance:
        tensors = balance_specs(name, len(balance.outliers), balance.scales)
        for tensor, array in zip(tensors, balance, strict=False):
            file.write(tensor, array)


def read_balance(file: Reader, name: str, shape: tuple[int, int]) -> Balance | None:
    if f"inputs/{name}" not in file.entries:
        return None
    (depth, columns), fault = shape, f"the input scales of {name!r} don't fit it"
    if file.spec(f"inputs/{name}") != (DTYPES["F16"], (depth,)):
        raise file.damaged(fault)
    scales = file.read(f"inputs/{name}")
    if not (count := int(np.count_nonzero(scales == 0))):
        return Balance(scales, np.zeros((columns, 0), np.float32))
    if count > MOST_OUTLIERS or file.spec(f"outliers/{name}") != (DTYPES["F32"], (columns, count)):
        raise file.damaged(fault)
    return Balance(scales, file.read(f"outliers/{name}"))
