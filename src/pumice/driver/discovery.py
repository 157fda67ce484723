"""Finds the NPU among a machine's device nodes, by the name of its driver.

Node numbers follow probe order, and every DRM driver numbers its own ioctls alike, so on the wrong
node a request would run something else. A node is therefore asked for nothing but its version.
"""

import ctypes
import errno
from collections.abc import Container
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

from pumice.driver import abi, board, permissions
from pumice.driver.kernel import Driver
from pumice.driver.lock import wait_for_turn
from pumice.driver.port import Port, System
from pumice.driver.rknpu import Rknpu, query
from pumice.driver.rocket import Rocket
from pumice.errors import DeviceError, NoDeviceError

DRIVERS = ("rknpu", "rocket")

_DMA_HEAP_NODE = "/dev/rknpu"
_FAMILIES = {"/dev/accel/accel": 0, "/dev/dri/renderD": 128, "/dev/dri/card": 0}
_OTHER_NPUS = {abi.RK3576_HW_VERSION: "RK3576", abi.RK356X_HW_VERSION: "RK3566 or RK3568"}


class Node(NamedTuple):
    """A device node of the NPU."""

    path: str
    driver: str
    version: tuple[int, int, int]

    def __str__(self) -> str:
        # Stock rocket has no version of its own.
        version = " " + ".".join(map(str, self.version)) if any(self.version) else ""
        return f"{self.driver}{version} at {self.path}"


class Survey(NamedTuple):
    """The first node that is the NPU, and before it those that may be but can't be opened."""

    node: Node | None
    barred: list[tuple[str, OSError]]


def survey(system: System, known: Container[str] = ()) -> Survey:
    """Passes over the `known` paths, so that it finds a further node."""
    barred = []
    for path in (path for path in _candidates(system) if path not in known):
        try:
            port = system.open(path)
        except OSError as error:
            if error.errno != errno.ENOENT and _may_be_npu(system, path):
                barred.append((path, error))
            continue
        with closing(port):
            node = _identify(port, path)
        if node:
            return Survey(node, barred)
    return Survey(None, barred)


def is_rockchip(system: System) -> bool:
    """Whether this is a Rockchip board, or a container with the node of one, usable or not."""
    return bool(board.soc(system) or system.glob(_DMA_HEAP_NODE) or any(survey(system)))


def find_node(system: System, name: str | None = None) -> Node:
    """The NPU's node. Raises `DeviceError` as "cause: cure", `NoDeviceError` if there is none."""
    soc = board.soc(system)
    if soc and not board.is_supported(soc):
        raise _unsupported(soc)
    node, barred = survey(system)
    if node is None:
        raise _barred(system, *barred[0]) if barred else _absent(system, soc)
    if name not in (None, node.driver):
        raise NoDeviceError(f"the NPU runs under {node}, not {name}: use the device {node.driver}")
    if node.driver == "rknpu" and not soc:
        with closing(_open(system, node.path)) as port:
            hardware = query(port, abi.Action.GET_HW_VERSION)
        if hardware is not None and hardware != abi.RK3588_HW_VERSION:
            raise _unsupported(_OTHER_NPUS.get(hardware, f"NPU of version {hardware:#x}"))
    return node


def open_driver(
    system: System, name: str | None = None, cores: tuple[int, ...] | None = None
) -> Driver:
    """Opens the NPU under the named driver or whichever it has, on the given cores or all."""
    if name not in (None, *DRIVERS):
        raise ValueError(f"no driver is called {name!r}: choose from {', '.join(DRIVERS)}")
    node = find_node(system, name)
    cores = _chosen(cores, board.core_count(system, node.driver))
    with ExitStack() as on_failure:

        def open_file() -> Port:
            return on_failure.enter_context(closing(_open(system, node.path)))

        driver: Driver
        if node.driver == "rknpu":
            port = open_file()
            wait_for_turn(port)  # even a new buffer would switch ork-driver's IOMMU domain away
            driver = Rknpu(port, node.version, cores, str(node))
        else:
            files = {core: open_file() for core in cores}
            driver = Rocket(
                files, partial(_open, system, node.path), board.rocket_mhz(system), str(node)
            )
        on_failure.pop_all()
    return driver


def _candidates(system: System) -> list[str]:
    """The nodes that are listed, and the usual ones, which a preloaded library can't list."""
    paths = []
    for stem, first in _FAMILIES.items():
        paths += system.glob(f"{stem}*")
        paths += [f"{stem}{number}" for number in range(first, first + 3)]
    return list(dict.fromkeys(paths))


def _may_be_npu(system: System, path: str) -> bool:
    driver = board.bound_driver(system, path)
    return driver in DRIVERS if driver else board.may_be_rk3588(system)


def _identify(port: Port, path: str) -> Node | None:
    name = ctypes.create_string_buffer(32)
    version = abi.DrmVersion(name=ctypes.addressof(name), name_len=len(name) - 1)
    try:
        port.ioctl(abi.DRM_VERSION, version)
    except OSError:
        return None
    driver = name.value.decode(errors="replace")
    numbers = (version.version_major, version.version_minor, version.version_patchlevel)
    return Node(path, driver, numbers) if driver in DRIVERS else None


def _open(system: System, path: str) -> Port:
    try:
        return system.open(path)
    except OSError as error:
        raise _barred(system, path, error) from error


def _chosen(cores: tuple[int, ...] | None, count: int) -> tuple[int, ...]:
    if cores is None:
        return tuple(range(count))
    if not cores or len(set(cores)) < len(cores) or not set(cores) <= set(range(count)):
        raise ValueError(f"cores must be distinct numbers from 0 to {count - 1}, not {cores}")
    return tuple(cores)


def _unsupported(soc: str) -> DeviceError:
    return DeviceError(
        f"this board has an {soc}, and pumice drives only the RK3588's NPU: "
        "use the device cpu or emulator"
    )


def _barred(system: System, path: str, error: OSError) -> DeviceError:
    cure = permissions.cure(system, path, error)
    return DeviceError(f"can't open {path} ({error.strerror}): {cure}")


def _absent(system: System, soc: str | None) -> DeviceError:
    if system.glob(_DMA_HEAP_NODE):
        return DeviceError(
            f"{_DMA_HEAP_NODE} is the dma-heap build of rknpu, which pumice doesn't drive: "
            "use a kernel built with CONFIG_ROCKCHIP_RKNPU_DRM_GEM=y, the default"
        )
    if soc is None:
        return NoDeviceError(
            "no RK3588 NPU is here: use the device emulator or cpu, or on a board start the "
            "container with `--device /dev/dri` (rknpu) or `--device /dev/accel` (rocket)"
        )
    return NoDeviceError(
        f"this {soc} shows no NPU node: run `sudo modprobe rknpu` on Rockchip's kernel or "
        "`sudo modprobe rocket` on Linux 6.18 or later, and enable the NPU in the device tree; "
        "start a container with `--device /dev/dri` or `--device /dev/accel`"
    )
