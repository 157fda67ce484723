"""Thinking and tool calls, from text that arrives split at any point."""

import json
import random
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pumice.llm.text.calls.parser import Parser, Text
from pumice.llm.text.calls.reading import Call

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


def in_xml(name, **values):
    """As MiniCPM5's template writes a call."""

    def written(value):
        is_markup = isinstance(value, str) and set(value) & set("<&\n")
        return f"<![CDATA[{value}]]>" if is_markup else value

    body = "".join(f'<param name="{key}">{written(value)}</param>' for key, value in values.items())
    return f'<function name="{name}">{body}</function>'


def parse(pieces, tools=TOOLS, thinking=False, cut_off=False):
    """The reasoning, the content and the calls."""
    parser = Parser(tools, thinking)
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.finish(cut_off)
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
        (f"So.\n{in_xml('weather', city='Oslo')}\n{in_xml('now')}", "So.", [OSLO, NOW]),
        (
            in_xml("weather", city="\n<a>]]> </param b", days=7, hours=["a", True]),
            "",
            [Call("weather", {"city": "\n<a>]]> </param b", "days": 7, "hours": ["a", True]})],
        ),
        (
            tagged("weather", city="a </parameter> b\n</function>\n</tool_call>"),
            "",
            [Call("weather", {"city": "a </parameter> b\n</function>\n</tool_call>"})],
        ),
        # Slips that leave no doubt about the call.
        (QWEN.replace("}}", "}}}"), "", [OSLO]),
        (LLAMA + "}", "", [OSLO]),
        (QWEN.removesuffix("</tool_call>") + QWEN, "", [OSLO, OSLO]),
        (tagged("weather", city="Oslo").removeprefix("<tool_call>"), "", [OSLO]),
        (tagged("weather", city="Oslo").replace("=city", '="city" '), "", [OSLO]),
        (f'<tool_call>[{LLAMA}, {{"name": "now"}}]</tool_call>', "", [OSLO, NOW]),
        (f"[{LLAMA}]", "", [OSLO]),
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
        "[1] and [{2}]",
        # Each of these could be read as a call with other arguments than the model meant.
        tagged("weather", city="Oslo", days=3).replace("</parameter>", "", 1),
        tagged("weather", city="Oslo", days=3).replace("<parameter=days>", ""),
        tagged("weather", city="Oslo", days=3).partition("<parameter=days>")[0],
        tagged("weather", hours="[1, 2"),
        in_xml("weather", hours="['a' 'b']"),
        in_xml("weather", city="a\n", note="b\n").replace("]]>", "", 1),
        QWEN.replace('"Oslo"', '"Oslo", "city": "Bergen"'),
        '{"name": "weather"}, "parameters": {"city": "Oslo"}}',
        '{"name": "weather", "type": "rain"}',
        # A call that another one quotes.
        tagged("weather", city=tagged("now")).partition("</parameter>")[0],
        tagged("other", city=tagged("now")),
        QWEN.partition("Oslo")[0] + "</tool_call><function=now></function>",
        '{"name": "weather", "parameters": {"city": "<function=now></function>',
        '{"example": "<function=now></function>"}',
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
        (f"Hm.\n\n{QWEN}\n{tagged('now')}\n", True, ("Hm.", "", [OSLO, NOW])),
        (f"Say {QWEN}, or\n{in_xml('now')}", True, (f"Say {QWEN}, or", "", [NOW])),
        (f"Say {QWEN}\n</think>No.", True, (f"Say {QWEN}", "No.", [])),
        (f"Say {QWEN}? No.", True, (f"Say {QWEN}? No.", "", [])),
        (f"Say {QWEN[:40]}</think>No.", True, (f"Say {QWEN[:40]}", "No.", [])),
        (f"Say {tagged('other')}", True, (f"Say {tagged('other')}", "", [])),
    ],
)
def test_thinking(text, thinking, expected):
    assert_parsed(text, expected, thinking=thinking)


def test_a_draft_stays_thinking_if_the_answer_was_cut_off_behind_it():
    assert_parsed(f"Say {QWEN}", (f"Say {QWEN}", "", []), thinking=True, cut_off=True)


def test_an_id_is_passed_over_unless_it_may_be_an_argument():
    text = '{"name": "now", "id": "7"}'
    assert parse([text]) == ("", "", [NOW])
    assert parse([text], {"now": {"properties": {"id": {"type": "string"}}}}) == ("", text, [])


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
        *("[", "]", ",", '<function name="now">', '<param name="a">', "</param>", in_xml("now")),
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
        lambda a: in_xml("weather", **a),
        lambda a: f"<|python_tag|>{json.dumps({'name': 'weather', 'parameters': a})}",
    ]
)


@quick
@given(WORDS, WORDS, FORMS, st.lists(ARGUMENTS, min_size=1, max_size=3), CUTS)
def test_written_calls_are_read_back(thought, words, form, arguments, cuts):
    text = f"<think>\n{thought}\n</think>\n\n{words}\n" + "\n".join(map(form, arguments))
    calls = [Call("weather", each) for each in arguments]
    assert parse(cut_up(text, cuts)) == (thought.strip(), words.strip(), calls)


SYNTAX = re.compile(r"<!\[CDATA\[|\]\]>|</?[a-z_]+[^<>]*>|[{}\[\],:\"]")


def slipped(text, rng):
    """The text after one slip in its syntax. No name or value is changed, unless by a cut."""
    start, end = rng.choice([mark.span() for mark in SYNTAX.finditer(text)])
    piece, other = text[start:end], rng.choice(SYNTAX.findall(text))
    letter = rng.choice([0, min(2, len(piece) - 1), len(piece) - 1])
    slips = ["", piece * 2, piece[:letter] + piece[letter + 1 :]]
    if len(other) > 3:
        slips.append(f"{piece}{other}" if piece.startswith("</") else "")
    if rng.random() < 0.2:
        return text[: rng.randrange(len(text))]
    return text[:start] + rng.choice(slips) + text[end:]


@pytest.mark.parametrize(
    "form",
    [
        lambda a: f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': a})}\n</tool_call>",
        lambda a: json.dumps({"name": "weather", "parameters": a}),
        lambda a: tagged("weather", **a),
        lambda a: tagged("weather", **a)[len("<tool_call>") : -len("</tool_call>")],
        lambda a: in_xml("weather", **a),
    ],
    ids=["Qwen", "Llama", "Qwen3.5", "Qwen3.5 unwrapped", "MiniCPM5"],
)
def test_a_slip_is_mended_or_stays_text_and_never_gives_another_call(form):
    rng, outcomes = random.Random(13), set()
    values = {"city": "Oslo\nand Bergen", "days": 3, "metric": True, "note": "a & b"}
    for _ in range(400):
        meant = [dict(rng.sample(list(values.items()), rng.randint(1, 4))) for _ in range(2)]
        text = slipped(form(meant[0]), rng)
        text += "\n" + form(meant[1]) if rng.random() < 0.3 else ""
        thinking = rng.random() < 0.2
        expected = reasoning, content, calls = parse([text], thinking=thinking)
        assert all(call.name == "weather" and call.arguments in meant for call in calls), text
        assert calls or (reasoning + content).strip() == text.strip()
        assert parse(cut_up(text, rng.sample(range(500), 8)), thinking=thinking) == expected, text
        outcomes.add(bool(calls))
    assert outcomes == {False, True}
