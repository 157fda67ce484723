"""Progress on stderr: a bar on a terminal, and an occasional line anywhere else."""

import sys
import time
from typing import Any

from pumice.cli.common import note
from pumice.cli.output import unguarded

_SECONDS_BETWEEN_LINES = 3.0


class ProgressBar:
    """A callback `(done, total)`. The bar goes away when the work is done or the block is left."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._bar: Any = None
        self._first: tuple[float, int] | None = None
        self._last_line = (0.0, "")

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if self._first is None:  # work that is resumed doesn't start at 0
            self._first, self._last_line = (now, done), (now, "")
        if done >= total:
            self._clear()
            return
        left, share = self._time_left(now, done, total), f"{done / total:.0%}"
        if sys.stderr.isatty():
            self._draw(done, total, left)
        elif now - self._last_line[0] >= _SECONDS_BETWEEN_LINES and share != self._last_line[1]:
            self._last_line = (now, share)
            note(f"{self._label}: {share}{left and ', '}{left}")

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *exception: object) -> None:
        self._clear()

    def _time_left(self, now: float, done: int, total: int) -> str:
        began, start = self._first or (now, done)
        if done <= start or now - began < _SECONDS_BETWEEN_LINES:
            return ""
        seconds = (now - began) * (total - done) / (done - start)
        return (
            f"about {seconds:.0f} s left" if seconds < 90 else f"about {seconds / 60:.0f} min left"
        )

    def _draw(self, done: int, total: int, left: str) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn

        if self._bar is None:
            console = Console(file=unguarded(sys.stderr))
            # Text that rich redirects would go around the guard of `output.py`.
            self._bar = Progress(
                "{task.description}",
                BarColumn(),
                TaskProgressColumn(),
                "{task.fields[left]}",
                console=console,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task(self._label, total=total, completed=done, left=left)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, left=left)

    def _clear(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
