"""Examines a machine for what would stop or slow the NPU, and names the cure for each problem.

It changes nothing, submits no job and needs no privilege. What it can't read it calls unknown.
"""

import re
from collections.abc import Iterator
from contextlib import closing
from typing import Literal, NamedTuple

from pumice.driver import board
from pumice.driver.abi import Action
from pumice.driver.board import read_text
from pumice.driver.discovery import Node, find_node, is_rockchip
from pumice.driver.port import System
from pumice.driver.rknpu import query
from pumice.driver.rocket import STOCK_MHZ
from pumice.errors import DeviceError
from pumice.runtime.memory import available_memory, meminfo

Status = Literal["ok", "note", "unknown", "warning", "error"]

_CURRENT_RKNPU = (0, 9, 8)
_FULL_NPU_MHZ = 1000
_LITTLE_CPUS = range(4)
_LEAST_MEMORY = 1 << 30
_KERNEL_LOGS = ("/dev/kmsg", "/var/log/kern.log")
_FAULT = re.compile(
    r"RKNPU.*(job timeout|soft reset|invalid irq status|switch iommu domain time out)"
    r"|NPU job timed out"
    r"|rk_iommu fda[bcd]\w+\.iommu.*(fault|error|timed out)",  # the NPU's, not the display's
    re.IGNORECASE,
)


class Finding(NamedTuple):
    """An error makes the NPU unusable. A warning makes it slow or unreliable."""

    topic: str
    status: Status
    text: str
    cure: str | None = None


def examine(system: System, driver: str | None = None) -> list[Finding]:
    """All findings, most basic first. `driver` is the one that the user insists on."""
    if not is_rockchip(system):
        text = "no Rockchip NPU is here, so the device auto is the emulator"
        cure = "on a board, start the container with `--device /dev/dri` or `--device /dev/accel`"
        return [Finding("SoC", "error" if driver else "note", text, cure)]
    soc = board.soc(system)
    try:
        node = find_node(system, driver)
    except DeviceError as error:
        cause, _, cure = str(error).rpartition(": ")
        if soc and not board.is_supported(soc):
            return [Finding("SoC", "error", cause, cure)]
        npu = [Finding("driver", "error", cause, cure)]
    else:
        npu = list(_npu(system, node))
    host = [_memory_clock(system), _cpu_clocks(system), _memory(system), _kernel_log(system)]
    return [_soc(system, soc), *npu, *host]


def _soc(system: System, soc: str | None) -> Finding:
    if soc is None:
        return Finding("SoC", "unknown", "the device tree is hidden")
    model = (read_text(system, "/proc/device-tree/model") or "").strip("\0")
    return Finding("SoC", "ok", f"{soc} ({model})" if model else soc)


def _npu(system: System, node: Node) -> Iterator[Finding]:
    if node.driver == "rknpu" and node.version < _CURRENT_RKNPU:
        cure = "upgrade to a vendor kernel with rknpu 0.9.8: `sudo apt update && sudo apt upgrade`"
        yield Finding("driver", "warning", f"{node} is older than the 0.9.8 of most reports", cure)
    else:
        yield Finding("driver", "ok", str(node))
    yield Finding("permissions", "ok", f"{node.path} opens for reading and writing")
    yield _cores(system, node)
    yield from _rknpu(system, node) if node.driver == "rknpu" else [_rocket_clock(system)]
    yield _interrupts(system)


def _cores(system: System, node: Node) -> Finding:
    count, soc = board.core_count(system, node.driver), board.soc(system)
    if node.driver == "rocket" and not board.rocket_cores(system):
        return Finding("cores", "unknown", "sysfs is hidden, so 3 are assumed")
    if node.driver == "rknpu" and soc is None:
        return Finding("cores", "unknown", "3 are assumed, though an RK3583 has only 0 and 1")
    if node.driver == "rocket" and count < 3 and soc not in ("RK3582", "RK3583"):
        cure = 'set status = "okay" on every NPU core and its IOMMU in the device tree, and reboot'
        return Finding("cores", "warning", f"only {count} of 3 are enabled", cure)
    return Finding("cores", "ok", str(count))


def _rknpu(system: System, node: Node) -> Iterator[Finding]:
    with closing(system.open(node.path)) as port:
        hertz, iommu = query(port, Action.GET_FREQ), query(port, Action.GET_IOMMU_EN)
    if iommu == 0:
        cure = 'set status = "okay" on rknpu_mmu in the device tree, and reboot'
        yield Finding("IOMMU", "warning", "off, so every buffer must fit the small CMA area", cure)
    folder = "/sys/class/devfreq/fdab0000.npu"
    finding = _devfreq(system, "NPU clock", folder, pinned=False)
    if finding.status == "unknown" and hertz:
        mhz = hertz // 1_000_000
        if mhz < _FULL_NPU_MHZ:
            cure = f"on the host, {_set('performance', f'{folder}/governor')}"
            finding = Finding("NPU clock", "warning", f"{mhz} of {_FULL_NPU_MHZ} MHz", cure)
        else:
            finding = Finding("NPU clock", "ok", f"{mhz} MHz")
    yield finding


def _rocket_clock(system: System) -> Finding:
    if (mhz := board.rocket_mhz(system)) > STOCK_MHZ:
        return Finding("NPU clock", "ok", f"{mhz} MHz, set by the patched module")
    if read_text(system, board.ROCKET_CLOCK) is not None:
        cure = "`sudo modprobe -r rocket && sudo modprobe rocket rocket_npu_clk_hz=600000000`"
        return Finding("NPU clock", "warning", f"{mhz} MHz, though the module can do 600", cure)
    cure = "rknpu gives 1000 MHz, and the module patch of gregordinary/rocket-userspace 600"
    return Finding("NPU clock", "note", f"stock rocket stays at {mhz} MHz", cure)


def _memory_clock(system: System) -> Finding:
    # A governor that follows the load can halve the speed of decoding.
    return _devfreq(system, "DDR clock", "/sys/class/devfreq/dmc", pinned=True)


def _devfreq(system: System, topic: str, folder: str, *, pinned: bool) -> Finding:
    """A clock should be at its top rate and, if `pinned`, have a governor that keeps it there."""
    governor, now = read_text(system, f"{folder}/governor"), _numbers(system, f"{folder}/cur_freq")
    if governor is None or not now:
        return Finding(topic, "unknown", f"{folder} is absent or hidden")
    top = max(now + _numbers(system, f"{folder}/available_frequencies"))
    text = f"{now[0] // 1_000_000} of {top // 1_000_000} MHz, governor {governor}"
    if governor != "performance" and (pinned or now[0] < top):
        return Finding(topic, "warning", text, _set("performance", f"{folder}/governor"))
    if now[0] < top:
        cure = f"cool the board, or lift the cap: {_set(top, f'{folder}/max_freq')}"
        return Finding(topic, "warning", text, cure)
    return Finding(topic, "ok", text)


def _cpu_clocks(system: System) -> Finding:
    policies = "/sys/devices/system/cpu/cpufreq/policy*"
    parts, governors, capped = [], set(), False
    for folder in system.glob(policies):
        governor = read_text(system, f"{folder}/scaling_governor")
        now = _numbers(system, f"{folder}/scaling_cur_freq")
        if governor and now:
            top = max(now + _numbers(system, f"{folder}/cpuinfo_max_freq"))
            first = folder.rpartition("policy")[2]
            parts.append(f"cpu{first} {now[0] // 1000} of {top // 1000} MHz {governor}")
            governors.add(governor)
            capped |= now[0] < 0.9 * top  # a measured rate wavers
    text = ", ".join(parts)
    if not parts:
        return Finding("CPU clocks", "unknown", "cpufreq is absent or hidden")
    if governors != {"performance"}:
        cure = _set("performance", f"{policies}/scaling_governor")
        return Finding("CPU clocks", "warning", text, cure)
    if capped:
        cure = "cool the board: `cat /sys/class/thermal/thermal_zone*/temp` shows how hot it is"
        return Finding("CPU clocks", "warning", text, cure)
    return Finding("CPU clocks", "ok", text)


def _interrupts(system: System) -> Finding:
    table = read_text(system, "/proc/interrupts") or ""
    numbers = re.findall(r"^\s*(\d+):.*fda[bcd]0000", table, re.MULTILINE)
    allowed = {n: _numbers(system, f"/proc/irq/{n}/smp_affinity_list") for n in numbers}
    if not any(allowed.values()):
        return Finding("interrupts", "unknown", "/proc/irq is hidden")
    # The interrupt controller delivers to the first CPU that is allowed.
    slow = [number for number, cpus in allowed.items() if cpus and cpus[0] in _LITTLE_CPUS]
    if not slow:
        return Finding("interrupts", "ok", "served by the Cortex-A76 cores")
    files = " ".join(f"/proc/irq/{number}/smp_affinity_list" for number in slow)
    text = "served by a Cortex-A55, which slows every submit"
    return Finding("interrupts", "warning", text, _set("4-7", files))


def _memory(system: System) -> Finding:
    sizes, room = meminfo(system), available_memory(system)
    if not room or not {"MemTotal", "MemAvailable"} <= sizes.keys():
        return Finding("memory", "unknown", "/proc/meminfo is hidden")
    available, holder = room
    text = f"{sizes['MemAvailable'] / 2**30:.1f} of {sizes['MemTotal'] / 2**30:.1f} GiB available"
    cure = "NPU buffers can't be swapped out, so stop what `ps aux --sort=-rss | head` shows"
    if holder == "container":
        text += f", and this container may use {available / 2**30:.1f}"
        cure = "start the container with a larger `--memory`"
    if available < _LEAST_MEMORY:
        return Finding("memory", "warning", text, cure)
    return Finding("memory", "ok", text)


def kernel_faults(system: System) -> tuple[str, list[str] | None]:
    """The kernel log's path, and its lines on NPU faults if it can be read."""
    for path in _KERNEL_LOGS:
        if (log := read_text(system, path)) is not None:
            return path, [line for line in log.splitlines() if _FAULT.search(line)]
    return "", None


def _kernel_log(system: System) -> Finding:
    path, faults = kernel_faults(system)
    if faults is None:
        cure = "`sudo dmesg | grep -iE 'npu|rocket|rk_iommu'` shows any faults"
        return Finding("kernel log", "unknown", "only root may read it", cure)
    if not faults:
        return Finding("kernel log", "ok", f"no NPU faults in {path}")
    last = re.sub(r"^\d+,\d+,\d+,[^;]*;", "", faults[-1])
    text = f"lines on NPU faults in {path}: {len(faults)}; the last is {last!r}"
    cure = "stop other NPU programs; if jobs still fail, `sudo poweroff` and unplug the board"
    return Finding("kernel log", "warning", text, cure)


def _numbers(system: System, path: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", read_text(system, path) or "")]


def _set(value: object, files: str) -> str:
    return f"`echo {value} | sudo tee {files}`"
