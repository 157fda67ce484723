"""What the open files of an emulated machine share, whichever the driver."""

import errno
import itertools
import os
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

from pumice.driver.abi import WINDOW
from pumice.emulator.cache import Cache
from pumice.emulator.fast_path import FastPath
from pumice.emulator.faults import Faults
from pumice.emulator.iommu import BufferObject, Pages, Window
from pumice.emulator.node_lock import NodeLock
from pumice.errors import EmulatorError
from pumice.isa.task import Task

Clock = Callable[[Task, int], float]
"""A task's modelled seconds, given the number of busy cores."""

_LOG_LINES = 256
_HUGE_BYTES = 4 << 20  # faulting small pages in would be most of the time that loading takes


class IoctlError(Exception):
    """Ends an ioctl with an errno. The diagnosis, if any, says what a real kernel would not."""

    def __init__(self, number: int, diagnosis: BaseException | None = None) -> None:
        super().__init__(os.strerror(number))
        self.errno = number
        self.diagnosis = diagnosis


@dataclass(frozen=True)
class Settings:
    """The arguments of `Machine`, which describes them."""

    driver: str
    hertz: int
    clock: Clock
    version: tuple[int, int, int]
    strict: bool = False
    foreign: bool = False
    faithful: bool = False
    window_size: int = WINDOW
    cores: int = 3
    fences: bool = False
    core_masks: bool = False
    shared: bool = False
    warn: Callable[[str], None] | None = None


class Kernel:
    """`lock` guards all of the emulator's Python state."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.lock = threading.RLock()
        self.node_lock = NodeLock()
        self.fast_path = FastPath()
        self.log: deque[str] = deque(maxlen=_LOG_LINES)
        self.counts: Counter[str] = Counter()
        self.next_iova: int | None = None
        self._detours: set[object] = set()
        self._numbers = itertools.count(1)
        self.faults = Faults()
        self.faults.changed = lambda: self.detour(Faults, self.faults.armed)
        # Memos skip strict mode's checks, and the register writes that foreign programs rely on.
        self.detour(Settings, settings.strict or settings.foreign)

    def detour(self, reason: object, applies: bool) -> None:
        """Sends every ioctl to Python while any reason applies."""
        (self._detours.add if applies else self._detours.discard)(reason)
        self.fast_path.table.bypass = bool(self._detours)

    @property
    def memoizes(self) -> bool:
        return not self._detours

    def note(self, message: str) -> None:
        """Adds to the log, unless it has just said the same."""
        if message not in self.log:
            self.log.append(message)
            if self.settings.warn:
                self.settings.warn(message)

    def refusal(self, number: int, cause: str | Exception) -> IoctlError:
        """For what fails on a board too, though without a word of why."""
        self.note(str(cause))
        diagnosis = EmulatorError(cause) if isinstance(cause, str) else cause
        return IoctlError(number, None if self.settings.faithful else diagnosis)

    def flag(self, message: str, number: int = errno.EINVAL) -> None:
        """For what a board lets pass. This returns in faithful mode only."""
        refusal = self.refusal(number, message)
        if not self.settings.faithful:
            raise refusal

    def inject(self, number: int, name: str, spared: str) -> None:
        """Fails a request if it is the turn of the fault called `name`."""
        if getattr(self.faults, name):
            with self.lock:
                if self.faults.strikes(name, spared):
                    raise IoctlError(number)

    def place(self, window: Window, size: int, alignment: int) -> int | None:
        """The address of the next buffer, if the window has room."""
        self.inject(errno.ENOMEM, "allocation_failures", "spared_allocations")
        iova, self.next_iova = self.next_iova, None
        if iova is None:
            return window.search(size, alignment)
        if not window.is_free(iova, size):
            raise self.refusal(errno.EFAULT, f"{size} bytes at {iova:#x} are not free")
        return iova

    def create(
        self, window: Window, iova: int, size: int, *, cached: bool, dirty: bool = False
    ) -> BufferObject:
        """A buffer that is not yet in its window."""
        settings = self.settings
        try:
            huge = settings.strict or size >= _HUGE_BYTES
            pages = Pages(size, shared=settings.shared, huge=huge)
            cache = Cache(pages.bytes, dirty=dirty) if settings.strict and cached else None
        except (OSError, MemoryError):
            raise IoctlError(errno.ENOMEM) from None
        self.counts["bytes_allocated"] += size
        return BufferObject(window, iova, pages, cache, next(self._numbers))

    def release(self, buffer: BufferObject) -> None:
        """Drops one reference, and frees the buffer with the last."""
        buffer.references -= 1
        if not buffer.references:
            self.fast_path.forget(buffer)
            buffer.window.remove(buffer)
            buffer.pages.release()
            self.counts["bytes_allocated"] -= buffer.size
