"""Cuts a convolution into tasks that fit the convolution buffer.

A piece is some input channels and some kernels: a block of groups, or a slice of a depth that is
too much for one task. A piece is cut into bands of output rows, and runs of kernels. Bands need no
copy, since a task reads its rows where they lie in the cube.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pumice.compiler.tasks.matmul import BANK_ENTRIES
from pumice.compiler.tasks.output import FEWEST_OPERAND_ROWS
from pumice.compiler.timing import Profile
from pumice.host.sizes import ceil_div, round_up
from pumice.host.types import Array, Precision
from pumice.isa.geometry import BANK_BYTES, BANKS, ENTRY_BYTES, image_workload
from pumice.isa.rules.streaming import has_streamed
from pumice.isa.windows import Sweep

BLOCK = 32
"""Channels and kernels come in multiples of this."""

WIDEST, _TALLEST, _MOST_CHANNELS = 2047, 1022, 4096
_FREE_DEPTH = 128  # up to it, the output stage is slower than the MAC array
_FEWEST_DEPTHWISE_LINES = 4  # in int8, where no source has run fewer


class Geometry(NamedTuple):
    """`channels` and `kernels` are the real counts, of all groups together."""

    precision: Precision
    down: Sweep
    across: Sweep
    channels: int
    kernels: int
    groups: int
    depthwise: bool = False

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.taps

    @property
    def unit(self) -> int:
        """A task's kernels are a multiple of this."""
        return 2 * self.precision.group if self.depthwise else BLOCK

    def kernel_bytes(self, piece: "Piece") -> int:
        return self.precision.nbytes(self.taps * (1 if self.depthwise else len(piece.channels)))


class Piece(NamedTuple):
    """Whole blocks. Pieces with the same kernels are numbered by `part`, and their sums add up."""

    channels: range
    kernels: range
    part: int = 0


class Tiling(NamedTuple):
    """With `cores` above 1, the tasks are dealt out to that many, and the next layer waits."""

    microseconds: float
    bands: int
    kernels: int
    cores: int
    tasks: int


def _weight_banks(g: Geometry, depth: int) -> int:
    """Room for 32 kernels, and one more bank in int8. One bank alone hangs some boards."""
    banks = ceil_div(BLOCK * g.precision.nbytes(g.taps * depth), BANK_BYTES)
    return 2 if g.depthwise else max(2, banks + (g.precision is Precision.INT8))


def _lines(g: Geometry, depth: int, banks: int) -> int:
    entries = ceil_div(g.across.size * g.precision.nbytes(depth), ENTRY_BYTES)
    return min(_TALLEST, banks * BANK_ENTRIES // entries)


def deepest(g: Geometry) -> int:
    """The most channels with which the lines of one window fit, or 0."""
    if max(g.across.size, g.across.outputs) > WIDEST:
        return 0
    lines, most = min(g.down.extent, g.down.size), min(round_up(g.channels, g.unit), _MOST_CHANNELS)
    depths = range(most, 0, -g.unit)
    return next((n for n in depths if _lines(g, n, BANKS - _weight_banks(g, n)) >= lines), 0)


def pieces(g: Geometry, most_depth: int) -> tuple[Piece, ...]:
    """Groups that share a piece get block-diagonal weights."""
    if g.depthwise:
        whole = range(round_up(g.channels, g.unit))
        return (Piece(whole, whole),)
    inputs, outputs = g.channels // g.groups, g.kernels // g.groups
    together = math.lcm(BLOCK // math.gcd(BLOCK, inputs), BLOCK // math.gcd(BLOCK, outputs))
    together *= max(1, min(_FREE_DEPTH // g.taps, most_depth) // (together * inputs))
    starts = [*range(0, g.groups, together), g.groups]
    count = ceil_div(round_up(starts[1] * inputs, BLOCK), most_depth)
    found = []
    for first, end in pairwise(starts):
        kernels = range(first * outputs, round_up(end * outputs, BLOCK))
        stop = round_up(end * inputs, BLOCK)
        # Each part's cube must be all written, so a short last block takes earlier channels too.
        channels = range(min(first * inputs, stop - count * BLOCK), stop)
        for part, blocks in enumerate(bands(len(channels) // BLOCK, count)):
            found.append(Piece(channels[blocks.start * BLOCK : blocks.stop * BLOCK], kernels, part))
    return tuple(found)


def band(down: Sweep, rows: range) -> tuple[int, Sweep]:
    """The first input line of some output rows, and their sweep from there."""
    top = rows.start * down.stride - down.pad
    first = max(top, 0)
    end = min(down.size, (rows.stop - 1) * down.stride - down.pad + down.extent)
    return first, down._replace(size=end - first, outputs=len(rows), pad=first - top)


def bands(outputs: int, count: int) -> list[range]:
    return [range(*ends) for ends in pairwise(i * outputs // count for i in range(count + 1))]


def _fewest_bands(down: Sweep, lines: int) -> int:
    if lines >= band(down, range(down.outputs))[1].size:
        return 1
    rows = (lines - down.extent) // down.stride + 1
    return ceil_div(down.outputs, rows) if rows > 0 else 0


def _cuts(g: Geometry, depths: tuple[int, ...], kernels: int) -> Iterator[tuple[int, int]]:
    """Each way to divide the banks gives the fewest bands, and the fewest runs of kernels."""
    if g.depthwise:
        most = _weight_banks(g, 0) * BANK_BYTES // g.precision.nbytes(g.taps)
        for runs in range(1, kernels // g.unit + 1):
            depth = round_up(ceil_div(kernels, runs), g.unit)
            if depth <= min(most, _MOST_CHANNELS):
                yield _fewest_bands(g.down, _lines(g, depth, BANKS - _weight_banks(g, 0))), runs
        return
    depth = max(depths)
    # Mesa streams int8 windows. No open program has streamed an fp16 window.
    streams = g.taps == 1 or g.precision is Precision.INT8
    streams &= all(has_streamed(g.precision, g.taps * each) for each in depths)
    for banks in range(1, BANKS - _weight_banks(g, depth) + 1):
        fitting = (BANKS - banks) * BANK_BYTES // g.precision.nbytes(g.taps * depth)
        most = _MOST_CHANNELS if streams else min(_MOST_CHANNELS, fitting - fitting % BLOCK)
        yield _fewest_bands(g.down, _lines(g, depth, banks)), ceil_div(kernels, most)


def _has_run(g: Geometry, count: int, has_operand: bool) -> bool:
    rows = g.down.outputs // count
    if not rows or (has_operand and rows * g.across.outputs < FEWEST_OPERAND_ROWS):
        return False
    ends = range(rows), range(g.down.outputs - rows, g.down.outputs)
    lines = min(band(g.down, each)[1].size for each in ends)
    return not g.depthwise or g.precision.is_float or lines >= _FEWEST_DEPTHWISE_LINES


@lru_cache(maxsize=1024)
def tiling(
    g: Geometry,
    parts: tuple[Piece, ...],
    out: Precision,
    has_operand: bool,
    looks_up: bool,
    images: int,
    cores: int,
    profile: Profile,
) -> Tiling | None:
    """The fastest by prediction, if any fits."""
    depths = tuple({len(piece.channels) for piece in parts})
    kernels, found = len(parts[0].kernels), []
    for fewest, fewest_runs in set(_cuts(g, depths, kernels)):
        shares = [(round_up(fewest, cores), fewest_runs), (fewest, round_up(fewest_runs, cores))]
        for count, runs in {(fewest, fewest_runs), *shares}:
            if not count or not _has_run(g, count, has_operand):
                continue
            step = round_up(ceil_div(kernels, runs), g.unit)
            rows = ceil_div(g.down.outputs, count)
            lines = min(g.down.size, (rows - 1) * g.down.stride + g.down.extent)
            sweeps = g.down._replace(size=lines, outputs=rows), g.across
            depth = step if g.depthwise else max(depths)
            work = image_workload(g.precision, out, sweeps, depth, step, g.depthwise, has_operand)
            work = work._replace(looks_up=looks_up)
            tasks = images * len(parts) * count * ceil_div(kernels, step)
            for busy in {1, min(cores, tasks)}:
                waiting = profile.submit_us * (busy > 1)
                time = ceil_div(tasks, busy) * profile.task(work, busy) + waiting
                found.append(Tiling(time, count, step, busy, tasks))
    return min(found, default=None)


def laid_out(g: Geometry, parts: tuple[Piece, ...], weights: Array, fill: Any) -> Array:
    """Each piece's weights as the NPU reads them, from [kernels, a group's inputs, taps]."""
    if g.depthwise:
        padded = np.full((len(parts[0].kernels), g.taps), fill, weights.dtype)
        padded[: g.kernels] = weights[:, 0]
        return padded.reshape(-1, g.unit, g.taps).transpose(0, 2, 1).ravel()
    inputs, outputs, group = g.channels // g.groups, g.kernels // g.groups, g.precision.group
    streams = []
    for channels, kernels, _ in parts:
        dense = np.full((len(kernels), len(channels), g.taps), fill, weights.dtype)
        for first in range(kernels.start, min(kernels.stop, g.kernels), outputs):
            own = first // outputs * inputs
            low, high = max(own, channels.start), min(own + inputs, channels.stop)
            if low < high:
                place = dense[first - kernels.start :][:outputs]
                block = weights[first : first + outputs, low - own : high - own]
                place[:, low - channels.start : high - channels.start] = block
        blocks = dense.reshape(len(kernels) // group, group, -1, BLOCK, g.taps)
        streams.append(blocks.transpose(0, 2, 4, 1, 3).ravel())
    return np.concatenate(streams)
