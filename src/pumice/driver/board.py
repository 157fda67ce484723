"""What a machine's system files say of its SoC. A container may hide any of them."""

import re

from pumice.driver.port import System
from pumice.driver.rocket import STOCK_MHZ

ROCKET_CLOCK = "/sys/module/rocket/parameters/rocket_npu_clk_hz"

_NPU_DEVICES = "/sys/bus/platform/devices/*.npu"
_CORTEX_A55_AND_A76 = ("0xd05", "0xd0b")


def read_text(system: System, path: str) -> str | None:
    """A file's text without surrounding space, or None if it can't be read."""
    try:
        return system.read(path).decode(errors="replace").strip()
    except OSError:
        return None


def soc(system: System) -> str | None:
    """The name of a Rockchip SoC, such as "RK3588S"."""
    texts = [read_text(system, "/proc/device-tree/compatible")]
    # Docker masks the device tree, but a device's own entry in it still shows here.
    texts += [read_text(system, f"{path}/uevent") for path in system.glob(_NPU_DEVICES)]
    for text in texts:
        # The most specific name comes first, and it may be that of Rockchip's own board.
        if match := re.search(r"rockchip,((?:rk|rv|px)\d+[a-z]?)", text or ""):
            return match[1].upper()
    return None


def is_supported(name: str) -> bool:
    """Whether a SoC has the RK3588's NPU. The RK3582 and RK3583 are binned from its die."""
    return name.startswith(("RK3588", "RK3582", "RK3583"))


def may_be_rk3588(system: System) -> bool:
    """False if the device tree or the CPU shows another kind of machine."""
    if name := soc(system):
        return is_supported(name)
    if read_text(system, "/proc/device-tree/compatible"):
        return False
    processors = read_text(system, "/proc/cpuinfo")
    return processors is None or all(part in processors for part in _CORTEX_A55_AND_A76)


def bound_driver(system: System, node: str) -> str | None:
    """The driver behind a device node, in lower case, for when the node can't be asked."""
    kind = "accel" if "/accel/" in node else "drm"
    text = read_text(system, f"/sys/class/{kind}/{node.rpartition('/')[2]}/device/uevent")
    match = re.search(r"^DRIVER=(.+)$", text or "", re.MULTILINE)
    return match[1].lower() if match else None


def rocket_cores(system: System) -> int:
    """The cores that sysfs shows bound to rocket."""
    return len(system.glob("/sys/bus/platform/drivers/rocket/*.npu"))


def core_count(system: System, driver: str) -> int:
    if driver == "rocket":
        # Where sysfs is hidden three files are still right: the kernel shares out what it has.
        return min(rocket_cores(system), 3) or 3
    # The vendor driver leaves out core 2 when the NPU's node names a fuse called "cores".
    nodes = system.glob("/proc/device-tree/npu*/nvmem-cell-names")
    fuses = [name for path in nodes for name in (read_text(system, path) or "").split("\0")]
    return 2 if "cores" in fuses or soc(system) == "RK3583" else 3


def rocket_mhz(system: System) -> int:
    """The NPU's clock under rocket, which only a patched module raises."""
    text = read_text(system, ROCKET_CLOCK) or ""
    return (int(text) // 1_000_000 if text.isdecimal() else 0) or STOCK_MHZ
