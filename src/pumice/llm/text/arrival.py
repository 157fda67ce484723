"""Finds what a chat template leaves out of a conversation.

A template may name a field and still drop it, so only its output can tell. But the output can't be
searched for a message's own words, which may be trimmed, quoted, or there by chance. So a copy of
the conversation is rendered, in which each part carries a mark of its own.
"""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pumice.errors import ModelError
from pumice.llm.text.markers import END_THINK, THINK
from pumice.llm.text.messages import Call, ConversationError, Message

Render = Callable[[Sequence[Message], Mapping[str, Any]], str]

# A mark is all digits, which survive quoting and a change of case.
_SECRET = str(10**11 + secrets.randbelow(10**11))
_MARK = re.compile(rf"{_SECRET}(\d{{9}})")


class DroppedError(ConversationError):
    def __init__(self, part: str, what: str) -> None:
        cure = "Leave that out, or use a model whose template has one."
        super().__init__(part, f"This model's chat template has no place for {what}. {cure}")


def check_arrival(
    render: Render, messages: Sequence[Message], variables: Mapping[str, Any], learn: bool = False
) -> None:
    """Raises `DroppedError` for the first part that is missing.

    A template may drop thinking, except that of the last message if the model is to `learn` it.
    """
    marks = _Marks()
    lists = {
        name: [marks.value(item, name, name) for item in variables[name]]
        for name in ("tools", "documents")
        if isinstance(variables.get(name), list)
    }
    marked = [*map(marks.message, messages[:-1]), marks.message(messages[-1], thinking=learn)]
    marks.check(render, marked, {**variables, **lists})


class _Marks:
    def __init__(self) -> None:
        self._parts: list[tuple[str, str]] = []
        self._garbled: dict[int, str] = {}

    def check(self, render: Render, messages: list[Message], variables: Mapping[str, Any]) -> None:
        try:
            text = render(messages, variables)
        except (ValueError, ModelError):
            return  # it rendered the real text, so it must compare that with something
        places = {int(match[1]): match.start() for match in _MARK.finditer(text)}
        for number, part in enumerate(self._parts):
            if number not in places:
                raise DroppedError(*part)
            if python := self._garbled.get(number):
                start = places[number]
                if python in text[max(start - len(python), 0) : start + len(python)]:
                    raise DroppedError(*part)

    def message(self, message: Message, thinking: bool = False) -> Message:
        part, content = f"messages[{message.place}]", message.content
        what = "text beside a call" if message.calls else f"this {message.role:.40} message"
        if not isinstance(content, str | None):
            content = self._data(content, f"{part}.content", "content that isn't text")
        elif content and content.strip():
            if END_THINK in content and thinking:
                what = "an answer's thinking"
            body = content.strip()
            head = THINK if body.startswith(THINK) else ""  # templates drop what comes before it
            start = self._new(part, what) if thinking or message.role != "assistant" else ""
            content = content.replace(
                body, head + start + body[len(head) :] + self._new(part, what), 1
            )
        reasoning = message.reasoning
        if thinking and reasoning:
            reasoning += self._new(f"{part}.reasoning_content", "an answer's thinking")
        calls = tuple(self._call(call, f"{part}.tool_calls") for call in message.calls)
        return replace(message, content=content, reasoning=reasoning, calls=calls)

    def value(self, value: Any, part: str, what: str) -> Any:
        """Marks each string in a list or an object. It has arrived if any of them has."""
        mark = self._new(part, what)

        def marked(item: Any) -> Any:
            if isinstance(item, Mapping):
                return {key: each if key == "type" else marked(each) for key, each in item.items()}
            if isinstance(item, list):
                return list(map(marked, item))
            return item + mark if isinstance(item, str) else item

        if (result := marked(value)) != value:
            return result
        if isinstance(value, Mapping):
            return {**value, mark: mark}
        return [*value, mark] if isinstance(value, list) else mark

    def _call(self, call: Call, part: str) -> Call:
        name = call.name + self._new(part, "calls")
        arguments = call.arguments and self._data(call.arguments, part, "a call's arguments")
        return Call(name, arguments, call.id)

    def _data(self, value: Any, part: str, what: str) -> Any:
        """A template that expects text prints a list or an object as Python, which is no JSON."""
        value = self.value(value, part, what)
        if isinstance(value, Mapping | list):
            self._garbled[len(self._parts) - 1] = repr(value)
        return value

    def _new(self, part: str, what: str) -> str:
        self._parts.append((part, what))
        return f"{_SECRET}{len(self._parts) - 1:09}"
