"""How far a model on a device is from the same weights in float32."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pumice.errors import ModelError
from pumice.graph.formats import format_of
from pumice.graph.interpret import interpret
from pumice.graph.leaves import PackedWeight
from pumice.graph.node import Tensor, lift, tracing
from pumice.host.types import Array, Floats, Shape
from pumice.llm.engine.sequence import Progress
from pumice.llm.folder import Folder
from pumice.llm.model import Model
from pumice.nn.loader import Loader, Tensors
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
    first_token_kl: float
    """After the first token of a window, whose activations are far the largest."""
    later_kl: float
    max_kl: float
    top1_agreement: float


@dataclass(frozen=True)
class _Stored:
    """Matrices that stay in their file until the interpreter multiplies by them."""

    checkpoint: Tensors
    names: Sequence[str]

    def read(self) -> Array:
        parts = [self.checkpoint.read(name) for name in self.names]
        return (np.concatenate(parts, dtype=np.float32) if len(parts) > 1 else parts[0]).T


def reference_logits(folder: Folder, ids: Sequence[int]) -> Floats:
    """Runs the model's own network in float32 NumPy, with one weight at a time in memory."""

    def unread(names: Sequence[str], shape: Shape) -> Tensor:
        floats, held = np.dtype(np.float32), _Stored(folder.checkpoint, names)
        return Tensor(PackedWeight(format_of(floats), held), shape, floats)

    network = folder.decoder.network(Loader(folder.checkpoint, unread))
    x, cos, sin = map(lift, (network.embedding(ids), *folder.decoder.rope.cos_sin(0, len(ids))))
    with tracing():
        logits = network.head(network.body(x, cos, sin, None))
    del network  # and with it the embedding, which is as large as the head
    return interpret([logits], {})[0]


class Expanded:
    """A quantised file's weights in float32, which shows what the file has lost by itself."""

    def __init__(self, folder: Folder) -> None:
        self.logits = partial(reference_logits, folder)
        self.context_length = folder.decoder.context_length


def measure_quality(
    model: Model | Expanded, folder: Folder, ids: list[int], progress: Progress
) -> Quality:
    window = min(WINDOW, model.context_length)
    losses, divergences, agreements = [], [], []
    for start in range(0, len(ids), window):
        progress(start, len(ids))
        part = ids[start : start + window]
        expected = reference_logits(folder, part)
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
        first_token_kl=float(np.mean(divergences[::window])),
        later_kl=float(np.mean([kl for at, kl in enumerate(divergences) if at % window] or 0)),
        max_kl=max(divergences),
        top1_agreement=float(np.mean(agreements)),
    )


def _log_odds(first: Floats, second: Floats) -> Iterator[NDArray[np.float64]]:
    """For each position, the two log-softmaxes as rows."""
    for rows in zip(first, second, strict=True):
        pair = np.array(rows, np.float64)
        pair -= pair.max(axis=1, keepdims=True)
        yield pair - np.log(np.exp(pair).sum(axis=1, keepdims=True))
