"""The PC, the register groups, the convolution buffer and the MAC array."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.bench import BASE, Bench
from support.layouts import packed, random_matrix
from support.numbers import error
from support.raw_tasks import (
    BF16,
    FP16,
    FP32,
    INT4,
    INT8,
    INT16,
    INT32,
    TF32,
    changed,
    edited,
    laid_out,
    matmul,
    read_back,
    standalone,
    with_fused_operand,
    with_lookup,
    with_operand,
    with_readers,
    with_table,
    without,
)

from pumice.emulator.npu.core import Fault, Hang, Refusal, Stopped
from pumice.isa import encoding
from pumice.isa.fields import REGISTERS
from pumice.isa.geometry import footprint
from pumice.isa.registers import CNA, DPU

LAYOUTS = ("rows", "tall", "wide", "panel")


def exact(x):
    return x.astype(np.float64)


class Product:
    """A random matmul in a bench's memory."""

    def __init__(self, bench, m=8, k=64, n=32, precision=INT8, out=INT32, seed=0, **layouts):
        self.bench, self.shape = bench, (m, n, out, layouts.get("writes", "tall"))
        self.a = random_matrix((m, k), precision, seed)
        self.b = random_matrix((k, n), precision, seed + 100)
        self.expected = exact(self.a) @ exact(self.b)
        self.at = {
            "a": bench.put(laid_out(self.a, layouts.get("reads", "tall"))),
            "b": bench.put(packed(self.b, precision)),
            "c": bench.reserve(out.nbytes(m * n)),
        }
        self.task = matmul(m, k, n, precision, out, **layouts, **self.at)

    def result(self):
        return exact(read_back(self.bench, self.at["c"], *self.shape))


@pytest.mark.parametrize("reads", LAYOUTS)
@pytest.mark.parametrize("writes", LAYOUTS)
@pytest.mark.parametrize(
    ("precision", "out", "tolerance"),
    [
        (INT8, INT32, 0),
        (INT8, FP32, 0),
        (INT4, INT16, 0),
        (FP16, FP32, 1e-6),
        (FP16, FP16, 2**-11),
        (BF16, FP32, 1e-6),
        (BF16, BF16, 2**-8),
        (TF32, FP32, 2e-3),
    ],
)
def test_every_family_in_every_layout(precision, out, tolerance, reads, writes):
    bench = Bench()
    product = Product(bench, 40, 128, 192, precision, out, reads=reads, writes=writes)
    bench.run(product.task)
    assert error(product.result(), product.expected) <= tolerance
    assert bench.warnings == []


def constant_product(precision, out, depth, a, b):
    bench = Bench()
    product = Product(bench, 4, depth, 64, precision, out)
    bench.put(laid_out(np.full((4, depth), a).astype(precision.dtype)), product.at["a"])
    bench.put(packed(np.full((depth, 64), b).astype(precision.dtype), precision), product.at["b"])
    bench.run(product.task)
    return set(product.result().ravel())


def test_int4_sums_saturate():
    assert constant_product(INT4, INT16, 480, -8, -8) == {30720}
    assert constant_product(INT4, INT16, 512, -8, -8) == {32767}
    assert constant_product(INT4, INT16, 640, -8, 7) == {-32768}


def test_fp16_overflows_as_fp16_does():
    assert constant_product(FP16, FP16, 32, 2047, 1) == {65504}
    assert constant_product(FP16, FP16, 32, 2048, -1) == {-np.inf}
    assert constant_product(FP16, FP32, 32, 2048, -1) == {-65536}


@pytest.mark.parametrize("precision", [FP16, BF16])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("strict", [False, True])
def test_a_strict_product_turns_nan_and_infinity_into_finite_junk(precision, value, strict):
    bench = Bench(strict=strict)
    product = Product(bench, precision=precision, out=FP32)
    product.a[2, 40] = product.b[7, 19] = value
    bench.put(laid_out(product.a), product.at["a"])
    bench.put(packed(product.b, precision), product.at["b"])
    bench.run(product.task)
    result, fed = product.result(), np.zeros((8, 32), bool)
    fed[2] = fed[:, 19] = True
    assert (np.isfinite(result[fed]) == strict).all()
    assert error(result[~fed], product.expected[~fed]) < 1e-6


def test_hazards_of_order_reach_across_jobs():
    bench = Bench()
    product, copy = Product(bench).task, standalone(8, 16, INT8, a=BASE, out=bench.reserve(128))
    for task in (copy, copy, product):
        bench.run(task)
    bench.run(product, copy)
    bench.run(copy)
    assert bench.warnings == []
    bench.run(product)
    bench.run(copy)
    assert ["int8-stage-after-matmul" in line for line in bench.warnings] == [True]
    bench.run(Product(bench, 4, 32, 8192, INT4, INT16).task)
    with pytest.raises(Refusal, match="int8-after-widest-int4"):
        bench.run(product)


def test_partial_groups_are_packed_densely():
    bench = Bench()
    a, b = random_matrix((8, 48), INT8), random_matrix((48, 40), INT8, 1)
    blocks = [b[k : k + 32, n : n + 32].T.ravel() for n in (0, 32) for k in (0, 32)]
    c = bench.reserve(8 * 40 * 4)
    features, weights = bench.put(laid_out(a)), bench.put(np.concatenate(blocks))
    bench.run(matmul(8, 48, 40, INT8, a=features, b=weights, c=c))
    assert (read_back(bench, c, 8, 40, INT32) == exact(a) @ exact(b)).all()
    assert "partial-group" in bench.warnings[0]


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize("bit", ["data_reuse", "weight_reuse"])
def test_reuse_takes_what_the_buffer_holds(bit, foreign):
    bench = Bench(foreign=foreign)
    first, second = Product(bench), Product(bench, seed=1)
    bench.run(first.task, edited(second.task, CNA.CBUF_CON0, **{bit: 1}))
    a, b = (first.a, second.b) if bit == "data_reuse" else (second.a, first.b)
    assert (second.result() == exact(a) @ exact(b)).all()
    assert "reuse-address" in bench.warnings[0]


def test_the_buffer_outlives_the_memory_that_it_came_from():
    bench = Bench()
    product = Product(bench)
    wipe = standalone(32, 16, INT8, a=bench.reserve(512), out=product.at["a"])
    done = bench.run(product.task, wipe, edited(product.task, CNA.CBUF_CON0, data_reuse=1))
    assert not bench.get(product.at["a"], np.int8, 512).any()
    assert (product.result() == product.expected).all()

    a = random_matrix((8, 64), INT8, 7)
    bench.put(laid_out(a), product.at["a"])
    assert all(executed.replayable for executed in done)
    for call in (call for executed in done for call in executed.calls):
        call.run()
    assert (product.result() == exact(a) @ exact(product.b)).all()


def test_the_buffer_does_not_carry_into_the_next_job():
    bench = Bench(foreign=True)
    product = Product(bench)
    bench.run(product.task)
    with pytest.raises(Refusal, match="reuse-without-load"):
        bench.run(edited(product.task, CNA.CBUF_CON0, weight_reuse=1))


def offset_products(bench):
    products = [Product(bench) for _ in range(3)]
    tasks = [changed(each.task, {0x4080: 10 * (i + 1)}) for i, each in enumerate(products)]
    return products[2], tasks[0], tasks[1], without(tasks[2], DPU.OUT_CVT_OFFSET)


def test_a_short_task_inherits_from_two_tasks_back():
    bench = Bench()
    last, *tasks = offset_products(bench)
    bench.run(*tasks)
    assert (last.result() == last.expected + 10).all()


def test_clearing_the_pointers_keeps_to_one_group():
    bench = Bench()
    last, *tasks = offset_products(bench)
    bench.run(*(changed(task, {0x4004: 0x30}) for task in tasks))
    assert (last.result() == last.expected + 20).all()


def test_foreign_programs_keep_registers_across_jobs_until_a_reset():
    bench = Bench(foreign=True)
    last, *tasks = offset_products(bench)
    assert not any(bench.run(task)[0].replayable for task in tasks)
    assert (last.result() == last.expected + 10).all()
    assert "incomplete-task" in bench.warnings[0] and "OUT_CVT_OFFSET" in bench.warnings[0]
    bench.core.reset()
    bench.run(without(tasks[2], DPU.BS_CFG, DPU.BN_CFG))
    assert (last.result() == last.expected).all()


def test_our_programs_find_no_registers_from_earlier_jobs():
    bench = Bench()
    _, first, second, short = offset_products(bench)
    bench.run(first, second)
    with pytest.raises(Refusal, match="incomplete-task"):
        bench.run(short)


def test_tasks_run_one_at_a_time():
    bench = Bench()
    first, second = Product(bench), Product(bench)
    running = bench.start(first.task, second.task)
    executed = next(running)
    assert first.result().any() and not second.result().any()
    assert executed.linked and executed.interrupts & 0x300
    assert not next(running).linked
    assert second.result().any()


def start_damaged(position, word, *, shift=0, amount=53):
    """Starts a chain of two 104-write tasks, with one word of the first replaced."""
    bench = Bench()
    task = Product(bench).task
    iova = bench.reserve(4096)
    words = encoding.encode([task, task], iova, linked=True).words
    words[position] = word(int(words[position]))
    bench.put(words, iova)
    bench.core.begin_job(True)
    list(bench.core.start(bench.memory, iova + shift, amount, 2))
    return bench


@pytest.mark.parametrize(
    ("rule", "kind", "finished", "position", "word"),
    [
        ("missing-link", Hang, 1, 104, lambda _: 0),
        ("zero-amount", Hang, 1, 105, lambda _: 0x0101_0000_0000_0014),
        ("missing-enable", Hang, 1, 105, lambda word: word - (1 << 16)),
        ("missing-enable", Hang, 0, 107, lambda _: 0),
        ("misaligned-program", Refusal, 1, 104, lambda word: word + (8 << 16)),
        ("unmapped-memory", Fault, 1, 104, lambda word: word + (1 << 46)),
        ("bad-command", Refusal, 0, 3, lambda word: word ^ 0x0A00 << 48),
        ("bad-command", Refusal, 0, 3, lambda _: 0x0201_0000_0001_1FF0),
    ],
)
def test_a_damaged_chain_stops(rule, kind, finished, position, word):
    with pytest.raises(kind, match=rule) as stop:
        start_damaged(position, word)
    assert stop.value.finished == finished


def test_a_fetch_may_run_into_the_next_task_but_not_start_it():
    assert start_damaged(0, int, amount=60).warnings == []
    with pytest.raises(Refusal, match="bad-command"):
        start_damaged(0, int, amount=120)


def test_a_missing_marker_only_warns():
    assert "missing-marker" in start_damaged(106, lambda _: 0).warnings[0]


@pytest.mark.parametrize("register", [0x1070, 0x1110, 0x4020])
@pytest.mark.parametrize("iova", [0, BASE + (1 << 23) - 256, 0xFFFF_FFF0])
def test_running_off_mapped_memory_faults(register, iova):
    bench = Bench()
    product = Product(bench)
    with pytest.raises(Fault, match="task 1: unmapped-memory"):
        bench.run(product.task, changed(product.task, {register: iova}))


def test_a_hazard_stops_the_core_before_it_writes():
    bench = Bench(foreign=True)
    product = Product(bench)
    with pytest.raises(Hang, match="no-weight-bank"):
        bench.run(edited(product.task, CNA.CBUF_CON0, data_bank=12, weight_bank=0))
    assert not product.result().any()


A, B, C = BASE + 0x4000, BASE + 0x8000, BASE + 0xC000
SOUND = [
    matmul(8, 64, 32, INT8, INT8, a=A, b=B, c=C),
    with_readers(matmul(8, 64, 32, INT8, a=A, b=B, c=C), {0x4040: 0x20150, 0x501C: 2, 0x5020: A}),
    with_fused_operand(matmul(16, 32, 32, FP16, FP16, a=A, b=B, c=C), B),
    with_operand(standalone(9, 24, INT16, a=A, out=C), 0x908202C0, B),
    with_table(with_lookup(standalone(9, 24, a=A, out=C), 0x6400), np.arange(1025)),
]


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(SOUND), st.data())
def test_any_field_value_runs_inside_its_footprint_or_is_refused(task, data):
    task = task.copy()
    offset = data.draw(st.sampled_from([o for o in task.order if o != 0x4100]))
    name, field = data.draw(st.sampled_from(list(REGISTERS[offset].fields.items())))
    task.set(REGISTERS[offset], **{name: data.draw(st.integers(0, 2**field.bits - 1))})
    bench = Bench(foreign=True, size=1 << 16)
    memory = bench.memory.bytes(BASE, 1 << 16)
    memory[:] = np.arange(1 << 16) % 251
    running = bench.start(task)
    allowed = memory.copy()
    with contextlib.suppress(Stopped):
        touched = footprint(next(running).task)
        written = touched.elements()[..., None] + np.arange(touched.dtype.itemsize) - BASE
        allowed[written] = memory[written]
    assert (memory == allowed).all()
