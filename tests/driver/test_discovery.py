import pytest
from support.boards import COMPATIBLE, container, personal_computer

from pumice.driver.discovery import is_rockchip, open_driver
from pumice.emulator.machine import Machine
from pumice.errors import DeviceError, NoDeviceError


@pytest.mark.parametrize(
    ("build", "description", "mhz"),
    [
        ("rknpu", "rknpu 0.9.8 at /dev/dri/renderD129", 1000),
        ("rocket", "rocket at /dev/accel/accel0", 200),
        ("rocket-patched", "rocket 1.1.0 at /dev/accel/accel0", 600),
    ],
)
def test_the_npu_is_found_among_decoys_which_hear_nothing_else(build, description, mhz):
    machine = Machine(build)
    driver = open_driver(machine)
    assert (driver.describe(), driver.mhz, driver.cores) == (description, mhz, (0, 1, 2))
    assert is_rockchip(machine) and not machine.log


def test_a_container_needs_only_the_node(name):
    machine = container(name)
    assert is_rockchip(machine) and open_driver(machine).cores == (0, 1, 2)


def test_any_node_number_and_a_card_node_will_do():
    machine = Machine("rknpu")
    machine.nodes = {"/dev/dri/card0": "rockchip", "/dev/dri/card7": "rknpu"}
    assert open_driver(machine).describe().endswith("card7")


@pytest.mark.parametrize("make", [Machine, container])
def test_no_permission_is_not_no_npu(name, make):
    machine = make(name)
    machine.denied = set(machine.nodes)
    assert is_rockchip(machine)
    with pytest.raises(DeviceError, match=r"Permission denied.*usermod -aG render") as caught:
        open_driver(machine)
    assert not isinstance(caught.value, NoDeviceError)


@pytest.mark.parametrize("hint", ["/proc/cpuinfo", "/sys/class/drm/renderD128/device/uevent"])
@pytest.mark.parametrize("denied", [set(), {"/dev/dri/renderD128"}])
def test_a_pc_has_no_npu_even_if_its_gpu_is_barred(hint, denied):
    machine = personal_computer()
    machine.files = {hint: machine.files[hint]}
    machine.denied = denied
    assert not is_rockchip(machine)
    with pytest.raises(NoDeviceError, match="emulator"):
        open_driver(machine)


def test_a_board_without_the_driver_is_told_to_load_it():
    machine = Machine("rocket")
    del machine.nodes["/dev/accel/accel0"]
    assert is_rockchip(machine)
    with pytest.raises(NoDeviceError, match="modprobe rocket"):
        open_driver(machine)


def test_the_other_driver_is_named():
    with pytest.raises(NoDeviceError, match="use the device rknpu"):
        open_driver(Machine("rknpu"), "rocket")
    with pytest.raises(ValueError, match="rknpu, rocket"):
        open_driver(Machine("rknpu"), "npu")


@pytest.mark.parametrize(
    ("path", "text", "soc"),
    [
        (COMPATIBLE, b"radxa,rock-4d\0rockchip,rk3576\0", "RK3576"),
        (COMPATIBLE, b"rockchip,rk3568-evb1-v10\0rockchip,rk3568\0", "RK3568"),
        (COMPATIBLE, b"luckfox,pico\0rockchip,rv1106\0", "RV1106"),
        (
            "/sys/bus/platform/devices/27700000.npu/uevent",
            b"OF_COMPATIBLE_0=rockchip,rk3576-rknpu\n",
            "RK3576",
        ),
    ],
)
def test_other_socs_are_refused_by_name(name, path, text, soc):
    machine = container(name)
    machine.files[path] = text
    assert is_rockchip(machine)
    with pytest.raises(DeviceError, match=f"has an {soc},"):
        open_driver(machine)


def test_without_a_device_tree_the_npu_names_its_soc(monkeypatch):
    monkeypatch.setattr("pumice.driver.discovery.query", lambda port, action: 0x46495247)
    with pytest.raises(DeviceError, match="RK3576"):
        open_driver(container("rknpu"))


def test_the_dma_heap_build_is_refused_by_name():
    machine = container("rknpu")
    machine.nodes = {"/dev/rknpu": "rknpu"}
    assert is_rockchip(machine)
    with pytest.raises(DeviceError, match="dma-heap"):
        open_driver(machine)


@pytest.mark.parametrize(
    ("build", "files"),
    [
        ("rknpu", {COMPATIBLE: b"rockchip,rk3583\0rockchip,rk3588\0"}),
        ("rknpu", {"/proc/device-tree/npu@fdab0000/nvmem-cell-names": b"cores\0"}),
        ("rocket", {}),
    ],
)
def test_a_chip_with_two_cores(build, files):
    machine = Machine(build, cores=2)
    machine.files |= files
    assert open_driver(machine).cores == (0, 1)
    with pytest.raises(ValueError, match="from 0 to 1"):
        open_driver(machine, cores=(2,))


@pytest.mark.parametrize("cores", [(), (0, 0), (3,), (-1,)])
def test_bad_cores_are_refused(name, cores):
    with pytest.raises(ValueError, match="distinct numbers"):
        open_driver(Machine(name), cores=cores)


def test_a_failure_while_opening_leaves_nothing_behind():
    machine = Machine("rocket")
    machine.faults.allocation_failures = 1
    with pytest.raises(DeviceError, match="no room"):
        open_driver(machine)
    assert machine.counters.bytes_allocated == 0
