"""The tasks of one stage, each with the memory that it names and its predicted time."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from pumice.compiler.conv import tiling
from pumice.compiler.conv.layers import Codes, Layer
from pumice.compiler.conv.route import INT8, Route, Sweeps
from pumice.compiler.conv.scaling import Added, Scaled
from pumice.compiler.conv.steps import Block, Cube, Item, Spot
from pumice.compiler.conv.tiling import BLOCK
from pumice.compiler.target import Target
from pumice.compiler.tasks import conv, output
from pumice.compiler.tasks.conv import Tile
from pumice.graph.node import Tensor
from pumice.host.sizes import ceil_div, cut, round_up
from pumice.host.types import ATOM, Array, Precision
from pumice.isa.fields import Field
from pumice.isa.geometry import Workload, image_workload
from pumice.isa.registers import CNA, DPU, PPU, PPU_RDMA, RDMA
from pumice.isa.windows import Sweep

_FEATURES, _WEIGHTS = CNA.FEATURE_DATA_ADDR.feature_base_addr, CNA.DCOMP_ADDR0.decompress_addr0
_SOURCE, _OPERAND = RDMA.SRC_BASE_ADDR.src_base_addr, RDMA.EW_BASE_ADDR.ew_base_addr
_VECTORS, _OUTPUT = RDMA.BS_BASE_ADDR.bs_base_addr, DPU.DST_BASE_ADDR.dst_base_addr
_SHARE_UNIT = 64  # atoms, so that a share makes tasks of the full width
_ZEROS = np.zeros((BLOCK, BLOCK), np.int8)


class Operands(NamedTuple):
    """`outs` has a cube for each part of the sums. `gap` pixels follow each output line."""

    x: Cube
    weights: Block
    residual: Cube | None
    outs: Sequence[Cube]
    gap: int = 0


def weights(layer: Layer, way: Route) -> Block:
    """Where the layer's weights lie. The CPU must write those that aren't constant."""
    assert layer.kernels
    values, zero_point = layer.kernels.values, layer.kernels.zero_point
    nbytes = sum(way.geometry.kernel_bytes(piece) * len(piece.kernels) for piece in way.pieces)
    if isinstance(values, Tensor):
        return Block(nbytes)
    dead = way.stage.dead if isinstance(way.stage, Scaled) else np.zeros(0, bool)

    def make() -> Array:
        cast = values.astype(way.geometry.precision.dtype)
        cast[np.flatnonzero(dead)] = zero_point
        return way.arranged(cast, zero_point)

    folded = way.fold and tuple(sweep.taps for sweep in way.fold)
    tag = "cube", way.pieces, way.geometry[3:], folded, zero_point, dead.tobytes()
    return Block(nbytes, values, tag, make)


def _vectors(layer: Layer, way: Route) -> tuple[Block, int] | None:
    """What BS reads, and its bytes for each channel."""
    assert layer.kernels
    if isinstance(way.stage, Scaled):
        vectors, size = way.stage.vectors, way.stage.vectors.shape[1] // 8
    elif way.stage and isinstance(bias := layer.kernels.bias, np.ndarray):
        vectors, size = np.pad(bias.astype(np.float32), (0, -len(bias) % BLOCK)), 4
    else:
        return None
    return Block(vectors.nbytes, vectors, make=lambda: vectors), size


def convolution(layer: Layer, way: Route, operands: Operands, target: Target) -> Iterator[Item]:
    assert layer.kernels
    g, step, (x, packed, residual, outs, gap) = way.geometry, way.tiling.kernels, operands
    vectors, pad = _vectors(layer, way), (layer.x.codes or Codes()).zero_point
    starts = accumulate((g.kernel_bytes(p) * len(p.kernels) for p in way.pieces), initial=0)
    pieces = list(zip(way.pieces, starts, strict=False))
    bands = tiling.bands(g.down.outputs, way.tiling.bands)
    for image, (piece, start), rows in product(range(x.shape[0]), pieces, bands):
        (line, down), out = tiling.band(g.down, rows), outs[piece.part]
        for done in range(0, len(piece.kernels), step):
            kernels = piece.kernels[done : done + step]
            channels = kernels if g.depthwise else piece.channels
            sizes = len(channels), len(kernels), g.depthwise
            tile = Tile(g.precision, way.out, down, g.across, *sizes, x.pitch, out.pitch, gap)
            task = conv.conv_task(tile, pad, layer.kernels.zero_point)
            if isinstance(way.stage, Scaled):
                conv.set_scaling(task, tile, way.stage.scaling, target.driver)
            elif way.stage:
                conv.set_finishing(task, tile, way.stage)
            place = image, kernels.start, rows.start * (g.across.outputs + gap)
            spots: dict[Field, Spot] = {
                _FEATURES: (x, (image, channels.start, line * g.across.size)),
                _WEIGHTS: (packed, (start + done * g.kernel_bytes(piece),)),
            }
            if vectors:
                spots[_VECTORS] = vectors[0], (vectors[1] * kernels.start,)
            if residual:
                odd = image, kernels.start + ATOM // g.precision.nbytes(1), place[2]
                spots |= {_SOURCE: (residual, place), _OPERAND: (residual, odd)}
            work = image_workload(g.precision, way.out, (down, g.across), *sizes, bool(residual))
            work = work._replace(looks_up=layer.table is not None)
            time = target.profile.task(work, way.tiling.cores)
            yield Item(task, spots | {_OUTPUT: (out, place)}, time)


def addition(
    added: Added, a: Cube, b: Cube, out: Cube, cores: int, target: Target
) -> Iterator[Item]:
    """Tasks of the output stage alone, which take a share of an image as one run of atoms."""
    atoms = range(out.pitch * out.written // ATOM)
    shares = cut(atoms, round_up(ceil_div(len(atoms), cores), _SHARE_UNIT))
    runs = [(c, s.start + at // ATOM) for s in shares for c, at in output.runs(INT8, len(s))]
    for image, (c, start) in product(range(out.shape[0]), runs):
        task, place = output.standalone(c), (image, 0, start)
        output.set_operand(task, c, output.Operation.ADD, added.gains, added.out_zero_point)
        output.set_zero_points(task, *added.zero_points)
        work = Workload(INT8, 0, 2 * c.nbytes, 0, c.nbytes, outputs=c.nbytes)
        spots: dict[Field, Spot] = {_SOURCE: (a, place), _OPERAND: (b, place)}
        yield Item(task, spots | {_OUTPUT: (out, place)}, target.profile.image_task(work, cores))


def leader(target: Target) -> Item:
    """A tiny product of zeros. An int8 task without a product is safe only behind one."""
    pair, zeros = (Sweep(4, 4), Sweep(1, 1)), Block(_ZEROS.nbytes, _ZEROS, make=lambda: _ZEROS)
    shape, out = (BLOCK, BLOCK, False), Cube(Precision.INT32, (1, BLOCK, 4, 1), by_npu=True)
    task = conv.conv_task(Tile(INT8, out.precision, pair[0], pair[1], *shape, out.pitch, out.pitch))
    spots: dict[Field, Spot] = {_FEATURES: (zeros, (0,)), _WEIGHTS: (zeros, (0,))}
    time = target.profile.task(image_workload(INT8, out.precision, pair, *shape), 1)
    return Item(task, spots | {_OUTPUT: (out, ())}, time)


def pooling(pair: Sweeps, x: Cube, out: Cube, target: Target) -> Iterator[Item]:
    sizes = out.written, out.written, True
    tile = Tile(x.precision, x.precision, pair[0], pair[1], *sizes, x.pitch, out.pitch)
    time = target.profile.task(image_workload(x.precision, x.precision, pair, *sizes), 1)
    for image in range(x.shape[0]):
        spots: dict[Field, Spot] = {
            PPU_RDMA.SRC_BASE_ADDR.src_base_addr: (x, (image,)),
            PPU.DST_BASE_ADDR.dst_base_addr: (out, (image,)),
        }
        yield Item(conv.max_pool_task(tile), spots, time)
