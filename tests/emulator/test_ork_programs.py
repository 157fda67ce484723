"""The forms of task that oRKLLM/ork-driver runs on boards, rebuilt from their register values."""

import math

import numpy as np
import pytest
from support.bench import Bench
from support.layouts import device_bytes, packed, random_matrix
from support.numbers import error
from support.raw_tasks import (
    FP16,
    FP32,
    INT4,
    INT8,
    INT16,
    INT32,
    changed,
    laid_out,
    matmul,
    pair,
    read_back,
    standalone,
    with_lookup,
    with_operand,
)

from pumice.emulator.npu.core import Refusal
from pumice.host.types import Precision

INDEX = {INT8: (0x411C, 0xFFFF7DC8, 8), INT16: (0x7EAE, 0xFF43770A, 17)}
"""BN's multiplier, addend and shift, as the vendor's SiLU has them."""
LOOKUP = {0x4004: 0x30, 0x4128: 0x40320000, 0x412C: 0x1A0}
SLOTS = np.arange(1027)
"""The load program's writes to 4104: one that has no effect, then LE's 513 and LO's."""


def silu(x):
    return x / (1 + np.exp(-x))


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


def load(bench, values):
    """A submit of its own. Every value is sign-extended to 32 bits."""
    first, *entries = [int(value) % 2**32 for value in values]
    scratch = bench.reserve(16)
    task = changed(standalone(1, 16, INT8, a=scratch, out=scratch), {0x4104: first})
    for port, half in ((0x20000, entries[:513]), (0x30000, entries[513:])):
        task.table_writes += ((0x4100, port), *((0x4104, entry) for entry in half))
    bench.run(task)


def lookup_task(shape, precision, source, out, scale=0x4000):
    task = with_lookup(standalone(*shape, precision, a=source, out=out), *INDEX[precision])
    return changed(task, LOOKUP | {0x5004: 0x30, 0x4084: scale, 0x4088: 14})


def look_up(bench, x, scale=0x4000):
    precision, out = Precision.of(x.dtype), bench.reserve(x.nbytes)
    bench.run(lookup_task(x.shape, precision, bench.put(laid_out(x)), out, scale))
    return read_back(bench, out, *x.shape, precision).astype(int)


def curve(slots, inputs, function):
    """A table whose slots hold the function of the mean input that was seen to land there."""
    seen, which = np.unique(slots, return_inverse=True)
    means = np.bincount(which.ravel(), inputs.ravel()) / np.bincount(which.ravel())
    return np.interp(SLOTS, seen, np.rint(function(means))).astype(int)


def calibrated(bench, precision, function):
    """ork-driver finds each input's slot by looking it up in a ramp."""
    load(bench, SLOTS - 512)
    if precision is INT16:
        x = np.arange(-32768, 32768, 16).reshape(64, 64)
        return curve(look_up(bench, x.astype(np.int16)) + 512, x, function)
    x = np.arange(-128, 128).reshape(4, 64)
    halves = look_up(bench, x.astype(np.int8), scale=0x2000)
    unsaturated = np.abs(halves) < 127
    return curve(2 * halves[unsaturated] + 512, x[unsaturated], function)


def rules(bench):
    return {warning.split(": ")[1] for warning in bench.warnings}


@pytest.mark.parametrize(
    ("precision", "function", "unit", "reported"),
    [
        (INT8, silu, 1 / 16, range(3)),
        (INT8, gelu, 1 / 16, range(3)),
        (INT16, silu, 1e-4, range(73, 78)),  # a board's worst error is 75
        (INT16, gelu, 1e-4, range(73, 84)),  # at most 83
    ],
)
def test_integer_tables_have_the_reported_errors(precision, function, unit, reported):
    bench, limits = Bench(foreign=True), np.iinfo(precision.dtype)
    spread = (limits.max - limits.min) * np.arange(8192) // 8192  # the inputs of its own test
    x = (limits.min + spread).reshape(-1, 64)
    table = calibrated(bench, precision, lambda q: function(q * unit) / unit)
    load(bench, table)
    result = look_up(bench, x.astype(precision.dtype))
    assert np.abs(result - np.rint(function(x * unit) / unit)).max() in reported
    load(bench, np.roll(table, 8))
    control = look_up(bench, x.astype(precision.dtype))
    assert np.abs(control - np.rint(function(x * unit) / unit)).max() > max(reported)
    assert rules(bench) <= {"lut-not-loaded", "lut-foreign-slope"}


def product(bench, a, b, out, shift=None):
    """An int8 product in rows, and its result's address. `a` is a count of rows and an address."""
    (k, n), (rows, address) = b.shape, a
    c = bench.reserve(out.nbytes(rows * n))
    at = {"a": address, "b": bench.put(packed(b, INT8)), "c": c}
    task = matmul(rows, k, n, INT8, out, reads="rows", writes="rows", **at)
    gain = {0x4084: 0x4000, 0x4088: shift} if shift else {}
    return changed(task, gain | {0x4050: task.values[0x4050] - 2}), c


def requantized(x, shift):
    return np.clip(np.rint(x * 2.0 ** (14 - shift)), -128, 127).astype(int)


def test_the_five_task_ffn_chain():
    bench, (m, k, hidden) = Bench(foreign=True), (8, 512, 512)
    rng = np.random.default_rng(0)
    shapes = ((m, k), (k, hidden), (k, hidden), (hidden, 64))
    x, gate, up, down = (rng.integers(-8, 9, shape, np.int8) for shape in shapes)
    table = calibrated(bench, INT8, lambda q: 16 * silu(q / 16))
    load(bench, table)

    rows = (m, bench.put(x))
    gate_task, gated = product(bench, rows, gate, INT8, shift=18)
    up_task, raised = product(bench, rows, up, INT8, shift=18)
    active, mixed = bench.reserve(m * hidden), bench.reserve(m * hidden)
    multiply = with_operand(standalone(m, hidden, INT8, a=active, out=mixed), 0x904002C4, raised)
    multiply = changed(multiply, {0x4040: 0x20050, 0x4084: 0x4000, 0x4088: 20})
    down_task, out = product(bench, (m, mixed), down, INT32)
    table_task = lookup_task((m, hidden), INT8, gated, active)
    bench.run(gate_task, table_task, up_task, multiply, down_task)

    def read(address):
        return read_back(bench, address, m, hidden, INT8, "rows").astype(int)

    g, u = (requantized(x.astype(int) @ w, 18) for w in (gate, up))
    assert (read(gated) == g).all() and (read(raised) == u).all()
    assert (
        np.abs(read(active) - np.rint(16 * silu(g / 16))).max()
        <= 2
        < np.abs(read(active) - g).max()
    )
    expected = requantized(read(active) * u, 20) @ down
    assert expected.any() and (read_back(bench, out, m, 64, INT32, "rows") == expected).all()
    assert rules(bench) <= {"lut-not-loaded", "lut-foreign-slope"}


def test_a_lookup_in_the_submit_after_a_matmul_and_a_load_draws_the_warning():
    bench = Bench(foreign=True)
    bench.run(product(bench, (4, bench.reserve(2048)), np.ones((512, 32), np.int8), INT32)[0])
    load(bench, SLOTS - 512)
    assert not bench.warnings
    look_up(bench, np.zeros((4, 64), np.int8))
    assert "int8-stage-after-matmul" in rules(bench)


@pytest.mark.parametrize(("rows", "banks"), [(1, 0xB8), (64, 0xB8), (192, 0xAA), (256, 0xA3)])
def test_fp16_at_a_depth_of_128_has_more_than_twelve_banks(rows, banks):
    bench = Bench(foreign=True)
    a, b = random_matrix((rows, 128), FP16), random_matrix((128, 64), FP16, 1)
    at = {"a": bench.put(a), "b": bench.put(packed(b, FP16)), "c": bench.reserve(rows * 256)}
    task = matmul(rows, 128, 64, reads="rows", writes="rows", **at)
    bench.run(changed(task, {0x1040: banks}))
    result = read_back(bench, at["c"], rows, 64, FP32, "rows")
    assert error(result, a.astype(float) @ b.astype(float)) < 1e-6
    assert rules(bench) == {"bank-total"}
    with pytest.raises(Refusal, match="bank-split"):
        bench.run(changed(task, {0x1040: 0x9C}))


MOST_INT4_ROWS = {32: 128, 64: 128, 96: 128, 128: 128, 160: 64, 192: 64, 224: 64, 256: 64}
MOST_INT4_ROWS |= {512: 32, 768: 22, 1024: 16, 1280: 13, 1536: 11, 1792: 9, 2048: 8, 2304: 7}
MOST_INT4_ROWS |= {4096: 4, 4608: 4, 5120: 3, 6144: 3, 8192: 2}
"""Measured on a board, by depth."""
UNEXPLAINED_INT4_ROWS = dict.fromkeys((2560, 2816, 3072, 3584), 4)
"""More rows than these fit their bank, but fail on a board."""


def int4_rows(bench, rows, k, n=128):
    """Runs the form with a row in every fourth line. Returns its sums and the right ones."""
    rng, lines = np.random.default_rng(k), 4 * rows
    a, b = (rng.integers(-3, 4, shape).astype(INT4.dtype) for shape in ((rows, k), (k, n)))
    spaced = np.zeros((rows + 1, k), np.uint8)
    spaced[:rows, : k // 2] = device_bytes(a).reshape(rows, -1)
    at = {"a": bench.put(spaced), "b": bench.put(packed(b, INT4))}
    c = bench.reserve(2 * lines * n)
    words = {0x1040: 0xB1, 0x107C: k // 16, 0x1080: 2**28 - 3, 0x405C: 0}
    words |= {0x4024: 0x10, 0x4038: pair(n // 4 - 1, n // 4 - 1), 0x40C0: 0x80}
    bench.run(changed(matmul(lines, k, n, INT4, **at, c=c), words))
    blocks = bench.get(c, np.int16, lines * n).reshape(n // 64, lines, 64)
    return np.hstack(blocks[:, ::4]), a.astype(int) @ b.astype(int)


@pytest.mark.parametrize(("k", "rows"), [*MOST_INT4_ROWS.items(), *UNEXPLAINED_INT4_ROWS.items()])
def test_int4_with_several_rows_is_exact_up_to_the_measured_limit(k, rows):
    bench = Bench(foreign=True)
    result, expected = int4_rows(bench, rows, k)
    assert expected.any() and (result == expected).all()
    assert "one-pixel-writer" in rules(bench)
    if k in MOST_INT4_ROWS:
        with pytest.raises(Refusal, match="data-capacity"):
            int4_rows(bench, rows + 1, k)
