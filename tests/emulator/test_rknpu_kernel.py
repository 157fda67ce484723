"""The emulated vendor driver: objects, descriptors, cores, resets and non-blocking jobs."""

import errno
import os
import select
from functools import partial
from itertools import pairwise

import pytest
from support.ioctls import DATA_FLAGS, client, fails_with
from support.products import Product, product

from pumice.driver import abi
from pumice.driver.abi import Action, JobFlag
from pumice.errors import EmulatorError
from pumice.isa import encoding

NONBLOCK = JobFlag.PC | JobFlag.NONBLOCK


def descriptor(job, index=0):
    return (abi.RknpuTask * job.count).from_buffer(job.descriptors.data)[index]


def test_actions():
    user = client()
    asked = (Action.GET_HW_VERSION, Action.GET_DRV_VERSION, Action.GET_FREQ, Action.GET_IOMMU_EN)
    assert [user.action(action) for action in asked] == [0x46495245, 908, 10**9, 1]
    assert user.action(Action.GET_DT_RD_AMOUNT, 7) == 7
    for action in (Action.POWER_ON, Action.SET_FREQ, Action.GET_BW_TW, 0x100):
        with fails_with(errno.EINVAL):
            user.action(action)


def test_an_old_version_has_no_domains_or_times_and_heeds_signals():
    old, new = product(version=(0, 8, 2)), product()
    assert old.user.action(Action.GET_DRV_VERSION) == 802
    assert old.submit(iommu_domain_id=99).hw_elapse_time == 0
    old.machine.faults.interrupts = new.machine.faults.interrupts = 1
    assert new.run()
    with fails_with(errno.EINTR):
        old.run()


@pytest.mark.parametrize(
    "fields",
    [
        {"task_number": 0},
        {"core_mask": 8},
        {"flags": 0},
        {"flags": JobFlag.PC | JobFlag.FENCE_OUT},
        {"flags": JobFlag.PC | JobFlag.FENCE_IN},
        {"task_obj_addr": 0},
        {"iommu_domain_id": 16},
    ],
)
def test_submits_that_the_kernel_itself_refuses(fields):
    with fails_with(errno.EINVAL):
        product().submit(**fields)


def test_allocations_that_the_kernel_itself_refuses():
    user = client()
    for size, domain, number in (
        (0, 0, errno.EINVAL),
        (1, -1, errno.EINVAL),
        (2**33, 0, errno.EFAULT),
    ):
        with fails_with(number):
            user.create(size, iommu_domain_id=domain)
    with fails_with(errno.EINVAL):
        user.port.ioctl(abi.RKNPU_MEM_DESTROY, abi.RknpuMemDestroy(handle=5))
    with fails_with(errno.EINVAL):
        user.port.mmap(4096, 4096)


def test_two_cores_refuse_the_third():
    job = product(cores=2)
    assert job.run(core_mask=2)
    with fails_with(errno.EINVAL):
        job.run(core_mask=4)


def test_a_build_with_fences_signals_one():
    job = product(strict=True, fences=True)
    fence = job.submit(flags=NONBLOCK | JobFlag.FENCE_OUT).fence_fd
    assert select.select([fence], [], [], 0)[0] == [fence] and job.right() == [True]
    os.close(fence)


def test_object_addresses_are_opaque():
    user = client()
    bo = user.create(4096)
    assert bo.obj_addr >= 2**63
    with pytest.raises(EmulatorError, match="no live buffer"):
        user.port.ioctl(abi.RKNPU_MEM_SYNC, abi.RknpuMemSync(1, 0, bo.obj_addr + 64, 0, 64))
    user.flush(bo)
    user.free(bo)
    assert user.create(4096).iova == bo.iova
    with pytest.raises(EmulatorError, match="no live buffer"):
        user.flush(bo)


def test_a_mapping_keeps_its_buffer_alive():
    job = product()
    job.user.port.ioctl(abi.RKNPU_MEM_DESTROY, abi.RknpuMemDestroy(job.weights.handle))
    assert job.run()
    job.user.port.munmap(job.weights.data)
    with pytest.raises(EmulatorError, match="nothing is mapped"):
        job.run()


def test_only_0_9_8_lets_jobs_end_before_it_switches_domains():
    job = product(strict=True)
    job.submit(flags=NONBLOCK)
    job.user.create(4096, iommu_domain_id=1)
    assert job.right() == [True]
    job = product(strict=True, version=(0, 9, 6))
    job.submit(flags=NONBLOCK)
    with pytest.raises(EmulatorError, match="at once, under a job of domain 0"):
        job.user.create(4096, iommu_domain_id=1)
    job = product(strict=True, version=(0, 9, 6), faithful=True)
    job.submit(flags=NONBLOCK)
    other = job.user.create(4096, iommu_domain_id=1)
    job.user.invalidate(other)  # which lets the job run
    assert job.right() == [False] and "nothing is mapped" in job.machine.log[-1]


def test_a_patched_build_maps_a_buffer_only_for_the_cores_in_its_mask():
    with pytest.raises(EmulatorError, match="core mask is 0"):
        product(core_masks=True).run()
    user = client(core_masks=True, faithful=True)
    user.create = partial(user.create, core_mask=0b011)
    job = Product(user)
    assert job.run(core_mask=1) and job.run(core_mask=2)
    with fails_with(errno.ETIMEDOUT):
        job.run(core_mask=4)


def test_only_a_card_node_gives_buffers_global_names():
    def name_of(port, handle):
        port.ioctl(abi.DRM_GEM_FLINK, flink := abi.DrmGemFlink(handle=handle))
        return flink.name

    user = client()
    first, second = (user.create(1).handle for _ in range(2))
    assert 0 < name_of(user.port, first) == name_of(user.port, first) != name_of(user.port, second)
    with fails_with(errno.ENOENT):
        name_of(user.port, 99)
    user.port = user.machine.open("/dev/dri/renderD129")
    with fails_with(errno.EACCES):
        name_of(user.port, user.create(1).handle)


def test_a_job_sees_its_own_domain_only():
    job = product()
    assert job.user.create(4096, iommu_domain_id=3).iova == 2**32 - 4096
    assert job.user.action(Action.GET_IOMMU_DOMAIN_ID) == 3
    with pytest.raises(EmulatorError, match="nothing is mapped"):
        job.run(iommu_domain_id=3)
    assert job.run() and job.user.action(Action.GET_IOMMU_DOMAIN_ID) == 0


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"core_mask": 5}, "never starts"),
        ({"core_mask": 6}, "never starts"),
        ({"core_mask": 7}, r"subcore_task\[3\]"),
        ({"ranges": [(0, 0)]}, "not within"),
        ({"ranges": [(102, 1)]}, "not within"),
    ],
)
def test_bad_ranges_are_caught(fields, words):
    with pytest.raises(EmulatorError, match=words):
        product().submit(**fields)
    with fails_with(errno.EINVAL):
        product(faithful=True).submit(**fields)


def test_the_task_array_needs_a_kernel_mapping():
    job = product()
    job.descriptors = job.user.create(4096, DATA_FLAGS)
    with pytest.raises(EmulatorError, match="KERNEL_MAPPING"):
        job.run()


@pytest.mark.parametrize(
    ("mask", "ran"), [(1, [0]), (2, [1]), (4, [2]), (3, [0, 1]), (7, [2, 3, 4])]
)
def test_each_core_reads_its_slot(mask, ran):
    job = product(count=5, strict=True)
    job.submit(core_mask=mask, ranges=[(slot, 1) for slot in range(5)])
    assert job.right() == [index in ran for index in range(5)]
    assert [bool(time) for time in job.machine.counters.seconds] == [
        bool(mask >> core & 1) for core in range(3)
    ]


def test_strict_mode_varies_the_automatic_core_and_interleaves_cores():
    order = []
    job = product(count=12, strict=True, clock=lambda task, busy: order.append(task) or 1e-6)
    job.submit(core_mask=3, ranges=[(0, 6), (6, 6)])
    indices = [[t.values for t in job.tasks].index(task.values) for task in order]
    assert sorted(indices) == list(range(12))
    assert sum((a < 6) != (b < 6) for a, b in pairwise(indices)) > 1
    assert {job.submit(core_mask=0, count=1).core_mask for _ in range(20)} == {1, 2, 4}


@pytest.mark.parametrize("strict", [False, True])
def test_success_reports_the_count_the_time_and_the_status(strict):
    job = product(count=3, strict=strict, clock=lambda task, busy: 1e-6 * busy)
    for _ in range(2):
        descriptor(job, 2).int_status = 0
        reply = job.submit(task_number=9)
        assert (reply.task_counter, reply.hw_elapse_time) == (9, 3000)
        assert [descriptor(job, index).int_status for index in range(3)] == [0, 0, 0x300]


def test_unlinked_tasks_run_the_first_and_time_out():
    with pytest.raises(EmulatorError, match="missing-link"):
        product(count=2, linked=False).run()
    job = product(count=2, linked=False, faithful=True)
    request = job.user.request(job.descriptors, 2)
    with fails_with(errno.ETIMEDOUT):
        job.user.port.ioctl(abi.RKNPU_SUBMIT, request)
    assert request.task_counter == 1 and job.right() == [True, False]


def test_a_count_of_one_ignores_the_link():
    job = product(count=2)
    job.submit(count=1)
    assert job.right() == [True, False]


@pytest.mark.parametrize(("field", "change"), [("regcfg_amount", -2), ("regcmd_addr", 8)])
def test_a_short_amount_or_a_misaligned_address_is_caught(field, change):
    job = product()
    setattr(descriptor(job), field, getattr(descriptor(job), field) + change)
    with pytest.raises(EmulatorError):
        job.run()


def test_a_list_restarts_from_descriptor_4095():
    job = product(count=4097)
    job.commands.put(
        encoding.encode(job.tasks[4094:4095], 0, linked=False).words,
        job.listed[4094][0] - job.commands.iova,
    )
    assert job.run()


@pytest.mark.parametrize(
    ("mask", "words"),
    [(0x100, "never matches"), (0xC00, "never matches"), (0xC, "before its last")],
)
def test_the_interrupt_mask_must_name_the_last_block(mask, words):
    job = product()
    descriptor(job).int_mask = mask
    with pytest.raises(EmulatorError, match=words):
        job.run()


def test_a_job_may_outlast_its_timeout():
    job = product(count=3, clock=lambda task, busy: 0.004)
    assert job.run(timeout=13)
    with pytest.raises(EmulatorError, match="timeout of 11 ms"):
        job.run(timeout=11)


def test_a_non_blocking_job_runs_late_and_reads_its_descriptors_then():
    job = product(count=2, strict=True)
    job.submit(count=1, flags=NONBLOCK)
    descriptor(job).regcmd_addr = job.listed[1][0]
    assert job.right() == [False, False]
    for _ in range(2):
        job.right()
    assert job.right() == [False, True]


def test_a_reset_hits_the_jobs_of_every_file():
    job = product(count=2, strict=True, faithful=True)
    job.submit(flags=NONBLOCK, core_mask=4)
    type(job.user)(job.machine).action(Action.ACT_RESET)
    assert not any(any(job.right()) for _ in range(4))
    assert job.machine.counters.resets == 1


def test_the_reaper_reads_the_timeout_as_microseconds():
    job = product(count=3, strict=True, clock=lambda task, busy: 0.004)
    job.submit(flags=NONBLOCK, timeout=13000)
    job.submit(flags=NONBLOCK, timeout=6000)
    with pytest.raises(EmulatorError, match="6000 microseconds"):
        job.submit(flags=NONBLOCK)


def test_a_long_non_blocking_job_loses_power():
    job = product(count=2, clock=lambda task, busy: 2.0)
    assert job.run()
    with pytest.raises(EmulatorError, match="loses power"):
        job.run(flags=NONBLOCK)


def test_a_stuck_non_blocking_job_holds_its_core_and_the_domain_until_it_is_reaped():
    job = product(faithful=True)
    assert job.run()
    job.machine.faults.timeouts = 1
    job.submit(flags=NONBLOCK)
    job.user.action(Action.ACT_RESET)
    with fails_with(errno.EINVAL):
        job.run()
    with fails_with(errno.EINVAL):
        job.user.create(1, iommu_domain_id=1)
    assert job.run(core_mask=2) and job.run(flags=NONBLOCK) and job.run()


def test_freeing_or_closing_under_a_non_blocking_job_is_caught():
    job = Product(client(strict=True))
    job.submit(flags=NONBLOCK)
    with pytest.raises(EmulatorError, match="freed while a job"):
        job.user.free(job.descriptors)
    with pytest.raises(EmulatorError, match="closed with a job in flight"):
        job.user.port.close()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_read_a_mapping():
    bo = client(strict=True).create(4096)
    bo.data[0] = 7
    if (child := os.fork()) == 0:
        os._exit(int(bo.data[0]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
