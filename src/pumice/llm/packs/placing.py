"""Builds a network on a device from packed matrices."""

import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from pumice.errors import PackError
from pumice.host.background import submit
from pumice.llm.packs.matrices import Matrices, RoundedRows
from pumice.nn.decoder import EMBEDDING, HEAD, DecoderConfig
from pumice.nn.encoder import EncoderConfig
from pumice.nn.layers import BalancedWeight
from pumice.nn.loader import Loader, Table, Tensors
from pumice.runtime.device import Device
from pumice.runtime.packs.balanced import Matrix

# Matrices that are read or packed while earlier ones are copied to the device.
_AHEAD = 6


class _EmbeddingByHead:
    def __init__(self, tensors: Tensors, matrices: Matrices) -> None:
        self._tensors, self._matrices = tensors, matrices
        self.read, self.float32 = tensors.read, tensors.float32

    def table(self, name: str) -> Table:
        if name == EMBEDDING:
            return RoundedRows(self._matrices.read(HEAD))
        return self._tensors.table(name)


def place_network(
    config: DecoderConfig | EncoderConfig,
    tensors: Tensors,
    matrices: Matrices,
    device: Device,
    progress: Callable[[int, int], None],
) -> tuple[Any, int]:
    """The network, and the bytes of its weights. The matrices are read on one other thread."""
    coming = iter(config.tensors.matrices)
    started: dict[str, Future[Matrix]] = {}
    total = sum(map(math.prod, config.tensors.matrices.values()))
    done = size = 0

    def take(name: str) -> Matrix:
        for each in itertools.islice(coming, _AHEAD - len(started)):
            started[each] = submit(reader, matrices.read, each)
        return started.pop(name).result()

    def pack(names: Sequence[str], shape: tuple[int, int]) -> Any:
        nonlocal done, size
        parts = [*map(take, names)]
        try:
            matrix = Matrix.joined(parts)
        except ValueError as error:
            raise PackError(f"'{names[0]}' is damaged: {error}. Pack the model again.") from None
        weight, nbytes = _resident(matrix, config.tensors.experts(names[0]), device)
        done, size = done + math.prod(shape), size + nbytes
        progress(done, total)
        return weight

    source = _EmbeddingByHead(tensors, matrices) if matrices.embeds_by_head else tensors
    with ThreadPoolExecutor(1) as reader:
        network = config.network(Loader(source, pack))
    return network, size


def _resident(matrix: Matrix, experts: int, device: Device) -> tuple[Any, int]:
    weight = device.pack(replace(matrix.tiles, experts=experts))
    if not matrix.balance:
        return weight, weight.nbytes
    scales, outliers = matrix.balance.scales.astype(np.float32), matrix.balance.outliers.T.copy()
    return BalancedWeight(weight, scales, outliers), weight.nbytes + scales.nbytes + outliers.nbytes
