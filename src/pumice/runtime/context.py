"""What a device and everything on it share: the site, its lock and the cache of programs."""

import atexit
import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from pumice.compiler.backend import Backend
from pumice.driver import kernel  # noqa: F401  (see `_close_at_exit`)
from pumice.errors import DeviceError
from pumice.runtime.graphs import Graphs
from pumice.runtime.keeper import Keeper
from pumice.runtime.site import Site, Stats
from pumice.runtime.traced import Traced

_PROGRAMS = 128
_PROGRAMS_PER_HANDLE = 8  # a training step has programs of its own for each of its weights
SCRATCH_BYTES = 512 << 20


def _forget(context: "weakref.ref[Context]", weight: object) -> None:
    if alive := context():
        alive.drop_programs(None if weight is None else id(weight))


class Context:
    """Enter it to use the site: one thread at a time, after the calls submitted so far."""

    def __init__(self, site: Site, matmul_on: Callable[["Context", Any, Any], Any]) -> None:
        self.site = site
        self._matmul_on = matmul_on
        self.closed = False
        self.arrays = Keeper(site)
        self._process = os.getpid()
        self._lock: Any = threading.RLock()
        self._programs: OrderedDict[Hashable, Traced] = OrderedDict()
        self._graphs = weakref.WeakValueDictionary[int, Graphs]()
        self._handles = 0
        self._dropped: deque[int] = deque()
        self._background = ThreadPoolExecutor(1, thread_name_prefix="pumice")
        self._submitted: set[Future[Any]] = set()
        self._worker: int | None = None
        site.on_move(partial(_forget, weakref.ref(self)))
        _CONTEXTS.add(self)

    @property
    def backend(self) -> Backend:
        return self.site.backend

    @property
    def stats(self) -> Stats:
        self._check_process()
        self.collect()
        with nullcontext() if self.site.counts_freely else self._lock:
            return self.site.stats

    def matmul(self, a: Any, b: Any) -> Any:
        """The `@` of this device's weights and arrays."""
        return self._matmul_on(self, a, b)

    def __enter__(self) -> Site:
        self._check_open()
        self.finish_submitted()
        self.collect()
        try:
            self._lock.acquire()
            self._check_open()
            self.site.settle()
        except BaseException:
            with suppress(RuntimeError):  # Ctrl-C came while another thread had the lock
                self._lock.release()
            raise
        return self.site

    if TYPE_CHECKING:

        def __exit__(self, *_: object) -> None: ...

    else:
        # The lock's own method is C, so Ctrl-C can't land between the block's end and the release.
        __exit__ = property(lambda self: self._lock.__exit__)

    def holding_arrays(self) -> AbstractContextManager[Any]:
        """Enter this to read or write device arrays, which is allowed after `close` too."""
        self._check_process()
        lock: AbstractContextManager[Any] = self._lock
        return lock if self.closed else self

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError("a device can't be used after fork: open one in the child process")

    def _check_open(self) -> None:
        self._check_process()
        if self.closed:
            raise DeviceError("the device is closed: open another with pumice.open()")

    def submit(self, function: Callable[..., Any], *arguments: Any) -> "Future[Any]":
        """Runs a call on the device's own thread, before whatever enters later."""

        def call() -> Any:
            self._worker = threading.get_ident()
            return function(*arguments)

        self._check_open()
        try:
            future = self._background.submit(call)
        except RuntimeError as error:  # another thread is closing it, or Python is exiting
            raise DeviceError(f"the device takes no more calls: {error}") from None
        self._submitted.add(future)
        future.add_done_callback(self._submitted.discard)
        return future

    def finish_submitted(self) -> None:
        if self._submitted and self._may_wait():
            wait(self._submitted.copy())

    def _may_wait(self) -> bool:
        """A submitted call needs the worker and the lock, so whoever has either can't wait."""
        return threading.get_ident() != self._worker and not self._lock._is_owned()

    def tie(self, handle: object, resource: object) -> None:
        """Once the user drops `handle`, the programs that hold `resource` go too, and free it."""
        self._handles += 1
        weakref.finalize(handle, self._dropped.append, id(resource))

    def watch(self, graphs: Graphs) -> None:
        """Makes a function's graphs let go of each resource whose handle is dropped."""
        self._graphs[id(graphs)] = graphs

    def _drop_graphs(self, resource: int | None) -> None:
        for reference in self._graphs.valuerefs():  # a copy, since any thread may add to them
            if graphs := reference():
                graphs.drop(resource)

    def collect(self) -> None:
        """Finalizers fire at any moment, so they only leave a note, which is acted on here."""
        if not self._dropped:
            return
        with self._lock:
            while self._dropped:
                self._handles -= 1
                resource = self._dropped.popleft()
                self.drop_programs(resource)
                self._drop_graphs(resource)

    def drop_programs(self, resource: int | None) -> None:
        """Drops those that hold the resource with this id, or with None all."""
        if resource is None:
            self._programs.clear()
        for key in [key for key, traced in self._programs.items() if resource in traced.holds]:
            del self._programs[key]

    def has(self, key: Hashable) -> bool:
        """Whether a program is cached. It doesn't wait for a running one."""
        return not self.closed and key in self._programs

    def program(self, key: Hashable, build: Callable[[], Traced]) -> Traced:
        """The cached program, or a new one. The least recently used make room for it."""
        programs = self._programs
        if key in programs:
            programs.move_to_end(key)
            return programs[key]
        programs[key] = traced = build()
        capacity = _PROGRAMS + _PROGRAMS_PER_HANDLE * self._handles
        while len(programs) > capacity or (
            len(programs) > 1 and self.site.scratch_bytes > SCRATCH_BYTES
        ):
            programs.popitem(last=False)
        return traced

    def close(self) -> None:
        if os.getpid() != self._process:  # the parent's jobs and files aren't ours to end
            return
        self._background.shutdown(self._may_wait())
        with self._lock:
            if not self.closed:
                self._programs.clear()
                self._drop_graphs(None)
                with self.arrays.keeping_values():
                    self.closed = True
                    self.site.close()


_CONTEXTS: weakref.WeakSet[Context] = weakref.WeakSet()


@atexit.register
def _close_at_exit() -> None:
    """Lets later exit handlers read arrays.

    Handlers run last first, so this one runs before that of `kernel`, which closes every driver.
    """
    for context in list(_CONTEXTS):
        if isinstance(context.site.owner, Backend) and context.arrays.has_any():
            context.close()
