"""Stands between every command and its stdout and stderr.

A terminal obeys control characters: they can clear the screen, hide a line or set the clipboard.
Commands print what models and files say, so on a terminal such characters are shown as escapes.
A pipe or a file gets the text exactly.
"""

import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, TextIO, cast

# All of Unicode's control characters but the tab and the end of a line.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")
# Libraries draw their progress on stderr with tqdm, whose writes start by moving the cursor back.
_REDRAW = re.compile(r"\r|(\x1b\[A)+\Z")


class _Guarded:
    """A text stream whose errors name it, and which never lets text control a terminal."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self.unguarded = stream
        self._name = name
        self._is_terminal = stream.isatty()

    def write(self, text: str) -> int:
        self._naming_errors(self.unguarded.write, self._shown(text) if self._is_terminal else text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        self._naming_errors(self.unguarded.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unguarded, name)

    def _shown(self, text: str) -> str:
        """With JSON's form of escape, so that what --json prints still means the same."""
        redraw = _REDRAW.match(text) if self._name == "stderr" else None
        start = redraw.end() if redraw else 0
        return text[:start] + _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text[start:])

    def _naming_errors(self, function: Callable[..., object], *arguments: str) -> None:
        try:
            function(*arguments)
        except OSError as error:
            error.filename = f"Can't write to {self._name}"
            raise


def guard_output() -> None:
    """Lasts until the process ends, so that it also covers warnings, logs and tracebacks."""
    for name in ("stdout", "stderr"):
        setattr(sys, name, _Guarded(unguarded(getattr(sys, name)), name))


def unguarded(stream: TextIO) -> TextIO:
    """For pumice's own control of the terminal, such as a progress bar's."""
    return cast(TextIO, getattr(stream, "unguarded", stream))
