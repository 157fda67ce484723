"""An answer's events as OpenAI's JSON objects, whole or in chunks."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from pumice.llm.text.calls.parser import Part, Text, joined
from pumice.llm.text.calls.reading import Call
from pumice.server.engine import Event, Finish
from pumice.server.request import ChatRequest, Request

Json = dict[str, Any]


class Shapes:
    """Of one answer."""

    def __init__(self, request: Request, model: str) -> None:
        self._is_chat = isinstance(request, ChatRequest)
        self._streams_usage = request.stream_options.include_usage
        identity = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        self._calls = 0

    def whole(self, parts: list[Part], finish: Finish) -> Json:
        content = joined(parts, "content")
        if self._is_chat:
            message: Json = {"role": "assistant", "content": content}
            if reasoning := joined(parts, "reasoning_content"):
                message["reasoning_content"] = reasoning
            if calls := [_tool_call(part) for part in parts if isinstance(part, Call)]:
                message |= {"content": content or None, "tool_calls": calls}
            kind, choice = "chat.completion", _choice(finish.reason, message=message)
        else:
            kind, choice = "text_completion", _choice(finish.reason, text=content)
        return self._head | {"object": kind, "choices": [choice], "usage": _usage(finish)}

    def opening_chunks(self) -> Iterator[Json]:
        if self._is_chat:
            yield self._chunk({"role": "assistant", "content": ""})

    def chunks(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Finish):
            yield self._chunk({}, event.reason)
            if self._streams_usage:
                yield self._chunk({}) | {"choices": [], "usage": _usage(event)}
            return
        for part in event:
            if isinstance(part, Text):
                yield self._chunk({part.field: part.text})
            else:
                yield self._chunk({"tool_calls": [{"index": self._calls} | _tool_call(part)]})
                self._calls += 1

    def _chunk(self, delta: Json, reason: str | None = None) -> Json:
        if self._is_chat:
            kind, choice = "chat.completion.chunk", _choice(reason, delta=delta)
        else:
            kind, choice = "text_completion", _choice(reason, text=delta.get("content", ""))
        chunk: Json = self._head | {"object": kind, "choices": [choice]}
        return chunk | {"usage": None} if self._streams_usage else chunk


def _choice(reason: str | None, **fields: Any) -> Json:
    return {"index": 0, **fields, "logprobs": None, "finish_reason": reason}


def _tool_call(call: Call) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def _usage(finish: Finish) -> Json:
    return {
        "prompt_tokens": finish.prompt_tokens,
        "completion_tokens": finish.completion_tokens,
        "total_tokens": finish.prompt_tokens + finish.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": finish.cached_tokens},
    }
