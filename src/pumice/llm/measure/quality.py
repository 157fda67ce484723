"""How far a model on a device is from the same weights in float32."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pumice.errors import ModelError
from pumice.host.types import Floats
from pumice.llm.folder import Folder
from pumice.llm.measure.reference import Reference
from pumice.llm.model import Model
from pumice.llm.runner import Progress
from pumice.store.checkpoint import Checkpoint

# A long text is scored in windows of this many tokens, each from an empty context.
WINDOW = 512


@dataclass(frozen=True)
class Quality:
    """Means over all positions. The KL divergence is of the device from float32, in nats."""

    tokens: int
    perplexity: float
    reference_perplexity: float
    mean_kl: float
    max_kl: float
    top1_agreement: float


def measure_quality(model: Model, folder: Folder, ids: list[int], progress: Progress) -> Quality:
    reference = Reference(folder.config, folder.checkpoint)
    window = min(WINDOW, model.context_length)
    losses, divergences, agreements = [], [], []
    for start in range(0, len(ids), window):
        progress(start, len(ids))
        part = ids[start : start + window]
        with np.errstate(all="ignore"):
            expected = reference.logits(part)
        if not np.isfinite(expected).all():
            raise ModelError(
                f"{folder.path} gives non-finite logits in float32 on the CPU too, so its weights "
                "are damaged. Download them again."
            )
        for position, (ours, exact) in enumerate(_log_odds(model.logits(part), expected), start):
            divergences.append(float(np.sum(np.exp(exact) * (exact - ours))))
            agreements.append(ours.argmax() == exact.argmax())
            if position + 1 < len(ids):
                losses.append((-ours[ids[position + 1]], -exact[ids[position + 1]]))
    progress(len(ids), len(ids))
    if isinstance(folder.checkpoint, Checkpoint):
        folder.checkpoint.sources.require_unchanged()
    perplexity, reference_perplexity = np.exp(np.mean(losses, axis=0))
    return Quality(
        tokens=len(ids),
        perplexity=float(perplexity),
        reference_perplexity=float(reference_perplexity),
        mean_kl=float(np.mean(divergences)),
        max_kl=max(divergences),
        top1_agreement=float(np.mean(agreements)),
    )


def _log_odds(first: Floats, second: Floats) -> Iterator[NDArray[np.float64]]:
    """For each position, the two log-softmaxes as rows."""
    for rows in zip(first, second, strict=True):
        pair = np.array(rows, np.float64)
        pair -= pair.max(axis=1, keepdims=True)
        yield pair - np.log(np.exp(pair).sum(axis=1, keepdims=True))
