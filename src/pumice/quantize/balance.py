"""Chooses the scale of each input of each matmul, which `runtime/packs/balanced.py` explains.

Scaling inputs against weights is the idea of SmoothQuant (Xiao et al., 2022), and keeping a few in
floats that of LLM.int8() (Dettmers et al., 2022). The large channels of a model are the same for
any text, so one short pass finds them.
"""

from collections.abc import Callable, Sequence

import numpy as np

from pumice.host.types import Array, Floats
from pumice.nn.decoder import DecoderConfig
from pumice.nn.encoder import EncoderConfig
from pumice.quantize.walk import Cut, Stream, Walk
from pumice.runtime.packs.balanced import MOST_OUTLIERS
from pumice.store.checkpoint import Checkpoint

TOKENS = 64

# As multiples of the median input's RMS. A matmul has outliers if an input passes the first, and
# they are then those that pass the second. Ordinary inputs reach a few hundred.
_MASSIVE, _LARGE = 1000, 100
_LARGEST_RATIO = 4096


def measure_scales(
    config: DecoderConfig | EncoderConfig,
    checkpoint: Checkpoint,
    ids: Sequence[int],
    progress: Callable[[int, int], None],
) -> dict[str, Array]:
    """The input scales for 8-bit weights, by the name of each matrix."""
    walk, found = Walk(config, checkpoint, len(ids)), dict[str, Array]()
    stream = walk.start(ids)
    for index, cut in enumerate(walk.cuts):
        progress(index, len(walk.cuts))
        x = stream[0]
        if not np.isfinite(x).all():  # packing or running will name the damage
            break
        scales = scales_for(_rms(x), _outliers(x), power=0.5, least_ratio=1)
        found |= dict.fromkeys(cut.weights.names, scales)
        if cut is not walk.cuts[-1]:
            with np.errstate(all="ignore"):
                stream = walk.advanced(index, stream, _product(cut, stream))
    progress(len(walk.cuts), len(walk.cuts))
    return found


def _product(cut: Cut, stream: Stream) -> Floats:
    if cut.has_experts:
        return cut.by_expert([stream], cut.weights.checkpoint.read(cut.weights.names[0]))
    # BLAS is faster with the few tokens as columns.
    parts = [block.astype(np.float32) @ stream[0].T for block in cut.weights.blocks()]
    return np.vstack(parts).T.copy()


def scales_for(rms: Array, outliers: Array, power: float, least_ratio: float) -> Array:
    """Divides each input by a power of its RMS over the median. `outliers` is a mask."""
    median = np.median(rms)
    ratios = np.clip(rms / median, least_ratio, _LARGEST_RATIO) if median else np.ones_like(rms)
    # In quarters of an octave, so that another machine's last bits seldom change a scale.
    scales = np.exp2(np.rint(-4 * power * np.log2(ratios)) / 4)
    return np.where(outliers, 0, scales).astype(np.float16)


def _rms(x: Floats) -> Array:
    rms: Array = np.sqrt(np.square(x, dtype=np.float64).mean(axis=0))
    return rms


def _outliers(x: Floats) -> Array:
    peaks, typical = np.abs(x).max(axis=0), np.median(_rms(x))
    mask = np.zeros(len(peaks), bool)
    if peaks.max() > _MASSIVE * typical > 0:
        largest = np.argsort(-peaks, kind="stable")[:MOST_OUTLIERS]
        mask[largest] = peaks[largest] > _LARGE * typical
    return mask
