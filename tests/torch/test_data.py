import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models, texts

from pumice.llm.text.template import ChatTemplate
from pumice.torch.finetune import data, examples
from pumice.torch.finetune.data import read_data
from pumice.torch.finetune.examples import IGNORED, Encoder, collate


def turns(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)]


ROWS = [
    {"text": "Grüße\u2028from the island"},
    {"prompt": "asks", "completion": "answers"},
    {"messages": turns("what", "is", "the", "capital")},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
PLAIN = "\n".join(LINES) + "\n"
COLUMNS = dict.fromkeys(["text", "prompt", "completion", "messages"]) | {"id": 7}
SAVED = {
    "bom and crlf": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": PLAIN.encode("utf-16"),
    "blank lines": ("\n \n" + "\n\n".join(LINES)).encode(),
    "joined files": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "commas": ",\n".join(LINES).encode(),
    "array": json.dumps(ROWS).encode(),
    "indented array": json.dumps(ROWS, indent=2).encode(),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "exported table": "\n".join(json.dumps(COLUMNS | row) for row in ROWS).encode(),
}


def read(folder, content, name="data.jsonl"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_data(folder / name)


@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them(tmp_path, content, name):
    text, pair, chat = read(tmp_path, content, name).records
    assert text.text == ROWS[0]["text"]
    assert pair.is_pair and list(pair.messages) == turns("asks", "answers")
    assert list(chat.messages) == ROWS[2]["messages"]


@pytest.mark.parametrize("text", ["[1] A note.\n\nMore", "{braces} and [bold]markup[/bold]"])
def test_plain_text_stays_text(tmp_path, text):
    assert [record.text for record in read(tmp_path, text, "notes.txt").records] == [text]


BAD_LINES = {
    '{"text": "open': "not valid JSON",
    "{'text': 'python'}": "not valid JSON",
    '"a string"': "expected a JSON object",
    '{"text": " "}': "is empty",
    '{"text": 5}': "Give a string",
    '{"text": "a", "text": "b"}': "twice",
    '{"text": "\\ud83d"}': "half of a Unicode",
    '{"prompt": "only"}': '"completion"',
    '{"conversations": [{"from": "human", "value": "Hi"}]}': "no answer",
    '{"question": "Hi", "output": "Ho", "answer": "A"}': '"output" and "answer".*--columns',
    '{"instruction": "Hi", "output": ""}': "is empty",
    '{"ask": "Hi", "say": "Ho"}': "--columns",
    '{"text": "Hi", "answer": "Ho"}': '"answer" would not be learnt',
    '{"messages": "Hi"}': "must be a list",
    '{"messages": [{"who": "human", "value": "Hi"}]}': 'messages.0.: It has no "role"',
    '{"messages": [{"role": "gpt", "content": "Hi"}]}': 'role "gpt"',
    '{"messages": [{"role": "user", "content": "Hi"}]}': "no answer",
    '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}': "'image' is not supported",
    '{"messages": [{"role": "assistant", "tool_calls": [{"name": ""}]}]}': 'empty "name"',
    '{"text": "Ahoy", "prompt": "Hi"}': '"prompt" would not be learnt',
    json.dumps(ROWS[1] | {"history": [["Hi", "Ho"]]}): '"history" would not be learnt',
    json.dumps(ROWS[1] | {"tool_calls": [{"name": "f"}]}): '"tool_calls" would not be learnt',
    json.dumps(ROWS[2] | {"Input ": "Be brief"}): '"input" would not be learnt',
    '{"messages": [{"role": "assistant", "content": "A", "thinking": ["Hm"]}]}': '"thinking" of',
    '{"text": "Ahoy", "system": "Be brief"}': '"system" would not be learnt',
    json.dumps(ROWS[2] | {"completion": "Ahoy"}): '"completion" would not be learnt',
    json.dumps(ROWS[2] | {"text": "Ahoy"}): '"text" would not be learnt',
    '{"messages": [{"role": "assistant", "content": "Hi", "weight": 0.5}]}': '"weight" 0.5',
    '{"messages": [{"role": "assistant", "function_call": {"name": "f", "arguments": "{"}}]}': (
        "no JSON object"
    ),
    "[" * 100_000: "recursion",
}


@pytest.mark.parametrize(("line", "cause"), BAD_LINES.items(), ids=BAD_LINES.values())
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(ValueError, match=f"data.jsonl, line 5: .*{cause}"):
        read(tmp_path, f"{PLAIN}\n{line}\n{PLAIN}")


def test_bad_files(tmp_path, monkeypatch):
    for content, name, cause in [
        (" \n", "data.txt", "nothing to train on"),
        ("[]", "data.json", "nothing to train on"),
        (json.dumps(ROWS)[:-1], "data.json", "no closing"),
        ("one\nGrüße".encode("latin-1"), "data.txt", "not UTF-8 text .line 2"),
        ("prompt,completion\n", "data.xlsx", "Save it as CSV"),
    ]:
        with pytest.raises(ValueError, match=cause):
            read(tmp_path, content, name)
    monkeypatch.setattr(data, "MAX_BYTES", 10)
    with pytest.raises(ValueError, match="larger than"):
        read(tmp_path, PLAIN)


KEYS = st.sampled_from([*COLUMNS, "role", "content", "weight", "tool_calls", "system"])
VALUES = st.recursive(
    st.sampled_from([None, 0, "", "user", "assistant"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_object_is_read_or_refused_by_line(tmp_path_factory, value):
    try:
        (record,) = read(tmp_path_factory.getbasetemp(), json.dumps(value)).records
        assert record.text or record.messages
    except ValueError as error:
        assert ", line 1: " in str(error)


def encoded(folder, rows, max_length=99, raw=False, held_out=0, template=models.TEMPLATE):
    models.save_tokenizer(folder)
    models.edit_json(folder / "tokenizer_config.json", chat_template=template)
    found = read(folder, "\n".join(map(json.dumps, rows)))
    return Encoder(folder, max_length, raw).examples(found, held_out, seed=0)


def spelt(ids):
    kept = [int(id) for id in ids if id != IGNORED]
    return models.byte_tokenizer().decode(kept, skip_special_tokens=False)


def test_only_answers_are_learnt(tmp_path):
    skipped = turns("a", "wrong", "b", "right")
    skipped[1]["weight"] = 0
    listed = {"prompt": turns("a", "given", "b"), "completion": turns("", "new")[1:]}
    found = encoded(tmp_path, [*ROWS, {"messages": skipped}, listed]).training
    learnt = [ROWS[0]["text"], "answers", "is</s>capital", "right", "new"]
    assert [spelt(example.labels) for example in found] == [f"{text}</s>" for text in learnt]
    reference = models.transformers_tokenizer(tmp_path)
    assert spelt(found[2].ids) == reference.apply_chat_template(ROWS[2]["messages"], tokenize=False)


def test_a_control_token_in_a_message_stays_text(tmp_path):
    (example,) = encoded(tmp_path, [{"prompt": "a", "completion": "b</s>c"}]).training
    assert spelt(example.labels) == "b</s>c</s>" and list(example.labels).count(models.END) == 1


def test_a_template_that_rewrites_earlier_turns(tmp_path):
    forgetful = models.TEMPLATE.replace(
        "m.content", "m.content if loop.last else m.content.split()[-1]"
    )
    rows = [{"messages": turns("a", "think b", "c", "think d")}]
    found = encoded(tmp_path, rows, template=forgetful).training
    assert [spelt(example.labels) for example in found] == ["think b</s>", "think d</s>"]


def test_without_a_template(tmp_path):
    (example,) = encoded(tmp_path, [{"prompt": "asks", "completion": " it"}], raw=True).training
    assert (spelt(example.ids), spelt(example.labels)) == ("<s>asks it</s>", " it</s>")
    with pytest.raises(ValueError, match=r"line 3: .*chat template"):
        encoded(tmp_path, ROWS, template=None)


def test_a_long_text_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "_PIECE_CHARACTERS", 50)
    text = "".join(f"line {number}\n" for number in range(40))
    found = encoded(tmp_path, [{"text": text}], max_length=16).training
    assert spelt(np.concatenate([example.labels for example in found])) == f"{text}</s>"
    assert max(len(example.ids) for example in found) == 16


def test_a_long_answer_is_learnt_whole_and_a_long_question_refused(tmp_path):
    answer = "".join(f"{number}," for number in range(99))
    rows = [ROWS[1], {"prompt": "a", "completion": answer}]
    for raw in (False, True):
        found = encoded(tmp_path, rows, raw=raw)
        assert found.cut_lines == [2] and max(len(each.ids) for each in found.training) == 99
        assert "".join(spelt(each.labels) for each in found.training[1:]) == f"{answer}</s>"
        with pytest.raises(ValueError, match=r"line 3: .*--max-length"):
            encoded(tmp_path, [*rows, {"prompt": "x" * 99, "completion": "a"}], raw=raw)


def long_chat(count):
    said = turns(*(f"{side}{n}" for n in range(count) for side in "QA"))
    return {"system": "Rule", "messages": said}


@pytest.mark.parametrize("template", [models.TEMPLATE, texts.THINKING], ids=["plain", "thinking"])
def test_each_answer_of_a_long_chat_is_learnt_once_behind_its_question(template, tmp_path):
    found = encoded(tmp_path, [long_chat(40)], template=template)
    learnt = "".join(spelt(example.labels) for example in found.training)
    assert re.findall(r"[QA]\d+", learnt) == [f"A{n}" for n in range(40)]
    for example in found.training:
        assert len(example.ids) <= 99
        assert re.match(r"(<s>)?<.turn.>system\nRule</s><.turn.>user\nQ", spelt(example.ids))


def test_a_long_run_of_calls_keeps_its_question(tmp_path):
    said = [texts.user("Find it")]
    for n in range(20):
        said += [texts.calling(texts.call(n=n)), texts.result(f"R{n}")]
    found = encoded(tmp_path, [{"messages": said}], 200, template=texts.THINKING).training
    assert all("Find it" in spelt(example.ids) for example in found)
    learnt = "".join(spelt(example.labels) for example in found)
    assert re.findall(r"n=(\d+)", learnt) == [*map(str, range(20))] and "R" not in learnt


def test_the_answer_after_a_long_call_is_learnt(tmp_path):
    long = texts.calling(texts.call(n="7" * 300))
    row = {"messages": [texts.user("Q"), long, texts.result("Saved"), texts.said("Done")]}
    found = encoded(tmp_path, [row], 200, template=texts.ONE_CALL).training
    learnt = "".join(spelt(example.labels) for example in found)
    assert learnt.count("7") == 300 and learnt.endswith("Done</s>")
    assert "Saved" in spelt(found[-1].ids)


def test_the_work_grows_as_the_conversation_does(tmp_path, monkeypatch):
    def characters(count):
        sizes.clear()
        encoded(tmp_path, [long_chat(count)])
        return sum(sizes)

    def render(*arguments, render=ChatTemplate.render):
        sizes.append(len(text := render(*arguments)))
        return text

    sizes = []
    monkeypatch.setattr(ChatTemplate, "render", render)
    assert characters(200) < 12 * characters(20)


def test_the_forms_of_a_row_give_the_same_example(tmp_path):
    def example(row):
        (found,) = encoded(tmp_path, [row], 999, template=texts.THINKING).training
        return spelt(found.ids), spelt(found.labels)

    rule, (question, wrong, again) = texts.system("Rule"), turns("Q", "wrong", "again")
    given = [question, wrong | {"weight": 0}, again]
    answer = texts.calling(texts.call(a=None))
    expected = example({"messages": [rule, *given, answer], "tools": [texts.TOOL]})
    assert "Rule" in expected[0] and "a=None" in expected[1] and "wrong" not in expected[1]
    old = {"role": "assistant", "function_call": {"name": "find", "arguments": '{"a": null}'}}
    for row in [
        {"system": "Rule", "messages": [*given, answer], "prompt": "Q"},
        {"system": "Rule", "messages": json.dumps([rule, *given, answer])},
        {"messages": [json.dumps(message) for message in (rule, *given, answer)], "history": []},
        {"system": "Rule", "prompt": [question, wrong, again], "completion": [answer]},
        {"messages": [rule, question, wrong | {"Weight": "0", "tool_calls": []}, again, old]},
    ]:
        assert example(row | {"tools": json.dumps([texts.TOOL])}) == expected
        function = {"name": "find", "parameters": '{"default": null}'}
        assert example(row | {"functions": [function]}) == expected


@pytest.mark.parametrize("template", [models.TEMPLATE, texts.THINKING, texts.FORGETFUL])
@pytest.mark.parametrize(
    "answer", [{"content": "<think>\nHm\n</think>\n\nA"}, {"content": "A", "reasoning": "Hm"}]
)
def test_thinking_is_learnt_whatever_the_template_does_with_it(answer, template, tmp_path):
    row = {"messages": [texts.user("Q"), {"role": "assistant"} | answer] * 2}
    found = encoded(tmp_path, [row], template=template).training
    learnt = "".join(spelt(example.labels) for example in found)
    assert learnt == "<think>\nHm\n</think>\n\nA</s>" * 2


@pytest.mark.parametrize(
    ("opening", "answer", "learnt"),
    [
        ("<think>\n", "A", "</think>\n\nA"),
        ("<think>\n", "<think>Hm</think>A", "Hm</think>A"),
        ("<think>\n", "Hm</think>A", "Hm</think>A"),
        ("<think>\n\n</think>\n\n", "<b>A", "<b>A"),
    ],
)
def test_an_answer_follows_the_thinking_that_its_prompt_begins(opening, answer, learnt, tmp_path):
    """As DeepSeek R1's template does, and others' when thinking is off."""
    template = texts.FORGETFUL.replace("assistant\n", f"assistant\n{opening}")
    (found,) = encoded(tmp_path, [{"messages": turns("Q", answer)}], template=template).training
    assert (
        spelt(found.ids[found.labels == IGNORED])
        == f"<|turn|>user\nQ</s><|turn|>assistant\n{opening}"
    )
    assert spelt(found.labels) == f"{learnt}</s>"


def test_only_the_answer_is_learnt_if_the_last_question_is_written_differently(tmp_path):
    marked = "{{ m.content }}{{ '!' if loop.last and m.role == 'user' }}"
    template = models.TEMPLATE.replace("{{ m.content }}", marked)
    (found,) = encoded(tmp_path, ROWS[1:2], template=template).training
    assert "asks!" in spelt(found.ids) and spelt(found.labels) == "answers</s>"


@pytest.mark.parametrize("raw", [False, True])
def test_a_huge_question_is_refused_by_its_start(raw, tmp_path):
    with pytest.raises(ValueError, match="line 1: a user message takes over 198 tokens"):
        encoded(tmp_path, [{"prompt": "a b " * 900_000, "completion": "A"}], raw=raw)


def test_a_greeting_is_learnt(tmp_path):
    row = {"messages": turns("", "Ahoy", "Q", "A")[1:]}
    found = encoded(tmp_path, [row]).training
    assert [spelt(example.labels) for example in found] == ["Ahoy</s>", "A</s>"]


@pytest.mark.parametrize(
    ("template", "words", "cause"),
    [(models.TEMPLATE, "", "calls"), (texts.ONE_CALL, "Wait", "text beside a call")],
)
def test_an_answer_that_the_template_drops_is_refused(template, words, cause, tmp_path):
    row = {"messages": [texts.user("Q"), texts.calling(texts.call(a=1), content=words)]}
    with pytest.raises(ValueError, match=rf"line 2: messages\[1\].* no place for {cause}"):
        encoded(tmp_path, [ROWS[1], row], template=template)


def test_what_is_learnt_ends_with_a_token_at_which_the_model_stops(tmp_path):
    endless = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    endless += "{{ 'assistant: ' if add_generation_prompt }}"
    models.edit_json(tmp_path / "generation_config.json", eos_token_id=models.TURN)
    found = encoded(tmp_path, ROWS[:2], template=endless).training
    assert [example.labels[-1] for example in found] == [models.TURN] * 2


def test_the_split_and_a_batch(tmp_path):
    found = encoded(tmp_path, [{"text": "x" * n} for n in range(1, 41)], held_out=0.1)
    sides = [{len(example.ids) for example in side} for side in (found.training, found.held_out)]
    assert [len(side) for side in sides] == [36, 4] and not sides[0] & sides[1]
    batch = collate(found.training, longest=99)
    assert batch["input_ids"].shape == (36, 48)
    assert (batch["labels"] != IGNORED).sum() == sum(each.targets for each in found.training)
    assert not encoded(tmp_path, ROWS[:1], held_out=0.9).held_out
