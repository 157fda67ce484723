"""Ctrl-C for a command that outlives it. People press it several times, or hold it down."""

import math
import signal
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# Python drops an interrupt that lands in a finalizer, so a later one must count again.
_QUIET_SECONDS = 1.0


class Interrupts:
    """Inside the block, Ctrl-C raises only within `allowing`, and spares the cleanup it starts."""

    def __init__(self) -> None:
        self._quiet_until = math.inf
        self._installs = signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def __enter__(self) -> "Interrupts":
        if self._installs:
            signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._installs:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def allowing(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            self._quiet_until = 0.0
            return function(*arguments)
        finally:
            self._quiet_until = math.inf

    def _handle(self, *_: object) -> None:
        now = time.monotonic()
        if now >= self._quiet_until:
            self._quiet_until = now + _QUIET_SECONDS
            raise KeyboardInterrupt
