"""The type of an argument that came as bare text."""

import enum
from typing import Literal

import pydantic
import pytest

from pumice.llm.text.calls.argument_types import typed_argument

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
DEFINITIONS = {
    "Text": STRING,
    "a/b c": STRING,
    "Alias": {"$ref": "#/$defs/Text"},
    "Anchored": {"$anchor": "here", "$id": "text.json"} | STRING,
    "Tree": {"anyOf": [{"$ref": "#/$defs/Tree"}, STRING]},
    "Loop": {"$ref": "#/$defs/Loop"},
}


def typed(text, schema):
    value = typed_argument("x", text, {"properties": {"x": schema}, "$defs": DEFINITIONS})
    return value, type(value)


@pytest.mark.parametrize(
    "schema",
    [
        *({"$ref": f"#/$defs/{name}"} for name in ("Text", "a~1b%20c", "Alias", "Tree")),
        {"$ref": "#/$defs/Tree/anyOf/1"},
        {"$ref": "#here"},
        {"$ref": "text.json"},
        {"allOf": [{"description": "Any"}, {"$ref": "#/$defs/Text"}]},
        {"allOf": [{"type": ["string", "integer"]}, STRING]},
        {"oneOf": [{"const": "101"}, {"const": 5}]},
        {"enum": ["101", 5]},
        {"enum": ["other"]},
        {"type": ["string", "null"]},
        {"type": "STRING", "nullable": True},
        {"pattern": "^[0-9]+$"},
    ],
)
def test_digits_stay_a_string(schema):
    assert typed("101", schema) == ("101", str)


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("101", INTEGER, 101),
        ("101", {}, 101),
        ("101", {"$ref": "#/$defs/Loop"}, 101),
        ("101", {"$ref": "#/nowhere/0"}, 101),
        ("101", {"enum": ["auto", 101]}, 101),
        ("101", {"anyOf": [{"const": "auto"}, INTEGER]}, 101),
        ("101", {"allOf": [{"type": ["string", "integer"]}, INTEGER]}, 101),
        ("1", {"enum": [True, "1"]}, "1"),
        ("seven", INTEGER, "seven"),
        ("None", STRING, "None"),
        ("null", {"type": "string", "nullable": True}, None),
        ("None", {"anyOf": [STRING, NULL]}, None),
        ("TRUE", {"type": "boolean"}, True),
        ("true", STRING, "true"),
        ('"a"', STRING, '"a"'),
        ('"a"', {"enum": ["a"]}, "a"),
        ('{"a": 1}', STRING, '{"a": 1}'),
        ("[a]", STRING, "[a]"),
        ('["a"]', {"type": ["string", "array"]}, ["a"]),
        ("{'a': [None, \"it's\"]}", {"type": "object"}, {"a": [None, "it's"]}),
    ],
)
def test_other_values(text, schema, value):
    assert typed(text, schema) == (value, type(value))


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/definitions/All", "definitions": {"All": {"properties": {"x": STRING}}}},
        {"allOf": [{"properties": {"y": INTEGER}}, {"properties": {"x": STRING}}]},
        {"anyOf": [{"properties": {"y": INTEGER}}, {"properties": {"x": STRING}}]},
        {"additionalProperties": STRING},
        {"patternProperties": {"^x": STRING}},
    ],
)
def test_a_parameter_is_found_wherever_the_schema_has_it(parameters):
    assert typed_argument("x", "101", parameters) == "101"


def test_pydantic_accepts_what_its_schema_types():
    class Arguments(pydantic.BaseModel):
        channel: enum.Enum("Channel", {"one": "1"}, type=str) | None
        level: enum.IntEnum("Level", {"one": 1})
        mode: Literal["1"]

    schema = Arguments.model_json_schema()
    values = {name: typed_argument(name, "1", schema) for name in Arguments.model_fields}
    assert values == {"channel": "1", "level": 1, "mode": "1"}


def test_references_cost_time_in_proportion_to_their_number():
    steps = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    schema = {"properties": {"x": {"$ref": "#/$defs/0"}}, "$defs": steps | {"60": STRING}}
    assert typed_argument("x", "101", schema) == "101"
