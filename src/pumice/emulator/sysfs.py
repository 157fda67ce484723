"""The device nodes and the /proc and /sys files of a well-tuned RK3588 board."""

from string import ascii_letters

CORE_DEVICES = ("fdab0000.npu", "fdac0000.npu", "fdad0000.npu")
_FIRST_IRQ = 46
_CPU_KHZ = {0: 1_800_000, 4: 2_256_000, 6: 2_256_000}  # by each cluster's first CPU


def nodes(driver: str) -> dict[str, str]:
    """The driver's name behind each node. The display and the GPU are decoys."""
    if driver == "rknpu":
        names = ["rockchip", "rknpu", "panthor"]
        found = {}
    else:
        names = ["rockchip", "panthor"]
        found = {"/dev/accel/accel0": "rocket"}
    for index, name in enumerate(names):
        found[f"/dev/dri/card{index}"] = found[f"/dev/dri/renderD{128 + index}"] = name
    return found


def files(driver: str, hertz: int, cores: int) -> dict[str, bytes]:
    devices = CORE_DEVICES[:cores]
    lines = _board(devices) | (_rknpu(hertz) if driver == "rknpu" else _rocket(devices))
    for path, name in nodes(driver).items():
        node = path.rpartition("/")[2]
        kind, major = ("accel", 261) if name == "rocket" else ("drm", 226)
        lines[f"/sys/class/{kind}/{node}/device/uevent"] = f"DRIVER={name}"
        number = f"{major}:{node.lstrip(ascii_letters)}"
        lines[f"/sys/dev/char/{number}/device/{kind}/{node}/dev"] = number
    if driver == "rocket-patched":
        lines["/sys/module/rocket/parameters/rocket_batch_submit"] = 1
        lines["/sys/module/rocket/parameters/rocket_npu_clk_hz"] = hertz
    found = {path: f"{line}\n".encode() for path, line in lines.items()}
    found["/proc/device-tree/compatible"] = b"pumice,emulator\0rockchip,rk3588\0"
    found["/proc/device-tree/model"] = b"pumice's emulated RK3588\0"
    if cores == 2:
        found["/proc/device-tree/npu@fdab0000/nvmem-cell-names"] = b"cores\0"
    return found


def _board(devices: tuple[str, ...]) -> dict[str, object]:
    lines: dict[str, object] = {
        "/proc/meminfo": "MemTotal:       16326656 kB\nMemAvailable:   15204352 kB",
        "/sys/class/devfreq/dmc/governor": "performance",
        "/sys/class/devfreq/dmc/cur_freq": 2_112_000_000,
        "/sys/class/devfreq/dmc/available_frequencies": "528000000 1068000000 2112000000",
    }
    for cpu, kilohertz in _CPU_KHZ.items():
        policy = f"/sys/devices/system/cpu/cpufreq/policy{cpu}"
        lines[f"{policy}/scaling_governor"] = "performance"
        lines[f"{policy}/scaling_cur_freq"] = lines[f"{policy}/cpuinfo_max_freq"] = kilohertz
    table = ["    " + "".join(f"{f'CPU{cpu}':>11}" for cpu in range(8))]
    for irq, device in enumerate(devices, _FIRST_IRQ):
        table.append(f"{irq:3}:{f'{0:11}' * 8}     GICv3 {irq + 96} Level     {device}")
        lines[f"/sys/bus/platform/devices/{device}/uevent"] = (
            "OF_COMPATIBLE_0=rockchip,rk3588-rknpu"
        )
        lines[f"/proc/irq/{irq}/smp_affinity_list"] = "4-7"
    lines["/proc/interrupts"] = "\n".join(table)
    return lines


def _rknpu(hertz: int) -> dict[str, object]:
    folder = f"/sys/class/devfreq/{CORE_DEVICES[0]}"
    steps = range(300_000_000, hertz + 1, 100_000_000)
    return {
        f"{folder}/governor": "performance",
        f"{folder}/cur_freq": hertz,
        f"{folder}/available_frequencies": " ".join(map(str, steps)),
    }


def _rocket(devices: tuple[str, ...]) -> dict[str, object]:
    lines: dict[str, object] = {}
    for device in devices:
        for folder in ("/sys/bus/platform/drivers/rocket", "/sys/devices/platform"):
            lines[f"{folder}/{device}/power/runtime_status"] = "suspended"
            lines[f"{folder}/{device}/power/autosuspend_delay_ms"] = 50
    return lines
