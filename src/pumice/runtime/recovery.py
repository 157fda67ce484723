"""What a device does about a fault: it tries the program once more, or stops for good.

A program can always run again from its start. It reads its operands, the cache's position and a
recurrent layer's old state without changing them, and writes whatever it later adds to. The NPU is
never reset, which would fail the jobs of every other process.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from pumice.compiler.backend import Backend
from pumice.driver.kernel import Driver
from pumice.errors import DeviceError, FaultError
from pumice.runtime.canary import Canary

_log = logging.getLogger("pumice")

# Another program's reset takes 105 ms, and strands a job that is submitted meanwhile.
_RESET_SECONDS = 0.25


def install_recovery(backend: Backend, driver: Driver, emulated: bool) -> None:
    """Guards a new backend's programs. If there is no memory for that, it closes the driver."""
    try:
        canary = Canary(driver, backend.target, backend.executor)
    except BaseException:
        driver.close()
        raise
    driver.discount_memory()
    backend.guard = _Recovery(driver, canary, 0 if emulated else _RESET_SECONDS)


@dataclass(frozen=True)
class _Recovery:
    """Errors other than `FaultError` pass through it."""

    driver: Driver
    canary: Canary
    pause: float

    def __call__(self, attempt: Callable[[], None]) -> None:
        driver = self.driver
        if driver.suspect:  # the call that met the fault was cut short
            driver.run(lambda: self._examine("an earlier job failed"), alone=True)
        try:
            return driver.run(attempt)
        except FaultError as fault:
            cause = fault.cause
        # Alone, so that a neighbour whose program hangs can't take the second try down too.
        driver.run(lambda: self._retry(attempt, cause), alone=True)

    def _retry(self, attempt: Callable[[], None], cause: str) -> None:
        self._examine(cause)
        self.driver.retries += 1
        _log.warning("pumice: %s. Trying once more", cause)
        try:
            return attempt()
        except FaultError as fault:
            cause = fault.cause
        self._examine(cause)
        raise DeviceError(
            f"a call failed twice, and its results are lost: {cause}. The device stays open. "
            "Stop other NPU programs, and run `pumice doctor` and `pumice selftest`"
        )

    def _examine(self, cause: str) -> None:
        """After a failed job, stops the device unless every core passes a known one."""
        driver = self.driver
        if not driver.suspect:  # only a sync has failed
            return
        try:
            driver.drain()
            time.sleep(self.pause)
            self.canary.check()
        except FaultError as fault:
            reason = (
                f"the NPU has stopped answering: {cause}, and then it failed a small known job "
                f"({fault.cause}). Stop other NPU programs and open the device again. If that "
                "fails too, power the board off and on"
            )
            driver.stop(reason)
            raise DeviceError(reason) from None
        driver.acquit()
