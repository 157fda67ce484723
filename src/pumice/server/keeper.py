"""Keeps the model loaded, and finds out whether it can answer. Only the worker uses the model."""

import gc
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple, Protocol

import numpy as np

from pumice.errors import DeviceError
from pumice.llm.model import Model
from pumice.server.request import Finish, Piece, Request

# None says that the next event needs a `step`.
Events = Generator[Piece | Finish | None, None, None]


class Answerer(Protocol):
    """A loaded model of any kind."""

    model: Model

    @property
    def cache_bytes(self) -> tuple[int, int]:
        """What its cache takes, and what that may grow to."""

    def answer(self, request: Request, owner: bytes) -> Events: ...

    def step(self) -> None:
        """Does a little of the work that all of its answers wait for."""

    def check(self) -> None:
        """Raises if even the smallest request would fail."""

    def read_ahead(
        self, request: Request, finish: Finish, owner: bytes, check: Callable[[], None]
    ) -> None:
        """Prepares for what may follow an answer. `check` raises if that must give way."""


class Place(NamedTuple):
    device: str
    emulated: bool


class Keeper:
    """Inside its block it holds a model. `load` opens the device and puts the model on it."""

    def __init__(self, load: Callable[[], AbstractContextManager[Answerer]]) -> None:
        self.loads = 0
        self._load = load
        self._held = ExitStack()
        self._answerer: Answerer | None = None

    def __enter__(self) -> "Keeper":
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    @property
    def answerer(self) -> Answerer:
        assert self._answerer is not None, "Only a failed examination leaves no model."
        return self._answerer

    @property
    def cache_bytes(self) -> tuple[int, int]:
        """Any thread may ask."""
        held = self._answerer
        return held.cache_bytes if held else (0, 0)

    def examine(self, thorough: bool) -> str | None:
        """Says why no request can succeed, if none can. If the daemon is new, it loads again.

        It tries a small product on the device. `thorough` also runs the model.
        """
        try:
            if self._answerer is not None and self._has_lost_daemon():
                self._close()
                gc.collect()  # a board may have no room for the old model beside the new one
            if self._answerer is None:
                self._open()
            ones = np.ones((32, 32), np.int8)
            self.answerer.model.device.matmul(ones, ones)
            if thorough:
                self.answerer.check()
        except Exception as error:
            return str(error) or type(error).__name__
        return None

    def _has_lost_daemon(self) -> bool:
        """To read a device's counts takes no NPU, but it does take the daemon, if there is one."""
        try:
            self.answerer.model.device.stats  # noqa: B018
        except DeviceError:
            return True
        return False

    def _open(self) -> None:
        self._answerer = self._held.enter_context(self._load())
        device = self._answerer.model.device
        self.place = Place(device.name, device.emulated)
        self.loads += 1

    def _close(self) -> None:
        self._answerer = None
        self._held.close()
