"""Reads messages and tools, in the forms that programs, clients and data files give them."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pumice.llm.text.strict_json import read_json

# Parts that no model here can take. A template would write a mere placeholder for them.
_MEDIA = (
    *("image", "image_url", "input_image", "video", "video_url"),
    *("audio", "audio_url", "input_audio", "file", "input_file"),
)
_TEXT_PARTS = ("text", "input_text", "output_text")
_ROLE_NAMES = {"developer": "system", "function": "tool"}
_READ_HERE = ("role", "content", "tool_calls", "function_call", "refusal")
STANDARD_FIELDS = ("name", "tool_call_id")
_WORDLESS = (*STANDARD_FIELDS, "id", "weight")

ROLES = ("system", "developer", "user", "assistant", "tool")
"""Those of OpenAI's API. In Python, a message may have any role that the template knows."""
RESULT_ROLES = ("tool", "ipython")
REASONING = ("reasoning_content", "thinking", "reasoning")


class ConversationError(ValueError):
    """`part` names what is at fault, as in "messages[2].content"."""

    def __init__(self, part: str, reason: str) -> None:
        super().__init__(part, reason)
        self.part = part

    def __str__(self) -> str:
        return ": ".join(self.args)


@dataclass(frozen=True)
class Call:
    """`arguments` is an object, or else the text that was given and isn't one."""

    name: str
    arguments: Any
    id: str | None = None


@dataclass(frozen=True)
class Message:
    role: str
    content: Any = ""
    """Text, or else a list or an object that is the template's to read."""
    calls: tuple[Call, ...] = ()
    reasoning: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else it came with, such as "name" and "tool_call_id"."""
    place: int = 0
    """Its index among the messages as they were given, by which an error names it."""
    is_learnt: bool = False
    """Whether it is an answer in training data that the model is to learn."""

    @cached_property
    def for_template(self) -> dict[str, Any]:
        message = {"role": self.role, "content": self.content}
        if self.reasoning is not None:
            message["reasoning_content"] = message["thinking"] = self.reasoning
        # Llama's template takes any message that has this key for a call.
        if self.calls:
            message["tool_calls"] = [
                ({} if call.id is None else {"id": call.id})
                | {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.calls
            ]
        return message | dict(self.fields)


def read_messages(values: Iterable[Any]) -> list[Message]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    if not is_list or not (messages := [_message(value, n) for n, value in enumerate(values)]):
        raise ValueError('messages must be a list like [{"role": "user", "content": "Hi"}].')
    return messages


def read_tools(values: Any) -> list[dict[str, Any]] | None:
    """The tools as a template gets them, or None if there are none."""
    tools = []
    for index, value in enumerate(_list(values, "tools")):
        tool = _fields(value, f"tools[{index}]")
        if "function" in tool:
            tool["function"] = _fields(tool["function"], f"tools[{index}].function")
            tool["function"].pop("strict", None)  # it is meant for the decoder, not the model
            if "parameters" in tool["function"]:
                tool["function"]["parameters"] = _from_json(tool["function"]["parameters"])
        tools.append(tool)
    return tools or None


def _message(value: Any, place: int) -> Message:
    part = f"messages[{place}]"
    given = _fields(value, part)
    role = given.get("role")
    if not isinstance(role, str):
        reason = 'It has no "role": messages must be like {"role": "user", "content": "Hi"}.'
        raise ConversationError(part, reason)
    role = _ROLE_NAMES.get(role, role)
    for name in ("audio", "images"):
        if given.get(name):
            raise ConversationError(part, f"{name} is not supported. Send text.")
    listed = _list(given.get("tool_calls"), f"{part}.tool_calls")
    if not listed and given.get("function_call"):
        listed = [given["function_call"]]
    calls = tuple(_call(call, f"{part}.tool_calls[{n}]") for n, call in enumerate(listed))
    if not isinstance(given.get("reasoning_content", ""), str):
        raise ConversationError(f"{part}.reasoning_content", "It must be a string.")
    # Some clients keep objects of their own under the other names.
    thoughts = [given.pop(name) for name in REASONING if isinstance(given.get(name), str)]
    reasoning = next(filter(None, thoughts), None)
    fields = {name: item for name, item in given.items() if name not in _READ_HERE}
    content = given.get("content", given.get("refusal"))
    if content is None:
        # An answer or a result may be empty, unless it seems to have its words under another key.
        others = (item for name, item in fields.items() if name not in _WORDLESS)
        has_words = any(item for item in others if isinstance(item, str | list))
        if role not in ("assistant", *RESULT_ROLES) or (has_words and not calls and not reasoning):
            raise ConversationError(part, 'It has no "content". Put its text under that key.')
    content = _content(content, role in RESULT_ROLES, f"{part}.content")
    return Message(role, content or given.get("refusal", content), calls, reasoning, fields, place)


def _content(content: Any, is_result: bool, part: str) -> Any:
    """Parts of text are joined, with nothing between them. A tool's result may be any value."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple | Mapping):
        if not is_result:
            raise ConversationError(part, "It must be a string, or a list of text parts.")
        return json.dumps(content, default=str)
    parts = [content] if isinstance(content, Mapping) else content
    for each in parts:
        kind = each.get("type") if isinstance(each, Mapping) else None
        if kind in _MEDIA and (kind in each or not is_result):
            raise ConversationError(part, f"A part of type {kind!r} is not supported. Send text.")
    texts = [_text_of(each, is_result) for each in parts]
    if None not in texts and (texts or not is_result):
        return "".join(filter(None, texts))
    if any(texts) and not is_result:
        raise ConversationError(part, 'Each part must be like {"type": "text", "text": "Hi"}.')
    return content


def _text_of(part: Any, is_result: bool) -> str | None:
    if not isinstance(part, Mapping):
        return None
    kind = part.get("type") or (None if is_result else "text")
    text = part.get("text") if kind in _TEXT_PARTS else None
    text = part.get("refusal") if kind == "refusal" else text
    return text if isinstance(text, str) else None


def _call(value: Any, part: str) -> Call:
    given = _fields(value, part)
    if "function" in given:
        part += ".function"
    function = _fields(given.get("function", given), part)
    if not isinstance(function.get("name"), str):
        raise ConversationError(part, 'A call needs the "name" of a function, and its "arguments".')
    arguments = function.get("arguments", function.get("parameters", {}))
    if isinstance(arguments, str):
        # OpenAI's form holds the arguments as JSON text, which an export may have quoted again.
        read = _from_json(_from_json(arguments.strip() or "{}"))
        arguments = {} if read is None else read if isinstance(read, dict) else arguments
    elif not isinstance(arguments, Mapping):
        raise ConversationError(f"{part}.arguments", "It must be an object, or one as JSON text.")
    return Call(function["name"], arguments, str(given["id"]) if "id" in given else None)


def _fields(value: Any, part: str) -> dict[str, Any]:
    """An object, without its nulls. OpenAI's Python client gives objects as pydantic models."""
    value = value.model_dump() if hasattr(value, "model_dump") else _from_json(value)
    if not isinstance(value, Mapping):
        example = 'messages must be like {"role": "user", "content": "Hi"}'
        is_message = part.startswith("messages") and "." not in part
        raise ConversationError(part, f"It must be an object{f': {example}' * is_message}.")
    return {key: item for key, item in value.items() if item is not None}


def _list(value: Any, part: str) -> list[Any]:
    """Tables often hold a list as JSON text."""
    value = _from_json(value) or []
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise ConversationError(part, "It must be a list.")
    return list(value)


def _from_json(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            return read_json(value)
    return value
