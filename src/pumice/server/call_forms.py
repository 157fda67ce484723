"""Refuses tools if a model's template asks for calls in a form that the parser can't read.

A template shows its form in two places: in the instructions that it adds for tools, and in the way
that it writes an earlier call. Both are found by rendering a tiny chat with and without them. A
template that shows no form at all is given the benefit of the doubt.
"""

import re
from collections.abc import Callable
from typing import Any

from pumice.errors import ModelError
from pumice.llm.text.calls.parser import Parser
from pumice.llm.text.calls.reading import Call
from pumice.llm.text.markers import END_THINK, THINK
from pumice.server.errors import unsupported

Json = dict[str, Any]
Render = Callable[[list[Json], list[Json] | None], str]

_SAMPLE = Call("sample_tool", {"sample_key": "sample_value"})
_SCHEMA = {
    "type": "object",
    "properties": {"sample_key": {"type": "string", "description": "Any"}},
    "required": ["sample_key"],
}
_FUNCTION = {"name": _SAMPLE.name, "description": "Any", "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_QUESTION = {"role": "user", "content": "Question"}
# Mistral's templates insist on an id of nine characters.
_CALLS = [{"id": "sample123", "type": "function", "function": _SAMPLE._asdict()}]

_PARSED_FORM = re.compile(
    r"""<tool_call>[\s\[]*\{\s*["']"""
    r"|<function(=| name=)[^>]*>\s*(<parameter=|<param name=|\{)"
    r'|\{"name": [^"]*, "parameters":'
)
_MARKUP = re.compile(
    r"<[^\s<>=/][^\s<>=]*>?|\[[A-Z_]{4,}\]|```\w*|>>>"  # tags, [TOOL_CALLS] and fences
    r"|\w+\(\w+ ?=|Action Input:"  # a call as in Python, or as in ReAct
    r'|\{"(?:tool|action|tool_name|function_name|tool_calls)":'  # JSON with other keys
)
# Such markup only frames the list of tools, or the thinking.
_FRAME = re.compile(rf"tools|functions|response|result|^\W*tool\W*$|{THINK}|{END_THINK}", re.I)


def check_call_form(render: Render) -> None:
    """`render(messages, tools)` is the model's template, without a generation prompt."""

    def text(messages: list[Json], tools: list[Json] | None = _TOOLS) -> str:
        try:
            return render(messages, tools)
        except (ValueError, ModelError):
            return ""

    chat = [_QUESTION, {"role": "assistant", "content": "Answer"}]
    instructed = text(chat)
    called = text([_QUESTION, {"role": "assistant", "content": "", "tool_calls": _CALLS}])
    turn = called[instructed.find("Answer") :] if "Answer" in instructed else called
    if _SAMPLE in Parser({_SAMPLE.name: _SCHEMA}).feed(turn) or _PARSED_FORM.search(instructed):
        return
    plain = text([{"role": "system", "content": "Rules"}, *chat], None) or text(chat, None)
    usual = set(_MARKUP.findall(plain))
    for markup in _MARKUP.findall(turn + instructed):
        if markup not in usual and not _FRAME.search(markup):
            advice = (
                f"This model's chat template asks for calls with {markup:.40}, in a form that "
                "pumice can't read. Leave tools out, or use a Qwen, Llama 3 or MiniCPM5 model."
            )
            raise unsupported("tools", advice)
