"""The site of a device that the daemon drives."""

import os
from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from pumice.compiler.backend import Backend
from pumice.compiler.pages import Geometry
from pumice.compiler.view import View
from pumice.compiler.weights import Source
from pumice.driver.base import Buffer
from pumice.errors import DeviceError
from pumice.graph.node import Tensor
from pumice.host.types import Array
from pumice.runtime.remote.description import Description
from pumice.runtime.remote.held import RemotePool, RemoteWeight
from pumice.runtime.remote.link import Link, Shared
from pumice.runtime.remote.protocol import Kind
from pumice.runtime.site import Runnable, Site, Stats

_T = TypeVar("_T")


class _Program:
    """It keeps its description, since the daemon drops programs when it needs to."""

    def __init__(self, link: Link, description: Description) -> None:
        self._link, self._description = link, description
        self._handle = link.handle()
        self.resources = description.resources
        self._send()

    def _send(self) -> None:
        description = self._description
        start, size = description.at_build.size, len(description.text)
        mailbox = self._link.mailbox(start + size)
        for place, value in description.constants:
            place.within(mailbox.data)[...] = value
        mailbox.data[start : start + size] = np.frombuffer(description.text, np.uint8)
        where = {"mailbox": mailbox.number, "offset": start, "size": size}
        grown = dict(self._link.request("compile", handle=self._handle.number, **where)["grown"])
        for weight in self.resources:
            if isinstance(weight, RemoteWeight):
                weight.nbytes = grown.get(weight.handle.number, weight.nbytes)

    def run(self, arrays: Sequence[Array]) -> None:
        # It is held throughout, or else it and the program could push each other out for ever.
        mailbox = self._link.mailbox(self._description.at_run.size)
        while not self._try(arrays, mailbox):
            self._send()

    def _try(self, arrays: Sequence[Array], mailbox: Shared) -> bool:
        link, description = self._link, self._description
        for place, position in description.inputs:
            place.within(mailbox.data)[...] = arrays[position]
        words = array("q", (self._handle.number, mailbox.number))
        for pool in description.pools:
            words.append(len(pool.batch))
            for start, rows, pages, *rest in pool.batch:
                words.extend((start, rows, *rest, *pages))
        link.free_dropped()
        if link.connection.exchange(Kind.RUN, words.tobytes())[0] == Kind.GONE:
            return False
        for place, position in description.results:
            arrays[position][...] = place.within(mailbox.data)
        return True

    def explain(self) -> str:
        text = ""
        while True:
            reply = self._link.request("explain", handle=self._handle.number, start=len(text))
            if "text" not in reply:
                self._send()
            elif reply["text"]:
                text += reply["text"]
            else:
                return text


class RemoteSite(Site):
    counts_freely = False
    maps_arrays = True
    scratch_bytes = 0

    def __init__(self) -> None:
        self._link = self.owner = Link()
        greeting = self._link.connection.greeting
        self.name: str = greeting["name"]
        self.strict: bool = greeting["strict"]
        self.memory_limit = greeting["client_memory"]
        self.cores, self.emulated = tuple(greeting["cores"]), greeting["emulated"]
        self._final: Stats | None = None

    @property
    def backend(self) -> Backend:
        raise self._refusal("this")

    def _refusal(self, what: str) -> DeviceError:
        return DeviceError(
            f"{what} needs the device in its own process, not through the daemon: "
            f"use the device {self.name!r}"
        )

    @property
    def stats(self) -> Stats:
        if self._final:
            return self._final
        stats = Stats(**self._link.request("stats"))
        return replace(stats, bytes_allocated=stats.bytes_allocated - self._link.mailbox_bytes)

    def describe(self) -> str:
        connection = self._link.connection
        return f"{connection.greeting['description']}, through the daemon at {connection.path}"

    def settle(self) -> None:
        self._link.connection.settle()

    def with_room(self, attempt: Callable[[], _T]) -> _T:
        return attempt()

    def on_move(self, forget: Callable[[object], None]) -> None:
        """The daemon drops such programs itself, and says so when one is next run."""

    def allocate(self, size: int) -> Buffer:
        return self._link.allocate(size)

    def weight(
        self, source: Source, dtype: np.dtype[Any], quant: str | None, spread: bool
    ) -> RemoteWeight:
        return RemoteWeight(self._link, source, dtype, quant, spread)

    def pool(self, geometry: Geometry) -> RemotePool:
        return RemotePool(self._link, geometry)

    def compile(
        self, outputs: Sequence[Tensor], destinations: Sequence[View], policy: str
    ) -> Runnable:
        return _Program(self._link, Description(outputs, destinations, policy, self.owner))

    def record(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        raise self._refusal("a recording, which would hold other clients' jobs,")

    def unshare(self) -> None:
        self._link.unshare()

    def close(self) -> None:
        self._final = Stats(0, 0, 0, 0, 0, 0)
        try:
            if not self._link.connection.unanswered:  # or else hanging up ends that call sooner
                with suppress(DeviceError):
                    self._final = Stats(**self._link.connection.request("close"))
        finally:
            self._link.close()
