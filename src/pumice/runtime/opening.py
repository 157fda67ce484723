"""Chooses and opens a device by name."""

import operator
import os
import threading
from collections.abc import Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Any

from pumice.compiler import timing
from pumice.compiler.backend import Backend
from pumice.compiler.target import CPU, Target
from pumice.driver.discovery import is_rockchip, open_driver
from pumice.driver.kernel import Driver
from pumice.driver.linux import LinuxSystem
from pumice.driver.port import System
from pumice.errors import DeviceError
from pumice.isa.geometry import workload
from pumice.opset.attention import CacheLayer
from pumice.runtime.arrays import DeviceArray
from pumice.runtime.context import Context
from pumice.runtime.device import Device
from pumice.runtime.local import LocalSite, backend_for
from pumice.runtime.recovery import install_recovery
from pumice.runtime.selftest.record import load
from pumice.runtime.selftest.run import Session
from pumice.runtime.weight import Weight

if TYPE_CHECKING:
    from pumice.emulator.machine import Machine

_EMULATORS = {"emulator": "rknpu", "emulator:rknpu": "rknpu", "emulator:rocket": "rocket"}
_NAMES = ("auto", "rknpu", "rocket", "emulator", "emulator:rocket", "cpu", "daemon")
_TESTED = "+selftest"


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


def device_on(
    driver: Driver, machine: "Machine | None" = None, target: Target | None = None
) -> Device:
    """The device for an open driver."""
    target = target or Target(driver.name, driver.cores, driver.mhz)
    emulated = "emulator" if driver.name == "rknpu" else "emulator:rocket"
    backend, on_emulator = backend_for(driver, target), machine is not None
    install_recovery(backend, driver, on_emulator)
    return Device(emulated if machine else driver.name, LocalSite(backend, on_emulator), machine)


def chosen_name(device: str | None) -> str:
    """The checked name of a device, which by default $PUMICE_DEVICE gives."""
    if not isinstance(device, str | None):
        raise TypeError(f"a device is named by a string, such as 'auto', not by {device!r}")
    name = device or os.environ.get("PUMICE_DEVICE") or "auto"
    if name not in _NAMES and name.removesuffix(_TESTED) not in _EMULATORS:
        source = "" if device else " (from $PUMICE_DEVICE)"
        raise DeviceError(f"no device is called {name!r}{source}: choose from {', '.join(_NAMES)}")
    return name


def resolve(device: str | None) -> str:
    """As `chosen_name`, but it stays auto only on a Rockchip board."""
    name = chosen_name(device)
    return "emulator" if name == "auto" and not is_rockchip(LinuxSystem()) else name


def emulated_driver(name: str) -> str | None:
    """The kernel driver that a resolved name emulates, if it is an emulator's."""
    return _EMULATORS.get(name.removesuffix(_TESTED))


def session_on(
    system: System, driver: str | None, cores: int | Iterable[int] | None, emulated: bool
) -> Session:
    """Finds a machine's NPU for the self-test, and runs nothing on it."""
    with closing(open_driver(system, driver, _core_numbers(cores))) as opened:
        return Session(system, opened, emulated)


def open_board(system: System, driver: str | None, cores: tuple[int, ...] | None) -> Device:
    """A real NPU, as its stored self-test and a known job find it."""
    session = session_on(system, driver, cores, emulated=False)
    target = session.admit()
    return device_on(open_driver(system, session.driver, cores), None, target)


def _as_tested(machine: "Machine", cores: tuple[int, ...] | None) -> Target:
    """Gives an emulator the faults of its last self-test, and returns that test's verdicts."""
    from pumice.runtime.selftest.sabotage import break_families

    session = session_on(machine, None, cores, emulated=True)
    record = load(session.identity)
    if not record.steps:
        raise DeviceError("this emulator has no stored result: run `pumice selftest` on it first")
    break_families(machine, record.broken)
    return record.target(session.driver, session.cores, session.mhz)


def _through_daemon(cores: tuple[int, ...] | None, strict: bool) -> Device:
    from pumice.runtime.remote.site import RemoteSite

    site = RemoteSite()
    if site.cores and cores not in (None, site.cores):
        objection = f"runs on cores {list(site.cores)}: leave cores out, or start it with --cores"
    elif strict and site.name.startswith("emulator") and not site.strict:
        objection = "has no strict emulator: leave strict out, or start it with --strict"
    else:
        return Device(site.name, site)
    site.close()
    raise DeviceError(f"the daemon {objection}")


def open_device(
    device: str | None = None, cores: int | Iterable[int] | None = None, strict: bool = False
) -> Device:
    """Opens a device. Use it as a context manager, or close it.

    `device` is auto, rknpu, rocket, emulator, emulator:rocket, cpu or daemon; the default is
    $PUMICE_DEVICE, or else auto. auto is the NPU on a Rockchip board, where it raises rather than
    fall back, and the emulator elsewhere. `cores` is a count or some core numbers. `strict` makes
    the emulator model the CPU's caches and poison what a board would leave undefined.

    A board follows the stored result of `pumice selftest`. An emulator follows its own only when
    its name ends in "+selftest".

    daemon is whatever `pumice daemon` drives, at $PUMICE_SOCKET or else its default socket.
    """
    name, numbers = resolve(device), _core_numbers(cores)
    if name == "daemon":
        return _through_daemon(numbers, strict)
    if name == "cpu":
        return Device(name, LocalSite(Backend(CPU, None)))
    if driver := emulated_driver(name):
        machine = emulated_machine(driver, strict=strict)
        target = _as_tested(machine, numbers) if name.endswith(_TESTED) else None
        return device_on(open_driver(machine, driver, numbers), machine, target)
    return open_board(LinuxSystem(), None if name == "auto" else name, numbers)


_default: dict[int, Device] = {}
_default_locks: dict[int, threading.Lock] = {}  # a child may inherit its parent's while it is held


def default_device() -> Device:
    """The device of `pumice.matmul` and of ops on plain arrays. Each process opens its own."""
    with _default_locks.setdefault(os.getpid(), threading.Lock()):
        device = _default.get(os.getpid())
        if device is None or device._context.closed:
            device = _default[os.getpid()] = open_device()
        return device


def context_for(values: Iterable[Any]) -> Context:
    """That of the first value that lies on a device, or else the default device's."""
    for value in values:
        if isinstance(value, Weight):
            return value._context
        if isinstance(value, DeviceArray):
            return value._allocation.context
        if isinstance(value, CacheLayer) and value.context:
            context: Context = value.context
            return context
    return default_device()._context


def matmul(a: Any, b: Any, *, out: Any = None) -> Any:
    """`Device.matmul` on the default device."""
    return default_device().matmul(a, b, out=out)
