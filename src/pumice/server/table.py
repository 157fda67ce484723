"""The served models. Each loads when it is asked for, and the least recently used makes room.

A request's name only ever picks a row of this table: it is never taken for a path or a download.
All of this runs on the event loop, except for loading and unloading themselves.
"""

import asyncio
import gc
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from typing import Any, NamedTuple

from pumice.driver.linux import LinuxSystem
from pumice.errors import OutOfMemoryError, PumiceError
from pumice.host import heap
from pumice.runtime.memory import available_memory
from pumice.server.cards import Card
from pumice.server.errors import ApiError, queue_full, shutting_down
from pumice.server.keeper import Answerer, Keeper
from pumice.server.request import Request
from pumice.server.worker import Job, Worker

_log = logging.getLogger("pumice.serve")

_POLL_SECONDS = 0.02
_ROUTES = {
    "generate": "generates text. Use /v1/chat/completions or /api/chat",
    "embed": "makes embeddings. Use /v1/embeddings or /api/embed",
    "rerank": "ranks documents. Use /v1/rerank",
}


class Limits(NamedTuple):
    parallel: int = 16
    queue: int = 32
    loaded: int | None = None


class _Stay:
    """A model's time in memory, from the request that asks for it until it leaves."""

    def __init__(self) -> None:
        self.worker: Worker | None = None
        self.held = ExitStack()
        self.arrival: asyncio.Future[ApiError | None] | None = None
        self.waiting = 0
        """The requests that wait for it to load."""
        self.users = 0
        self.keep_seconds = math.inf
        self.timer: asyncio.TimerHandle | None = None


class Served:
    """A row of the table. `open` puts the model on a device of its own."""

    def __init__(self, card: Card, open: Callable[[], AbstractContextManager[Answerer]]) -> None:
        self.card, self.open = card, open
        self.stay: _Stay | None = None
        self.used = time.monotonic()

    @property
    def worker(self) -> Worker | None:
        return self.stay.worker if self.stay else None

    @property
    def load(self) -> tuple[int, int]:
        """The requests that run, and those that wait."""
        jobs, room = (self.worker.load, self.worker.parallel) if self.worker else (0, 0)
        return min(jobs, room), max(jobs - room, 0) + (self.stay.waiting if self.stay else 0)

    @property
    def seconds_left(self) -> float:
        """Until it is unloaded, if nobody asks."""
        if self.stay and self.stay.timer:
            return self.stay.timer.when() - asyncio.get_running_loop().time()
        return self.stay.keep_seconds if self.stay else 0


class Table:
    """Its block ends only when every device is idle and closed."""

    def __init__(self, rows: list[Served], limits: Limits) -> None:
        self.rows, self.limits = rows, limits
        self._stays: set[_Stay] = set()  # with those that are leaving
        self._turn = asyncio.Lock()  # one model loads or leaves at a time
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_stopping = False

    def __enter__(self) -> "Table":
        return self

    def __exit__(self, *exception: object) -> None:
        for stay in list(self._stays):
            self._close(stay)

    def preload(self, served: Served) -> None:
        """Before the event loop runs, where an error or Ctrl-C ends the command."""
        served.stay = _Stay()
        served.stay.worker = self._open(served, served.stay)

    def named(self, name: Any) -> Served | None:
        """Ollama's clients add a tag, and people leave out a model's owner or folder."""
        if not isinstance(name, str):
            return None
        wanted = name.lower().removesuffix(":latest")
        exact = [row for row in self.rows if row.card.name == name]
        found = exact or [row for row in self.rows if wanted in row.card.aliases]
        return found[0] if len(found) == 1 else None

    def find(self, name: Any, task: str | None) -> Served:
        """If only one model has that task, any name reaches it that is no other model's."""
        able = [row for row in self.rows if task in (None, row.card.task)]
        alone = able if len(able) == 1 else self.rows
        served = self.named(name) or (alone[0] if len(alone) == 1 else None)
        if served is None:
            raise self.unknown(name)
        if served not in able:
            message = f"{served.card.name} {_ROUTES[served.card.task]}. For this route, "
            names = " or ".join(row.card.name for row in able)
            message += f"name {names}." if able else f"give `pumice serve` a model that can {task}."
            raise ApiError(400, message, param="model", code="wrong_model")
        return served

    def unknown(self, name: Any) -> ApiError:
        asked = f"There is no model {name!r:.200} here." if name else "The request names no model."
        message = f"{asked} This server has {', '.join(row.card.name for row in self.rows)}."
        return ApiError(404, message, param="model", code="model_not_found")

    @asynccontextmanager
    async def job(
        self, served: Served, request: Request, owner: bytes, keep_seconds: float | None
    ) -> AsyncIterator[Job]:
        """Loads the model if need be, and queues the request. Leaving the block cancels it."""
        async with self._using(served, keep_seconds) as worker:
            job = worker.submit(request, owner)
            try:
                yield job
            finally:
                worker.cancel(job)

    async def keep(self, served: Served, seconds: float | None) -> None:
        """Loads a model for so long, or with 0 unloads it once its requests have ended."""
        if seconds != 0:
            async with self._using(served, seconds):
                pass
        elif served.stay:
            await asyncio.shield(self._spawn(self._expire(served, served.stay)))

    def stop(self) -> None:
        """Ends every request with an error, and takes no more."""
        self._is_stopping = True
        for stay in (*self._stays, *(row.stay for row in self.rows if row.stay)):
            _announce(stay, shutting_down())
            if stay.worker:
                stay.worker.stop()

    async def close(self) -> None:
        self.stop()
        await asyncio.gather(*self._tasks)
        self.__exit__()

    @asynccontextmanager
    async def _using(self, served: Served, keep_seconds: float | None) -> AsyncIterator[Worker]:
        if self._is_stopping:
            raise shutting_down()
        if not (stay := served.stay):
            stay = served.stay = _Stay()
            stay.arrival = asyncio.get_running_loop().create_future()
            self._spawn(self._load(served, stay))
        if stay.waiting >= self.limits.parallel + self.limits.queue:
            raise queue_full(self.limits.queue)
        if stay.timer:
            stay.timer.cancel()
        if keep_seconds is not None:
            stay.keep_seconds = keep_seconds
        stay.users, stay.timer, served.used = stay.users + 1, None, time.monotonic()
        try:
            if stay.arrival and not stay.worker:
                stay.waiting += 1
                try:
                    if error := await asyncio.shield(stay.arrival):
                        raise error
                finally:
                    stay.waiting -= 1
            assert stay.worker
            yield stay.worker
        finally:
            stay.users, served.used = stay.users - 1, time.monotonic()
            if not stay.users and stay.keep_seconds < math.inf:
                stay.timer = asyncio.get_running_loop().call_later(
                    stay.keep_seconds, lambda: self._spawn(self._expire(served, stay, if_idle=True))
                )

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _load(self, served: Served, stay: _Stay) -> None:
        async with self._turn:
            try:
                if stay.waiting and not self._is_stopping:
                    await self._make_room(served)
                if stay.waiting and not self._is_stopping:
                    stay.worker = await self._fitted(served, stay)
                    return _announce(stay, None)
                reason = "Nobody waits for it."
            except (PumiceError, ValueError, OSError, MemoryError) as error:
                reason = str(error) or "Out of memory."
                _log.info("Can't load %s: %s", served.card.name, reason)
            except Exception as error:
                reason = f"pumice failed with {type(error).__name__}. See its log."
                _log.exception("Loading met a bug in pumice")
            served.stay = None
            message = f"{served.card.name} can't be loaded. {reason}"
            _announce(stay, ApiError(503, message, code="model_not_loaded"))

    async def _fitted(self, served: Served, stay: _Stay) -> Worker:
        """The NPU's addresses or a daemon's allowance may run out while there is memory left."""
        while True:
            try:
                return await asyncio.to_thread(self._open, served, stay)
            except OutOfMemoryError:
                if not self._loaded() or self._room(if_alone=True) < served.card.memory:
                    raise
            await self._evict()

    async def _make_room(self, served: Served) -> None:
        """No model leaves for want of memory if the new one wouldn't fit even alone."""
        while self._loaded():
            is_full = len(self._loaded()) >= (self.limits.loaded or math.inf)
            if not is_full and not self._room() < served.card.memory <= self._room(if_alone=True):
                return
            await self._evict()

    def _room(self, if_alone: bool = False) -> float:
        """The caches of loaded models may still grow to their budgets."""
        if not (found := available_memory(LinuxSystem())):
            return math.inf
        caches = [row.worker.keeper.cache_bytes for row in self.rows if row.worker]
        if if_alone:
            weights = sum(row.card.memory for row in self._loaded())
            return found[0] + weights + sum(used for used, _ in caches)
        return found[0] - sum(budget - used for used, budget in caches)

    def _loaded(self) -> list[Served]:
        return [row for row in self.rows if row.worker]

    async def _evict(self) -> None:
        await self._unload(min(self._loaded(), key=lambda row: (any(row.load), row.used)))

    async def _expire(self, served: Served, stay: _Stay, if_idle: bool = False) -> None:
        async with self._turn:
            is_wanted_again = if_idle and not stay.timer
            if served.stay is stay and stay.worker and not is_wanted_again:
                await self._unload(served)

    async def _unload(self, served: Served) -> None:
        """Its present requests are answered. Later ones wait for it to load again."""
        stay, served.stay = served.stay, None
        assert stay and stay.worker
        while stay.waiting or stay.worker.load:
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.to_thread(self._close, stay)
        _log.info("Unloaded %s", served.card.name)

    def _open(self, served: Served, stay: _Stay) -> Worker:
        keeper = stay.held.enter_context(Keeper(served.open))
        self._stays.add(stay)
        worker = Worker(served.card.name, keeper, self.limits.parallel, self.limits.queue)
        return stay.held.enter_context(worker)

    def _close(self, stay: _Stay) -> None:
        stay.held.close()
        self._stays.discard(stay)
        gc.collect()  # the next model may have no room beside this one
        heap.trim()


def _announce(stay: _Stay, error: ApiError | None) -> None:
    if stay.arrival and not stay.arrival.done():
        stay.arrival.set_result(error)
