"""The advisory lock through which processes share the NPU.

It lies on the device node, which everyone who may use the NPU can open. Both kernels queue the jobs
of several processes, so ordinary runs share it, and what would disturb them owns it. Whoever has to
wait becomes next, and all others then wait too, so nobody starves.
"""

import time
from collections.abc import Callable
from typing import TypeVar

from pumice.driver import ork_lock
from pumice.driver.port import LockStep, Port
from pumice.errors import BusyError
from pumice.host.library import quick_library

T = TypeVar("T")

PATIENCE_SECONDS = 60.0
"""Longer than a job that hangs keeps the lock."""

_FIRST_PAUSE, _LONGEST_PAUSE = 1e-4, 2e-3
_TURN_PAUSE = 0.05  # a turn of ork-driver's lasts for a whole program
_SHARE, _OWN, _RELEASE = LockStep.SHARE, LockStep.OWN, LockStep.RELEASE


def run_locked(port: Port, action: Callable[[], T], alone: bool) -> T:
    """Calls `action` with the lock, and with SIGTERM waiting for its jobs. It doesn't nest."""
    step = _OWN if alone else _SHARE
    wait_for_turn(port)
    quick_library.pm_defer_signals()
    # Ctrl-C can land at the start of a `finally`, so each way out has a release of its own.
    try:
        if not port.lock(step):
            _wait(port, step)
        result = action()
        port.lock(_RELEASE)
    except BaseException:
        port.lock(_RELEASE)
        port.lock(LockStep.STAND_BACK)
        raise
    return result


def wait_for_turn(port: Port) -> None:
    """Waits while a program of ork-driver's has the NPU."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not port.take_turn():
        if time.monotonic() > deadline:
            raise BusyError(
                f"a program under ork-driver's npu_guard.sh has kept {ork_lock.PATH} for "
                f"{PATIENCE_SECONDS:g} s. Try again when it has ended: `sudo fuser -v "
                f"{ork_lock.PATH}` names it"
            )
        time.sleep(_TURN_PAUSE)


def _wait(port: Port, step: LockStep) -> None:
    """It polls, since a blocking flock has no deadline."""
    deadline, pause = time.monotonic() + PATIENCE_SECONDS, _FIRST_PAUSE
    while not (port.lock(LockStep.BE_NEXT) and port.lock(step)):
        if time.monotonic() > deadline:
            raise BusyError(
                f"another program has kept the NPU's lock for {PATIENCE_SECONDS:g} s. If it is "
                "suspended, resume or end it: `lslocks` names it"
            )
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    port.lock(LockStep.STAND_BACK)
