"""Reads the tool calls at the start of a model's text, in any of the forms of `forms.py`.

A client runs whatever call it gets, so nothing is guessed. Text that can be read as two different
calls is no call, and neither is anything that lies inside a broken one.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from pumice.llm.text.calls.argument_types import Schema, has_parameter, leading_json, typed_argument
from pumice.llm.text.markers import (
    BARRED_CALL,
    CALL,
    END_BARRED_CALL,
    END_CALL,
    END_FUNCTION,
    FUNCTIONS,
    MISTRAL_CALLS,
    PYTHON_TAG,
)

# The JSON Schema of each tool's arguments, by the tool's name.
Tools = Mapping[str, Schema]

_PREFIXES = (CALL, PYTHON_TAG, BARRED_CALL, MISTRAL_CALLS)
OPENERS = (*_PREFIXES, *FUNCTIONS)

_NAME = r"""\s*(?P<quote>["']?)(?P<name>[^<>"'\s](?:[^<>"'\n]*[^<>"'\s])?)(?P=quote)\s*>"""
_FUNCTION = re.compile(rf"<function(?: name)?={_NAME}")
_PARAMETER = re.compile(rf"<(?P<tag>parameter|param)(?: name)?={_NAME}")
# A value may itself spell its closing tag, so that counts only before the call's next tag.
_END_OF_VALUE = r"</{0}>(?=\s*(?:<{0}[= ]|</function>))"
_CDATA = re.compile(r"\s*<!\[CDATA\[(.*?)\]\]>\s*</param>", re.DOTALL)
_STRAY_CDATA = re.compile(r"(\A|<param [^<>]*>\s*)<!\[CDATA\[|\]\]>\Z|</param>\s*</function>")
_PARAMETER_TAG = r"</?param(?:eter)?(?:>|(?: name)?=[^<>\n]*>?)"
_TAG_ON_EDGE_OF_LINE = re.compile(rf"^ *{_PARAMETER_TAG}|{_PARAMETER_TAG} *$", re.MULTILINE)
_JSON_CALL = re.compile(r"""[\s\[]*\{\s*["']?(name|type|arguments|parameters)\b""")
_NAMED = re.compile(r"(?P<name>[^\s\[\]]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")
_SPACE, _SPARE_BRACES = re.compile(r"\s*"), re.compile(r"[\s}]*")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Found(NamedTuple):
    """What a text holds up to `end`. If it has no calls, that much of it is plain text."""

    calls: list[Call]
    end: int


def read_calls(text: str, tools: Tools, ended: bool) -> Found | None:
    """Reads from the start of `text`. Gives None while the answer depends on what follows.

    `ended` says that nothing follows. A call starts with one of `OPENERS`, or is bare JSON.
    """
    opener = next((each for each in _PREFIXES if text.startswith(each)), "")
    body = text[len(opener) :].lstrip()
    is_tagged = body.startswith(FUNCTIONS)
    is_named = opener == MISTRAL_CALLS and bool(re.match(r"[^\[{]", body))
    if not (is_tagged or is_named or re.match(r"(\[\s*)?\{", body)):
        may_start = body.rstrip() == "[" or any(each.startswith(body) for each in FUNCTIONS)
        return None if may_start and not ended else Found([], len(opener))
    reader = _Reader(text, len(text) - len(body), tools, ended)
    try:
        if opener == CALL:
            calls = reader.wrapped()
        elif is_tagged:
            calls = reader.lone_function()
        elif is_named:
            calls = reader.named()
        else:
            calls = reader.lone_json(END_BARRED_CALL if opener == BARRED_CALL else END_CALL)
    except ValueError:
        return Found([], _end_of_broken(text, opener, is_tagged)) if ended else None
    offered = [call for call in calls if call and call.name in tools]
    return Found(offered if len(offered) == len(calls) else [], reader.at)


def _end_of_broken(text: str, opener: str, is_tagged: bool) -> int:
    """Where a malformed call ends. A call that it quotes in an argument lies before that."""
    if opener == CALL:
        strings = "" if is_tagged else r'|"(?:[^"\\\n]|\\.)*"?'
        pattern = f"(?P<opens>{CALL})|(?P<closes>{END_CALL}){strings}"
    elif is_tagged:
        pattern = f"(?P<opens><function[= ])|(?P<closes>{END_FUNCTION})"
    else:
        # A bare call has no end that could be trusted. Other text in braces is read as usual.
        is_call = _JSON_CALL.match(text, len(opener)) or _NAMED.match(text, len(opener))
        return len(text) if is_call else len(opener)
    depth = 0
    for mark in re.finditer(pattern, text):
        depth += bool(mark["opens"]) - bool(mark["closes"])
        if mark["closes"] and depth == 0:
            return mark.end()
    return len(text)


class _Reader:
    """Its methods read on from `at`, and raise ValueError if the text is malformed or unfinished.

    They give None in place of a call for JSON that is well-formed, but is something else.
    """

    def __init__(self, text: str, at: int, tools: Tools, ended: bool) -> None:
        self.at = at
        self._text = text
        self._tools = tools
        self._ended = ended

    def wrapped(self) -> list[Call | None]:
        """The calls after `<tool_call>`. Models are apt to leave out the tag that closes it."""
        calls: list[Call | None] = []
        while not self._takes(END_CALL):
            if calls and (self._sees(CALL) or (self._ended and not self._rest())):
                break
            if self._sees(*FUNCTIONS):
                calls.append(self._function())
            else:
                calls += self._json_calls()
                self.at = self._after(_SPARE_BRACES)
                self._takes(",")
        return calls

    def lone_function(self) -> list[Call | None]:
        call = self._function()
        self._refuse_sequel("<param", "</param", may_follow=END_CALL)
        self._takes(END_CALL)
        return [call]

    def named(self) -> list[Call | None]:
        name = self._match(_NAMED)["name"]
        call = self._json_call({"name": name, "arguments": self._json()})
        self._refuse_sequel(*',:"', may_follow="")
        return [call]

    def lone_json(self, closer: str) -> list[Call | None]:
        calls = self._json_calls()
        if all(call and call.name in self._tools for call in calls):
            end, self.at = self.at, self._after(_SPARE_BRACES)
            self._refuse_sequel(*',:"]', may_follow=closer)
            if not self._takes(closer):
                self.at = max(end, len(self._text[: self.at].rstrip()))
        return calls

    def _refuse_sequel(self, *sequels: str, may_follow: str) -> None:
        """A call has no marker here to end it, and may have been closed too early."""
        rest = self._rest()
        is_open = any(each.startswith(rest) and each != rest for each in (*sequels, may_follow))
        if rest.startswith(sequels) or (is_open and not self._ended):
            raise ValueError("More of the call follows, or may.")

    def _json_calls(self) -> list[Call | None]:
        value = self._json()
        values = value if isinstance(value, list) and value else [value]
        return [self._json_call(each) for each in values]

    def _json_call(self, value: Any) -> Call | None:
        """Of `{"name": ..., "arguments": ...}`. Llama says "parameters"."""
        if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
            return None
        key = "arguments" if "arguments" in value else "parameters"
        arguments = value.get(key) if value.get(key) not in (None, "") else {}
        if isinstance(arguments, str):
            arguments = _whole_json(arguments)
        if not isinstance(arguments, dict) or value.get("type", "function") != "function":
            return None
        # Any other key may be an argument that has slipped out of its braces.
        harmless = {"name", key, "type"}
        if "id" in arguments or not has_parameter("id", self._tools.get(name, {})):
            harmless.add("id")
        return Call(name, arguments) if value.keys() <= harmless else None

    def _function(self) -> Call | None:
        name = self._match(_FUNCTION)["name"]
        if self._sees("{"):
            call = self._json_call({"name": name, "arguments": self._json()})
            if not self._takes(END_FUNCTION):
                raise ValueError("The function isn't closed.")
            return call
        arguments: dict[str, Any] = {}
        while not self._takes(END_FUNCTION):
            parameter = self._match(_PARAMETER)
            key, text = parameter["name"], self._value(parameter["tag"])
            value = typed_argument(key, text, self._tools.get(name, {}))
            if arguments.setdefault(key, value) != value:
                raise ValueError("A parameter has two values.")
        return Call(name, arguments)

    def _value(self, tag: str) -> str:
        """The text of a parameter. If one of its tags was lost, it has run into a neighbour's."""
        if tag == "param" and self._sees("<![CDATA["):
            text = self._match(_CDATA)[1]
            is_mixed = bool(_STRAY_CDATA.search(text))
            text = text.replace("]]><![CDATA[", "")  # XML splits a section in two to spell its end
        else:
            end = re.compile(_END_OF_VALUE.format(tag)).search(self._text, self.at)
            if end is None:
                raise ValueError("The parameter isn't closed.")
            text, self.at = self._text[self.at : end.start()], end.end()
            if tag == "param":
                is_mixed = bool(re.search(r"</?param\b|CDATA\[|\]\]>\s*\Z", text))
            else:
                # Where tags have their own lines, one in the middle of a line belongs to the value.
                has_own_lines = text.startswith("\n") and text.endswith("\n")
                stray = _TAG_ON_EDGE_OF_LINE if has_own_lines else _PARAMETER_TAG
                is_mixed = bool(re.search(stray, text))
                text = text.removeprefix("\n").removesuffix("\n")
        if is_mixed:
            raise ValueError("The value holds a part of another parameter.")
        return text

    def _json(self) -> Any:
        value, self.at = leading_json(self._text, self._after(_SPACE))
        return value

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (match := pattern.match(self._text, self._after(_SPACE))):
            raise ValueError("A tag is missing or malformed.")
        self.at = match.end()
        return match

    def _takes(self, word: str) -> bool:
        if found := self._sees(word):
            self.at = self._after(_SPACE) + len(word)
        return found

    def _sees(self, *words: str) -> bool:
        return self._text.startswith(words, self._after(_SPACE))

    def _rest(self) -> str:
        return self._text[self.at :].lstrip()

    def _after(self, skipped: re.Pattern[str]) -> int:
        match = skipped.match(self._text, self.at)
        return match.end() if match else self.at


def _whole_json(text: str) -> Any:
    """The value that all of `text` is, or None."""
    try:
        value, end = leading_json(text := text.strip())
    except ValueError:
        return None
    return value if end == len(text) else None
