"""Ctrl-C at any moment of a call leaves a cache and its programs fit for the next."""

import contextlib
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support.numbers import random

import pumice
from pumice import ops
from pumice.driver.base import Role
from pumice.driver.discovery import open_driver
from pumice.emulator.machine import Machine

# What these files change outlives a call.
LASTING = {"kv_cache.py", "pages.py", "page_walk.py", "attention.py", "program.py"}


def watching(action, visit, files=LASTING):
    """Calls `visit(place)` where Python handles signals: at the calls that those files make."""

    def profile(frame, event, _):
        caller = frame.f_back if event == "call" else frame
        name = Path(caller.f_code.co_filename).name
        if event in ("call", "c_return") and name in files:
            visit((name, caller.f_lineno))

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)


def interrupt_at(chosen):
    def visit(place):
        if place == chosen:
            raise KeyboardInterrupt

    return visit


def growing_cache(npu, visit):
    """Watches a cache gain its second page, and returns attention over that and a third."""
    cache, x = npu.kv_cache(1, 1, 32), random((252, 1, 32))
    on_npu, on_cpu = (
        npu.compile(lambda x: ops.attention(x, x, x, cache=cache[0]), place)
        for place in ("npu", "cpu")
    )

    def append(function, count):
        with cache.appending(count):
            return function(x[:count])

    append(on_npu, 8)
    append(on_cpu, 244)
    with contextlib.suppress(KeyboardInterrupt):
        watching(lambda: append(on_npu, 8), visit)
    cache.truncate(252)
    return np.concatenate([append(on_npu, 8), append(on_cpu, 252), append(on_npu, 8)])


def test_an_interrupt_anywhere_in_a_growing_cache():
    with pumice.open("emulator", cores=1, strict=True) as npu:
        places = {}
        expected = growing_cache(npu, places.setdefault)
        assert len(places) > 20
        for chosen in places:
            assert np.array_equal(growing_cache(npu, interrupt_at(chosen)), expected), chosen


def test_an_interrupt_anywhere_in_tracing():
    def case(visit):
        f = cpu.compile(lambda x: x + x)
        with contextlib.suppress(KeyboardInterrupt):
            watching(lambda: f(x), visit, {"graph.py", "traced.py", "compiled.py"})
        assert isinstance(result := f(x), np.ndarray) and np.array_equal(result, 2 * x)
        assert isinstance(ops.add(cpu.asarray(x), x), np.ndarray)

    with pumice.open("cpu") as cpu:
        x, places = random((2, 3)), {}
        case(places.setdefault)
        assert len(places) > 20
        for chosen in places:
            case(interrupt_at(chosen))


def test_an_interrupt_anywhere_in_taking_the_lock_leaves_it_free(device):
    x, places = device.asarray(random((2, 3))), {}
    watching(x.numpy, places.setdefault, {"context.py", "arrays.py"})
    assert len(places) > 5
    for chosen in places:
        with pytest.raises(KeyboardInterrupt):
            watching(x.numpy, interrupt_at(chosen), {"context.py", "arrays.py"})
        other = threading.Thread(target=x.numpy, daemon=True)
        other.start()
        other.join(10)
        assert not other.is_alive(), chosen


def test_an_interrupt_anywhere_around_a_run_gives_up_the_lock():
    def case(visit):
        with contextlib.suppress(KeyboardInterrupt):
            watching(lambda: npu.matmul(x, x), visit, {"lock.py", "node_lock.py", "recovery.py"})
        assert not npu._machine._kernel.node_lock.holders

    with pumice.open("emulator") as npu:
        x, places = random((32, 32)), {}
        case(places.setdefault)
        assert len(places) > 5
        for chosen in places:
            case(interrupt_at(chosen))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_anywhere_in_allocating_or_freeing_leaves_the_driver_free():
    def case(visit):
        try:
            watching(lambda: driver.allocate(64, 0, Role.INPUT), visit, files)
        except KeyboardInterrupt:
            assert not driver._lock.locked()  # as `close` finds it, while the traceback lives
        assert not driver._lock.locked()

    driver, files, places = open_driver(Machine("rknpu")), {"kernel.py", "contextlib.py"}, {}
    driver._write_back = lambda *_: None  # the emulator has a kernel.py too
    driver.allocate(
        64, 0, Role.INPUT
    ).arena.port.reentrant = True  # as on a board, where a finaliser frees
    case(places.setdefault)
    assert len(places) > 5
    for chosen in places:
        case(interrupt_at(chosen))
    driver.close()
