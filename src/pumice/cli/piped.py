"""Reads text that was piped into a command which can also do without it.

A program that starts the command may leave stdin open and never write to it. Only time tells such
a pipe from a slow one, so the wait has a limit, and a line on stderr says when it ran out.
"""

import io
import os
import select
import stat
import sys
import time

from pumice.cli.common import note
from pumice.store.decoding import MAX_TEXT_BYTES, read_user_text

_START_SECONDS = 5.0
_SILENT_SECONDS = 10.0
_CURE = "To wait for its end, pipe the whole prompt and give - as PROMPT."


class PipedText:
    """The wait for the first byte starts when this is made, so loading a model can overlap it."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + _START_SECONDS
        self._descriptor = _redirected_stdin()
        # What has come already is read now, so that a bad file is refused before any long work.
        self._text = self._read() if self._is_ready(0) else None

    def text(self) -> str:
        """Empty if there is none."""
        if self._text is None and self._is_ready(self._deadline - time.monotonic()):
            self._text = self._read()
        elif self._text is None and self._descriptor is not None:
            note(f"Nothing came on stdin in {_START_SECONDS:.0f} s, so it is left unread. {_CURE}")
        return self._text or ""

    def _read(self) -> str:
        assert self._descriptor is not None
        content = io.BytesIO()
        while content.tell() <= MAX_TEXT_BYTES:
            if not self._is_ready(_SILENT_SECONDS):
                note(
                    f"stdin fell silent for {_SILENT_SECONDS:.0f} s, so the rest is unread. {_CURE}"
                )
                break
            if not content.write(os.read(self._descriptor, 1 << 20)):
                break
        content.seek(0)
        return read_user_text(content, "The text on stdin")

    def _is_ready(self, seconds: float) -> bool:
        if self._descriptor is None:
            return False
        return bool(select.select([self._descriptor], [], [], max(seconds, 0))[0])


def _redirected_stdin() -> int | None:
    """None for a terminal, and for a device such as /dev/null, which nohup makes unreadable."""
    try:
        descriptor = sys.stdin.fileno()
        return None if stat.S_ISCHR(os.fstat(descriptor).st_mode) else descriptor
    except OSError:
        return None
