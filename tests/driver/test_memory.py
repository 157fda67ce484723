import gc
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.jobs import Chain, boot, from_cube, run

from pumice.driver.arena import Arena, Pool
from pumice.driver.base import Role
from pumice.errors import DeviceError, OutOfMemoryError

MIB = 1 << 20


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.integers(-8, 40), max_size=120))
def test_a_pool_never_overlaps_ranges_and_returns_its_arenas(steps):
    arenas, live = set(), []

    def create(size):
        arenas.add(arena := Arena(None, 0, 0, 0, np.zeros(size, np.uint8)))
        return arena

    pool = Pool(create, arenas.remove, smallest=32, largest=128)

    def free(index):
        arena, offset, size = live.pop(index)
        arena.data[offset : offset + size] = 0
        pool.give(arena, offset, size)

    for step in steps:
        if step > 0:
            arena, offset = pool.take(step)
            assert offset + step <= arena.size and not arena.data[offset : offset + step].any()
            arena.data[offset : offset + step] = 1
            live.append((arena, offset, step))
        elif live:
            free(step % len(live))
    while live:
        free(0)
    assert [arena.gaps.free for arena in arenas] in ([], [[(0, 32)]])


def test_thousands_of_small_buffers_share_a_few_objects():
    machine, driver = boot("rknpu", strict=False)
    before = machine.counters.python_ioctls
    buffers = [driver.allocate(1000, 0, Role.INPUT) for _ in range(3000)]
    assert machine.counters.python_ioctls - before < 20
    assert driver.bytes_allocated == 3000 * 1024
    assert {buffer.iova % 64 for buffer in buffers} == {0}
    del buffers
    assert driver.bytes_allocated == 0
    assert machine.counters.bytes_allocated <= MIB // 4


def test_untouched_memory_is_not_resident(name):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    _, driver = boot(name, strict=False)
    before = resident()
    buffers = [driver.allocate(8 * MIB, 0, Role.WEIGHT) for _ in range(40)]
    assert driver.bytes_allocated == len(buffers) * 8 * MIB
    assert resident() - before < 32 * MIB


def test_reused_memory_is_zero_for_the_npu_too(name):
    _, driver = boot(name)
    chain = Chain(driver)
    chain.check()
    iova = chain.input.iova
    chain.input = None
    chain.input = chain.allocate(Role.INPUT)
    assert chain.input.iova == iova and not chain.input.data.any()
    run(chain.job().calls)
    assert not from_cube(chain.output).any()


def test_a_view_or_a_call_keeps_its_buffer(name):
    _, driver = boot(name)
    view = driver.allocate(64, 0, Role.INPUT).data[8:].view("f4")
    calls = driver.flush(driver.allocate(128, 0, Role.INPUT).span())
    assert driver.bytes_allocated == 192
    del view
    assert driver.bytes_allocated == 128
    del calls
    assert driver.bytes_allocated == 0


def test_memory_is_flat_over_many_jobs(name):
    machine, driver = boot(name)
    held = set()
    for seed in range(30):
        Chain(driver, "ac", seed=seed).check()
        held.add((driver.bytes_allocated, machine.counters.bytes_allocated))
    assert len(held) == 1 and driver.bytes_allocated == 0


def test_a_reentrant_port_gets_its_memory_back_at_once(name):
    machine, driver = boot(name, (0,))
    driver._ports[0].reentrant = True
    before = machine.counters.bytes_allocated
    buffer, other = (driver.allocate(4 * MIB, 0, Role.INPUT) for _ in range(2))
    del buffer
    assert machine.counters.bytes_allocated == before + 4 * MIB
    with driver._lock:  # as when the collector runs in the middle of an allocation
        del other
    assert driver.bytes_allocated == 0 and machine.counters.bytes_allocated == before


def test_a_full_window_is_reported_with_sizes_and_is_survived(name):
    machine, driver = boot(name, (0,), strict=False)
    held = [driver.allocate(900 * MIB, 0, Role.WEIGHT) for _ in range(4)]
    with pytest.raises(OutOfMemoryError, match=r"500\.0 MiB beside the 3,600\.0 MiB"):
        driver.allocate(500 * MIB, 0, Role.WEIGHT)
    del held[1]
    held.append(driver.allocate(900 * MIB, 0, Role.WEIGHT))
    with pytest.raises(OutOfMemoryError):
        driver.allocate(5000 * MIB, 0, Role.WEIGHT)
    assert not any("room" in line for line in machine.log if name == "rocket")
    Chain(driver).check()


def test_an_arena_shrinks_to_the_request_when_memory_is_short():
    machine, driver = boot("rknpu")
    machine.faults.allocation_failures = 1
    assert driver.allocate(100, 0, Role.INPUT).size == 100
    assert machine.counters.bytes_allocated == 4096
    machine.faults.allocation_failures = 2
    with pytest.raises(OutOfMemoryError, match="Cannot allocate memory"):
        driver.allocate(100, 0, Role.OUTPUT)


def test_bad_requests_are_refused(name):
    _, driver = boot(name, (0,))
    buffer = driver.allocate(100, 0, Role.INPUT)
    assert driver.flush(buffer.span(0, 0)) == driver.flush(driver.allocate(0, 0, Role.INPUT).span())
    with pytest.raises(ValueError, match="outside"):
        driver.flush(buffer.span(64, 64))
    with pytest.raises(ValueError, match="window 16"):
        driver.allocate(64, 16, Role.INPUT)
    with pytest.raises(DeviceError, match="another device"):
        boot(name)[1].flush(buffer.span())


def test_close_frees_everything_and_leaves_the_rest_harmless(name):
    machine, driver = boot(name)
    chain = Chain(driver)
    job = chain.job()
    driver.close()
    driver.close()
    assert (machine.counters.bytes_allocated, machine.counters.bytes_leaked) == (0, 0)
    chain.input.data[:] = 1
    for use in (lambda: run(job.calls), chain.job, lambda: chain.allocate(Role.INPUT)):
        with pytest.raises(DeviceError, match="closed"):
            use()


def test_a_dropped_driver_closes_with_its_last_buffer(name):
    machine, driver = boot(name)
    buffer = driver.allocate(64, 0, Role.INPUT)
    del driver
    gc.collect()
    assert machine.counters.bytes_allocated
    del buffer
    gc.collect()
    assert (machine.counters.bytes_allocated, machine.counters.bytes_leaked) == (0, 0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_the_parent_goes_on(name):
    _, driver = boot(name)
    chain = Chain(driver)
    job = chain.job()
    if not (child := os.fork()):
        try:
            run(job.calls)
        except DeviceError as error:
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    chain.check(job)
