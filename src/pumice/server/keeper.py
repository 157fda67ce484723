"""Keeps the model loaded, and finds out whether it can answer. Only the worker uses its engine."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

import numpy as np

from pumice.errors import DeviceError
from pumice.llm.model import engine_of
from pumice.server.engine import Engine


class Facts(NamedTuple):
    """Of the model that was last loaded."""

    context_length: int
    device: str
    emulated: bool


class Keeper:
    """Inside its block it holds an engine. `load` opens the device and puts the model on it."""

    def __init__(self, load: Callable[[], AbstractContextManager[Engine]]) -> None:
        self.loads = 0
        self._load = load
        self._held = ExitStack()
        self._engine: Engine | None = None

    def __enter__(self) -> "Keeper":
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    @property
    def engine(self) -> Engine:
        assert self._engine is not None, "Only a failed examination leaves no engine."
        return self._engine

    def examine(self, thorough: bool) -> str | None:
        """Says why no request can succeed, if none can. If the daemon is new, it loads again.

        It tries a small product on the device. `thorough` also runs the model.
        """
        try:
            if self._engine is not None and self._has_lost_daemon():
                self._close()
                gc.collect()  # a board may have no room for the old model beside the new one
            if self._engine is None:
                self._open()
            ones = np.ones((32, 32), np.int8)
            self.engine.model.device.matmul(ones, ones)
            if thorough:
                engine_of(self.engine.model).check()
        except Exception as error:
            return str(error) or type(error).__name__
        return None

    def _has_lost_daemon(self) -> bool:
        """To read a device's counts takes no NPU, but it does take the daemon, if there is one."""
        try:
            self.engine.model.device.stats  # noqa: B018
        except DeviceError:
            return True
        return False

    def _open(self) -> None:
        self._engine = self._held.enter_context(self._load())
        model = self._engine.model
        self.facts = Facts(model.context_length, model.device.name, model.device.emulated)
        self.loads += 1

    def _close(self) -> None:
        self._engine = None
        self._held.close()
