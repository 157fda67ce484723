"""/v1/responses, without stored state: the client sends the whole conversation each time."""

import itertools
import time
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from pumice.llm.text.calls.parser import Part, Text
from pumice.server.errors import ApiError, invalid, unsupported
from pumice.server.fields import Body, Fields, Rivals, Sampling, Whole, checked_messages, read_tools
from pumice.server.openai.bodies import HARMLESS, read_format, thinks_at
from pumice.server.openai.chunks import as_text
from pumice.server.reply import Json, Reply, new_id
from pumice.server.request import ChatRequest, Finish, Piece

_NO_STATE = "This server stores nothing: send the whole conversation as input."


class _Reasoning(Fields):
    effort: str | None = None


class _Text(Fields):
    format: Any = Field(default={"type": "text"})


class ResponsesBody(Body, Sampling):
    HARMLESS: ClassVar = {*HARMLESS, "stream_options", "truncation", "max_tool_calls"}
    NEUTRAL: ClassVar = {"background": False}

    input: Any
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: Whole | None = Field(None, ge=1)
    tools: list[Any] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = Field([])
    top_logprobs: Rivals = 0
    previous_response_id: Any = None
    conversation: Any = None

    def reply(self) -> Reply:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                raise unsupported(name, _NO_STATE)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        tools = [_as_in_chats(tool, index) for index, tool in enumerate(self.tools)]
        has_odds = self.top_logprobs or "message.output_text.logprobs" in self.include
        options = {"max_new_tokens": self.max_output_tokens}
        options["logprobs"] = self.top_logprobs if has_odds else None
        request = ChatRequest(
            messages=checked_messages(system + _messages(self.input), "input"),
            tools=read_tools(tools, self.tool_choice, self.parallel_tool_calls),
            schema=read_format(self.text.format, "text.format"),
            think=thinks_at(self.reasoning.effort),
            effort=self.reasoning.effort,
            continues=False,
            options=self.sampling() | options,
        )
        echoed = {"instructions", "max_output_tokens", "temperature", "top_p", "text", "reasoning"}
        echoed |= {"tools", "tool_choice", "parallel_tool_calls"}
        return _ResponseReply(request, self.stream, self.model_dump(include=echoed))


def _as_in_chats(tool: Any, index: int) -> Json:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        raise unsupported(f"tools[{index}]", 'Only tools of the type "function" are.')
    fields = ("name", "description", "parameters", "strict")
    return {"type": "function", "function": {name: tool[name] for name in fields if name in tool}}


def _messages(given: Any) -> list[Json]:
    """An answer's thinking, text and calls are separate items. They become one turn."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list) or not given:
        raise invalid("input", "It must be a string, or a list of items.")
    messages: list[Json] = []

    def turn(*unless: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(last.get(name) for name in unless):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(given):
        match item:
            case {"type": "function_call", "name": name, "arguments": arguments}:
                call = {
                    "id": item.get("call_id"),
                    "function": {"name": name, "arguments": arguments},
                }
                turn().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "output": output}:
                messages.append(
                    {"role": "tool", "content": output, "tool_call_id": item.get("call_id")}
                )
            case {"type": "reasoning"}:
                parts = item.get("content") or item.get("summary")
                texts = (
                    [x.get("text") for x in parts if isinstance(x, dict)]
                    if isinstance(parts, list)
                    else []
                )
                if thought := "".join(text for text in texts if isinstance(text, str)):
                    turn("content", "tool_calls", "reasoning_content")["reasoning_content"] = (
                        thought
                    )
            case {"role": "assistant", "content": content}:
                turn("content")["content"] = content
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": content})
            case {"type": "item_reference"}:
                raise unsupported(f"input[{index}]", _NO_STATE)
            case _:
                reason = "It must be a message, reasoning, or a function's call or output."
                raise invalid(f"input[{index}]", reason)
    if not messages:
        raise invalid("input", "It has no message.")
    return messages


class _ResponseReply(Reply):
    """Builds the output's items as the events tell of them. A whole answer drops the events."""

    def __init__(self, request: ChatRequest, streams: bool, echoed: Json) -> None:
        super().__init__(request, streams)
        self._head = echoed | {"id": new_id("resp_"), "object": "response", "store": False}
        self._head["created_at"] = int(time.time())
        self._items: list[Json] = []
        self._open: str | None = None  # the field whose text goes to the last item
        self._texts: list[str] = []
        self._odds: list[Json] = []  # of the tokens whose text is yet to come
        self._is_cut_off = self._has_begun = False
        self._numbers = itertools.count()

    def whole(self, answers: list[Piece], finish: Finish) -> Json:
        *_, last = itertools.chain(self.chunks(answers[0]), self.chunks(finish))
        return dict(last["response"])

    def chunks(self, event: Piece | Finish) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            for kind in ("created", "in_progress"):
                yield self._event(kind, response=self._response("in_progress"))
        if isinstance(event, Piece):
            self._is_cut_off = event.reason == "length"
            self._odds += [each.with_rivals() for each in event.odds]
            for part in event.parts:
                yield from self._add(part)
            return
        if all(item["type"] == "reasoning" for item in self._items):
            yield from self._add(Text("content", ""))
        status = "incomplete" if self._is_cut_off else "completed"
        yield from self._close(status)
        ending = {"incomplete_details": {"reason": "max_output_tokens"}} if self._is_cut_off else {}
        yield self._event(status, response=self._response(status, usage=_usage(event), **ending))

    def failure(self, error: ApiError) -> Json:
        """OpenAI's client raises for any event that has an "error"."""
        reason = {"code": "server_error", "message": str(error)}
        return self._event("failed", response=self._response("failed", error=reason)) | error.body()

    def framed(self, chunk: Json) -> bytes:
        return f"event: {chunk['type']}\n".encode() + super().framed(chunk)

    def _add(self, part: Part) -> Iterator[Json]:
        if not isinstance(part, Text):
            yield from self._close()
            call = {"call_id": new_id("call_"), "name": part.name, "arguments": ""}
            yield self._begin("fc_", type="function_call", **call)
            arguments = self._items[-1]["arguments"] = as_text(part)
            yield self._of_item("function_call_arguments.delta", delta=arguments)
            yield self._of_item("function_call_arguments.done", arguments=arguments, name=part.name)
            yield self._end("completed")
            return
        if self._open != part.field:
            yield from self._close()
            self._open = part.field
            if part.field == "content":
                yield self._begin("msg_", type="message", role="assistant", content=[])
            else:
                yield self._begin("rs_", type="reasoning", summary=[], content=[])
            yield self._of_text("content_part.added", part=self._part())
            self._items[-1]["content"] = [self._part()]
        self._texts.append(part.text)
        if part.field == "content":
            odds, self._odds = self._odds, []
            self._items[-1]["content"][0]["logprobs"] += odds
            yield self._of_text("output_text.delta", delta=part.text, logprobs=odds)
        else:
            yield self._of_text("reasoning_text.delta", delta=part.text)

    def _close(self, status: str = "completed") -> Iterator[Json]:
        if self._open:
            (part,) = self._items[-1]["content"]
            part["text"], self._texts, self._open = "".join(self._texts), [], None
            yield self._of_text(
                f"{part['type']}.done", text=part["text"], logprobs=part.get("logprobs", [])
            )
            yield self._of_text("content_part.done", part=part)
            yield self._end(status)

    def _part(self) -> Json:
        if self._open == "content":
            return {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        return {"type": "reasoning_text", "text": ""}

    def _begin(self, prefix: str, **fields: Any) -> Json:
        self._items.append({"id": new_id(prefix), "status": "in_progress", **fields})
        index = len(self._items) - 1
        return self._event("output_item.added", output_index=index, item=dict(self._items[-1]))

    def _end(self, status: str) -> Json:
        self._items[-1]["status"] = status
        index = len(self._items) - 1
        return self._event("output_item.done", output_index=index, item=self._items[-1])

    def _of_text(self, kind: str, **fields: Any) -> Json:
        return self._of_item(kind, content_index=0, **fields)

    def _of_item(self, kind: str, **fields: Any) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str, **fields: Any) -> Json:
        state = {"model": self.model, "status": status, "output": list(self._items)}
        return self._head | state | dict.fromkeys(("error", "incomplete_details", "usage")) | fields


def _usage(finish: Finish) -> Json:
    return {
        "input_tokens": finish.prompt_tokens,
        "input_tokens_details": {"cached_tokens": finish.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": finish.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
        "total_tokens": finish.prompt_tokens + finish.completion_tokens,
    }
