"""The emulated mainline driver: listed buffers, fences, deadlines and silent failures."""

import ctypes
import errno
from contextlib import nullcontext

import pytest
from support.ioctls import client, connect, fails_with
from support.products import Product, product

from pumice.driver import abi
from pumice.driver.port import IOCTL
from pumice.emulator.machine import Machine
from pumice.errors import EmulatorError
from pumice.isa.task import Enable

CHAINED = {"flags": abi.RocketJobFlag.BATCHED}


def test_linked_tails_are_refused_but_for_foreign_programs():
    with pytest.raises(EmulatorError, match="links to another"):
        product("rocket", 2, linked=True).run()
    foreign = product("rocket", 2, linked=True, foreign=True)
    assert foreign.run() and "links to another" in foreign.machine.log[0]


def test_only_the_patched_driver_chains():
    assert product("rocket-patched", 3, linked=True).run(job=CHAINED)
    with pytest.raises(EmulatorError, match="missing-link"):
        product("rocket-patched", 3).run(job=CHAINED)
    with fails_with(errno.EINVAL):
        product("rocket-patched").run(job={"flags": abi.RocketJobFlag.PPU_DONE})
    assert product("rocket", 3).run(job={"flags": 0xFF})  # the stock one strides over the flags
    assert product("rocket").run(job_struct_size=40)


def test_a_pooling_task_costs_the_rest_of_its_job():
    for faithful in (False, True):
        job = product("rocket", 2, faithful=faithful)
        job.tasks[0].enable = Enable.PPU | Enable.PPU_RDMA
        job.reprogram(*job.tasks)
        if faithful:
            job.submit()
            assert job.right() == [False, False]
        else:
            with pytest.raises(EmulatorError, match="PPU"):
                job.run()


def test_buffers_must_be_listed_once_and_rightly():
    job = product("rocket")
    for inputs, outputs, words in (
        ([*job.inputs, job.output], [job.output], "twice"),
        (job.inputs[1:], [job.output], "without listing"),
        ([*job.inputs, job.output], [], "listed as an input"),
    ):
        with pytest.raises(EmulatorError, match=words):
            job.user.submit(job.listed, inputs, outputs)


def test_a_real_kernel_drops_an_empty_or_doubly_listed_job_and_reports_success():
    job = product("rocket", faithful=True)
    assert job.user.submit(job.listed, job.inputs * 2, [job.output]) == 0
    assert job.submit(job={"task_count": 0}) == 0
    assert job.right() == [False] and len(job.machine.log) == 2


@pytest.mark.parametrize(
    ("fields", "number"),
    [
        ({"reserved": 1}, errno.EINVAL),
        ({"job_struct_size": 32}, errno.EINVAL),
        ({"jobs": 0}, errno.EFAULT),
    ],
)
def test_submits_that_the_kernel_itself_refuses(fields, number):
    job = product("rocket")
    assert job.run()
    with fails_with(number):
        job.submit(**fields)


@pytest.mark.parametrize("fields", [{"tasks": 0}, {"in_bo_handles": 8}, {"task_struct_size": 4}])
def test_jobs_that_crash_a_real_kernel_are_caught(fields):
    with pytest.raises(EmulatorError, match="crashes a real kernel"):
        product("rocket").submit(job=fields)


def test_the_patched_driver_checks_a_tasks_size_before_the_handles():
    job = product("rocket-patched")
    job.user.free(job.weights)
    with fails_with(errno.EINVAL):
        job.submit(job={"task_struct_size": 4})


@pytest.mark.parametrize("driver", ["rocket", "rocket-patched"])
def test_only_the_patched_driver_refuses_an_unknown_field_that_is_set(driver):
    job = product(driver)
    submit = job.user.request(job.listed, job.inputs, [job.output])
    longer = ctypes.create_string_buffer(ctypes.string_at(submit.jobs, 48), 80)
    submit.jobs, submit.job_struct_size = ctypes.addressof(longer), len(longer)
    job.user.port.ioctl(abi.ROCKET_SUBMIT, submit)
    assert job.right() == [True]
    longer[79] = 1
    with fails_with(errno.E2BIG) if driver == "rocket-patched" else nullcontext():
        job.user.port.ioctl(abi.ROCKET_SUBMIT, submit)


def test_a_freed_handle_or_an_empty_task_crashes_a_real_kernel_too():
    job = product("rocket")
    with pytest.raises(EmulatorError, match="no commands"):
        job.user.submit([(job.commands.iova, 0)], job.inputs, [job.output])
    job.user.free(job.weights)
    with pytest.raises(EmulatorError, match="bad handle"):
        job.run()
    with fails_with(errno.ENOENT):
        job.user.flush(job.weights)


def test_another_files_buffers_are_out_of_reach():
    job = product("rocket")
    other = connect(job.machine)
    job.machine.place_next(0x100_0000)
    job.reprogram(job.task(0, a=other.create(4096).iova))
    with pytest.raises(EmulatorError, match="nothing is mapped"):
        job.run()


def test_sizes_that_rocket_mishandles_are_caught():
    user = client("rocket")
    with pytest.raises(EmulatorError, match="signed int"):
        user.create(2**31)
    for _ in range(3):
        user.create(2**30)
    with pytest.raises(EmulatorError, match="no room"):
        user.create(2**30 + 1)


def test_only_outputs_are_fenced_and_deadlines_are_absolute():
    job = product("rocket", 2, strict=True)
    job.submit()
    assert job.user.invalidate(job.input) > 0
    assert job.machine.counters.tasks == 0
    with fails_with(errno.EBUSY):
        job.user.invalidate(job.output, deadline=2 * 10**6)  # a duration, and so long past
    assert job.right() == [True, True]
    assert job.user.invalidate(job.output, deadline=0) > 0


def test_polling_ends():
    job = product("rocket", 2, strict=True)
    job.submit()
    for _ in range(3):
        with fails_with(errno.EBUSY):
            job.user.invalidate(job.output, deadline=0)
    job.user.invalidate(job.output, deadline=0)
    assert job.seen() == [True, True]


@pytest.mark.parametrize("strict", [False, True])
def test_a_wait_can_be_interrupted(strict):
    job = product("rocket", strict=strict)
    assert job.run()
    job.machine.faults.interrupts = 1
    entry, wait = job.user.port.entry, abi.RocketPrepBo(handle=job.input.handle)
    result = IOCTL(entry.ioctl)(entry.context, abi.ROCKET_PREP_BO, ctypes.addressof(wait))
    assert result == -errno.EINTR
    job.machine.faults.interrupts = 1
    assert job.run() and not job.machine.faults.interrupts  # `Port.ioctl` waits again
    assert job.right() == [True]


def test_500_ms_end_a_job_in_apparent_success():
    slow = {"clock": lambda task, busy: 0.2}
    assert product("rocket", 2, **slow).run()
    with pytest.raises(EmulatorError, match="500 ms"):
        product("rocket", 4, **slow).run()
    job = product("rocket", 4, faithful=True, **slow)
    job.submit()
    assert job.right() == [True, True, True, False]


@pytest.mark.parametrize("strict", [False, True])
def test_three_files_use_three_cores_and_one_file_only_one(strict):
    for files in (1, 3):
        machine = Machine("rocket", strict=strict)
        users = [connect(machine) for _ in range(files)]
        jobs = [Product(users[index % files], seed=index) for index in range(3)]
        for job in jobs:
            job.submit()
        assert [job.right() for job in jobs] == [[True]] * 3
        assert sum(map(bool, machine.counters.seconds)) == files


def test_freeing_or_closing_with_a_job_in_flight_is_caught():
    job = product("rocket", strict=True)
    job.submit()
    with pytest.raises(EmulatorError, match="freed while a job"):
        job.user.free(job.weights)
    with pytest.raises(EmulatorError, match="closed with a job in flight"):
        job.user.port.close()
