"""Reads one tool call, in the forms that Qwen and Llama models write."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from pumice.llm.text.strict_json import read_json, read_leading_json

# The JSON schema of each tool's arguments, by the tool's name.
Tools = Mapping[str, Mapping[str, Any]]

_FUNCTION = re.compile(r"<function=([^>\n]+)>\s*(.*)</function>", re.DOTALL)
# A value may itself spell the closing tag, so that counts only before another parameter or the end.
_PARAMETER = re.compile(
    r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL
)
# Qwen3.5's template spells earlier calls' scalars as Python does, and the model follows it.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def read_call(text: str, tools: Tools) -> Call | None:
    """The call that all of `text` is, if it is one of an offered tool."""
    text = text.strip()
    if match := _FUNCTION.fullmatch(text):
        return _tagged_call(match[1], match[2], tools)
    try:
        value, end = read_leading_json(text)
    except ValueError:
        return None
    return json_call(value, tools) if end == len(text) else None


def json_call(value: Any, tools: Tools) -> Call | None:
    """Of `{"name": ..., "arguments": ...}`. Llama says "parameters"."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    key = "arguments" if "arguments" in value else "parameters"
    if value["name"] not in tools or value.keys() - {"name", key, "type", "id"}:
        return None
    arguments = value.get(key, {})
    if isinstance(arguments, str):
        arguments = _json_or_text(arguments)
    return Call(value["name"], arguments) if isinstance(arguments, dict) else None


def _tagged_call(name: str, body: str, tools: Tools) -> Call | None:
    if name not in tools:
        return None
    if body.startswith("{"):
        return json_call({"name": name, "arguments": body}, tools)
    schemas = tools[name].get("properties")
    arguments, at = {}, 0
    while at < len(body):
        match = _PARAMETER.match(body, at)
        if match is None or match[1] in arguments:
            return None
        schema = schemas.get(match[1]) if isinstance(schemas, dict) else None
        arguments[match[1]] = _typed(match[2], _types(schema))
        at = match.end()
    return Call(name, arguments)


def _typed(text: str, types: list[Any]) -> Any:
    """A parameter is bare text, so only its schema tells the string "7" from the number."""
    value = _json_or_text(_PYTHON_WORDS.get(text.strip(), text))
    is_null = value is None and "null" in types
    return text if "string" in types and not is_null else value


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    types = list(_listed(schema.get("type")))
    if any(isinstance(choice, str) for choice in _listed(schema.get("enum"))):
        types.append("string")
    for option in _listed(schema.get("anyOf")) + _listed(schema.get("oneOf")):
        types += _types(option)
    return types


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _json_or_text(text: str) -> Any:
    try:
        return read_json(text)
    except ValueError:
        return text
