"""All the weights that a chain reads in one window, in one buffer.

An fp16 chain that moves between the kernel's allocations is reported to fail on three cores, so a
chain keeps a copy of its weights, cut as its tasks need them. Like programs share the copy.
"""

import weakref
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from pumice.compiler.backend import Backend
from pumice.compiler.chain.values import CURE, FP16_MAX, FP16_NORMAL, Source
from pumice.compiler.tiles import tile_call
from pumice.compiler.view import View
from pumice.compiler.weights import Resident
from pumice.driver.base import Role
from pumice.errors import PumiceError
from pumice.host.call import Call
from pumice.host.types import Array, Precision


class Block(NamedTuple):
    """What one task reads of a matrix."""

    weights: Resident | Array | Source
    precision: Precision
    depth: range
    columns: range

    @property
    def nbytes(self) -> int:
        return self.precision.nbytes(len(self.depth) * len(self.columns))

    @property
    def key(self) -> Hashable:
        """Equal for blocks that hold the same."""
        if not isinstance(self.weights, np.ndarray):
            return self.weights, self.precision, self.depth, self.columns
        depth, columns = self.depth, self.columns
        part = self.weights[depth.start : depth.stop, columns.start : columns.stop]
        return self.precision, len(depth), len(columns), part.shape, part.tobytes()

    def packing(self, matrix: View, out: int) -> Call:
        return tile_call(matrix, self.precision, self.depth, self.columns, out)


def _require_fp16(weight: Array) -> None:
    """A chain's copy has no scale for each column, as the packed weight may."""
    # fp16's own reductions are slow.
    top = np.maximum.reduce(np.abs(weight), axis=None, dtype=np.float32, initial=0)
    if not top <= FP16_MAX:
        raise PumiceError(f"a chain's weight has a NaN, or a value beyond {FP16_MAX:g}: {CURE}")
    if 0 < top < FP16_NORMAL and weight.dtype != np.float16:
        tiny = f"only values below {FP16_NORMAL:.2g}, which fp16 would lose"
        raise PumiceError(f"a chain's weight has {tiny}: {CURE}")


class Bank:
    """Blocks from a source are left to the program, which packs them at each run."""

    def __init__(self, backend: Backend, window: int, blocks: list[tuple[Block, int]]) -> None:
        self._backend = backend
        self._blocks = [item for item in blocks if not isinstance(item[0].weights, Source)]
        self._matrices = {id(block.weights): block.weights for block, _ in self._blocks}
        self._versions: dict[int, int] = {}
        last, offset = blocks[-1]
        self.buffer = backend.allocate(offset + last.nbytes, window, Role.WEIGHT)

    def refresh(self) -> None:
        """Packs what it hasn't yet, and the weights that were updated since."""
        for name, weights in self._matrices.items():
            version = weights.version if isinstance(weights, Resident) else 0
            if self._versions.get(name) == version:
                continue
            matrix = weights.read() if isinstance(weights, Resident) else weights
            assert isinstance(matrix, np.ndarray)
            if isinstance(weights, Resident) and weights.format.precision.is_float:
                _require_fp16(matrix)
            calls = [
                block.packing(View.of(matrix), self.buffer.address + offset)
                for block, offset in self._blocks
                if block.weights is weights
            ]
            self._backend.run(calls + self._backend.flush(self.buffer.span()))
            self._versions[name] = version


_BANKS: weakref.WeakValueDictionary[Hashable, Bank] = weakref.WeakValueDictionary()


def bank_for(backend: Backend, window: int, blocks: list[tuple[Block, int]]) -> Bank:
    key = (backend, window, *(block.key for block, _ in blocks))
    bank = _BANKS.get(key)
    if bank is None:
        bank = _BANKS[key] = Bank(backend, window, blocks)
    return bank
