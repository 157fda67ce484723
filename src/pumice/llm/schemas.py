"""Turns a JSON Schema into a rule of llguidance's Lark grammars, or says why it can't be enforced.

llguidance gets a copy that holds only the keywords that constrain a value. Making that copy finds
the schemas that llguidance would enforce wrongly, take seconds to compile, or crash on.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Path = tuple[str, ...]
"""The keys that lead to a place in a schema."""

MAX_SCHEMA_BYTES = 100_000
MAX_PARTS = 1000
"""Subschemas, and members of constants. llguidance's stack overflows at about 3,000."""
_MAX_DEPTH, _MAX_PATTERN = 32, 1000
_MAX_EXACT = 2**53 - 1  # llguidance holds every number as a float

_OPTIONS = {
    # A bound keeps a model from writing blanks without end.
    "whitespace_pattern": r" |\n[ \t]{0,32}",
    # With \u, an additional property could spell a listed one's name, and replace its value.
    "json_allowed_escapes": 'nrbtf\\"',
}
_NEEDS_U_ESCAPE = re.compile("[\0-\7\v\16-\37\177]")
# llguidance's dates have a 29 February in every year.
_REAL_DAY = (
    r"^(....-(0[13-9]|1.|02-([01]|2[0-8]))"
    r"|(..(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)"
)

_SUBSCHEMAS = {"items", "additionalItems", "additionalProperties"}
_LISTS = {"items", "prefixItems", "anyOf", "allOf", "oneOf"}
_TABLES = {"properties", "patternProperties"}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_PLAIN = {
    *("type", "format", "multipleOf", "minLength", "maxLength", "minItems", "maxItems"),
    *("minProperties", "maxProperties"),
}
# The other keywords that constrain a value, each with the values that ask for nothing.
_NOT_ENFORCED: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("not", "if", "contains", "$dynamicRef", "$recursiveRef"), ()),
}


def enforceable(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The schema as plain JSON. Raises ValueError if it can't be enforced."""
    from llguidance import LLTokenizer

    if not isinstance(schema, Mapping):
        hint = " Pass its model_json_schema()." if hasattr(schema, "model_json_schema") else ""
        raise ValueError(f"A schema must be a JSON object, not {type(schema).__name__}.{hint}")
    try:
        text = json.dumps(dict(schema), allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"The schema is not valid JSON: {error}.") from None
    if len(text) > MAX_SCHEMA_BYTES:
        raise ValueError(
            f"The schema has {len(text)} bytes, but the limit is {MAX_SCHEMA_BYTES}. Shorten it."
        )
    plain: dict[str, Any] = json.loads(text)
    matcher_of(f"start: {derived_rule(plain, dict)}", LLTokenizer("byte", slices=[]))
    return plain


def derived_rule(schema: Mapping[str, Any], derive: Callable[[dict[str, Any]], Any]) -> str:
    """Lark for a schema that is `enforceable`, for one around it, or for a part of it.

    `derive` is given a copy whose references hold wherever it is put.
    """
    copy = _Copier(dict(schema)).whole()
    shared = {"$defs": copy.pop("$defs"), "x-guidance": _OPTIONS}
    return "%json " + json.dumps(derive(copy) | shared)


def matcher_of(lark: str, vocabulary: "LLTokenizer") -> "LLMatcher":
    """Compiles a grammar, and tries its first step."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_items_in_row=8 * MAX_PARTS, verbose_errors=False)
    # Forcing would allow just one of the ways to cut a fixed text into tokens.
    lark = '%llguidance {"no_forcing": true}\n' + lark
    matcher = LLMatcher(vocabulary, lark, log_level=0, limits=limits)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise _refusal(problem_of(matcher))
    return matcher


def problem_of(matcher: "LLMatcher") -> str:
    """llguidance's error in one line, without its listing of the grammar."""
    lines = matcher.get_error().splitlines()
    line = next((x for x in lines if x.startswith("error: ")), lines[0])
    if line.startswith("NoExtension"):
        return "no text fits it"
    if "oneOf constraints" in line:
        return "the options of a 'oneOf' may overlap, so use 'anyOf'"
    return re.sub("^error: |^at .*?: (failed to compile JSON schema: )?", "", line)[:200]


def _refusal(reason: str, path: Path | None = None) -> ValueError:
    if path is not None:
        reason = f"{'/'.join(('#', *path))!r:.200} {reason}"
    return ValueError(f"The schema can't be enforced: {reason}. Change or remove that part.")


class _Copier:
    """The copy has the target of every reference in its `$defs`, under a number."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root, self._parts = root, 0
        self._references: list[Path] = []

    def whole(self) -> dict[str, Any]:
        copy: dict[str, Any] = self._copy(self._root, (), 0) | {"$defs": {}}
        for number, path in enumerate(self._references):  # which grows meanwhile
            copy["$defs"][number] = self._copy(self._along(path)[-1], path, 0)
        return copy

    def _copy(self, schema: Any, path: Path, depth: int) -> Any:
        self._count(1, depth)
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise _refusal(f"must be an object, not {json.dumps(schema):.40}", path)
        copy = {}
        for key, value in schema.items():
            if key in _NOT_ENFORCED and value not in _NOT_ENFORCED[key]:
                raise _refusal(f"uses '{key}'", path)
            if (kept := self._keyword(key, value, (*path, key), depth + 1)) is not ...:
                copy[key] = kept
        required, least = copy.get("required", []), copy.get("minProperties")
        self._count(len({*required}.difference(copy.get("properties", ()))), depth)
        if isinstance(least, int | float) and least > len({*required}) + 1:
            raise _refusal("has a 'minProperties' that a repeated name would meet", path)
        if copy.get("format") in ("date", "date-time"):
            copy["allOf"] = [*copy.get("allOf", ()), {"pattern": _REAL_DAY}]
        if "anyOf" not in copy and "oneOf" in copy and self._are_tagged(copy["oneOf"]):
            copy = {"anyOf" if key == "oneOf" else key: value for key, value in copy.items()}
        return copy

    def _keyword(self, key: str, value: Any, path: Path, depth: int) -> Any:
        """The copy of its value, or `...` if it only annotates."""
        if key in _LISTS and isinstance(value, list):
            return [self._copy(x, (*path, str(index)), depth) for index, x in enumerate(value)]
        if key in _SUBSCHEMAS:
            return self._copy(value, path, depth)
        if key in _TABLES and isinstance(value, dict):
            for pattern in value if key == "patternProperties" else ():
                _check_pattern(pattern, path)
            return {name: self._copy(x, (*path, name), depth) for name, x in value.items()}
        if key == "$ref" and isinstance(value, str):
            if (target := self._target(value, path)) not in self._references:
                self._references.append(target)
            return f"#/$defs/{self._references.index(target)}"
        if key == "pattern" and isinstance(value, str):
            _check_pattern(value, path)
            return value
        if key == "const" or (key == "enum" and isinstance(value, list)):
            for constant in value if key == "enum" else [value]:
                self._check_constant(constant, path, depth)
            return value
        if key in _BOUNDS and isinstance(value, int | float):
            if value * _BOUNDS[key] > _MAX_EXACT:  # a narrower range still fits
                return _MAX_EXACT * _BOUNDS[key]
            self._check_constant(value, path, depth)
            return value
        if key in _PLAIN or (key == "required" and _are_strings(value)):
            return value
        if key in {*_LISTS, *_TABLES, *_BOUNDS, "$ref", "pattern", "enum", "required"}:
            raise _refusal(f"can't be {json.dumps(value):.40}", path)
        return ...

    def _check_constant(self, value: Any, path: Path, depth: int) -> None:
        if isinstance(value, dict | list):
            self._count(len(value), depth)
            for member in value.values() if isinstance(value, dict) else value:
                self._check_constant(member, path, depth + 1)
        elif isinstance(value, str) and _NEEDS_U_ESCAPE.search(value):
            raise _refusal("has a control character", path)
        elif isinstance(value, int | float) and abs(value) > _MAX_EXACT:
            raise _refusal(f"has a number beyond {_MAX_EXACT}", path)

    def _count(self, parts: int, depth: int) -> None:
        self._parts += parts
        if self._parts > MAX_PARTS or depth > _MAX_DEPTH:
            limit = f"{MAX_PARTS} parts" if depth <= _MAX_DEPTH else f"{_MAX_DEPTH} levels"
            raise ValueError(f"The schema has more than {limit}, which is the limit. Simplify it.")

    def _along(self, path: Path) -> list[Any]:
        """The root, and what each key leads to."""
        found: list[Any] = [self._root]
        for key in path:
            found.append(found[-1][int(key) if isinstance(found[-1], list) else key])
        return found

    def _target(self, reference: str, path: Path) -> Path:
        """A reference starts from the nearest schema around it that has an `$id`, or the root."""
        ids = [x.get("$id") if isinstance(x, dict) else None for x in self._along(path)]
        base = max(
            (n for n, id in enumerate(ids) if isinstance(id, str) and id[:1] != "#"), default=0
        )
        start, *keys = unquote(reference).split("/")
        target = (*path[:base], *(key.replace("~1", "/").replace("~0", "~") for key in keys))
        with suppress(LookupError, TypeError, ValueError):
            if start == "#" and self._along(target):
                return target
        raise _refusal(f"is {reference!r:.80}, which is no path within it, as '#/$defs/a'", path)

    def _are_tagged(self, options: list[Any]) -> bool:
        """Whether a required property tells objects apart, as in pydantic's discriminated unions.

        llguidance sees that itself, but not through references.
        """
        tags = []
        for option in options:
            if isinstance(option, dict) and "$ref" in option:
                option = self._along(self._references[int(option["$ref"].split("/")[-1])])[-1]
            tags.append(_tags(option))
        for name in tags[0] if tags else ():
            values = [value for each in tags for value in each.get(name, ())]
            if all(name in each for each in tags) and len(values) == len({*values}):
                return True
        return False


def _tags(schema: Any) -> dict[str, list[str]]:
    """The required properties of an object that can only be certain strings, with those."""
    match schema:
        case {"type": "object", "required": list(required), "properties": dict(properties)}:
            fields = {k: v for k, v in properties.items() if k in required and isinstance(v, dict)}
            values = {k: v.get("enum", [v.get("const")]) for k, v in fields.items()}
            return {name: each for name, each in values.items() if _are_strings(each)}
    return {}


def _are_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _check_pattern(pattern: str, path: Path) -> None:
    if len(pattern) > _MAX_PATTERN:
        raise _refusal(f"has a pattern of more than {_MAX_PATTERN} characters", path)
