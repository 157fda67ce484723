import json

import pytest
from support.boards import COMPATIBLE, container, personal_computer
from support.cli import assert_refused

from pumice.board.doctor import examine
from pumice.driver.abi import Action
from pumice.emulator.machine import Machine

NPU = "/sys/class/devfreq/fdab0000.npu"
DDR = "/sys/class/devfreq/dmc"
CPU = "/sys/devices/system/cpu/cpufreq/policy"
QUIET_LOG = (
    b"6,1,100,-;RKNPU fdab0000.npu: RKNPU: rknpu iommu is enabled, using iommu mode\n"
    b"3,2,200,-;rk_iommu fdd97e00.iommu: Page fault at 0x1000 of type read\n"
)


def healthy(driver="rknpu", **options):
    machine = Machine(driver, **options)
    machine.files["/dev/kmsg"] = QUIET_LOG
    return machine


def problems(machine, driver=None):
    return [found for found in examine(machine, driver) if found.status in ("warning", "error")]


def assert_only(machine, topic, status, text, cure):
    (found,) = problems(machine)
    assert (found.topic, found.status) == (topic, status)
    assert text in found.text and cure in found.cure, found


@pytest.mark.parametrize("driver", ["rknpu", "rocket-patched"])
def test_a_healthy_board_passes_every_check_and_runs_no_job(driver):
    machine = healthy(driver)
    findings = examine(machine)
    assert {found.status for found in findings} == {"ok"}
    assert ", ".join(found.topic for found in findings) == (
        "SoC, driver, permissions, cores, NPU clock, interrupts, DDR clock, CPU clocks, memory, "
        "kernel log"
    )
    assert machine.counters.submits == machine.counters.resets == 0 and not machine.log


@pytest.mark.parametrize(
    ("files", "topic", "text", "cure"),
    [
        (
            {f"{NPU}/governor": "rknpu_ondemand", f"{NPU}/cur_freq": "300000000"},
            "NPU clock",
            "300 of 1000 MHz",
            f"echo performance | sudo tee {NPU}/governor",
        ),
        ({f"{NPU}/cur_freq": "800000000"}, "NPU clock", "800 of 1000", f"tee {NPU}/max_freq"),
        ({f"{DDR}/governor": "dmc_ondemand"}, "DDR clock", "dmc_ondemand", f"tee {DDR}/governor"),
        ({f"{CPU}4/scaling_governor": "ondemand"}, "CPU clocks", "ondemand", "scaling_governor"),
        ({f"{CPU}6/scaling_cur_freq": "1200000"}, "CPU clocks", "1200 of 2256", "cool"),
        ({"/proc/irq/47/smp_affinity_list": "0-7"}, "interrupts", "A55", "tee /proc/irq/47/"),
        (
            {"/proc/meminfo": "MemTotal: 4194304 kB\nMemAvailable: 524288 kB"},
            "memory",
            "0.5 of 4.0 GiB",
            "ps aux",
        ),
        (
            {
                "/proc/self/cgroup": "0::/",
                "/sys/fs/cgroup/memory.max": 2**30,
                "/sys/fs/cgroup/memory.current": 2**29,
            },
            "memory",
            "may use 0.5",
            "--memory",
        ),
    ],
)
def test_each_slow_setting_has_its_cure(files, topic, text, cure):
    machine = healthy()
    machine.files |= {path: f"{line}\n".encode() for path, line in files.items()}
    assert_only(machine, topic, "warning", text, cure)


@pytest.mark.parametrize(
    "line",
    [
        "RKNPU: job timeout, flags: 0x0:",
        "RKNPU: soft reset, num: 6",
        "RKNPU: invalid irq status: 0x0, raw status: 0x0",
        "RKNPU fdab0000.npu: RKNPU: switch iommu domain time out, failed",
        "rocket fdac0000.npu: NPU job timed out",
        "rk_iommu fdab9000.iommu: Page fault at 0x0 of type write",
    ],
)
def test_faults_in_the_kernel_log_are_quoted(line):
    machine = healthy()
    machine.files["/dev/kmsg"] += f"3,3,300,-;{line}\n".encode()
    assert_only(machine, "kernel log", "warning", f"1; the last is '{line}'", "poweroff")


def test_problems_of_the_driver(monkeypatch):
    assert_only(healthy(version=(0, 8, 2)), "driver", "warning", "0.8.2", "upgrade")
    assert_only(healthy("rocket", cores=1), "cores", "warning", "1 of 3", "device tree")
    machine = healthy("rocket-patched")
    machine.files["/sys/module/rocket/parameters/rocket_npu_clk_hz"] = b"0\n"
    assert_only(machine, "NPU clock", "warning", "200 MHz", "rocket_npu_clk_hz=600000000")
    del machine.nodes["/dev/accel/accel0"]
    assert_only(machine, "driver", "error", "no NPU node", "modprobe rocket")
    assert [found.cure for found in problems(healthy(), "rocket")] == ["use the device rknpu"]
    monkeypatch.setattr("pumice.board.doctor.query", lambda port, action: 0)
    assert_only(healthy(), "IOMMU", "warning", "CMA", "rknpu_mmu")


def test_stock_rocket_is_slow_but_not_at_fault():
    findings = examine(healthy("rocket"))
    assert [found.text for found in findings if found.status != "ok"] == [
        "stock rocket stays at 200 MHz"
    ]


@pytest.mark.parametrize("driver", ["rknpu", "rocket"])
def test_an_unprivileged_user_learns_all_that_is_readable(driver):
    machine = healthy(driver)
    machine.denied = {"/dev/kmsg", *machine.nodes}
    assert_only(machine, "driver", "error", "Permission denied", "usermod -aG render")
    statuses = {found.topic: found.status for found in examine(machine)}
    assert (statuses["kernel log"], statuses["DDR clock"]) == ("unknown", "ok")


@pytest.mark.parametrize("driver", ["rknpu", "rocket"])
def test_a_container_with_only_the_node(driver):
    statuses = {found.topic: found.status for found in examine(container(driver))}
    assert statuses.pop("driver") == statuses.pop("permissions") == "ok"
    assert statuses.pop("NPU clock") == ("ok" if driver == "rknpu" else "note")
    assert set(statuses.values()) == {"unknown"}


def test_in_a_container_the_driver_tells_a_slow_clock(monkeypatch):
    answers = {Action.GET_FREQ: 300_000_000}
    monkeypatch.setattr("pumice.board.doctor.query", lambda port, action: answers.get(action))
    assert_only(container("rknpu"), "NPU clock", "warning", "300 of 1000", "on the host")


@pytest.mark.parametrize("junk", [b"", b"\xff\xfe<unknown>\n"])
def test_no_file_is_trusted_to_make_sense(junk):
    machine = healthy()
    machine.files = dict.fromkeys(machine.files, junk)
    assert not problems(machine) and len(examine(machine)) == len(examine(healthy()))


def test_another_soc_is_refused_by_name():
    machine = healthy()
    machine.files[COMPATIBLE] = b"radxa,rock-4d\0rockchip,rk3576\0"
    assert_only(machine, "SoC", "error", "RK3576", "cpu")


def test_a_pc_is_at_fault_only_if_a_driver_was_asked_for():
    (found,) = examine(personal_computer())
    assert found.status == "note" and "emulator" in found.text
    assert [found.status for found in examine(personal_computer(), "rknpu")] == ["error"]


def test_the_command(run, monkeypatch):
    text = run("doctor", "--device", "emulator")
    assert text.returncode == 0 and "rknpu 0.9.8 at /dev/dri/renderD129" in text.stdout
    monkeypatch.setenv("PUMICE_DEVICE", "emulator:rocket")
    result = run("doctor", "--json")
    findings = {found["topic"]: found for found in json.loads(result.stdout)["findings"]}
    assert findings["driver"]["text"] == "rocket at /dev/accel/accel0"
    assert_refused(run("doctor", "--device", "gpu"), "gpu", "rknpu")
    # No machine has its NPU under both drivers.
    assert 1 in {run("doctor", "--device", name).returncode for name in ("rknpu", "rocket")}
