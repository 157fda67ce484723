"""Thinking and tool calls, from text that arrives split at any point."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pumice.llm.server.calls import Call
from pumice.llm.server.parser import Parser, Text

SCHEMAS = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "metric": {"type": "boolean"},
    "hours": {"type": "array"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
TOOLS = {"weather": {"properties": SCHEMAS}, "now": {}}
OSLO, NOW = Call("weather", {"city": "Oslo"}), Call("now", {})
QWEN = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
LLAMA = '{"name": "weather", "parameters": {"city": "Oslo"}}'
quick = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def tagged(name, **values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def parse(pieces, tools=TOOLS, thinking=False):
    """The reasoning, the content and the calls."""
    parser = Parser(tools, thinking)
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.finish()
    texts = [part for part in parts if isinstance(part, Text)]
    return (
        "".join(part.text for part in texts if part.field == "reasoning_content"),
        "".join(part.text for part in texts if part.field == "content"),
        [part for part in parts if isinstance(part, Call)],
    )


def assert_parsed(text, expected, **options):
    assert parse(text, **options) == expected
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], **options) == expected, cut


def cut_up(text, cuts):
    places = sorted(cut % (len(text) + 1) for cut in cuts)
    return [text[start:stop] for start, stop in pairwise([0, *places, len(text)])]


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (QWEN, "", [OSLO]),
        (f"Let me see.\n\n{QWEN}\n{QWEN}\n", "Let me see.", [OSLO, OSLO]),
        (f"One {QWEN} two", "One two", [OSLO]),
        (f"{QWEN}\nDone.\n", "Done.\n", [OSLO]),
        (QWEN.removesuffix("</tool_call>"), "", [OSLO]),
        ('<tool_call>{"name": "now"}</tool_call>', "", [NOW]),
        ('<tool_call>{"name": "now", "arguments": "{}"}</tool_call>', "", [NOW]),
        (QWEN.replace("Oslo", "</tool_call>\n"), "", [Call("weather", {"city": "</tool_call>\n"})]),
        (f"<tool_call>{{oops</tool_call>\n{QWEN}", "<tool_call>{oops</tool_call>", [OSLO]),
        (tagged("weather", city="Oslo") + "\n" + tagged("now"), "", [OSLO, NOW]),
        (
            tagged("weather", city=7, days=7, metric=True, hours=[1], note=None),
            "",
            [Call("weather", {"city": "7", "days": 7, "metric": True, "hours": [1], "note": None})],
        ),
        (tagged("weather", city=" a\n\nb\n"), "", [Call("weather", {"city": " a\n\nb\n"})]),
        ("<function=weather><parameter=city>Oslo</parameter></function>", "", [OSLO]),
        ('<function=weather>{"city": "Oslo"}</function>', "", [OSLO]),
        (LLAMA, "", [OSLO]),
        (f"\n{LLAMA}; {LLAMA}", "", [OSLO, OSLO]),
        (f"<|python_tag|>{LLAMA}", "", [OSLO]),
        (f"Wait. <|python_tag|> {LLAMA};{LLAMA}", "Wait.", [OSLO, OSLO]),
    ],
)
def test_calls(text, content, calls):
    assert_parsed(text, ("", content, calls))


@pytest.mark.parametrize(
    "text",
    [
        " plain  text < with <b>tags</b> \n",
        "Write <tool_call> and then JSON. <tool_",
        QWEN.replace("weather", "other"),
        QWEN[:40],
        QWEN.replace('"Oslo"', "NaN"),
        QWEN.replace("Oslo", "\\ud800"),
        QWEN.replace('{"city": "Oslo"}', "[1]"),
        QWEN.replace('"name"', '"why": "because", "name"'),
        tagged("other", city="Oslo"),
        tagged("weather", city="Oslo").replace("</parameter>", ""),
        tagged("weather", city="Oslo").replace("<parameter", "words <parameter"),
        '{"name": "Ada", "parameters": {}}',
        '{"unfinished": ',
        f"For example {LLAMA}",
        "<|python_tag|>print(1)",
        "Late <think>is text</think>",
    ],
)
def test_what_is_no_call_stays_text(text):
    assert_parsed(text, ("", text, []))


def test_json_too_deep_for_python_stays_text():
    text = '{"name": "now", "arguments": ' + "[" * 100_000
    assert parse([text]) == ("", text, [])


@pytest.mark.parametrize("text", [QWEN, LLAMA, tagged("now")])
def test_without_tools_nothing_is_a_call(text):
    assert_parsed(text, ("", text, []), tools={})


@pytest.mark.parametrize(
    ("text", "thinking", "expected"),
    [
        ("<think>\nHm, so.\n</think>\n\nYes.", False, ("Hm, so.", "Yes.", [])),
        ("Hm, so.\n</think>\n\nYes.", True, ("Hm, so.", "Yes.", [])),
        ("\n<think>Twice</think>Yes.", True, ("Twice", "Yes.", [])),
        ("<think>\n\n</think>\n\nYes.", False, ("", "Yes.", [])),
        ("<think>Cut off </thi", False, ("Cut off </thi", "", [])),
        (f"<think>{QWEN}?</think>\n\n{QWEN}", False, (f"{QWEN}?", "", [OSLO])),
        (f"Hm</think>\n{LLAMA}", True, ("Hm", "", [OSLO])),
        ("<thin", False, ("", "<thin", [])),
    ],
)
def test_thinking(text, thinking, expected):
    assert_parsed(text, expected, thinking=thinking)


def test_text_and_calls_are_released_as_soon_as_they_are_certain():
    parser = Parser(TOOLS)
    assert parser.feed("<think>a <") == [Text("reasoning_content", "a")]
    assert parser.feed("/think>b <tool") == [Text("content", "b")]
    assert "".join(part.text for part in parser.feed("_call> is")) == " <tool_call> is"
    assert parser.feed(QWEN) == [OSLO]


CUTS = st.lists(st.integers(0, 500), max_size=12)
SCRAPS = st.sampled_from(
    [
        *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<function=now>"),
        *("</function>", "<parameter=a>", "</parameter>", "<", "<tool", "{", "}", '"', ";", " "),
        *("\n", "word", "é", '{"name": "now"}', QWEN, LLAMA, tagged("now")),
    ]
)


@quick
@given(st.lists(SCRAPS, max_size=10).map("".join), CUTS, st.booleans())
def test_any_text_parses_alike_however_it_is_split(text, cuts, thinking):
    expected = reasoning, content, calls = parse([text], thinking=thinking)
    assert parse(text, thinking=thinking) == expected
    assert parse(cut_up(text, cuts), thinking=thinking) == expected
    assert (reasoning + content).count("word") == text.count("word") or calls
    if not calls and not thinking and not text.lstrip().startswith("<think>"):
        assert content == text


WORDS = st.text('ab <>{}"\\\n/é🙂', max_size=8)
ARGUMENTS = st.fixed_dictionaries(
    {}, optional={"city": WORDS, "days": st.integers(), "metric": st.booleans()}
)
FORMS = st.sampled_from(
    [
        lambda a: f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': a})}\n</tool_call>",
        lambda a: tagged("weather", **a),
        lambda a: f"<|python_tag|>{json.dumps({'name': 'weather', 'parameters': a})}",
    ]
)


@quick
@given(WORDS, WORDS, FORMS, st.lists(ARGUMENTS, min_size=1, max_size=3), CUTS)
def test_written_calls_are_read_back(thought, words, form, arguments, cuts):
    text = f"<think>\n{thought}\n</think>\n\n{words}\n" + "\n".join(map(form, arguments))
    calls = [Call("weather", each) for each in arguments]
    assert parse(cut_up(text, cuts)) == (thought.strip(), words.strip(), calls)
