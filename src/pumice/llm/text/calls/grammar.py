"""Writes the grammar that holds a chat's answer to a schema, or its calls to their tools' schemas.

The grammar is in llguidance's dialect of Lark. It leaves the model's thinking free, and asks for
calls in the form that the model was trained on. Whatever `Parser` would take for a call under the
constraint's `signs` is held to the schema, so nothing unchecked can pass for one.
"""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from pumice.llm.schemas import derived_rule, enforceable
from pumice.llm.text.calls.argument_types import Schema
from pumice.llm.text.calls.forms import HERMES, Form
from pumice.llm.text.calls.parser import Signs
from pumice.llm.text.calls.reading import OPENERS, Tools
from pumice.llm.text.markers import END_FUNCTION, END_THINK, MISTRAL_ARGUMENTS, THINK

Thinking = Literal["open", "possible", "off", "past"]
"""Whether the prompt has opened it, the model may or may not think, or the answer has begun."""

_SPACE = r"[\s\x1c-\x1f]"  # what `str.lstrip` takes
_TERMINALS = (
    "TEXT: /(?s:.*)/",
    r"NO_TAG: TEXT & ~/(?s:.*)<\/?param(?s:.*)/",
    r"NO_XML: NO_TAG & ~/(?s:.*)(CDATA\[|\]\]>)(?s:.*)/",
    "GAP: /[ \\n]{1,4}/",
    f"BLANK: /{_SPACE}+/",
    f"NO_OBJECT: /{_SPACE}*([^{{{_SPACE}](?s:.*))?/",
)
_PLAIN_NAME = re.compile(r"[\w.:/-]+")
_PLAIN_WORD = re.compile(r"[^<\]\n]+")
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_DEFINITIONS = ("$defs", "definitions")
_OF_FLAT_OBJECTS = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    *_DEFINITIONS,
    *_NOTES,
}
_ANY_TEXT, _JSON = "any text", "JSON"


class Constraint(NamedTuple):
    tools: Tools = {}  # noqa: RUF012
    """Those that may be called, with schemas from `arguments_schema`."""
    form: Form = HERMES
    must_call: bool = False
    several_calls: bool = True
    schema: Schema | None = None
    """What an answer that is no call must fit."""

    @property
    def signs(self) -> Signs:
        form = self.form
        # MiniCPM's opener is only the start of one of the parser's.
        opener = next(each for each in OPENERS[::-1] if each.startswith(form.opener))
        return Signs(opener, form.key if form.is_bare else None, self.schema is not None)

    def grammar(self, thinking: Thinking, controls: Mapping[str, int]) -> str:
        """`controls` has the ids of the markers that the grammar must name as tokens."""
        return _Writer(self, controls).grammar(thinking)


def arguments_schema(parameters: Schema, strict: bool) -> Schema:
    """What a tool's arguments are held to. A strict tool's raises ValueError if that can't be done.

    Where a schema lists its parameters and says nothing of others, the model may add none.
    """
    schema = {"type": "object", **parameters}
    listed = schema.get("properties", None if parameters else {})
    needed = schema.get("required", [])
    is_flat = schema.keys() <= _OF_FLAT_OBJECTS and isinstance(listed, dict)
    if is_flat and isinstance(needed, list) and set(map(str, needed)) <= set(listed or ()):
        schema = {**schema, "properties": listed}
        schema.setdefault("additionalProperties", False)
    try:
        if schema["type"] != "object":
            raise ValueError('The type of the parameters must be "object".')
        enforceable(schema)
    except ValueError:
        if strict:
            raise
        return {"type": "object"}
    return schema


class _Writer:
    """Its methods return an expression, and add the rules that this needs to `_rules`."""

    def __init__(self, constraint: Constraint, controls: Mapping[str, int]) -> None:
        self._wanted, self._form, self._controls = constraint, constraint.form, controls
        longest_first = sorted(controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._rules: dict[tuple[str, str], str] = {}

    def grammar(self, thinking: Thinking) -> str:
        is_free = self._wanted.schema is None and not self._wanted.must_call
        answer = self._rule(self._free() if is_free else self._forced())
        thought = self._until(END_THINK)
        if thinking == "open":
            answer = f"{thought} {answer}"
        elif thinking == "possible" or (is_free and thinking == "off"):
            opening = self._until(THINK, "BLANK" if is_free else "GAP")
            answer = f"({opening} {thought})? {answer}"
        rules = [f"{name}{kind}: {body}" for (kind, body), name in self._rules.items()]
        return "\n".join([f"start: {answer}", *rules, *_TERMINALS])

    def _free(self) -> str:
        """Any text, which may lead up to calls."""
        text, calls = "NO_OBJECT" if self._form.is_bare else "TEXT", self._calls()
        choices = [f"{text}?", f"{self._until(self._form.opener, text)} {calls}"]
        return " | ".join([*choices, f"GAP? {calls}"] if self._form.is_bare else choices)

    def _forced(self) -> str:
        """Calls or JSON, with no other words."""
        choices = []
        if self._wanted.schema is not None and not self._wanted.must_call:
            choices.append(self._rule(derived_rule(self._wanted.schema, dict)))
        if self._wanted.tools:
            opener = self._fixed(self._form.opener)
            choices.append(f"({opener}){'?' if self._form.is_bare else ''} {self._calls()}")
        # Models put blank lines behind their thinking, and SentencePiece starts with a space.
        return f"GAP? ({' | '.join(choices)})"

    def _calls(self) -> str:
        """All that follows the first opener."""
        form, several = self._form, self._wanted.several_calls
        one = self._rule(" | ".join(self._call(*tool) for tool in self._wanted.tools.items()))
        if form.body == "list":
            more = f'("," " "? {one})*' if several else ""
            closer = f"({self._fixed(form.closer)})?" if form.closer else ""
            return f'" "? "[" {one} {more} "]" {closer}'
        if form.closer:
            one = self._rule(f"GAP? {one} GAP? {self._fixed(form.closer)}")
        between = '";" GAP?' if form.is_bare else f"GAP? {self._fixed(form.opener)}"
        return f"{one} ({between} {one})* GAP?" if several else one

    def _call(self, name: str, schema: Schema) -> str:
        body = self._form.body
        if body in ("object", "list"):
            return self._rule(derived_rule(schema, partial(_whole_call, name, self._form.key)))
        if not _PLAIN_NAME.fullmatch(name):
            raise ValueError(f"This model can't call a tool named {name!r:.80}. Use a plain name.")
        if body == "named":
            arguments = self._rule(derived_rule(schema, dict))
            return f"{self._fixed(name + MISTRAL_ARGUMENTS)} {arguments}"
        head, end = (
            (f"<function={name}>\n", "\n") if body == "parameter tags" else (f' name="{name}">', "")
        )
        # Where bare text can't be held to the schema, the arguments come as JSON inside the tags.
        tags = self._tags(schema)
        if tags is None:
            tags = f"{self._rule(derived_rule(schema, dict))} {self._fixed(end)}"
        return f"{self._fixed(head)} {tags} {self._fixed(END_FUNCTION)}"

    def _tags(self, schema: Schema) -> str | None:
        """A tag for each argument, or None if the schema is beyond that."""
        listed = schema.get("properties", {})
        if not schema.keys() <= _OF_FLAT_OBJECTS or schema.get("additionalProperties", True):
            return None
        kinds = {name: _bare_values(each, schema) for name, each in listed.items()}
        if None in kinds.values() or not all(re.fullmatch(r"[\w.-]+", name) for name in kinds):
            return None
        tags = []
        for name, kind in kinds.items():
            if self._form.body == "parameter tags":
                head, closer, gap = f"<parameter={name}>\n", "</parameter>", "\n"
            else:
                head, closer, gap = f'<param name="{name}">', "</param>", ""
            if kind == _ANY_TEXT and self._form.body == "parameter tags":
                value = self._until(closer, "NO_TAG")
            elif kind == _ANY_TEXT:
                section = f"{self._fixed('<![CDATA[')} {self._until(']]>', 'NO_XML')}"
                value = f"({self._until(closer, 'NO_XML')} | {section} {self._fixed(closer)})"
            elif kind == _JSON:
                part = derived_rule(schema, partial(_parameter, name))
                value = f"{self._rule(part)} {self._fixed(gap + closer)}"
            else:
                value = f"({' | '.join(map(_quoted, kind or ()))}) {self._fixed(gap + closer)}"
            optional = "" if name in schema.get("required", ()) else "?"
            tags.append(f"({self._fixed(head)} {value} {self._fixed(gap)}){optional}")
        return " ".join(tags)

    def _until(self, marker: str, text: str = "TEXT") -> str:
        """`text` up to the first marker, which may come as its token or letter by letter."""
        spelt = self._rule(f"{text}? {_quoted(marker)}", "[lazy]")
        if marker not in self._controls:
            return spelt
        return self._rule(f"{spelt} | {text}? <[{self._controls[marker]}]>")

    def _fixed(self, text: str) -> str:
        pieces = filter(None, self._control.split(text))
        return " ".join(
            f"<[{self._controls[x]}]>" if x in self._controls else _quoted(x) for x in pieces
        )

    def _rule(self, body: str, kind: str = "") -> str:
        return self._rules.setdefault((kind, body), f"rule{len(self._rules)}")


def _whole_call(name: str, key: str, arguments: Schema) -> Schema:
    fields = {"name": {"const": name}, key: arguments}
    return {
        "type": "object",
        "properties": fields,
        "required": [*fields],
        "additionalProperties": False,
    }


def _parameter(name: str, arguments: Schema) -> Any:
    return arguments["properties"][name]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _bare_values(schema: Any, root: Schema, depth: int = 0) -> str | tuple[str, ...] | None:
    """What a tag may hold for `typed_argument` to read a valid value: text, JSON or some words."""
    if not isinstance(schema, Mapping) or depth > 4:
        return None
    keys, types = schema.keys() - _NOTES, schema.get("type", "string")
    types = set(types) if isinstance(types, list) else {types}
    if keys == {"$ref"}:
        group, _, name = schema["$ref"].removeprefix("#/").partition("/")
        known = root.get(group) if group in _DEFINITIONS else None
        return _bare_values((known or {}).get(name), root, depth + 1)
    if keys == {"anyOf"}:
        kinds = [_bare_values(each, root, depth + 1) for each in schema["anyOf"]]
        words = tuple(word for kind in kinds if isinstance(kind, tuple) for word in kind)
        others = {kind for kind in kinds if not isinstance(kind, tuple)}
        if others == {_JSON} and set(words) <= {"null"}:
            return _JSON
        return _ANY_TEXT if others == {_ANY_TEXT} else None if others else words
    if keys <= {"type"} and types <= {"string", "null"}:
        return _ANY_TEXT if "string" in types else ("null",)
    if "string" not in types:
        return _JSON
    if keys - {"type"} in ({"enum"}, {"const"}):
        words = tuple(schema.get("enum", [schema.get("const")]))
        if words and all(isinstance(x, str) and _PLAIN_WORD.fullmatch(x) for x in words):
            return words
    return None
