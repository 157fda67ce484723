"""Chooses and opens a device by name."""

import operator
import os
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pumice.compiler import timing
from pumice.compiler.backend import Backend
from pumice.compiler.target import CPU, Target
from pumice.driver.base import Driver
from pumice.driver.discovery import is_rockchip, open_driver
from pumice.driver.linux import LinuxSystem
from pumice.errors import DeviceError
from pumice.isa.geometry import workload
from pumice.runtime.device import Device

if TYPE_CHECKING:
    from pumice.emulator.machine import Machine

_EMULATORS = {"emulator": "rknpu", "emulator:rknpu": "rknpu", "emulator:rocket": "rocket"}
_NAMES = ("auto", "rknpu", "rocket", "emulator", "emulator:rocket", "cpu")


def _core_numbers(cores: int | Iterable[int] | None) -> tuple[int, ...] | None:
    if cores is None:
        return None
    if isinstance(cores, Iterable):
        numbers = tuple(sorted(map(operator.index, cores)))
    else:
        numbers = tuple(range(min(operator.index(cores), 4)))
    if not numbers or len(set(numbers)) < len(numbers) or not set(numbers) <= {0, 1, 2}:
        raise ValueError(f"cores is a count from 1 to 3, or some of 0, 1 and 2, not {cores!r}")
    return numbers


def emulated_machine(driver: str, *, strict: bool = False) -> "Machine":
    """An emulated board whose clock is the timing model."""
    from pumice.emulator.machine import Machine  # a board never needs it

    profile = timing.profile(driver)
    return Machine(
        driver,
        strict=strict,
        clock=lambda task, cores: profile.task(workload(task), cores) / 1e6,
    )


def device_on(driver: Driver, machine: "Machine | None" = None) -> Device:
    """The device for an open driver."""
    target = Target(driver.name, driver.cores, driver.mhz)
    emulated = "emulator" if driver.name == "rknpu" else "emulator:rocket"
    return Device(emulated if machine else driver.name, Backend(target, driver), machine)


def open_device(
    device: str | None = None, cores: int | Iterable[int] | None = None, strict: bool = False
) -> Device:
    """Opens a device. Use it as a context manager, or close it.

    `device` is auto, rknpu, rocket, emulator, emulator:rocket or cpu; the default is
    $PUMICE_DEVICE, or else auto. auto is the NPU on a Rockchip board, where it raises rather than
    fall back, and the emulator elsewhere. `cores` is a count or some core numbers. `strict` makes
    the emulator model the CPU's caches and poison what a board would leave undefined.
    """
    name = device or os.environ.get("PUMICE_DEVICE") or "auto"
    if name not in (*_NAMES, *_EMULATORS):
        source = "" if device else " (from $PUMICE_DEVICE)"
        raise DeviceError(f"no device is called {name!r}{source}: choose from {', '.join(_NAMES)}")
    numbers = _core_numbers(cores)
    if name == "cpu":
        return Device(name, Backend(CPU, None))
    if name == "auto" and not is_rockchip(LinuxSystem()):
        name = "emulator"
    if name in _EMULATORS:
        machine = emulated_machine(_EMULATORS[name], strict=strict)
        return device_on(open_driver(machine, _EMULATORS[name], numbers), machine)
    return device_on(open_driver(LinuxSystem(), None if name == "auto" else name, numbers))


_default: dict[int, Device] = {}
_default_lock = threading.Lock()


def default_device() -> Device:
    """The device of `pumice.matmul` and of ops on plain arrays. Each process opens its own."""
    with _default_lock:
        device = _default.get(os.getpid())
        if device is None or device._context.closed:
            device = _default[os.getpid()] = open_device()
        return device


def matmul(a: Any, b: Any, *, out: Any = None) -> Any:
    """`Device.matmul` on the default device."""
    return default_device().matmul(a, b, out=out)
