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
        self._last_line = time.monotonic()

    def __call__(self, done: int, total: int) -> None:
        if done >= total:
            self._clear()
        elif sys.stderr.isatty():
            self._draw(done, total)
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            note(f"{self._label}: {done / total:.0%}")

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *exception: object) -> None:
        self._clear()

    def _draw(self, done: int, total: int) -> None:
        from rich.console import Console
        from rich.progress import Progress

        if self._bar is None:
            console = Console(file=unguarded(sys.stderr))
            # Text that rich redirects would go around the guard of `output.py`.
            self._bar = Progress(
                console=console, transient=True, redirect_stdout=False, redirect_stderr=False
            )
            self._bar.add_task(self._label, total=total)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done)

    def _clear(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
