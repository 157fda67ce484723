"""Rounds every matrix of a model to 4 bits, and measures what each one's rounding costs.

Calibration sequences go through the float model together, a matmul at a time, and each matmul is
rounded for the inputs that they give it. One more sequence, the probe, is kept apart. At each
matmul a copy of it takes the rounded weights, and float weights from there on. How far that copy's
predictions end from the probe's own is the matmul's loss. So no gradient is needed.
"""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pumice.compiler.tiles import Tiles
from pumice.errors import ModelError
from pumice.graph.formats import FORMATS
from pumice.host import heap
from pumice.host.types import Array, Floats
from pumice.nn.decoder import DecoderConfig
from pumice.quantize.choice import NARROW
from pumice.quantize.journal import Journal, State
from pumice.quantize.narrow import round_narrow
from pumice.quantize.products import Multiply
from pumice.quantize.walk import Stream, Walk
from pumice.runtime.packs.balanced import Balance, Matrix, unbalanced
from pumice.store.checkpoint import Checkpoint, row_blocks

_ROWS_AT_ONCE = 1024
_PAIRS_AT_ONCE = 4096  # each expert gets only a part of them
_SECONDS_BETWEEN_SAVES = 300
# The probe's predictions are compared on this many of the tokens that it finds likeliest.
_COMPARED_TOKENS = 4096
# The first token's loss can be far the largest, so it counts as it would in a text of this length.
_USUAL_LENGTH = 512


@dataclass(frozen=True)
class Calibrator:
    config: DecoderConfig
    checkpoint: Checkpoint
    wide_scales: Mapping[str, Array]
    """The input scales at 8 bits. A matrix has the same outliers at 4."""
    multiply: Multiply
    journal: Journal

    def run(self, state: State, progress: Callable[[int, int], None]) -> dict[str, float]:
        """Leaves the matrices in the journal, and gives each matmul's loss by its first matrix."""
        state = state.taken()
        samples = Walk(self.config, self.checkpoint, len(state.sequences[0]))
        probes = Walk(self.config, self.checkpoint, len(state.probe))
        done, saved = self._work(state, samples), time.monotonic()
        try:
            if not state.samples:
                starts = [samples.start(ids) for ids in state.sequences]
                state = state._replace(samples=starts, probes=[probes.start(state.probe)])
            while state.cut < len(samples.cuts) - 1:
                progress(done[state.cut], done[-1])
                state = self._step(state, samples, probes)
                heap.trim()
                if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                    self.journal.save(state)
                    saved = time.monotonic()
            measured = _losses(probes, state.probes)
        except BaseException:
            self.journal.save(state)
            raise
        losses = {c.weights.names[0]: x for c, x in zip(probes.cuts, measured, strict=False)}
        self.journal.finish(losses)
        progress(done[-1], done[-1])
        return losses

    def _work(self, state: State, walk: Walk) -> list[int]:
        """The multiplications before each cut. NumPy's passes over a weight count as 400."""
        tokens, costs = sum(map(len, state.sequences)), []
        for index, cut in enumerate(walk.cuts[:-1]):
            (depth, columns), rows = cut.shape, tokens + (index + 2) * len(state.probe)
            rounding = depth * depth * (tokens + columns + depth // 3) // 2
            costs.append((rows * cut.used_columns + 400 * columns) * depth + rounding)
        return [0, *itertools.accumulate(costs)]

    def _step(self, state: State, samples: Walk, probes: Walk) -> State:
        cut = samples.cuts[state.cut]
        names, weights = cut.weights.names, cut.weights.read().T
        x = np.concatenate([stream[0] for stream in state.samples])
        if not (np.isfinite(weights).all() and np.isfinite(x).all()):
            raise ModelError(
                f"{self.checkpoint.folder} has non-finite values in or before {names[0]}, so its "
                "weights are damaged. Download them again."
            )
        outliers = self.wide_scales.get(names[0], np.ones(cut.shape[0])) == 0
        codes, scales, balance = round_narrow(weights, x, outliers, self.multiply)
        del x
        self.journal.keep(state.cut, dict(self._matrices(names, codes, scales, balance)))
        values = np.empty_like(weights)
        for block in row_blocks(weights.shape):
            rows = slice(block.start, block.stop)
            values[rows] = FORMATS[NARROW].dequantize(codes[rows], scales[rows])[:, : cut.shape[0]]
        (copy,) = self._advanced(probes, state.cut, state.probes[:1], unbalanced(values, balance))
        del values
        return state._replace(
            cut=state.cut + 1,
            samples=[*self._advanced(samples, state.cut, state.samples, weights)],
            probes=[*self._advanced(probes, state.cut, state.probes, weights), copy],
        )

    def _matrices(
        self, names: Sequence[str], codes: Array, scales: Floats, balance: Balance
    ) -> Iterator[tuple[str, Matrix]]:
        start = 0
        for name in names:
            (columns, depth), dtype = self.checkpoint.shape(name), self.checkpoint.dtype(name)
            rows = slice(start, start := start + columns)
            tiles = Tiles.from_codes(
                codes[rows], scales[rows], FORMATS[NARROW], depth=depth, dtype=dtype
            )
            yield name, Matrix(tiles, Balance(balance.scales, balance.outliers[rows]))

    def _advanced(
        self, walk: Walk, cut: int, streams: list[Stream], weights: Floats
    ) -> Iterator[Stream]:
        at = walk.cuts[cut]
        step = max((_PAIRS_AT_ONCE if at.has_experts else _ROWS_AT_ONCE) // len(streams[0][0]), 1)
        for some in (streams[start : start + step] for start in range(0, len(streams), step)):
            if at.has_experts:
                products = at.by_expert(some, weights)
            else:
                products = self.multiply(np.concatenate([stream[0] for stream in some]), weights.T)
            for stream, product in zip(some, np.split(products, len(some)), strict=True):
                yield walk.advanced(cut, stream, product)


def _losses(walk: Walk, probes: list[Stream]) -> list[float]:
    """The KL divergence of each copy from the probe, which comes first. They stand at the head."""
    head, exact = walk.cuts[-1].weights, probes[0][0]
    logits = np.hstack([exact @ block.astype(np.float32).T for block in head.blocks()])
    nearest = (logits - logits.max(axis=1, keepdims=True)).max(axis=0)
    compared = np.zeros(len(nearest), bool)
    compared[np.argsort(-nearest, kind="stable")[:_COMPARED_TOKENS]] = True
    rows, start = [], 0
    for block in head.blocks():
        rows.append(block[compared[start : (start := start + len(block))]])
    weights = np.concatenate(rows, dtype=np.float32)

    def log_odds(stream: Stream) -> Array:
        logits = (stream[0] @ weights.T).astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))  # type: ignore[no-any-return]

    expected, shares = log_odds(probes[0]), np.ones(len(exact))
    shares[0] = len(exact) / _USUAL_LENGTH
    odds = np.exp(expected) * (shares / shares.sum())[:, None]
    return [float(np.sum(odds * (expected - log_odds(copy)))) for copy in probes[1:]]
