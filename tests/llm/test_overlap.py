"""The CPU works while the NPU does, and no answer depends on how the two are timed.

The fast emulator runs each job as early as it can. `late` runs each as late as the waits allow.
"""

import ctypes
from collections import defaultdict, deque
from random import Random

import numpy as np
import pytest
from support.families import DELTA, FAMILIES, save_family
from support.marks import slow
from support.models import random_ids, save_tiny_model
from support.numbers import random

import pumice
from pumice import ops
from pumice.compiler import order, timeline
from pumice.compiler.lower import itinerary
from pumice.compiler.pages import PAGE, Entry, Geometry, within
from pumice.compiler.timing import Profile
from pumice.host.call import Call, Traffic
from pumice.host.executor import Executor
from pumice.host.program import Each, Post, Wait
from pumice.nn import decoder
from pumice.runtime.device import pool_on


class Late:
    """An executor. With `slack`, each wait leaves so many more jobs undone, which is a fault."""

    def __init__(self, monkeypatch, slack=0):
        self.slack, self.overlapped, self.queues = slack, defaultdict(int), defaultdict(deque)
        monkeypatch.setattr(Executor, "run", lambda _, *arguments: self.run(*arguments))

    def run(self, program, arguments=()):
        self._steps(program, arguments)
        for core in self.queues:
            self._wait(core, 0)

    def _wait(self, core, later):
        while len(self.queues[core]) > later:
            for call in self.queues[core].popleft().steps:
                call.run()

    def _steps(self, program, arguments):
        for step in program.steps:
            if isinstance(step, Post):
                self.queues[step.core].append(step.job)
            elif isinstance(step, Wait):
                self._wait(step.core, step.later + (self.slack if step.later else 0))
            elif isinstance(step, Each):
                address, count = step.cells[:2].tolist()
                numbers = (ctypes.c_int64 * count).from_address(address) if address else [0] * count
                for step.cells[2], number in enumerate(numbers):
                    self._steps(step.bodies.programs[number], arguments)
            else:
                for field, (position, offset) in step.patches:
                    ctypes.c_int64.from_address(field).value = arguments[position] + offset
                self.overlapped[step.kernel.name] += any(self.queues.values())
                step.run()


@pytest.mark.parametrize(
    ("family", "quant", "name"),
    [
        ("qwen3", "w8a8", "emulator"),
        ("qwen3_5_text", "f16", "emulator:rocket"),
        ("mistral", "f16", "emulator"),
        *(slow(x, "w8a8", "emulator:rocket") for x in ("gemma3", "phi3", "smollm3", "granite")),
    ],
)
def test_two_chunks_give_the_bits_of_one(family, quant, name, tmp_path, monkeypatch):
    save = save_family if family in FAMILIES else save_tiny_model
    settings = {"max_position_embeddings": 512} | (DELTA if family == "qwen3_5_text" else {})
    folder, ids = save(tmp_path, family, **settings), random_ids(400)

    def logits():
        with pumice.llm.load(folder, quant, name) as model:
            return model.logits(ids)

    early = logits()
    with monkeypatch.context() as patch:
        patch.setattr(decoder, "BLOCK_ROWS", PAGE)
        patch.setattr(order, "_MOST_PAUSED", 1)
        np.testing.assert_array_equal(early, logits())
    late = Late(monkeypatch)
    np.testing.assert_array_equal(early, logits())
    assert late.overlapped["stage"] > 8 and late.overlapped["kv_append"] > 1


def branches(npu):
    weights = [npu.pack(random((64, 64), seed=seed) / 8, quant="w8a8") for seed in range(4)]

    def function(x):
        left = ops.silu(x @ weights[0]) @ weights[1]
        return left * (ops.gelu(x @ weights[2]) @ weights[3])

    return npu.compile(function)


def test_independent_nodes_overlap_and_a_missing_wait_shows(monkeypatch):
    x = random((40, 64))
    with pumice.open("emulator") as npu:
        expected = branches(npu)(x)
        late = Late(monkeypatch)
        np.testing.assert_array_equal(branches(npu)(x), expected)
        assert late.overlapped["stage"] == late.overlapped["gather"] == 3
        late.slack = 1
        assert not np.array_equal(branches(npu)(x[::-1])[::-1], expected)


@pytest.mark.parametrize("zone", [0, 1])
def test_products_overlap_only_within_a_zone(zone, monkeypatch):
    with pumice.open("emulator") as npu:
        first, second = (npu.pack(random((64, 64), seed=seed), quant="w8a8") for seed in (1, 2))
        second._resident.move(zone)
        late = Late(monkeypatch)
        npu.compile(lambda x: (x @ first, x @ second))(random((40, 64)))
        assert late.overlapped["stage"] == 1 - zone


def test_a_chunk_takes_its_part_of_each_sequence():
    batch = [Entry(10, 100, [0]), Entry(250, 40, [1, 2], before=2, after=3), Entry(0, 5, [3])]
    assert within(batch, range(128)) == [batch[0], batch[1]._replace(rows=28)]
    rest = Entry(278, 12, [1, 2], before=3, after=3)  # from the state that the first chunk left
    assert within(batch, range(128, 256)) == [rest, batch[2]]
    assert within(batch[:1], range(128, 256)) == []


@pytest.mark.parametrize("name", ["emulator", slow("emulator:rocket")])
def test_attention_gives_the_same_bits_in_any_pages(name, monkeypatch):
    count, rng = 11, Random(0)
    tokens, q = random((count * PAGE, 2, 32)), random((20, 4, 32), seed=1)
    with pumice.open(name) as npu:
        pool = pool_on(npu, Geometry(1, 2, 32))
        pool.grow(2 * count)
        fill = npu.compile(lambda x: ops.attention(x, x, x, cache=pool[0], window=1), place="cpu")
        attend = npu.compile(lambda q, x: ops.attention(q, x, x, cache=pool[0]))

        def answer(pages):
            pool.point_at([Entry(0, len(tokens), pages)])
            fill(tokens)
            pool.point_at([Entry(len(tokens) - 20, 20, pages)])
            return attend(q, tokens[-20:])

        expected = answer(range(count))
        on_cpu = npu.compile(ops.attention, place="cpu")(q, tokens, tokens)
        np.testing.assert_allclose(expected, on_cpu, atol=2e-3)
        late = Late(monkeypatch)
        for pages in (range(count), range(0, 2 * count, 2), rng.sample(range(2 * count), count)):
            np.testing.assert_array_equal(answer(pages), expected)
        assert late.overlapped["softmax_page"] > count
        late.slack = 1
        assert not np.array_equal(answer(range(count)), expected)


@pytest.mark.parametrize("seed", range(40))
def test_an_itinerary_never_reads_or_overwrites_memory_in_use(seed):
    rng, stops = Random(seed), itinerary.Stops(1)
    pages = rng.sample(range(40), rng.randint(1, 30)) if seed % 4 else range(seed, 2 * seed + 1)
    waits = {stops.wait(0, n): n for n in range(itinerary.MOST_LATER + 1)}
    merges = {stops.merge(n + 1, first): n + 1 for n, first in np.ndindex(itinerary.SLOTS, 2)}
    running, banks, slots, merged = deque(), {}, {}, []
    for stop, index in list(itinerary._visits(stops, pages))[1:]:
        bank, slot = pages[index] % itinerary.BANKS, pages[index] % itinerary.SLOTS
        if stop in waits:
            running = deque(deque(running, maxlen=waits[stop]))
        elif stop in merges:
            for at in range(index, index + merges[stop]):
                assert ("values", at) not in running and slots.pop(
                    pages[at] % itinerary.SLOTS
                ) == at
                merged.append(at)
        elif stop == stops.score(pages[index]):
            assert banks.setdefault(bank, index) == index
            running.append(("scores", index))
        else:
            assert stop == stops.weigh(pages[index], 0) and banks.pop(bank) == index
            assert all(pages[at] % itinerary.BANKS != bank for _, at in running)
            assert slots.setdefault(slot, index) == index
            running.append(("values", index))
    assert merged == list(range(len(pages))) and not running


def test_the_timeline_overlaps_what_the_waits_allow_and_shares_the_bus():
    profile, cpu = Profile(1000, host_rate=10, bus_rate=30), Call("fill_bytes")
    cpu.traffic = Traffic(read=100, written=0)
    quiet, heavy = (Post(0, None, microseconds=10, bus_bytes=n) for n in (100, 500))

    def time(*steps):
        return timeline.play(steps, profile).microseconds

    assert time(quiet, Wait(0), cpu) == 20 and time(quiet, cpu, Wait(0)) == 10
    assert time(quiet, quiet, Wait(0, 1), cpu, Wait(0)) == 20
    assert time(quiet, quiet._replace(core=1), Wait(0), Wait(1)) == 10
    assert time(heavy, cpu, Wait(0)) == 20
    assert timeline.play([cpu, cpu], profile) == (20, 200, 0)
