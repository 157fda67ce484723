"""Writes tools, calls and results into the messages, where a template has no place for them."""

import json
from dataclasses import replace
from itertools import groupby
from typing import Any

from pumice.llm.text.calls.forms import Calling, Form
from pumice.llm.text.messages import RESULT_ROLES, Call, Message

Tools = list[dict[str, Any]]

_INSTRUCTIONS = """You can call these tools:
<tools>
{tools}
</tools>

If one of them helps with the user's request, call it by answering in this form:
<tool_call>
{{"name": "TOOL", "arguments": {{"PARAMETER": "VALUE"}}}}
</tool_call>
You then get its result, with which you answer the user. If no tool helps, answer as usual."""

_REMINDER = "When you need a tool, respond with <|tool_call|> followed by a JSON list of calls."
_PHI_SYSTEM = "You are a helpful assistant with some tools."  # as in Phi-4-mini's model card


def spelt_out(
    messages: list[Message], tools: Tools | None, calling: Calling
) -> tuple[list[Message], Tools | None]:
    """The messages for the template, and the tools that are left for it to show."""
    is_generic = calling.place == "system text"
    has_calls = any(message.calls for message in messages)
    if (tools and is_generic) or (has_calls and not calling.shows_calls):
        messages = [_with_calls_as_text(message, calling.form) for message in messages]
        if is_generic:
            messages = _with_results_as_text(messages)
    if tools and calling.place == "variable with reminder" and messages[0].role == "system":
        reminded = replace(messages[0], content=_paragraphs(messages[0].content, _REMINDER))
        return [reminded, *messages[1:]], tools
    if not tools or calling.place.startswith("variable"):
        return messages, tools
    first, *rest = messages if messages[0].role == "system" else [Message("system"), *messages]
    functions = [tool.get("function", tool) for tool in tools]
    if not is_generic:
        fields = {**first.fields, "tools": _json(functions)}
        return [replace(first, content=first.content or _PHI_SYSTEM, fields=fields), *rest], None
    instructions = _INSTRUCTIONS.format(tools="\n".join(map(_json, functions)))
    return [replace(first, content=_paragraphs(first.content, instructions)), *rest], None


def _with_calls_as_text(message: Message, form: Form) -> Message:
    def written(call: Call) -> dict[str, Any]:
        return {"name": call.name, form.key: call.arguments}

    if not message.calls:
        return message
    if form.body == "list":
        text = form.opener + _json([*map(written, message.calls)]) + form.closer
    elif form.is_bare:
        text = "; ".join(_json(written(call)) for call in message.calls)
    else:
        text = "\n".join(f"<tool_call>\n{_json(written(c))}\n</tool_call>" for c in message.calls)
    return replace(message, content=_paragraphs(message.content, text), calls=())


def _with_results_as_text(messages: list[Message]) -> list[Message]:
    """The results of one turn's calls become one message from the user."""
    changed = []
    for are_results, group in groupby(messages, lambda message: message.role in RESULT_ROLES):
        run = list(group)
        if are_results:
            texts = (f"<tool_response>\n{_text(each.content)}\n</tool_response>" for each in run)
            run = [Message("user", "\n".join(texts), place=run[0].place)]
        changed += run
    return changed


def _paragraphs(first: Any, second: str) -> str:
    return f"{_text(first)}\n\n{second}" if first else second


def _text(content: Any) -> str:
    return content if isinstance(content, str) else _json(content)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
