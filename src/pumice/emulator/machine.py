"""An emulated board, as the system calls see it: device nodes, and a few system files."""

import errno
import os
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from pumice.driver import abi
from pumice.driver.port import Ownership, System
from pumice.emulator import sysfs
from pumice.emulator.drm import File, Identity
from pumice.emulator.kernel import Clock, Kernel, Settings
from pumice.emulator.rknpu import Rknpu
from pumice.emulator.rocket import Rocket
from pumice.emulator.scheduler import Scheduler
from pumice.isa.geometry import workload
from pumice.isa.task import Task


class _Build(NamedTuple):
    version: tuple[int, int, int]
    hertz: int


DRIVERS = {
    "rknpu": _Build((0, 9, 8), 1_000_000_000),
    "rocket": _Build((0, 0, 0), 200_000_000),
    "rocket-patched": _Build((1, 1, 0), 600_000_000),
}

_MAC_BITS_PER_CYCLE = 8192  # for each core: 1024 int8 MACs, or 512 of fp16
_VIDEO, _RENDER = Ownership(44, "video", 0o660), Ownership(105, "render", 0o660)


class Counters(NamedTuple):
    """What a machine has really done."""

    submits: int
    tasks: int
    macs: int
    bytes_synced: int
    seconds: tuple[float, ...]
    """Modelled time, for each core."""
    bytes_allocated: int
    bytes_leaked: int
    """In buffers that still had a handle when their file was closed."""
    resets: int
    """Those asked for."""
    domain_switches: int
    python_ioctls: int
    """Those that the C entry did not serve alone."""


def _peak_clock(hertz: int) -> Clock:
    def seconds(task: Task, busy_cores: int) -> float:
        work = workload(task)
        return work.macs * work.precision.bits / _MAC_BITS_PER_CYCLE / hertz

    return seconds


class Machine(System):
    """An RK3588 that runs one of `DRIVERS`.

    `strict` gives the CPU a cache, runs jobs late and interleaves the cores. Its products also
    turn NaN and infinity into finite junk. `foreign` keeps registers and tables across jobs, where
    pumice's own programs find them poisoned. `faithful` answers as a real kernel does, and only
    logs what would otherwise be an error. `warn` hears each line of the log. `clock` defaults to
    the MACs at the peak rate of the driver's clock.
    `version`, `fences` and `core_masks` choose another build of rknpu: the last is one that maps a
    buffer only for the cores in its mask. With `shared`, another process can map the buffers, at
    the cost of descriptors.

    Tests may change `files`, `nodes`, `denied` (paths that give EACCES), `owners` (the group and
    mode of each node) and `faults`.
    """

    def __init__(self, driver: str = "rknpu", **settings: Any) -> None:
        if driver not in DRIVERS:
            raise ValueError(f"no emulated driver is named {driver!r}: use {', '.join(DRIVERS)}")
        build = DRIVERS[driver]
        usual: dict[str, Any] = {"version": build.version, "clock": _peak_clock(build.hertz)}
        self.settings = Settings(driver, build.hertz, **usual | settings)
        window_size, cores = self.settings.window_size, self.settings.cores
        if not 0 < window_size <= abi.WINDOW or window_size % abi.PAGE:
            raise ValueError(f"a window is whole pages, up to 4 GiB, not {window_size} bytes")
        if not 1 <= cores <= len(sysfs.CORE_DEVICES):
            raise ValueError(f"an RK3588 has one to three cores, not {cores}")
        self._kernel = Kernel(self.settings)
        self._scheduler = Scheduler(self._kernel)
        self._driver = (Rknpu if driver == "rknpu" else Rocket)(self._kernel, self._scheduler)
        self.faults = self._kernel.faults
        self.log = self._kernel.log
        self.nodes = sysfs.nodes(driver)
        self.files = sysfs.files(driver, build.hertz, cores)
        self.denied: set[str] = set()
        self.owners = {path: _VIDEO if "/card" in path else _RENDER for path in self.nodes}

    @property
    def npu_node(self) -> str:
        """A path at which the NPU opens."""
        return next(path for path, name in self.nodes.items() if name in DRIVERS)

    @property
    def counters(self) -> Counters:
        counts, table = self._kernel.counts, self._kernel.fast_path.table
        totals: dict[str, Any] = {
            name: counts[name] + getattr(table, name, 0) for name in Counters._fields
        }
        times = zip(self._scheduler.nanoseconds, table.nanoseconds, strict=False)
        totals["seconds"] = tuple(sum(pair) / 1e9 for pair in times)
        return Counters(**totals)

    def place_next(self, iova: int) -> None:
        """Puts the next buffer at `iova`, in the window of whichever file creates it."""
        if not 0 <= iova < abi.WINDOW or iova % abi.PAGE:
            raise ValueError(f"{iova:#x} is not the address of a page below 4 GiB")
        self._kernel.next_iova = iova

    def glob(self, pattern: str) -> list[str]:
        depth = pattern.count("/") + 1
        paths = {"/".join(leaf.split("/")[:depth]) for leaf in (*self.nodes, *self.files)}
        return sorted(path for path in paths if fnmatchcase(path, pattern))

    def read(self, path: str) -> bytes:
        self._check_access(path, path in self.files)
        return self.files[path]

    def open(self, path: str) -> File:
        self._check_access(path, path in self.nodes)
        name = self.nodes[path]
        with self._kernel.lock:
            if name in DRIVERS:
                file = self._driver.open()
            else:
                identity = Identity(name, f"{name} DRM", "0", (1, 0, 0))
                file = File(self._kernel, self._scheduler, identity)
        file.primary = "/card" in path
        return file

    def ownership(self, path: str) -> Ownership:
        if path not in self.owners:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return self.owners[path]

    def _check_access(self, path: str, exists: bool) -> None:
        if not exists or path in self.denied:
            number = errno.EACCES if exists else errno.ENOENT
            raise OSError(number, os.strerror(number), path)
