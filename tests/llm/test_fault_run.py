"""A seeded run of faults of every kind, over both drivers and every kind of work.

Each call ends in the bits that it gives without faults, or in a `DeviceError`. The kernel is
strict, so a missing sync, or a free under a job, is an `EmulatorError` and fails the run.
"""

from collections import Counter
from contextlib import suppress
from random import Random

import numpy as np
import pytest
from support.faults import JOB_FAULTS, SPARED, arm, assert_all_freed, disarm, events, held
from support.marks import slow
from support.models import random_ids
from support.numbers import random

import pumice
from pumice import ops
from pumice.driver.discovery import open_driver
from pumice.errors import FaultError
from pumice.llm import load
from pumice.runtime import recovery
from pumice.runtime.opening import device_on, emulated_machine

SEEDS = range(3)


def matmul(npu, _):
    a, b = random((3, 4, 512), np.int8), random((512, 960), np.int8)
    return lambda seed: npu.matmul(a[seed], b)


def chain(npu, _):
    x, (up, down) = random((3, 4, 64), np.float16), random((2, 64, 64), np.float16) / 8
    f = npu.compile(lambda x: ops.silu(x @ up) @ down, place="npu")
    return lambda seed: f(x[seed])


def attention(npu, _):
    cache, x = npu.kv_cache(1, 2, 32), random((3, 2, 4, 2, 32))
    f = npu.compile(lambda x: ops.attention(x, x, x, cache=cache[0]), place="npu")

    def call(seed):
        cache.truncate(0)
        for part in x[seed]:
            with cache.appending(4):
                result = f(part)
        return result

    return call


def packing(npu, _):
    a, b = random((4, 128)), random((3, 128, 96))
    kept = npu.pack(b[0], quant="w8a8")

    def call(seed):
        kept.update(b[seed])
        return npu.matmul(a, kept) + npu.matmul(a, npu.pack(b[seed], quant="f16"))

    return call


def model(npu, folder):
    loaded = load(folder, device=npu)
    return lambda seed: loaded.logits(random_ids(8, seed))


def two_chunks(npu, folder):
    loaded = load(folder, device=npu)
    return lambda seed: loaded.logits(random_ids(130, seed))


WORK = {matmul: 6, chain: 6, attention: 3, packing: 4, model: 1}  # and how often each comes
FAULTS = dict.fromkeys(SPARED, 8) | {"wedged": 1}
MAY_FAIL_A_CALL = {"wedged", "allocation_failures", "sync_failures"}  # even when they come alone
ROCKETS_OWN = {"interrupts": 3, "overdue_waits": 3}


class Run:
    def __init__(self, driver, folder, work=WORK):
        self.machine = emulated_machine(driver, strict=True)
        self.fired, self.ends, self.struck = Counter(), Counter(), Counter()
        self._folder, self._work, self._random = folder, work, Random(driver)
        self._faults = FAULTS | (ROCKETS_OWN if driver == "rocket" else {})
        self._expected, self._chances = {}, {}
        self._open()
        for kind in work:
            self._expected[kind] = [self._call(kind, seed) for seed in SEEDS]
            self._chances[kind] = events(self.machine, lambda k=kind: self._call(k, 0), *SPARED)

    def _open(self):
        self.npu, self._made = device_on(open_driver(self.machine), self.machine), {}

    def _call(self, kind, seed):
        if kind not in self._made:
            self._made[kind] = kind(self.npu, self._folder)
        return self._made[kind](seed)

    def _pick(self, weights):
        return self._random.choices(list(weights), weights.values())[0]

    def _arm(self, kind, fault):
        """Returns how many faults are set. Two failed jobs in a row take the canary down too."""
        count = self._pick({1: 30, 2: 1} if fault in JOB_FAULTS else {1: 4, 2: 3, 3: 1})
        self.machine.faults.head_start = self._random.randrange(3)
        if fault in SPARED:
            chances = self._chances[kind][fault]
            arm(self.machine, fault, self._random.randrange(max(chances, 3)), count)
        else:
            setattr(self.machine.faults, fault, count := 1)
        return count

    def step(self):
        kind, seed = self._pick(self._work), self._random.choice(SEEDS)
        faults = dict.fromkeys(self._pick(self._faults) for _ in range(self._pick({1: 4, 2: 1})))
        if "allocation_failures" in faults and kind not in (model, two_chunks):
            self._made.pop(kind, None)  # so that there is something to allocate
        armed = {fault: self._arm(kind, fault) for fault in faults}
        end = "error"
        with suppress(pumice.DeviceError):
            result = self._call(kind, seed)
            end = "right" if np.array_equal(result, self._expected[kind][seed]) else "wrong"
        stopped = bool(self.npu._context.backend.driver.stopped)
        fired = {fault: n - getattr(self.machine.faults, fault) for fault, n in armed.items()}
        fired |= {"wedged": int(stopped)} if "wedged" in armed else {}
        disarm(self.machine)
        grave = [fault for fault in Counter(fired).elements() if not fault.startswith("interrupt")]
        assert end != "error" or len(grave) > 1 or set(grave) & MAY_FAIL_A_CALL
        self.fired.update(fired)
        self.struck[kind] += sum(fired.values())
        self.ends["stopped" if stopped else end] += 1
        if stopped:
            self.close()
            self._open()

    def has_met_everything(self):
        met = set(+self.fired) == set(self._faults) and set(+self.struck) == set(WORK)
        return met and set(self.ends) >= {"right", "error", "stopped"}

    def close(self):
        self._made.clear()
        self.npu._context._programs.clear()
        # Until it closes, a device keeps what a job that it couldn't wait for may be using.
        assert held(self.npu) == 0 or self.npu._context.backend.driver._gate.adrift
        self.npu.close()
        assert_all_freed(self.machine)


@pytest.mark.parametrize("count", [100, slow(500)])
@pytest.mark.parametrize("driver", ["rknpu", "rocket"])
def test_many_faults_give_no_wrong_result_and_no_leak(driver, count, tiny):
    run = Run(driver, tiny)
    while run.fired.total() < (count if run.has_met_everything() else 500):
        run.step()
    run.close()
    print(dict(run.fired), dict(run.ends))
    assert set(run.ends) == {"right", "error", "stopped"} and run.has_met_everything()


@pytest.mark.parametrize("count", [4, slow(100)])
@pytest.mark.parametrize("driver", ["rknpu", "rocket"])
def test_faults_while_two_chunks_overlap(driver, count, tiny):
    run = Run(driver, tiny, {two_chunks: 1})
    while run.fired.total() < count:
        run.step()
    run.close()
    assert run.ends["right"] and not run.ends["wrong"]


@pytest.mark.parametrize("driver", ["rknpu", "rocket"])
def test_the_run_notices_a_swallowed_fault_and_a_leak(driver, monkeypatch):
    def careless(_, attempt):
        with suppress(FaultError):
            attempt()

    monkeypatch.setattr(recovery._Recovery, "__call__", careless)
    run = Run(driver, None, {matmul: 1})
    run._faults = {"cancellations": 1}
    for _ in range(5):
        run.step()
    assert run.ends["wrong"]
    _kept = run.npu.empty(1)
    with pytest.raises(AssertionError):
        run.close()
    run.npu.close()
