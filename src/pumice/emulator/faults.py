"""Failures that a test asks an emulated machine to have."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from pumice.isa.task import Task


class Fate(Enum):
    """How a job ends without its program being at fault."""

    TIMEOUT = auto()
    CANCELLED = auto()
    RESET = auto()


@dataclass(slots=True)
class Faults:
    """Set a field at any time. A count is of the next such events, and falls as they happen.

    An injected failure has no diagnosis: the caller sees what a board would show it.
    """

    changed: Callable[[], None] | None = field(default=None, repr=False)

    timeouts: int = 0
    """Jobs that never finish. Their wait fails with ETIMEDOUT."""
    cancellations: int = 0
    """Jobs that don't run, yet report success."""
    foreign_resets: int = 0
    """Jobs during which another process resets the NPU. On rocket they are cancelled."""
    wedged: bool = False
    """Every job hangs, whatever is reset: ETIMEDOUT on rknpu, apparent success on rocket."""
    spared_jobs: int = 0
    """Jobs that run well before any of the above applies."""
    allocation_failures: int = 0
    """Allocations that fail with ENOMEM."""
    interrupts: int = 0
    """Waits that a signal ends with EINTR. A current rknpu's waits ignore signals."""
    drop_sync: int = 0
    """Which sync from now, 1 being the next, does nothing. Only strict mode has caches to miss."""
    corrupt: Callable[[Task], bool] | None = None
    """Picks tasks that write wrong results."""

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        if self.changed and hasattr(self, "corrupt"):
            self.changed()

    @property
    def armed(self) -> bool:
        """Whether a submit or a sync may meet a fault."""
        counts = self.timeouts, self.cancellations, self.foreign_resets, self.spared_jobs
        return any((*counts, self.wedged, self.interrupts, self.drop_sync, self.corrupt))

    def take(self, name: str) -> bool:
        """Uses up one of a count, if any is left."""
        left: int = getattr(self, name)
        if left:
            setattr(self, name, left - 1)
        return left > 0

    def drops_this_sync(self) -> bool:
        return self.take("drop_sync") and not self.drop_sync

    def next_fate(self, when_wedged: Fate) -> Fate | None:
        """What befalls the job that is being submitted."""
        if self.take("spared_jobs"):
            return None
        if self.wedged:
            return when_wedged
        if self.take("timeouts"):
            return Fate.TIMEOUT
        if self.take("cancellations"):
            return Fate.CANCELLED
        return Fate.RESET if self.take("foreign_resets") else None
