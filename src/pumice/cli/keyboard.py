"""Where a chat's turns come from: a terminal with editing and history, or the lines of a pipe."""

import io
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import cast

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from pumice.cli.common import note
from pumice.cli.interrupts import Interrupts
from pumice.cli.output import unguarded
from pumice.host.homes import state_folder
from pumice.store.decoding import MAX_TEXT_BYTES

_QUOTES = '"""'  # in which Ollama's users type several lines
_QUOTED = re.compile(rf"{_QUOTES}((?:(?!{_QUOTES}).)*){_QUOTES}\s*", re.DOTALL)


def piped_turns(interrupts: Interrupts) -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        start = interrupts.allowing(cast(io.BufferedReader, sys.stdin.buffer).peek)
        encoding = json.detect_encoding(start)
        sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
    while line := interrupts.allowing(sys.stdin.readline, MAX_TEXT_BYTES + 1):
        if len(line) > MAX_TEXT_BYTES:
            raise ValueError(
                f"A line on stdin is larger than {MAX_TEXT_BYTES >> 20} MiB. Shorten it."
            )
        yield line.rstrip("\n")


def typed_turns(interrupts: Interrupts, keeps_history: bool) -> Iterator[str]:
    output = create_output(unguarded(sys.stdout if sys.stdout.isatty() else sys.stderr))
    output.enable_cpr = False  # type: ignore[attr-defined]  # nothing needs the cursor's place
    keys = KeyBindings()
    keys.add("enter")(_enter)
    keys.add("c-j")(_enter)
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    history = _history() if keeps_history else InMemoryHistory()
    session = PromptSession[str]("> ", history=history, key_bindings=keys, output=output)
    note("/help lists the commands. Ctrl-C stops an answer, and /bye or Ctrl-D leaves.")
    while True:
        try:
            text = interrupts.allowing(partial(session.prompt, handle_sigint=False))
            yield quoted[1].strip("\n") if (quoted := _QUOTED.fullmatch(text)) else text
        except KeyboardInterrupt:
            note("Ctrl-D or /bye leaves.")
        except EOFError:
            return


def _enter(event: KeyPressEvent) -> None:
    """Not every terminal marks a paste. But nobody types the next line within the same instant."""
    waiting = "".join(press.data for press in event.key_processor.input_queue).lstrip()
    text = event.current_buffer.text
    is_command = text.startswith("/") or waiting.startswith("/")
    is_open = text.startswith(_QUOTES) and text.count(_QUOTES) == 1
    if is_open or (waiting and waiting[0].isprintable() and not is_command):
        event.current_buffer.insert_text("\n")
    else:
        event.current_buffer.validate_and_handle()


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # a full disk or a stray byte must not end the chat
            super().store_string(string)


def _history() -> History:
    """Only its owner can read the file."""
    path = state_folder() / "chat_history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    except OSError as error:
        note(f"What you type is not kept for later chats. {path}: {error.strerror}.")
        return InMemoryHistory()
    return _History(path)
