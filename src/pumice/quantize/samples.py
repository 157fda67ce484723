"""Has a model write its own calibration text, many sequences at a time."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from pumice.compiler.pages import PAGE, Entry, Geometry
from pumice.errors import ModelError
from pumice.graph.node import Tensor
from pumice.host.sizes import ceil_div
from pumice.host.types import Floats
from pumice.nn.decoder import Decoder
from pumice.runtime.device import Device, pool_on

_MOST_CACHE_BYTES = 896 << 20


def batch_size(geometry: Geometry, sequences: int) -> int:
    """The batches are as few as the cache's bytes allow, and of one size."""
    fitting = max(_MOST_CACHE_BYTES // sequence_bytes(geometry), 1)
    return ceil_div(sequences, ceil_div(sequences, fitting))


def sequence_bytes(geometry: Geometry) -> int:
    return geometry.page_bytes + 2 * 4 * geometry.state_size


def own_samples(
    network: Decoder,
    device: Device,
    prompts: Sequence[Sequence[int]],
    length: int,
    banned: Collection[int],
    progress: Callable[[int, int], None],
) -> list[list[int]]:
    """Continues each prompt to `length` tokens, at temperature 1 and with a seed of its own.

    All sequences take one token in each step, so one program serves, and it reads the weights once
    for all of them.
    """
    assert length <= PAGE
    geometry, config = network.geometry, network.config
    size, pool = batch_size(geometry, len(prompts)), pool_on(device, geometry)
    pool.grow(size)

    def step(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return network.head(network.body(x, cos, sin, pool))

    compiled, sequences = device.compile(step), [list(prompt[:length]) for prompt in prompts]
    draws = np.random.default_rng(0).random((len(prompts), length))
    for first in range(0, len(sequences), size):
        batch = sequences[first : first + size]
        for at in range(length - 1):
            progress(first * length + at * len(batch), len(sequences) * length)
            # Recurrent layers start from slot 0, which holds zeros, then go between two slots.
            slots = [(at and 1 + 2 * i + at % 2, 2 + 2 * i - at % 2) for i in range(len(batch))]
            pool.point_at([Entry(at, 1, [i], False, *slots[i]) for i in range(len(batch))])
            angles = (table.repeat(len(batch), axis=0) for table in config.rope.cos_sin(at, 1))
            logits = compiled(network.embedding([ids[at] for ids in batch]), *angles)
            for ids, row, draw in zip(batch, logits, draws[first:, at], strict=False):
                if len(ids) == at + 1:
                    ids.append(_drawn(row, banned, draw))
    progress(len(sequences) * length, len(sequences) * length)
    return sequences


def _drawn(logits: Floats, banned: Collection[int], draw: float) -> int:
    if not np.isfinite(logits).all():
        raise ModelError("The model gave non-finite logits. Download its weights again.")
    logits[list(banned)] = -np.inf
    odds = np.cumsum(np.exp(logits - logits.max()), dtype=np.float64)
    return int(np.searchsorted(odds, draw * odds[-1], side="right"))
