import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models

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
    '{"conversations": [{"from": "human", "value": "Hi"}]}': "ShareGPT",
    '{"instruction": "Hi", "output": "Ho"}': "Alpaca",
    '{"messages": "Hi"}': "must be a list",
    '{"messages": [{"from": "human", "value": "Hi"}]}': 'message 1 has no "role"',
    '{"messages": [{"role": "gpt", "content": "Hi"}]}': 'role "gpt"',
    '{"messages": [{"role": "user", "content": "Hi"}]}': "no answer",
    '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}': "not text",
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
        ("prompt,completion\n", "data.csv", "Save it as JSON Lines"),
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
    forgetful = models.TEMPLATE.replace("m.content", "m.content if loop.last else m.content[-1]")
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


def test_long_examples_are_cut_or_refused(tmp_path):
    rows = [ROWS[1], {"prompt": "a", "completion": "x" * 99}]
    assert encoded(tmp_path, rows).cut_lines == [2]
    with pytest.raises(ValueError, match=r"line 3: .*--max-length"):
        encoded(tmp_path, [*rows, {"prompt": "x" * 99, "completion": "a"}])


def test_the_split_and_a_batch(tmp_path):
    found = encoded(tmp_path, [{"text": "x" * n} for n in range(1, 41)], held_out=0.1)
    sides = [{len(example.ids) for example in side} for side in (found.training, found.held_out)]
    assert [len(side) for side in sides] == [36, 4] and not sides[0] & sides[1]
    batch = collate(found.training, longest=99)
    assert batch["input_ids"].shape == (36, 48)
    assert (batch["labels"] != IGNORED).sum() == sum(each.targets for each in found.training)
    assert not encoded(tmp_path, ROWS[:1], held_out=0.9).held_out
