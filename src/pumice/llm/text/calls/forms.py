"""Finds out how a model's template offers tools, and in which form the model writes a call.

A template shows its form in two places: in the instructions that it adds for tools, and in the way
that it writes an earlier call. Both are found by rendering a tiny chat with and without them.
"""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from pumice.llm.text import markers
from pumice.llm.text.calls.parser import Parser
from pumice.llm.text.calls.reading import Call

Json = dict[str, Any]
Render = Callable[[list[Json], list[Json] | None], str]


class Form(NamedTuple):
    """A call is its `opener`, a body and its `closer`."""

    opener: str
    body: Literal["object", "list", "named", "parameter tags", "param tags"]
    closer: str = ""
    key: str = "arguments"
    """Under which a JSON object has the arguments."""
    is_bare: bool = False
    """Whether a call at the start of an answer needs no opener."""


HERMES = Form(markers.CALL, "object", markers.END_CALL)
QWEN_TAGS = Form(markers.CALL, "parameter tags", markers.END_CALL)
MINICPM = Form("<function", "param tags")
LLAMA = Form(markers.PYTHON_TAG, "object", key="parameters", is_bare=True)
MISTRAL_LIST = Form(markers.MISTRAL_CALLS, "list")
MISTRAL_NAMED = Form(markers.MISTRAL_CALLS, "named")
GRANITE = Form(markers.BARRED_CALL, "list")
PHI = Form(markers.BARRED_CALL, "list", markers.END_BARRED_CALL)


class Calling(NamedTuple):
    form: Form
    place: Literal["variable", "variable with reminder", "system field", "system text"]
    """Where the tools go. In the system message's text they come with pumice's own instructions.

    Granite 3's templates need a reminder: they say how to call only in their own system message.
    """
    shows_calls: bool
    """Whether the template writes the calls of earlier turns."""


# What gives each form away in a rendered chat. The first match counts.
_SIGNS = {
    r"<function=[^>]*>\s*<parameter=": QWEN_TAGS,
    r"<function name=[^>]*>\s*<param name=": MINICPM,
    r"""<tool_call>[\s\[]*\{\s*["']|<function=[^>]*>\s*\{""": HERMES,
    r"\[TOOL_CALLS\] ?\[\s*\{": MISTRAL_LIST,
    r"\[TOOL_CALLS\]\w+\[(ARGS|CALL_ID)\]": MISTRAL_NAMED,
    r"<\|tool_call\|>( followed by a JSON list|\s*\[)": GRANITE,
    r'\{"name": [^,]*, "parameters":(?! \{"type": "object")': LLAMA,
}
_MARKUP = re.compile(
    r"<[^\s<>=/][^\s<>=]*>?|\[[A-Z_]{4,}\]|```\w*|>>>"  # tags, [TOOL_CALLS] and fences
    r"|\w+\(\w+ ?=|Action Input:"  # a call as in Python, or as in ReAct
    r'|\{"(?:tool|action|tool_name|function_name|tool_calls)":'  # JSON with other keys
)
# Such markup only frames the list of tools, or the thinking.
_FRAME = re.compile(r"tools|functions|response|result|^\W*tool\W*$|^</?think>$", re.I)

_SAMPLE = Call("sample_tool", {"sample_key": "sample_value"})
_SCHEMA = {
    "type": "object",
    "properties": {"sample_key": {"type": "string", "description": "Any"}},
    "required": ["sample_key"],
}
_FUNCTION = {"name": _SAMPLE.name, "description": "Any", "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_QUESTION = {"role": "user", "content": "Question"}
_CHAT = [_QUESTION, {"role": "assistant", "content": "Answer"}]
_RULED = [{"role": "system", "content": "Rules"}, *_CHAT]
_CALLED: list[Json] = [
    _QUESTION,
    {"role": "assistant", "tool_calls": [{"function": _SAMPLE._asdict()}]},
]


def find_calling(render: Render) -> Calling:
    """`render(messages, tools)` gives no text if the template refuses or drops any of them."""
    instructed = render(_CHAT, _TOOLS)
    called = render(_CALLED, _TOOLS if instructed else None)
    if not instructed:
        system = {"role": "system", "content": "Rules", "tools": _SAMPLE.name}
        if f"<|tool|>{_SAMPLE.name}" in render([system, *_CHAT], None):
            return Calling(PHI, "system field", bool(called))
        return Calling(HERMES, "system text", bool(called))
    turn = called[instructed.find("Answer") :]
    for text in (turn, instructed):
        for sign, form in _SIGNS.items():
            if not re.search(sign, text):
                continue
            if form is GRANITE and not called and form.opener not in render(_RULED, _TOOLS):
                return Calling(form, "variable with reminder", False)
            return Calling(form, "variable", bool(called))
    if _SAMPLE in Parser({_SAMPLE.name: _SCHEMA}).feed(turn):
        return Calling(LLAMA._replace(key="arguments"), "variable", True)
    usual = set(_MARKUP.findall(render(_RULED, None)))
    others = {each for each in _MARKUP.findall(turn + instructed) if not _FRAME.search(each)}
    # A template that shows no form at all gets the benefit of the doubt.
    return Calling(HERMES, "system text" if others - usual else "variable", bool(called))
