"""The CPU's passes over cubes. Those that round to fp16, or read it, raise `RangeError`.

A board turns an infinite operand into finite junk. So every fp16 cube is judged, whoever wrote it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pumice.compiler.conv.layers import LINE, Codes, Layer
from pumice.compiler.conv.route import FAINT_WEIGHT, Route, Sweeps
from pumice.compiler.conv.scaling import Sums
from pumice.compiler.conv.steps import Block, Cube, Memory, Pass
from pumice.compiler.view import Address, View
from pumice.errors import RangeError
from pumice.graph.node import Tensor
from pumice.host.types import ATOM, Array, Precision, element_code
from pumice.isa.windows import Method

_FAINT = 2.0**-12  # fp16 keeps 12 bits of an image whose largest value is this
_PROBLEMS = {1: "a NaN, or a value beyond 65504", 2: "only values that are too small"}


def _judged(memory: Memory, kernel: str, subject: Tensor, faint: float, **fields: Any) -> None:
    faint = 0 if subject.dtype == np.float16 else faint  # whose rounding is the user's own
    what = (
        f"{subject} has {{}} for the NPU's fp16: scale it, or compile without precision= or place="
    )
    call = memory.builder.call(kernel, faint=faint, **fields)
    call.explain = lambda code: RangeError(what.format(_PROBLEMS[code]))


def stage(x: Tensor, source: Cube | None, fold: Sweeps, pad: int, out: Cube) -> Pass:
    """Lays x out as a cube, from another cube or else from wherever x lies."""

    def emit(memory: Memory) -> None:
        strides: tuple[int, ...]
        address: Address
        if source:
            precision, size = source.precision, source.precision.nbytes(1)
            address, run = memory.address(source), ATOM // size
            strides = source.image_bytes, size, ATOM * x.shape[3], ATOM, ATOM * source.pitch
        else:
            view = memory.builder.views[x]
            if view.dtype not in (np.int8, np.float16, np.float32):
                view = memory.builder.dense(view, np.float32)
            precision, address, run = view.precision, view.address, x.shape[1]
            strides = *view.strides, 0
        names = ("image", "step", "line", "pixel", "run_step")
        fields = dict(zip(names, strides, strict=True), images=len(x), channels=x.shape[1], run=run)
        placed = {
            "sweeps": np.array(fold, np.int64),
            "out": memory.planes(out),
            "room": out.written,
        }
        _judged(
            memory, "cube_stage", x, _FAINT, x=address, type=precision, pad=pad, **fields, **placed
        )

    return Pass([source] if source else [], out, x.size * x.dtype.itemsize + out.live_bytes, emit)


def weights(values: Tensor, route: Route, out: Block) -> Pass:
    """Lays out weights that are known only when the program runs."""

    def emit(memory: Memory) -> None:
        wide = np.int8 if values.dtype == np.int8 else np.float32
        view = memory.builder.dense(memory.builder.views[values], wide)
        places = route.arranged(np.arange(values.size, dtype=np.int32).reshape(values.shape), -1)
        fields = {"x": view.address, "type": view.precision, "places": places, "count": places.size}
        address = memory.buffer(out).address
        _judged(memory, "cube_weights", values, FAINT_WEIGHT, out=address, **fields)

    return Pass([], out, values.size * values.dtype.itemsize + 3 * out.nbytes, emit)


def judge(cube: Cube, node: Tensor) -> Pass:
    """Judges an fp16 cube that the NPU has written."""

    def emit(memory: Memory) -> None:
        sizes = {"images": cube.shape[0], "surfaces": cube.written // 8, "pixels": cube.pixels}
        _judged(memory, "cube_range", node, _FAINT, x=memory.planes(cube), **sizes)

    return Pass([cube], None, cube.live_bytes, emit)


def _vector(memory: Memory, values: Array | Tensor, dtype: type, count: int) -> Array:
    vector: Array = np.zeros(count, dtype)
    if isinstance(values, Tensor):
        memory.builder.copy(memory.builder.views[values], View.of(vector[: len(values)]))
    else:
        vector[: len(values)] = values
    return vector


def _vectors(layer: Layer) -> dict[str, tuple[Array | Tensor, type]]:
    """What turns a layer's sums, or without kernels its x, into real values."""
    kernels, codes, channels = layer.kernels, layer.x.codes, layer.result.shape[1]
    bias = kernels.bias if kernels else None
    if layer.result.dtype == np.int32:
        return {} if bias is None else {"offsets": (bias, np.int32)}
    found: dict[str, tuple[Array | Tensor, type]] = {}
    if layer.affine:
        found["gains"], bias = (layer.affine[0], np.float32), layer.affine[1]
    if bias is not None:
        found["bias"] = bias, np.float32
    if layer.slopes is not None:
        found["slopes"] = layer.slopes, np.float32
    if codes:
        offsets, units = np.full(channels, -codes.zero_point), np.full(channels, codes.scale)
        if kernels:
            units, _, offsets, *_ = Sums.of(codes, kernels)
        found |= {"offsets": (offsets, np.int32), "gains": (units, np.float32)}
    return found


def finish(layer: Layer, parts: Sequence[Cube], residual: Cube | None, out: Cube) -> Pass:
    """All of a layer but its kernels, whose sums are in `parts`."""

    def emit(memory: Memory) -> None:
        fields: dict[str, Any] = {
            name: _vector(memory, *vector, out.written) for name, vector in _vectors(layer).items()
        }
        for name, curve in (("curve", layer.curve), ("limits", layer.limits)):
            fields[name] = None if curve == LINE else np.array(curve, np.float64)
        coded = {"middle": layer.middle, "out": layer.codes or Codes()}
        if residual and layer.residual:
            coded["residual"] = layer.residual.codes
            fields |= {"residual": memory.planes(residual), "multiplies": layer.multiplies}
        for name, codes in coded.items():
            if codes:
                fields |= {f"{name}_scale": float(codes.scale), f"{name}_zero": codes.zero_point}
        fields |= {"images": out.shape[0], "pixels": out.pixels, "part_count": len(parts)}
        fields |= {"parts": memory.planes(*parts), "out": memory.planes(out)}
        _judged(memory, "cube_finish", layer.result, _FAINT, channels=out.written, **fields)

    reads = [*parts, *filter(None, [residual])]
    return Pass(reads, out, sum(cube.live_bytes for cube in (*reads, out)), emit)


def recode(table: Array, x: Cube, out: Cube) -> Pass:
    def emit(memory: Memory) -> None:
        for image in range(x.shape[0]):
            places = {"x": memory.address(x, image), "out": memory.address(out, image)}
            count = out.pitch * out.written
            memory.builder.call("translate", type=x.precision, results=table, count=count, **places)

    return Pass([x], out, 2 * out.live_bytes, emit)


def max_pool(x: Cube, sweeps: Sweeps, out: Cube) -> Pass:
    def emit(memory: Memory) -> None:
        for image in range(x.shape[0]):
            memory.builder.call(
                "cube_pool",
                precision=x.precision,
                method=Method.MAX,
                features=memory.address(x, image),
                period=x.pixels,
                surface=ATOM * x.pitch,
                surfaces=x.precision.nbytes(out.written) // ATOM,
                sweeps=np.array(sweeps, np.int64),
                pad=-128.0 if x.precision is Precision.INT8 else -np.inf,
                out=memory.address(out, image),
                out_surface=ATOM * out.pitch,
            )

    return Pass([x], out, x.live_bytes + out.live_bytes, emit)


def repeat(x: Cube, out: Cube) -> Pass:
    def emit(memory: Memory) -> None:
        (height, width), (taller, wider) = x.shape[2:], out.shape[2:]
        pixels = np.arange(x.pixels).reshape(height, width)
        indices = np.resize(pixels.repeat(taller // height, 0).repeat(wider // width, 1), out.pitch)
        for image in range(x.shape[0]):
            memory.builder.call(
                "take",
                x=memory.address(x, image),
                outer=x.precision.nbytes(out.written) // ATOM,
                length=x.pitch,
                size=ATOM,
                indices=indices,
                index_type=element_code(indices.dtype),
                count=out.pitch,
                out=memory.address(out, image),
            )

    return Pass([x], out, x.live_bytes + out.live_bytes, emit)
