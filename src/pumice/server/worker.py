"""The one thread that uses a model, and the bounded queue before it."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from pumice.errors import DeviceError, PumiceError
from pumice.server.errors import ApiError, queue_full, shutting_down
from pumice.server.keeper import Events, Keeper
from pumice.server.request import ChatRequest, Finish, Piece, Request

_log = logging.getLogger("pumice.serve")

# A device that was held up, or a daemon that was stopped, may come back while nobody asks.
_EXAMINE_SECONDS = 5.0
# How long /health waits for a fresh look at the device, before it goes by the last one.
_CHECK_UP_SECONDS = 1.0
# A program that asks something else at once must not find the model reading ahead.
_QUIET_SECONDS = 0.25
_CHATS_READ_AHEAD = 4


class _Cancelled(Exception):
    """Reading ahead gives way to a request."""


class Job:
    """A request, and the events of its answer on their way to the event loop."""

    def __init__(self, request: Request, owner: bytes) -> None:
        self.request = request
        self.owner = owner
        self.cancelled = False
        self.has_begun = False
        """Whether the client may have seen a part of the answer."""
        self.started: float | None = None
        """When its turn came."""
        self.source: Events | None = None
        self.load = 0
        """Which of the keeper's loads `source` comes from."""
        self._loop = asyncio.get_running_loop()
        self._events = asyncio.Queue[Piece | Finish | ApiError]()

    async def next(self) -> Piece | Finish | ApiError:
        """A `Finish` or an error is the last."""
        return await self._events.get()

    def put(self, event: Piece | Finish | ApiError) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)


class Worker:
    """Inside its block it answers `parallel` jobs at once, while `bound` more may wait in order."""

    def __init__(self, name: str, keeper: Keeper, parallel: int, bound: int) -> None:
        self.name, self.keeper = name, keeper
        self.parallel, self.bound = parallel, bound
        self.failure: str | None = None
        """Why no request can succeed, if none can."""
        self._checked_up = asyncio.Event()
        self._report_check_up: Callable[[], object] | None = None  # set while one is wanted
        self._jobs: deque[Job] = deque()  # the first ones are being answered
        self._answered: deque[tuple[Job, Finish]] = deque(maxlen=_CHATS_READ_AHEAD)
        self._changed = threading.Condition()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="pumice-serve")

    def __enter__(self) -> "Worker":
        self._examine(thorough=True)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self._thread.join()

    @property
    def load(self) -> int:
        """The jobs that run or wait."""
        return len(self._jobs)

    def submit(self, request: Request, owner: bytes) -> Job:
        with self._changed:
            if self._stopping:
                raise shutting_down()
            if len(self._jobs) >= self.parallel + self.bound:
                raise queue_full(self.bound)
            self._jobs.append(job := Job(request, owner))
            self._changed.notify()
        return job

    def cancel(self, job: Job) -> None:
        """A waiting job gives up its place at once, and a running one stops at its next step."""
        with self._changed:
            job.cancelled = True
            if job in self._jobs and job.started is None:
                self._jobs.remove(job)

    async def check_up(self) -> None:
        """Brings `failure` up to date. While there are jobs, they show whether the model works."""
        with self._changed:
            if self._is_wanted():
                return
            if self._report_check_up is None:
                self._checked_up = asyncio.Event()
                tell = asyncio.get_running_loop().call_soon_threadsafe
                self._report_check_up = partial(tell, self._checked_up.set)
                self._changed.notify()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._checked_up.wait(), _CHECK_UP_SECONDS)

    def stop(self) -> None:
        """Ends every job with an error, and takes no more."""
        with self._changed:
            self._stopping = True
            for job in list(self._jobs):
                job.put(shutting_down())
                self.cancel(job)
            self._changed.notify()

    def _run(self) -> None:
        while self._jobs or not self._stopping:
            with self._changed:
                patience = None if self.failure is None else _EXAMINE_SECONDS
                self._changed.wait_for(lambda: self._is_wanted() or self._report_check_up, patience)
            if (self.failure is not None or self._report_check_up) and not self._stopping:
                self._examine(thorough=self.failure is not None)
            with self._changed:
                report, self._report_check_up = self._report_check_up, None
            if report:
                report()
            while self._round():
                pass
            if self._answered and self._is_quiet():
                while self._answered and not self._is_wanted() and not self.failure:
                    self._read_ahead(*self._answered.pop())

    def _examine(self, thorough: bool) -> None:
        before, self.failure = self.failure, self.keeper.examine(thorough)
        if self.failure != before:
            _log.info("%s", f"Can't answer: {self.failure}" if self.failure else "Answering again")

    def _round(self) -> bool:
        """Passes on what each running job has, and steps the model. Says if any still runs."""
        with self._changed:
            running = list(self._jobs)[: self.parallel]
            for job in running:
                job.started = job.started or time.monotonic()
        failed: dict[Job, ApiError] = {}
        for job in running:
            last = None if job.cancelled else self._pass_on(job)
            if isinstance(last, ApiError) and last.status == 500:
                failed[job] = last
            elif last or job.cancelled:
                self._end(job, last)
        if failed:
            self._recover(failed)
        if not any(job.source for job in running):
            return False
        if not failed:
            self.keeper.answerer.step()
        return True

    def _recover(self, failed: dict[Job, ApiError]) -> None:
        """After a failure, finds out whether the next request would fail too."""
        self._examine(thorough=True)
        for job, error in failed.items():
            if self.failure is not None:
                self._end(job, ApiError(503, str(error), code="device_error"))
            elif job.load < self.keeper.loads and not job.has_begun:
                job.source = None  # the daemon was restarted, which is no reason to fail this one
            else:
                self._end(job, error)

    def _end(self, job: Job, last: Finish | ApiError | None) -> None:
        if job.source:
            job.source.close()
        job.source = None
        seconds = time.monotonic() - (job.started or 0)
        _log.info("%s (%s, %.1f s)", _outcome(last, job.request), self.name, seconds)
        # A client that asks again as soon as it has its answer must find its place free.
        with self._changed:
            self._jobs.remove(job)
            if last is not None:
                job.put(last)
        if isinstance(last, Finish) and isinstance(job.request, ChatRequest):
            self._answered.append((job, last))

    def _is_quiet(self) -> bool:
        with self._changed:
            return not self.failure and not self._changed.wait_for(self._is_wanted, _QUIET_SECONDS)

    def _read_ahead(self, job: Job, finish: Finish) -> None:
        """Uses the time in which a person reads the answer, and gives way to any request."""

        def check() -> None:
            if self._is_wanted():
                raise _Cancelled

        try:
            self.keeper.answerer.read_ahead(job.request, finish, job.owner, check)
            return
        except _Cancelled:
            return
        except (PumiceError, MemoryError) as error:
            _log.info("Failed to read ahead: %s", error)
        except Exception:
            _log.exception("Reading ahead met a bug in pumice")
        self._examine(thorough=True)

    def _is_wanted(self) -> bool:
        return bool(self._jobs) or self._stopping

    def _pass_on(self, job: Job) -> Finish | ApiError | None:
        """Passes on the events that are ready. It returns the last one, if that is among them."""
        try:
            if self.failure is not None:
                return ApiError(503, self.failure, code="device_error")
            if job.source is None:
                job.load = self.keeper.loads
                job.source = self.keeper.answerer.answer(job.request, job.owner)
            elif job.load < self.keeper.loads:
                raise DeviceError("The daemon was restarted in the middle of this answer.")
            while isinstance(event := next(job.source), Piece):
                job.has_begun = True
                job.put(event)
            return event
        except ApiError as error:
            return error.with_traceback(None)
        except DeviceError as error:
            return ApiError(500, str(error), code="device_error")
        except (PumiceError, MemoryError) as error:
            return ApiError(500, str(error) or "Out of memory.")
        except Exception as error:
            _log.exception("A request met a bug in pumice")
            return ApiError(500, f"pumice failed with {type(error).__name__}. See its log.")


def _outcome(last: Finish | ApiError | None, request: Request) -> str:
    """A refusal's message may quote the request, which stays out of the log."""
    if last is None:
        return "Cancelled"
    if isinstance(last, ApiError):
        return f"Refused for its {last.param}" if last.status < 500 else f"Failed: {last}"
    if request.task != "generate":
        return f"Read {last.prompt_tokens} tokens"
    prompt = f"{last.prompt_tokens} of prompt, {last.cached_tokens} of them cached"
    return f"Answered with {last.completion_tokens} tokens after {prompt}"
