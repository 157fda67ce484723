"""Measures the host kernels on this machine: python benchmarks/host_kernels.py.

Each figure is the best of many runs, beside a baseline that runs in turn with it: memcpy on
the same threads for kernels that move bytes, NumPy's fp32 product for those that multiply.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

# NumPy's product stays on one thread, as its idle workers would spin on the kernels' cores.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

from pumice.compiler.pages import blank_notes
from pumice.host import library, threads
from pumice.host.call import Call
from pumice.host.types import ATOM, Array, Precision

INT4, INT8 = Precision.INT4, Precision.INT8
FLOAT16, FLOAT32 = Precision.FLOAT16, Precision.FLOAT32
MODES = {"copy": 0, "scale": 1, "quantize": 2}
SECONDS_PER_CASE = 0.5
SIDE = 512

_addressed: list[Array] = []
"""Keeps the arrays that the current case knows only by address."""


class Case(NamedTuple):
    name: str
    run: Callable[[], object]
    baseline: Callable[[], object]
    amount: int
    unit: str


def filled(shape: tuple[int, ...], precision: Precision) -> Array:
    """Small values in memory that is aligned as a device buffer is."""
    size = int(np.prod(shape)) * precision.dtype.itemsize
    memory = np.empty(size + 4096, np.uint8)
    x = memory[-memory.ctypes.data % 4096 :][:size].view(precision.dtype)
    x[:] = np.resize(np.arange(-31, 30).astype(precision.dtype), x.shape)
    return x.reshape(shape)


def cube(x: Array) -> Array:
    """A table of one piece that lays a cube over the memory of x."""
    table = np.array([x.ctypes.data, len(x), 0, len(x) * ATOM, 0, x.shape[1]])
    _addressed.append(x)
    return table


def moving(name: str, x: Array, *calls: Call) -> Case:
    """Compares calls that read x with memcpy of x, shared among the same threads."""
    size, out = x.nbytes, filled((x.nbytes,), INT8)
    fields = {"x_column_stride": 1, "out_column_stride": 1, "rows": 1, "width": size}
    copy = Call("convert", x=x, out=out, **fields)
    if threads.count() == 1:
        copy = Call("copy_bytes", x=x, out=out, size=size)
    return Case(name, lambda: [call.run() for call in calls], copy.run, size, "GB/s")


def multiplying(name: str, call: Call, macs: int) -> Case:
    """Compares a call's rate with NumPy's on a square product that fits the cache."""
    a = filled((SIDE, SIDE), FLOAT32)
    return Case(name, call.run, lambda: a @ a, macs, "GMAC/s")


def tiling(shape: tuple[int, int], order: str, x_type: Precision, mode: str) -> Case:
    depth, columns = shape
    b = filled(shape, x_type) if order == "[K,N]" else filled(shape[::-1], x_type).T
    out_type = x_type if mode == "copy" else FLOAT16
    fields = {"x": b, "x_type": x_type, "k_stride": b.strides[0], "n_stride": b.strides[1]}
    fields |= {"depth": depth, "columns": columns}
    fields["scales"] = None if mode == "copy" else filled((columns,), FLOAT32)
    padded = {"padded_depth": depth, "padded_columns": columns, "out_type": out_type}
    tile = Call("tile", out=filled(shape, out_type), **padded, **fields)
    calls = [tile] if mode == "copy" else [Call("measure", **fields), tile]
    return moving(f"tile {x_type.name.lower()} {order} {depth}x{columns} {mode}", b, *calls)


def staging(rows: int, width: int, order: str, mode: str) -> Case:
    x = filled((rows, width), FLOAT32) if order == "rows" else filled((width, rows), FLOAT32).T
    out_type = INT8 if mode == "quantize" else FLOAT16
    fields = {"x": x, "x_type": FLOAT32, "row_stride": x.strides[0], "column_stride": x.strides[1]}
    fields |= {"rows": rows, "padded_rows": rows, "width": width, "out_type": out_type}
    fields |= {"mode": MODES[mode], "measure": 1, "scales": filled((rows,), FLOAT32)}
    fields["rotation"] = 64 if mode == "quantize" else 0
    call = Call("stage", pieces=cube(filled(x.shape, out_type)), piece_count=1, **fields)
    return moving(f"stage {order} {rows}x{width} {mode}", x, call)


def gathering(rows: int, width: int) -> Case:
    sums, scales = filled((rows, width), Precision.INT32), filled((max(rows, width),), FLOAT32) + 32
    fields = {"pieces": cube(sums), "piece_count": 1, "in_type": Precision.INT32, "rows": rows}
    fields |= {"width": width, "row_scales": scales, "column_scales": scales, "out_type": FLOAT32}
    call = Call("gather", out=filled(sums.shape, FLOAT32), out_stride=4 * width, **fields)
    return moving(f"gather {rows}x{width}", sums, call)


def joining(rows: int, width: int) -> Case:
    """Gathers two slices of w4a8, which have the bytes of two of int32."""
    sums, totals = filled((2, 2 * rows, width), Precision.INT16), filled((width,), Precision.INT16)
    scales, pieces = filled((max(rows, width),), FLOAT32) + 32, np.array([*map(cube, sums)])
    _addressed.append(totals)
    fields = {"pieces": pieces, "piece_count": 2, "in_type": Precision.INT16, "rows": rows}
    fields |= {"width": width, "row_scales": scales, "column_scales": scales, "out_type": FLOAT32}
    fields |= {"totals": np.full(2, totals.ctypes.data), "out_stride": 4 * width}
    call = Call("gather", out=filled((rows, width), FLOAT32), **fields)
    return moving(f"gather {rows}x{width}, two slices of halves", sums, call)


def product(rows: int, depth: int, columns: int, precision: Precision) -> Case:
    """int4 weights meet int8 rows."""
    is_int4 = precision is INT4
    weights = (
        filled((depth, columns // 2), INT8) if is_int4 else filled((depth, columns), precision)
    )
    features = filled((rows, depth), INT8 if is_int4 else precision)
    fields = {"features": cube(features), "weights": weights, "int8_features": is_int4}
    fields |= {"rows": rows, "depth": depth, "columns": columns, "precision": precision}
    call = Call("gemm", out=cube(filled((rows, columns), FLOAT32)), **fields)
    name = f"gemm {precision.name.lower()} {rows}x{depth}x{columns}"
    return (
        moving(name, weights, call)
        if rows == 1
        else multiplying(name, call, rows * depth * columns)
    )


def attending(rows: int, tokens: int, heads: int = 9, kv_heads: int = 3, size: int = 64) -> Case:
    pages = filled((-(-tokens // 256) * kv_heads, 2, 256 * size), FLOAT16)
    scales, q = np.full(512, 0.01, np.float32), filled((rows, heads * size), FLOAT32)
    notes = blank_notes((1,), size)
    beside = scales.ctypes.data, notes.ctypes.data, 0
    table = np.array([(k.ctypes.data, v.ctypes.data, *beside) for k, v in pages])
    starts = np.array([page.ctypes.data for page in table[::kv_heads]])
    batch = np.zeros((2, 7), np.int64)
    batch[0, :5], batch[1, 2] = (tokens - rows, rows, 0, 1, starts.ctypes.data), rows
    _addressed.extend([pages, scales, notes, table, starts, batch])
    fields: dict[str, Any] = {"batch": np.array([batch.ctypes.data])}
    fields |= {"rows": rows, "heads": heads, "kv_heads": kv_heads, "head_dim": size, "scale": 0.01}
    call = Call("attention", causal=1, q=q, q_stride=q.strides[0], out=q.copy(), **fields)
    macs = q.size * (2 * tokens - rows + 1)
    return multiplying(f"attention {rows} rows, {tokens} tokens", call, macs)


def cases() -> Iterator[tuple[Any, ...]]:
    """Each case as its builder and that builder's arguments."""
    for order in "[N,K]", "[K,N]":
        for shape in (4096, 4096), (3584, 18944), (576, 1536):
            yield from ((tiling, shape, order, x_type, "copy") for x_type in (INT8, FLOAT16))
        yield tiling, (2048, 6144), order, Precision.BFLOAT16, "scale"
        yield tiling, (2048, 6144), order, FLOAT32, "scale"
    for order, mode in ("rows", "quantize"), ("rows", "scale"), ("columns", "scale"):
        yield staging, 256, 1536, order, mode
    yield gathering, 256, 3072
    yield joining, 128, 3072
    for precision in INT4, INT8, FLOAT16:
        for shape in (1, 576, 3072), (1, 1536, 49152), (4, 576, 3072), (32, 576, 3072):
            yield product, *shape, precision
        for shape in (256, 576, 3072), (512, 1536, 576), (256, 64, 256), (1024, 4096, 1024):
            yield product, *shape, precision
    yield from ((attending, *shape) for shape in ((1, 400), (1, 4000), (256, 512), (256, 4096)))


def best_seconds(*functions: Callable[[], object]) -> list[float]:
    # One thread's CPU time leaves out whatever else the machine runs.
    clock = time.thread_time if threads.count() == 1 else time.perf_counter
    best = [float("inf")] * len(functions)
    deadline = time.perf_counter() + SECONDS_PER_CASE
    while time.perf_counter() < deadline:
        for index, function in enumerate(functions):
            for _ in range(3):
                start = clock()
                function()
                best[index] = min(best[index], clock() - start)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    builders = sorted({case[0].__name__ for case in cases()})
    parser.add_argument("--only", nargs="+", choices=builders, default=builders)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    threads.set_count(arguments.threads)
    print(f"measured on {library.INSTRUCTION_SET}, {threads.count()} thread(s)")
    for build, *sizes in cases():
        if build.__name__ not in arguments.only:
            continue
        case = build(*sizes)
        seconds, baseline = best_seconds(case.run, case.baseline)
        rate = case.amount / seconds
        if case.unit == "GB/s":
            ratio = f"{baseline / seconds:5.2f} x memcpy"
        else:
            ratio = f"{rate / (SIDE**3 / baseline):5.2f} x NumPy fp32 on one thread"
        print(f"{case.name:42}{seconds * 1e6:10.1f} us{rate / 1e9:8.1f} {case.unit:7}{ratio}")
        _addressed.clear()


if __name__ == "__main__":
    main()
