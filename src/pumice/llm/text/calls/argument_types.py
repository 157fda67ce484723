"""Gives an argument that a model wrote as bare text the type that its tool's JSON Schema asks for.

Only the schema can tell the string "7" from the number 7. So the text and the value that it spells
are both tried against the schema. This chooses between two readings and validates nothing: a value
that fits neither way still reaches the client, which can tell the model what is wrong with it.
"""

import ast
import json
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from pumice.llm.text.strict_json import read_json

Schema = Mapping[str, Any]
# Whether a value fits a schema. None means that the schema says nothing about it.
_Verdict = bool | None

# Templates spell the scalars of earlier calls as Python does, and models follow them.
_WORDS = {"True": True, "False": False, "None": None}
# Beside JSON Schema's names for types, tools that were written by hand have Python's.
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("string", "str"), (str,)),
    **dict.fromkeys(("number", "float"), (int, float)),
    **dict.fromkeys(("integer", "int"), (int,)),
    **dict.fromkeys(("boolean", "bool"), (bool,)),
    **dict.fromkeys(("array", "list"), (list,)),
    **dict.fromkeys(("object", "dict"), (dict,)),
    "null": (type(None),),
}
_OF_STRINGS = frozenset(("pattern", "minLength", "maxLength"))


def typed_argument(name: str, text: str, parameters: Schema) -> Any:
    """The value of one argument. Raises ValueError if it is a list or an object that is broken."""

    def fits(value: Any, by_type: bool = False) -> _Verdict:
        return _Trial(parameters, by_type).argument(name, value)

    try:
        value = _spelt(text, lambda value: bool(fits(value)))
    except ValueError:
        if text.lstrip().startswith(("[", "{")) and fits(text, by_type=True) is False:
            raise
        return text
    for by_type in (False, True):
        as_text, as_value = fits(text, by_type), fits(value, by_type)
        if as_text and as_value:
            # Digits and quotes stay as they were written, where a string will do.
            return text if type(value) in (int, float, str) else value
        if as_text or as_value:
            return text if as_text else value
    return value


def has_parameter(name: str, parameters: Schema) -> bool:
    """Whether the schema says what an argument of this name may be."""
    return _Trial(parameters, by_type=True).argument(name, "") is not None


def _spelt(text: str, is_wanted: Callable[[Any], bool]) -> Any:
    """The value that `text` spells in JSON or in Python. Raises ValueError if it spells none."""
    text = text.strip()
    if text in _WORDS:
        return _WORDS[text]
    with suppress(ValueError):
        value, end = leading_json(text)
        if end == len(text):
            return value
    if text.capitalize() in ("True", "False"):
        value = _WORDS[text.capitalize()]
    else:
        value = _python_container(text)
    if not is_wanted(value):
        raise ValueError("The schema asks for no such value.")
    return value


def _python_container(text: str) -> Any:
    """A list or a dict as Python prints it, which is how MiniCPM5's template writes them."""
    errors = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
    if text.startswith(("[", "{")):
        with suppress(*errors), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of unknown escapes in the model's strings
            value = read_json(json.dumps(ast.literal_eval(text)))
            # Python would join two strings that lack a comma, and keep the last of two equal keys.
            if _bare(repr(value)) == _bare(text):
                return value
    raise ValueError("It is neither a list nor an object.")


def _bare(text: str) -> str:
    return "".join(text.replace('"', "'").split())


def leading_json(text: str, start: int = 0) -> tuple[Any, int]:
    """The JSON value at `start` in a model's text, and where it ends. Raises ValueError."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        return read_json(json.dumps(value)), end
    except RecursionError:
        raise ValueError("It nests too deeply.") from None


def _without_rivals(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if any(fields[key] != value for key, value in pairs):
        raise ValueError("A key has two values.")
    return fields


# Not strict, because models write the line breaks inside strings as they are.
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_without_rivals)


class _Trial:
    """Tries one value on a tool's schema. With `by_type`, any value of a choice's type will do."""

    def __init__(self, root: Schema, by_type: bool) -> None:
        self._root = root
        self._by_type = by_type
        self._verdicts: dict[tuple[int, int], _Verdict] = {}

    def argument(self, name: str, value: Any) -> _Verdict:
        def of_value(schema: Schema) -> _Verdict:
            return self._own_verdict(schema, value)

        def of_arguments(schema: Schema) -> _Verdict:
            if name in (listed := _mapping(schema.get("properties"))):
                return self._verdict(listed[name], of_value)
            # A client's patterns are never run, since one of them could take for ever.
            others = [*_mapping(schema.get("patternProperties")).values()]
            others.append(schema.get("additionalProperties"))
            return _any(self._verdict(each, of_value) for each in others)

        try:
            return self._verdict(self._root, of_arguments)
        except RecursionError:
            return None

    def _verdict(self, schema: Any, own: Callable[[Schema], _Verdict]) -> _Verdict:
        """Joins what `own` says of `schema` with what it says of the schemas that this includes."""
        if not isinstance(schema, Mapping):
            return None
        key = id(schema), id(own)
        if key not in self._verdicts:
            self._verdicts[key] = None  # a reference back to this schema adds nothing
            parts = [self._referred(schema.get("$ref")), *_listed(schema.get("allOf"))]
            verdicts = [self._verdict(part, own) for part in parts]
            for word in ("anyOf", "oneOf"):
                options = _listed(schema.get(word))
                verdicts.append(_any(self._verdict(option, own) for option in options))
            self._verdicts[key] = _all([own(schema), *verdicts])
            # OpenAPI's way to allow null, which overrides the rest of the schema.
            if schema.get("nullable") is True and own({"type": "null"}):
                self._verdicts[key] = True
        return self._verdicts[key]

    def _own_verdict(self, schema: Schema, value: Any) -> _Verdict:
        names = _listed(schema.get("type", "string" if _OF_STRINGS & schema.keys() else None))
        types = [each for name in names for each in _TYPES.get(str(name).lower(), ())]
        is_whole = isinstance(value, float) and value.is_integer()
        verdicts = [type(value) in types or (is_whole and int in types) if types else None]
        choices = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
        if choices:
            alike = [each for each in choices if _kind(each) is _kind(value)]
            verdicts.append(bool(alike) if self._by_type else value in alike)
        return _all(verdicts)

    def _referred(self, reference: Any) -> Any:
        """The schema that a `$ref` names, or None if it lies in another document."""
        if not isinstance(reference, str):
            return None
        document, _, fragment = map(unquote, reference.partition("#"))
        found = _find(self._root, "$id", document) if document else self._root
        if fragment and not fragment.startswith("/"):
            return _find(found, "$anchor", fragment) or _find(found, "$id", reference)
        for step in fragment.split("/")[1:]:
            if isinstance(found, list):
                found = {str(index): item for index, item in enumerate(found)}
            found = _mapping(found).get(step.replace("~1", "/").replace("~0", "~"))
        return found


def _find(root: Any, key: str, name: str) -> Any:
    """The schema that `key` names so: the root, or one of its definitions or properties."""
    groups = (_mapping(_mapping(root).get(word)) for word in ("$defs", "definitions", "properties"))
    schemas = [root, *(schema for group in groups for schema in group.values())]
    return next((schema for schema in schemas if _mapping(schema).get(key) == name), None)


def _kind(value: Any) -> type:
    return int if isinstance(value, float) else type(value)


def _all(verdicts: Iterable[_Verdict]) -> _Verdict:
    return min((each for each in verdicts if each is not None), default=None)


def _any(verdicts: Iterable[_Verdict]) -> _Verdict:
    return max((each for each in verdicts if each is not None), default=None)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _mapping(value: Any) -> Schema:
    return value if isinstance(value, Mapping) else {}
