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


# The C entry repeats submits and syncs without a look at these.
_SEEN_BY_PYTHON = (
    *("timeouts", "cancellations", "foreign_resets", "wedged", "spared_jobs", "corrupt"),
    *("overdue_waits", "interrupts", "interrupted_requests", "sync_failures", "drop_sync"),
)


@dataclass(slots=True)
class Faults:
    """Set a field at any time. A count is of the next such events, and falls as they happen.

    An injected failure has no diagnosis: the caller sees what a board would show it.
    """

    changed: Callable[[], None] | None = field(default=None, repr=False)

    timeouts: int = 0
    """Jobs that never finish. Their wait fails with ETIMEDOUT."""
    cancellations: int = 0
    """Jobs that the kernel drops. rocket reports success, and rknpu EINVAL."""
    foreign_resets: int = 0
    """Jobs during which another process resets the NPU. On rocket they are cancelled."""
    wedged: bool = False
    """Every job hangs, whatever is reset: ETIMEDOUT on rknpu, apparent success on rocket."""
    spared_jobs: int = 0
    """Jobs that run well before any of the above applies."""
    head_start: int = 0
    """The tasks that a job runs before it meets any of the above. This count doesn't fall."""
    overdue_waits: int = 0
    """Waits for a job of rocket's that give ETIMEDOUT and leave it in flight."""
    allocation_failures: int = 0
    """Allocations and mappings that fail with ENOMEM."""
    spared_allocations: int = 0
    sync_failures: int = 0
    """Syncs that fail with EINVAL, and do nothing."""
    spared_syncs: int = 0
    interrupted_requests: int = 0
    """Requests of any kind, rknpu's submit aside, that give EINTR before they do anything."""
    spared_requests: int = 0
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
        return any(getattr(self, name) for name in _SEEN_BY_PYTHON)

    def take(self, name: str) -> bool:
        """Uses up one of a count, if any is left."""
        left: int = getattr(self, name)
        if left:
            setattr(self, name, left - 1)
        return left > 0

    def strikes(self, name: str, spared: str) -> bool:
        """Uses up one of a count, once the events to spare are over."""
        return bool(getattr(self, name)) and not self.take(spared) and self.take(name)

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
