"""The weights of all clients. Equal ones are resident once."""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass

from pumice.compiler.backend import Backend
from pumice.compiler.tiles import Tiles
from pumice.compiler.weights import Resident


def identity(tiles: Tiles, spread: bool) -> Hashable:
    """`tiles` must be the daemon's own copy, which no client can change once it is hashed."""
    digest = hashlib.sha256(tiles.data.reshape(-1).data)
    digest.update(tiles.scales.data)
    digest.update(tiles.faint.tobytes())
    return tiles.shape, tiles.format, tiles.experts, spread, digest.digest()


@dataclass(eq=False)
class Stored:
    resident: Resident
    key: Hashable
    holders: int = 0


class Store:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._weights: dict[Hashable, Stored] = {}

    def hold(self, tiles: Tiles, key: Hashable, spread: bool, instead: Stored | None) -> Stored:
        """The weight with these values, in exchange for `instead`, which no other holder loses."""
        stored = self._weights.get(key)
        if not stored and instead and instead.holders == 1:
            self._rename(instead, object())  # a write that fails leaves values without a name
            instead.resident.write(tiles)
            self._rename(instead, key)
            return instead
        if not stored:
            resident = Resident(self._backend, tiles, tiles.format, spread=spread)
            stored = self._weights[key] = Stored(resident, key)
        stored.holders += 1
        if instead:
            self.release(instead)
        return stored

    def release(self, stored: Stored) -> None:
        stored.holders -= 1
        if not stored.holders:
            del self._weights[stored.key]

    def _rename(self, stored: Stored, key: Hashable) -> None:
        self._weights[key], stored.key = self._weights.pop(stored.key), key

    def summary(self) -> dict[str, int]:
        weights = [(each.holders, each.resident.nbytes) for each in list(self._weights.values())]
        return {
            "count": len(weights),
            "bytes": sum(size for _, size in weights),
            "shared": sum(holders > 1 for holders, _ in weights),
            "bytes_saved": sum(max(holders - 1, 0) * size for holders, size in weights),
        }
