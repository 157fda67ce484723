"""The bodies of /api/chat and /api/generate. Like Ollama, they pass over unknown fields."""

import math
import re
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from pumice.server.errors import invalid
from pumice.server.fields import (
    ANY_OBJECT,
    Body,
    Rivals,
    Sampling,
    Whole,
    checked_messages,
    checked_schema,
    read_tools,
)
from pumice.server.ollama.context import messages_in
from pumice.server.ollama.lines import ChatReply, GenerateReply
from pumice.server.request import ChatRequest, CompletionRequest, Request

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_AMOUNT = rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_UNITS)})"
CENTURY = 100 * 365 * 86400
"""In seconds. It stands for a time without end."""


def _seconds(given: Any) -> float:
    """Of a number, or of a duration as Go writes it, such as "1h30m". A negative one never ends."""
    if isinstance(given, str) and len(given) < 64:
        if re.fullmatch(rf"[-+]?({_AMOUNT})+", given):
            total = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_AMOUNT, given))
            given = -total if given.startswith("-") else total
        elif re.fullmatch(r"-?\d+", given):
            given = int(given)
    if type(given) not in (int, float):
        raise ValueError('It must be seconds, or a duration such as "5m".')
    return float(given) if 0 <= given < CENTURY else math.inf


def _think(given: Any) -> Any:
    if not isinstance(given, bool | str):
        raise ValueError('It must be true, false or a level such as "low".')
    return given


class OllamaBody(Body):
    HARMLESS: ClassVar = None

    keep_alive: Annotated[float | None, BeforeValidator(_seconds)] = None


class _Options(Sampling):
    num_predict: Whole | None = None


class _TextBody(OllamaBody):
    stream: bool = True
    format: Any = ""
    options: _Options = _Options.model_validate({})
    think: Annotated[Any, BeforeValidator(_think)] = None
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: Rivals = 0

    def shared(self) -> dict[str, Any]:
        """The fields of a `TextRequest`."""
        if isinstance(self.format, dict):
            schema = checked_schema(self.format, "format")
        elif self.format in ("", "json"):
            schema = ANY_OBJECT if self.format else {}
        else:
            raise invalid("format", 'It must be "json" or a JSON Schema.')
        limit = self.options.num_predict
        options = self.options.sampling() | {
            "max_new_tokens": limit if limit is None or limit > 0 else 2**31,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
        return {"options": options, "schema": None if self.format == "" else schema}

    def chat(self, messages: list[Any], **fields: Any) -> ChatRequest:
        effort = self.think if isinstance(self.think, str) else None
        think = None if self.think is None else self.think not in (False, "none", "false")
        fields |= self.shared() | {"forgets": self.truncate}
        return ChatRequest(messages=messages, think=think, effort=effort, **fields)


class ChatBody(_TextBody):
    messages: list[Any] = Field([])
    tools: list[Any] = Field([])

    def reply(self) -> ChatReply:
        if not self.messages:
            return ChatReply(Request(), False, self.keep_alive)
        messages = checked_messages(list(map(_as_openai, self.messages)))
        tools = [{"type": "function", **x} if isinstance(x, dict) else x for x in self.tools]
        return ChatReply(self.chat(messages, tools=read_tools(tools)), self.stream, self.keep_alive)


def _as_openai(message: Any) -> Any:
    """Ollama's clients leave an empty content out."""
    if not isinstance(message, dict):
        return message
    role, content = message.get("role"), message.get("content")
    changed = {"role": role.lower() if isinstance(role, str) else role}
    changed |= {"content": "" if content is None else content}
    return message | changed | {"name": message.get("tool_name") or message.get("name")}


class GenerateBody(_TextBody):
    NEUTRAL: ClassVar = {"suffix": "", "template": "", "images": []}

    prompt: str = ""
    system: str = ""
    raw: bool = False
    context: list[int] = Field([], fail_fast=True)

    def reply(self) -> GenerateReply:
        request = Request()
        if self.prompt and self.raw:
            request = CompletionRequest(prompts=[self.prompt], **self.shared())
        elif self.prompt:
            messages = messages_in(self.context)
            if self.system:
                earlier = [each for each in messages if each["role"] != "system"]
                messages = [{"role": "system", "content": self.system}, *earlier]
            messages.append({"role": "user", "content": self.prompt})
            plain = "".join(
                each["content"] + "\n\n" * (each["role"] == "system") for each in messages
            )
            request = self.chat(messages, or_prompt=plain)
        return GenerateReply(request, self.stream and bool(self.prompt), self.keep_alive)
