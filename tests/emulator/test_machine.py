"""What both emulated drivers share: nodes, files, decoding, memory and injected faults."""

import ctypes
import errno
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.ioctls import client, connect, fails_with
from support.processes import resident_bytes
from support.products import MACS, Product, product

from pumice.driver import abi
from pumice.emulator.machine import DRIVERS, Machine
from pumice.errors import EmulatorError

both_drivers = pytest.mark.parametrize("driver", ["rknpu", "rocket"])
both_modes = pytest.mark.parametrize("strict", [False, True], ids=["fast", "strict"])


def identify(port, room=32):
    name = ctypes.create_string_buffer(b"." * 32)
    version = abi.DrmVersion(name=ctypes.addressof(name), name_len=room)
    port.ioctl(abi.DRM_VERSION, version)
    numbers = version.version_major, version.version_minor, version.version_patchlevel
    return name.value.decode().rstrip("."), version.name_len, numbers


@pytest.mark.parametrize(
    ("driver", "path", "name", "version"),
    [
        ("rknpu", "/dev/dri/card1", "rknpu", (0, 9, 8)),
        ("rknpu", "/dev/dri/renderD129", "rknpu", (0, 9, 8)),
        ("rknpu", "/dev/dri/renderD128", "rockchip", (1, 0, 0)),
        ("rocket", "/dev/dri/renderD129", "panthor", (1, 0, 0)),
        ("rocket", "/dev/accel/accel0", "rocket", (0, 0, 0)),
        ("rocket-patched", "/dev/accel/accel0", "rocket", (1, 1, 0)),
    ],
)
def test_nodes_give_their_names(driver, path, name, version):
    port = Machine(driver).open(path)
    assert identify(port) == (name, len(name), version)
    assert identify(port, room=3) == (name[:3], len(name), version)


def test_an_npu_request_on_a_decoy_is_caught():
    with pytest.raises(EmulatorError, match="something else on rockchip"):
        Machine().open("/dev/dri/card0").ioctl(abi.RKNPU_ACTION, abi.RknpuAction())


def test_paths_can_be_listed_read_changed_and_denied():
    machine = Machine("rocket", cores=2)
    assert machine.glob("/dev/accel/accel*") == ["/dev/accel/accel0"]
    assert len(machine.glob("/sys/bus/platform/drivers/rocket/*")) == 2
    assert b"rockchip,rk3588\0" in machine.read("/proc/device-tree/compatible")
    machine.files["/proc/new"] = b"text"
    assert machine.read("/proc/new") == b"text"
    machine.denied.add(machine.npu_node)
    with fails_with(errno.EACCES):
        machine.open(machine.npu_node)
    with fails_with(errno.ENOENT):
        machine.open("/dev/rknpu")


@pytest.mark.parametrize("options", [{"driver": "x"}, {"window_size": 5}, {"cores": 4}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError):
        Machine(**options)


def test_a_short_argument_is_padded_and_nothing_after_it_is_touched():
    create = abi.RknpuMemCreate(size=1, iommu_domain_id=99, core_mask=77)
    client().port.ioctl(abi.RKNPU_MEM_CREATE_OLD, create)
    assert (create.size, create.iommu_domain_id, create.core_mask) == (4096, 99, 77)


@both_drivers
def test_a_closed_file_and_a_null_argument_are_refused(driver):
    port = client(driver).port
    with fails_with(errno.EFAULT):
        port.ioctl(abi.DRM_VERSION, abi.DrmVersion.from_address(0))
    port.close()
    with fails_with(errno.EBADF):
        identify(port)


@pytest.mark.parametrize("driver", DRIVERS)
@both_modes
def test_a_job_runs_and_is_counted(driver, strict):
    job = product(driver, 3, strict=strict)
    before = job.machine.counters
    assert job.run() and job.run()
    after = job.machine.counters
    assert (after.submits, after.tasks, after.macs) == (2, 6, 6 * MACS)
    assert after.bytes_synced - before.bytes_synced == 2 * 4096
    peak = 6 * MACS / 1024 / DRIVERS[driver].hertz
    assert sum(after.seconds) == pytest.approx(peak, rel=0.01)
    assert job.user.port.sleeps is strict
    assert not job.machine.log


def test_addresses_fall_on_rknpu_and_rise_in_each_file_on_rocket():
    user = client("rknpu")
    assert [user.create(4096).iova for _ in range(2)] == [2**32 - 4096, 2**32 - 8192]
    assert user.create(3 * 4096, flags=3).iova == 2**32 - 8 * 4096  # aligned, without 0x400
    assert connect(user.machine).create(4096).iova == 2**32 - 3 * 4096
    machine = Machine("rocket")
    for user in (connect(machine), connect(machine)):
        assert [user.create(1).iova for _ in range(2)] == [0, 4096]


@both_drivers
@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.integers(-8, 8).filter(bool), max_size=30))
def test_buffers_never_overlap_and_freed_addresses_return(driver, steps):
    user = client(driver, window_size=256 * 4096)
    live = []
    for step in steps:
        if step > 0:
            live.append(user.create(step * 4096))
        elif live:
            user.free(live.pop(step % len(live)))
        pages = [bo.iova + at for bo in live for at in range(0, bo.data.size, 4096)]
        assert len(set(pages)) == len(pages)
    for bo in live:
        user.free(bo)
    user.create(256 * 4096)
    with fails_with(errno.EFAULT if driver == "rknpu" else errno.ENOSPC):
        user.create(1)


@both_drivers
def test_a_buffer_can_be_placed(driver):
    user = client(driver)
    for iova in (0x1234000, 0, 2**32 - 8192):
        user.machine.place_next(iova)
        assert user.create(8192).iova == iova
    user.machine.place_next(0x1235000)
    with pytest.raises(EmulatorError, match="not free"):
        user.create(1)


@both_drivers
def test_memory_follows_what_is_touched_and_needs_no_descriptors(driver):
    user = client(driver)
    descriptors, before = len(os.listdir("/proc/self/fd")), resident_bytes()
    large = user.create(1 << 30)
    small = [user.create(1) for _ in range(50)]
    assert len(os.listdir("/proc/self/fd")) <= descriptors < descriptors + len(small)
    assert resident_bytes() - before < 16 << 20
    large.data[: 64 << 20] = 1
    touched = resident_bytes()
    user.free(large)
    assert touched - resident_bytes() > 48 << 20
    large.data[0] = 1  # a view that outlives its buffer stays safe


@both_drivers
@pytest.mark.parametrize("operand", "abc")
def test_unmapped_operands_fault(driver, operand):
    job = product(driver)
    job.reprogram(job.task(0, **{operand: 0x7000_0000}))
    with pytest.raises(EmulatorError, match="0x70000000, where nothing is mapped"):
        job.run()
    job.reprogram(job.task(0))
    assert job.run()


def test_a_fetch_that_leaves_its_buffer_faults():
    job = product()
    job.descriptors = job.user.describe([(job.guard.iova + 4096 - 64, 112)])
    with pytest.raises(EmulatorError, match=r"past the end|32-bit window"):
        job.run()


@both_drivers
def test_leaks_are_counted(driver):
    user = client(driver)
    user.free(user.create(4096))
    user.create(8192)
    user.port.close()
    assert user.machine.counters.bytes_leaked == 8192


@both_modes
@both_drivers
def test_injected_failures(driver, strict):
    job = product(driver, strict=strict)
    faults = job.machine.faults
    assert job.run()
    job.write_input(1)
    job.user.flush(job.input)
    faults.timeouts = 1
    with fails_with(errno.ETIMEDOUT):
        job.run()
    for fault in ("cancellations", "foreign_resets"):
        setattr(faults, fault, 1)
        if driver == "rknpu":
            with fails_with(errno.EINVAL):
                job.run()
        else:
            assert not job.run()
    faults.allocation_failures = 1
    with fails_with(errno.ENOMEM):
        job.user.create(1)
    assert job.run() and job.user.create(1)
    faults.spared_jobs, faults.timeouts = 2, 1
    assert job.run() and job.run()
    with fails_with(errno.ETIMEDOUT):
        job.run()


@both_modes
def test_a_wedge_outlasts_resets(strict):
    vendor, mainline = product("rknpu", strict=strict), product("rocket", strict=strict)
    vendor.machine.faults.wedged = mainline.machine.faults.wedged = True
    for _ in range(2):
        with fails_with(errno.ETIMEDOUT):
            vendor.run()
        vendor.user.action(abi.Action.ACT_RESET)
        assert not mainline.run()


@both_modes
@both_drivers
def test_chosen_tasks_can_be_corrupted(driver, strict):
    job = product(driver, 3, strict=strict)
    assert job.run()
    job.machine.faults.corrupt = lambda task: task.values == job.tasks[1].values
    job.submit()
    assert job.right() == [True, False, True]
    job.machine.faults.corrupt = None
    assert job.run()


@both_drivers
def test_registers_carry_over_for_foreign_programs_only(driver):
    for foreign in (True, False):
        job = Product(client(driver, foreign=foreign))
        assert job.run() and job.run()  # one for each register group
        job.write_input(1)
        job.user.flush(job.input)
        partial = job.tasks[0].copy()
        del partial.values[0x1110]
        partial.order = tuple(partial.values)
        job.reprogram(partial)
        if job.on_rknpu:
            job.descriptors = job.user.describe(job.listed)
        if foreign:
            assert job.run() and "incomplete-task" in job.machine.log[0]
        else:
            with pytest.raises(EmulatorError, match="incomplete-task"):
                job.run()
