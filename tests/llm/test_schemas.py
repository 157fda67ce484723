"""Answers that must fit a JSON Schema. The jsonschema package judges them."""

import json

import numpy as np
import pytest
from support import models
from support.schemas import fits, random_schema
from support.serving import HELLO, Script
from support.texts import tokenizer_of

from pumice.llm import load
from pumice.llm.constraint import Grammar, GrammarMask, grammar_of, vocabulary_of
from pumice.llm.generation import gathered
from pumice.llm.model import engine_of
from pumice.llm.schemas import MAX_PARTS, MAX_SCHEMA_BYTES, enforceable
from pumice.llm.text.calls.grammar import Constraint
from pumice.llm.text.stream import TextStream

PAIR = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}


@pytest.fixture(scope="module")
def model(tiny):
    with load(tiny, device="cpu") as model:
        yield model


def text_of(generation):
    return "".join(token.text for token in generation)


def assert_random_schemas_hold(model, count, **options):
    ended = 0
    options |= {"temperature": 1.2, "max_new_tokens": 300}
    for first in range(0, count, 16):
        schemas = {seed: random_schema(seed) for seed in range(first, min(first + 16, count))}
        answers = [model.chat(HELLO, schema=x, seed=seed, **options) for seed, x in schemas.items()]
        answers = gathered(engine_of(model), answers)
        for answer, schema in zip(answers, schemas.values(), strict=True):
            text = answer.text
            ended += answer.finish_reason == "stop"
            assert answer.finish_reason == "length" or fits(text, schema), (text, schema)
    print(f"{ended} of {count} answers ended by themselves")
    assert ended > 0.7 * count
    free = model.chat(HELLO, seed=0, **options | {"max_new_tokens": 30})
    assert not fits(text_of(free), random_schema(1))


@pytest.mark.parametrize("count", [12, pytest.param(200, marks=pytest.mark.slow)])
def test_answers_fit_random_schemas(count, model):
    closers = {model.encode(closer)[-1]: 4 for closer in '"]},'}
    assert_random_schemas_hold(model, count, logit_bias=closers | {models.END: 4})


@pytest.mark.slow
def test_a_real_models_answers_fit_200_random_schemas():
    with load(models.SMOLLM2, device="cpu") as model:
        # The bias ends strings in which the model rambles: only a whole answer can be judged.
        assert_random_schemas_hold(model, 200, logit_bias={model.encode('"')[-1]: 4})


def json_grammar(schema, tokenizer):
    return grammar_of(Constraint(schema=enforceable(schema)), tokenizer, "off")


@pytest.mark.parametrize("kind", ["bytes", "prepend", "first", "unigram"])
@pytest.mark.parametrize("count", [10, pytest.param(500, marks=pytest.mark.slow)])
def test_any_walk_through_the_masks_fits(kind, count):
    tokenizer = tokenizer_of(kind)
    size, end = tokenizer._backend.get_vocab_size() + 3, tokenizer.named_id("eos_token")
    vocabulary, ended = vocabulary_of(tokenizer, size), 0
    closers = [id for id in range(size) if tokenizer.decode([id]) in [*'"]},']] + [end]
    for seed in range(count):
        schema, chance = random_schema(seed), np.random.default_rng(seed)
        constraint = GrammarMask(json_grammar(schema, tokenizer), vocabulary, [end])
        stream, text = TextStream(tokenizer, ()), ""
        for _ in range(400):
            scores = chance.gumbel(size=size).astype(np.float32)
            scores[closers] += 3
            constraint.apply(scores)
            if (token := int(scores.argmax())) == end:
                assert fits(text + stream.finish(), schema), (text, schema)
                ended += 1
                break
            constraint.append(token)
            text += stream.push(token)
    assert ended > 0.7 * count


def test_neither_a_batch_nor_a_draft_changes_a_constrained_answer(model):
    schema = {"type": "array", "items": {"enum": ["the island", "the capital"]}, "minItems": 6}
    options = {"schema": schema, "temperature": 1, "seed": 1, "max_new_tokens": 60, "logprobs": 2}
    prompts, runner, drafted = ["the user", "a hurry", "asks"], engine_of(model).runner, []
    alone = [model.generate_batch([x], draft=None, **options)[0] for x in prompts]
    with pytest.MonkeyPatch.context() as patch:
        run = runner.run
        patch.setattr(runner, "run", lambda parts: drafted.append(parts[0].drafted) or run(parts))
        together = model.generate_batch(prompts, **options)
    assert [(x.text, x.logprobs) for x in together] == [(x.text, x.logprobs) for x in alone]
    assert any(drafted) and len({x.text for x in alone}) > 1


def allows(schema, text):
    tokenizer = tokenizer_of("bytes")
    grammar, end = json_grammar(schema, tokenizer), tokenizer.named_id("eos_token")
    constraint = GrammarMask(grammar, vocabulary_of(tokenizer, 256 + 64), [end])
    for token in tokenizer.encode_rendered(text):
        constraint.append(token)
    return constraint.is_complete


DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"a": {"type": "null"}}}, '{"a": null,"b":1}', '{"a":null,"\\u0061":1}'),
        ({"type": "string", "format": "date"}, '"2024-02-29"', '"2100-02-29"'),
        ({"type": "string", "format": "date"}, '"2023-12-31"', '"2023-02-29"'),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "-12", str(2**63)),
        (DRAFT_4 | {"const": 1}, "1", "2"),
        (DRAFT_4 | {"type": "integer", "minimum": 1, "exclusiveMinimum": True}, "2", "1"),
        (DRAFT_4 | {"items": [{"type": "null"}], "additionalItems": False}, "[null]", "[null,1]"),
        ({"$ref": "#/x/a~1b/1", "x": {"a/b": [0, {"type": "null"}]}}, "null", "1"),
        ({"type": "object", "propertyNames": {"type": "string"}}, '{\n  "a": 1\n}', "[]"),
        ({"type": "array", "x-guidance": {"item_separator": ";"}}, "[1, 2]", "[1;2]"),
        ({"items": {"$id": "b", "$ref": "#/a", "a": {"const": 1}}, "a": {}}, "[1]", "[2]"),
        ({"type": "array"}, "[ ]", "[" + "\n" * 3 + "]"),
    ],
)
def test_what_a_schema_allows(schema, good, bad):
    assert allows(schema, good) and not allows(schema, bad)


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def chain(length):
    return {"$ref": "#/d/0", "d": [{"$ref": f"#/d/{n + 1}"} for n in range(length)] + [{}]}


OVERLAPPING = {"type": "object", "properties": {"k": {"enum": ["a", "b"]}}, "required": ["k"]}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ('{"type": "object"}', "must be a JSON object, not str"),
        ({"const": float("nan")}, "not valid JSON"),
        ({"const": "\ud800"}, "not valid JSON"),
        ({"description": "a" * MAX_SCHEMA_BYTES}, f"limit is {MAX_SCHEMA_BYTES}"),
        (chain(4000), f"more than {MAX_PARTS} parts"),
        ({"required": list(map(str, range(9000)))}, f"more than {MAX_PARTS} parts"),
        ({"const": [0] * 9000}, f"more than {MAX_PARTS} parts"),
        (nested(200), "more than 32 levels"),
        ({"properties": {"a": {"uniqueItems": True}}}, "'#/properties/a' uses 'uniqueItems'"),
        ({"not": {}, "x-guidance": {"lenient": True}}, "uses 'not'"),
        (DRAFT_4 | {"dependentRequired": {"a": ["b"]}}, "uses 'dependentRequired'"),
        ({"type": "object", "minProperties": 2}, "repeated name"),
        ({"enum": [2**53 + 1]}, "number beyond"),
        ({"const": "\x01"}, "control character"),
        ({"pattern": "a?" * 9000}, "more than 1000 characters"),
        ({"pattern": "(?=a)b"}, "look-around"),
        ({"format": "colour"}, "Unknown format: colour"),
        ({"type": "str"}, "Invalid type: str"),
        ({"required": "a"}, "'#/required' can't be"),
        ({"properties": {"a": "string"}}, "'#/properties/a' must be an object"),
        ({"$ref": "other.json"}, "no path within it"),
        ({"$ref": "#"}, "no text fits"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        (
            {"oneOf": [{"$ref": "#/a"}, {"$ref": "#/b"}], "a": OVERLAPPING, "b": OVERLAPPING},
            "anyOf",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_at_once(schema, words, model):
    with pytest.raises(ValueError, match=words) as caught:
        model.generate("a", schema=schema)
    assert "\n" not in str(caught.value)


def test_schemas_at_the_limits_compile():
    assert enforceable(chain(MAX_PARTS - 2)) and enforceable(nested(32))
    assert allows({"properties": dict.fromkeys(map(str, range(MAX_PARTS - 1)), True)}, '{"9": 1}')


def test_a_grammar_names_control_tokens_and_needs_an_end_token(model):
    grammar = Grammar(f'start: "a" <[{models.TURN}]> "b"')
    assert model.generate_batch(["a"], schema=grammar)[0].ids[1::2] == [models.TURN]
    with pytest.raises(ValueError, match="ignore_eos"):
        model.generate("a", schema=PAIR, ignore_eos=True)
    with pytest.raises(ValueError, match="unknown name"):
        model.generate("a", schema=Grammar("start: missing"))


def test_the_models_own_rules_give_way_to_a_schema(folder):
    rules = {"no_repeat_ngram_size": 1, "min_new_tokens": 50, "stop_strings": [","]}
    models.edit_json(folder / "generation_config.json", **rules)
    with load(folder, device="cpu") as model:
        answer = model.generate_batch(["[true,"], schema=PAIR)[0]
    assert answer.finish_reason == "stop" and fits(answer.text, PAIR)


@pytest.mark.parametrize("is_special", [False, True])
@pytest.mark.parametrize(
    ("opening", "said", "is_free"),
    [
        ("<think>\n", "[no] é</think>\n\n[true, false]", True),
        ("", "<think>\n[no]</think>\n\n[true, false]", True),
        ("", "\n <think>\n[no]</think>\n\n[true, false]", True),
        ("", "[true, false]", True),
        ("<think>\n\n</think>\n\n", "<think>\n[no]</think>\n\n[true, false]", False),
    ],
)
def test_thinking_may_come_first_and_is_left_out_of_the_text(
    opening, said, is_free, is_special, folder
):
    names = {"300": "<think>", "301": "</think>"}
    added = {id: {"content": name, "special": is_special} for id, name in names.items()}
    template = models.TEMPLATE.replace("assistant\n", f"assistant\n{opening}") + "{# </think> #}"
    settings = {"added_tokens_decoder": added, "chat_template": template}
    models.edit_json(folder / "tokenizer_config.json", **settings)
    with load(folder, device="cpu") as model:
        script = Script(model)
        script.say(said * (1 if is_free else 4))
        answer = model.chat_batch([HELLO], schema=PAIR)[0]
    assert fits(answer.text, PAIR) and answer.finish_reason == "stop"
    assert ("[no]" in model.decode(answer.ids)) == (is_free and "[no]" in said)


def test_mistral_s_tokens_for_thinking_are_spelt_as_usual(folder):
    names = {"300": "[THINK]", "301": "[/THINK]"}
    added = {id: {"content": name, "special": True} for id, name in names.items()}
    settings = {"added_tokens_decoder": added, "chat_template": models.TEMPLATE + "{# [THINK] #}"}
    models.edit_json(folder / "tokenizer_config.json", **settings)
    with load(folder, device="cpu") as model:
        script = Script(model)
        script.say("[THINK]Hm[/THINK][true, false]")
        said = model.chat_batch([HELLO])[0]
        script.say("[THINK]Hm[/THINK][true, false]")
        held = model.chat_batch([HELLO], schema=PAIR)[0]
        again = model.encode_chat([*HELLO, {"role": "assistant", "content": said.text}, *HELLO])
    assert said.text == "<think>Hm</think>[true, false]"
    assert held.text == "[true, false]" and held.ids == said.ids
    assert list(said.ids) == again[again.index(300) :][: len(said.ids)]


def test_the_command_takes_a_file_or_json(tiny, run, tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps(PAIR, indent=2), "utf-16")
    for given in (path, json.dumps(PAIR)):
        assert fits(run("generate", tiny, "Hi", "--schema", given, "--device", "cpu").stdout, PAIR)
    for given, words in (
        ("{'a'}", "not valid JSON"),
        ('{"not": {}}', "'not'"),
        ("absent", "absent"),
    ):
        assert words in run("chat", "./nowhere", "--schema", given).stderr
