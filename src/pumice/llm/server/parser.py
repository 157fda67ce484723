"""Sorts a model's text, as it comes, into thinking, content and tool calls.

Text waits until no continuation could change what it is, so the result doesn't depend on where the
text was split. Only markers, and the white space next to them, are dropped: whatever turns out to
be no call is content.
"""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from pumice.llm.server.calls import Call, Tools, json_call, read_call
from pumice.llm.text.strict_json import read_leading_json

THINK, END_THINK = "<think>", "</think>"
_CALL, _END_CALL = "<tool_call>", "</tool_call>"
_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PYTHON_TAG = "<|python_tag|>"
_OPENERS = (_CALL, _FUNCTION, _PYTHON_TAG)


Field = Literal["content", "reasoning_content"]


class Text(NamedTuple):
    field: Field
    text: str


Part = Text | Call


def joined(parts: list[Part], field: Field) -> str:
    return "".join(part.text for part in parts if isinstance(part, Text) and part.field == field)


def markers(tools: Tools) -> tuple[str, ...]:
    """What the parser must see, even where the tokenizer has it as a control token."""
    return (THINK, END_THINK, *((_CALL, _END_CALL, _PYTHON_TAG) if tools else ()))


class Parser:
    """`thinking` says that the prompt has opened the thinking. Without tools nothing is a call.

    Each state is a method that takes what it can from the start of the held text, and returns
    whether it moved on to another.
    """

    def __init__(self, tools: Tools, thinking: bool = False) -> None:
        self._tools = tools
        self._state: Callable[[], bool] = self._start
        self._thinking = thinking
        self._held = ""
        self._ended = False
        self._parts: list[Part] = []
        self._after_marker = False
        self._after_call = False
        self._has_content = False

    def feed(self, text: str) -> list[Part]:
        """Takes more text, and returns the parts that are now certain."""
        self._held += text
        while self._state():
            pass
        parts, self._parts = self._parts, []
        return parts

    def finish(self) -> list[Part]:
        """Returns what was held back, now that nothing follows."""
        self._ended = True
        return self.feed("")

    def _start(self) -> bool:
        text = self._held.lstrip()
        if text.startswith(THINK):
            self._held, self._thinking = text.removeprefix(THINK), True
        elif self._may_become(text, THINK):
            return False
        self._after_marker = self._thinking
        return self._enter(self._reasoning if self._thinking else self._bare_call)

    def _reasoning(self) -> bool:
        if not self._release_until([END_THINK], "reasoning_content"):
            return False
        self._held, self._after_marker = self._held.lstrip().removeprefix(END_THINK), True
        return self._enter(self._bare_call)

    def _content(self) -> bool:
        found = self._release_until(_OPENERS if self._tools else (), "content")
        return found and self._enter(self._marked_call)

    def _bare_call(self) -> bool:
        """Llama's call has no marker. It starts the answer, or follows another and a semicolon."""
        if not self._tools:
            return self._enter(self._content)
        text = self._held.lstrip()
        if self._after_call:
            text = text.removeprefix(";").lstrip()
        return self._json_call(text, lambda: self._enter(self._content))

    def _marked_call(self) -> bool:
        text = self._held.lstrip()
        if text.startswith(_PYTHON_TAG):
            return self._json_call(text.removeprefix(_PYTHON_TAG).lstrip(), self._no_call)
        if text.startswith(_FUNCTION):
            for end in re.finditer(_END_FUNCTION, text):
                if call := read_call(text[: end.end()], self._tools):
                    return self._called(call, text[end.end() :])
            return self._ended and self._no_call()
        body = text.removeprefix(_CALL).lstrip()
        if not body.startswith(("{", _FUNCTION)):
            return not self._may_become(body, _FUNCTION) and self._no_call()
        # An argument may spell the closing tag, and a model may end its turn without one.
        for end in re.finditer(_END_CALL + (r"|\Z" if self._ended else ""), body):
            if call := read_call(body[: end.start()], self._tools):
                return self._called(call, body[end.end() :])
        return self._ended and self._no_call()

    def _json_call(self, text: str, otherwise: Callable[[], bool]) -> bool:
        if text and not text.startswith("{"):
            return otherwise()
        try:
            value, end = read_leading_json(text)
        except ValueError:
            return self._ended and otherwise()
        call = json_call(value, self._tools)
        return self._called(call, text[end:]) if call else otherwise()

    def _called(self, call: Call, rest: str) -> bool:
        self._parts.append(call)
        # Content that goes on after a call keeps its white space, or two words would become one.
        self._held, self._after_call, self._after_marker = rest, True, not self._has_content
        return self._enter(self._bare_call)

    def _no_call(self) -> bool:
        """The opener was text after all. Without its first character it isn't found again."""
        self._release(self._held.index("<") + 1, "content")
        return self._enter(self._content)

    def _release_until(self, ends: Sequence[str], field: Field) -> bool:
        """Releases what can't belong to one of `ends`, and says whether one of them is next."""
        held = self._held
        found = [held.index(end) for end in ends if end in held]
        stop = min(found, default=len(held))
        if not found and (last := held.rfind("<")) >= 0 and self._may_become(held[last:], *ends):
            stop = last
        only_follows_call = self._after_call and held.isspace()
        if found or only_follows_call or (ends and not self._ended):
            stop = len(held[:stop].rstrip())
        self._release(stop, field)
        return bool(found)

    def _release(self, stop: int, field: Field) -> None:
        text, self._held = self._held[:stop], self._held[stop:]
        if text := text.lstrip() if self._after_marker else text:
            self._parts.append(Text(field, text))
            self._after_marker = self._after_call = False
            self._has_content = field == "content"

    def _may_become(self, text: str, *words: str) -> bool:
        return not self._ended and any(word.startswith(text) for word in words)

    def _enter(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True
