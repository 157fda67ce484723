"""Counts a client's memory against its limit."""

import gc
import threading
import weakref
from collections import deque
from collections.abc import Callable

from pumice.compiler.backend import Backend
from pumice.driver.base import Buffer, Role
from pumice.errors import OutOfMemoryError


class Ledger:
    """`evict` drops something that can be made again, and says whether there was any."""

    def __init__(self, limit: int, evict: Callable[[], bool]) -> None:
        self.limit = limit
        self._evict = evict
        self._thread = threading.get_ident()
        self._charged = 0
        self._returned: deque[int] = deque()  # a charge may be dropped on any thread

    @property
    def used(self) -> int:
        return self._charged - sum(self._returned.copy())

    def require(self, size: int) -> None:
        """Raises unless there is room for so many more bytes."""
        if size <= self.limit:
            while not self._fits(size) and self._evict():
                pass
            if not self._fits(size):
                gc.collect()
        if not self._fits(size):
            raise OutOfMemoryError(
                f"the daemon allows each client {self.limit:,} bytes, and this one asks for "
                f"{size:,} beside the {self._charged:,} that it holds: free some, or raise "
                "`pumice daemon --client-memory`"
            )

    def _fits(self, size: int) -> bool:
        while self._returned:
            self._charged -= self._returned.popleft()
        return self._charged + size <= self.limit


class Charge:
    """Bytes that count until this is dropped."""

    def __init__(self, ledger: Ledger, size: int) -> None:
        self._ledger, self.size = ledger, 0
        self.add(size)

    def add(self, size: int, *, spent: bool = False) -> None:
        """What is `spent` already can't be refused."""
        ledger = self._ledger
        # Nor can the copy of a constant that has to move out of another client's way.
        if not spent and threading.get_ident() == ledger._thread:
            ledger.require(size)
        ledger._charged += size
        self.size += size

    def __del__(self) -> None:
        self._ledger._returned.append(self.size)


class ClientBackend(Backend):
    """The device's driver, with scratch and counts of the client's own.

    Programs leave junk in their scratch, and padding rows may show it, so clients share none.
    """

    def __init__(self, common: Backend, ledger: Ledger) -> None:
        super().__init__(common.target, common.driver)
        self.guard, self.zones = self._guarded, common.zones
        self.retries = 0
        self._common, self._ledger = common, ledger
        self._charges: weakref.WeakKeyDictionary[Buffer, Charge] = weakref.WeakKeyDictionary()

    def _guarded(self, attempt: Callable[[], None]) -> None:
        before = self.driver.retries if self.driver else 0
        try:
            self._common.guard(attempt)
        finally:
            self.retries += self.driver.retries - before if self.driver else 0

    def allocate(self, size: int, window: int, role: Role) -> Buffer:
        charge = Charge(self._ledger, size)
        buffer = super().allocate(size, window, role)
        self._charges[buffer] = charge
        return buffer

    @property
    def bytes_allocated(self) -> int:
        return sum(buffer.size for buffer in self._charges)
