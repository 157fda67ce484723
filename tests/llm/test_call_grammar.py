"""Whatever a grammar lets a model write, the parser reads as valid calls or valid JSON."""

import json
import random

import jsonschema
import llguidance
import pytest

from pumice.llm.schemas import matcher_of
from pumice.llm.text.calls import forms
from pumice.llm.text.calls.grammar import Constraint, arguments_schema
from pumice.llm.text.calls.parser import Parser, joined
from pumice.llm.text.calls.reading import Call
from pumice.llm.text.markers import markers

FORMS = {name: form for name, form in vars(forms).items() if isinstance(form, forms.Form)}
MARKERS = [word for word in markers(True) if not word.endswith("=")]
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "unit": {"$ref": "#/$defs/Unit"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "hours": {"type": "array", "items": {"$ref": "#/$defs/Unit"}, "maxItems": 2},
    "exact": {"type": ["boolean", "null"]},
}
TOOLS = {
    "weather": {
        "properties": PROPERTIES,
        "required": ["city", "days"],
        "$defs": {"Unit": {"type": "string", "enum": ["C", "1", "°F"]}},
    },
    "code": {
        "properties": {"zip": {"type": "string", "pattern": "^[0-9]{2}$"}},
        "required": ["zip"],
    },
    "now": {},
}
HELD = {name: arguments_schema(schema, strict=True) for name, schema in TOOLS.items()}
ANSWER = {"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 2}
# Calls that break their schemas, in every form, which free text may try to spell.
BAD = [
    '{"name": "code", "arguments": {}}',
    '{"name": "code", "parameters": {}}',
    "<tool_call><function=code></function></tool_call>",
    '<function name="code"></function>',
    "[TOOL_CALLS]code[ARGS]{}",
]
OSLO = '{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}'
SAID = {
    "HERMES": f"<tool_call>\n{OSLO}\n</tool_call>",
    "QWEN_TAGS": "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "MINICPM": '<function name="weather"><param name="city">Oslo</param>'
    '<param name="days">2</param></function>',
    "LLAMA": '{"name": "weather", "parameters": {"city": "Oslo", "days": 2}}',
    "MISTRAL_LIST": f"[TOOL_CALLS][{OSLO}]",
    "MISTRAL_NAMED": '[TOOL_CALLS]weather[ARGS]{"city": "Oslo", "days": 2}',
    "GRANITE": f"<|tool_call|>[{OSLO}]",
}
SAID["PHI"] = SAID["GRANITE"] + "<|/tool_call|>"


class Vocabulary:
    """Bytes, markers and the bad calls. The markers are control tokens, or else ordinary ones."""

    eos_token_id, bos_token_id = 0, None

    def __init__(self, has_controls):
        self.words = ["", *map(chr, range(1, 127)), "°", *MARKERS, *BAD]
        self.controls = {word: self.words.index(word) for word in MARKERS if has_controls}
        self.special_token_ids = [0, *self.controls.values()]
        self.tokens = [b"<end>", *(word.encode() for word in self.words[1:])]
        self.guide = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text):
        text, ids = text if isinstance(text, str) else text.decode(), []
        while text:
            word = max((word for word in self.words if text.startswith(word)), key=len)
            ids.append(self.words.index(word))
            text = text[len(word) :]
        return ids

    def matcher(self, constraint, thinking):
        return matcher_of(constraint.grammar(thinking, self.controls), self.guide)

    def walk(self, matcher, chance):
        """A random text that the grammar allows, or None if it goes on too long."""
        weights = [40, *(30 if len(w) > 1 or w in '"]},' else 1 for w in self.words[1:])]
        said = []
        for _ in range(300):
            allowed = [id for id, bit in enumerate(matcher.compute_logit_bias()) if bit]
            assert not matcher.get_error()
            (id,) = chance.choices(allowed, [weights[id] for id in allowed])
            if id == 0:
                return said
            said.append(self.words[id])
            matcher.consume_token(id)
        return None


VOCABULARIES = [Vocabulary(False), Vocabulary(True)]


def read(pieces, constraint, thinking=False, only=True):
    parser = Parser(TOOLS, thinking, constraint.signs if only else None)
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.finish()
    return joined(parts, "content"), [part for part in parts if isinstance(part, Call)]


def is_valid(call):
    return jsonschema.Draft202012Validator(TOOLS[call.name]).is_valid(call.arguments)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("vocabulary", VOCABULARIES, ids=["text", "controls"])
def test_a_call_as_the_family_writes_it_is_allowed_and_read(name, vocabulary):
    oslo = Call("weather", {"city": "Oslo", "days": 2})
    for must_call in (False, True):
        constraint = Constraint(HELD, FORMS[name], must_call)
        for start in ("", f"<think>\nSay {BAD[1]}\n</think>\n\n"):
            for text, fits in ((SAID[name], True), (SAID[name].replace("2", "0"), False)):
                matcher, ids = vocabulary.matcher(constraint, "possible"), vocabulary(start + text)
                assert (matcher.consume_tokens(ids) and matcher.is_accepting()) == fits
            for only in (False, True):
                assert read(start + SAID[name], constraint, only=only) == ("", [oslo])


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("walks", [2, pytest.param(40, marks=pytest.mark.slow)])
def test_whatever_is_allowed_is_valid(name, walks):
    chance, called, unchecked = random.Random(0), set(), 0
    for number in range(6 * walks):
        must_call, schema = [(True, None), (False, None), (False, ANSWER)][number % 3]
        constraint = Constraint(HELD, FORMS[name], must_call, chance.random() < 0.5, schema)
        vocabulary, thinking = VOCABULARIES[number % 2], chance.choice(["open", "possible", "off"])
        if (said := vocabulary.walk(vocabulary.matcher(constraint, thinking), chance)) is None:
            continue
        content, calls = read(said, constraint, thinking == "open")
        assert all(map(is_valid, calls)), said
        called.update(call.name for call in calls)
        if schema and not calls:
            jsonschema.validate(json.loads(content), schema)
        elif must_call or schema:
            assert not content and calls and (constraint.several_calls or len(calls) == 1), said
        unchecked += not all(map(is_valid, read(said, constraint, thinking == "open", False)[1]))
    # The control: a parser that took every form would let a bad call through.
    assert len(called) > 1 and (unchecked or walks < 10)


@pytest.mark.parametrize("name", FORMS)
def test_an_opener_that_leads_nowhere_stays_text(name):
    constraint, opener = Constraint(HELD, FORMS[name]), FORMS[name].opener
    assert read(f"<think>A {opener} is</think>No {opener}", constraint) == (f"No {opener}", [])


def test_what_is_read_does_not_depend_on_where_the_text_is_split():
    words, chance = [*MARKERS, *BAD, *SAID.values(), *" \n{[]};a,"], random.Random(0)
    texts = ["".join(chance.choices(words, k=4)) for _ in range(100)]
    for text in [*texts, f"{SAID['MISTRAL_LIST']};{SAID['MISTRAL_NAMED']}"]:
        for only in (False, True):
            constraint = Constraint(HELD, chance.choice([*FORMS.values()]))
            assert read([text], constraint, only=only) == read(text, constraint, only=only), text


def test_only_a_strict_schema_must_be_enforceable():
    loose = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    assert arguments_schema(loose, strict=False) == {"type": "object"}
    with pytest.raises(ValueError, match="uniqueItems"):
        arguments_schema(loose, strict=True)
