"""Seeded random JSON Schemas that some value fits, and an independent judge of JSON texts."""

import json
import random
from decimal import Decimal

import jsonschema

_NAMES = ["a", "name", "größe", "two words", 'say "hi"', "a/b", "名前", "</s>", "items", "$ref"]
_PATTERNS = ["^[A-Z]{2}-[0-9]{3}$", r"^\d+(\.\d)?$", "^(yes|no)$", '^[é"\\\\]{1,3}$', "^ab"]
_CONSTANTS = [None, True, 0, -7, 2.5, "", "red", "é\n", "<s>", "🙂", [1, "a"], {"k": [None]}]


def random_schema(seed):
    chance = random.Random(seed)

    def some(**keywords):
        return {key: value for key, value in keywords.items() if chance.random() < 0.6}

    def number():
        low, scale = chance.randint(-300, 300), chance.choice([1, 1, 4, 100])
        high = (low + chance.choice([8, 50, 5000])) / scale
        below = chance.choice(["minimum", "exclusiveMinimum"])
        above = chance.choice(["maximum", "exclusiveMaximum"])
        return {"type": "number"} | some(**{below: low / scale, above: high})

    def integer():
        low = chance.randint(-300, 300)
        bounds = some(minimum=low, exclusiveMaximum=low + chance.choice([8, 50, 5000]))
        return {"type": "integer"} | bounds | some(multipleOf=chance.randint(1, 7))

    def leaf():
        return chance.choice(
            [
                number(),
                integer(),
                {"type": chance.choice(["boolean", "null", ["integer", "null"]])},
                {"type": "string"} | some(minLength=2, maxLength=chance.randint(2, 12)),
                {"type": "string", "pattern": chance.choice(_PATTERNS)},
                {"type": "string", "format": chance.choice(["date", "uuid", "ipv4"])},
                {"enum": chance.sample(_CONSTANTS, 3)},
                {"const": chance.choice(_CONSTANTS), "description": "always"},
            ]
        )

    def record(depth):
        fields = {name: value(depth) for name in chance.sample(_NAMES, chance.randint(1, 4))}
        required = [name for name in fields if chance.random() < 0.7]
        others = chance.choice([False, False, False, True, leaf()])
        schema = {"type": "object", "properties": fields, "required": required}
        return schema | {"additionalProperties": others}

    def named(schema):
        definitions[name := f"d{len(definitions)}"] = schema
        return {"$ref": f"#/$defs/{name}"}

    def tagged(tag, depth):
        schema = record(depth)
        schema["properties"]["kind"] = {"const": tag}
        schema["required"].append("kind")
        return named(schema)

    def value(depth):
        depth += 1
        match chance.randrange(12) if depth < 3 else None:
            case 0 | 1:
                return record(depth)
            case 2 | 3:
                return {"type": "array", "items": value(depth)} | some(minItems=1, maxItems=3)
            case 4:
                return {"type": "array", "prefixItems": [leaf(), value(depth)], "items": False}
            case 5:
                return {"anyOf": [value(depth), leaf()]}
            case 6:
                return {"oneOf": [tagged("cat", depth), tagged("dog", depth)]}
            case 7:
                return chance.choice([named(leaf()), {"anyOf": [{"$ref": "#"}, {"type": "null"}]}])
        return leaf()

    definitions = {}
    schema = record(0) if seed % 5 else {"anyOf": [leaf(), {"type": "array", "items": value(0)}]}
    return schema | {"$defs": definitions}


def fits(text, schema):
    """Numbers keep all their digits, since a float would round 0.999... up to its bound."""
    try:
        value = json.loads(text, parse_float=_exact)
    except ValueError:
        return False
    judge, schema = (
        jsonschema.Draft202012Validator,
        json.loads(json.dumps(schema), parse_float=_exact),
    )
    return judge(schema, format_checker=judge.FORMAT_CHECKER).is_valid(value)


def _exact(text):
    return float(text) if "e" in text.lower() else Decimal(text)
