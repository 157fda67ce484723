"""The same examples give the same records in every form of file."""

import csv
import gzip
import io
import json
import random

import pytest

from pumice.torch.finetune import data
from pumice.torch.finetune.data import read_data

PAIRS = [('Say "NA", twice;\n\nplease', "NA\tNA"), ("007", " 1,50 € "), ("=1+1", "null\nTRUE")]


def expected(pairs=PAIRS):
    return [[("user", asked), ("assistant", said)] for asked, said in pairs]


def found(path, columns=None):
    records = read_data(path, columns).records
    return [[(turn["role"], turn["content"]) for turn in record.messages] for record in records]


def sheet(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def lines(make):
    return "\n".join(json.dumps(make(*pair)) for pair in PAIRS).encode()


def alpaca(asked, said):
    instruction, _, rest = asked.partition("\n\n")
    return {"instruction": instruction, "input": rest, "output": said}


def sharegpt(asked, said):
    return [{"from": "human", "value": asked}, {"from": "gpt", "value": said}]


TABLE = [("prompt", "completion"), *PAIRS]
FORMS = {
    "alpaca.json": lines(alpaca),
    "sharegpt.jsonl": lines(lambda *pair: {"id": 1, "conversations": sharegpt(*pair)}),
    "asked.jsonl.gz": gzip.compress(lines(lambda a, b: {"Question": a, "Answer": b})),
    "excel.csv": sheet(TABLE).encode("utf-8-sig"),
    "german.csv": ("sep=;\n" + sheet(TABLE, delimiter=";")).encode(),
    "titled.csv": sheet(
        [("Mine", ""), (), (" Prompt", "Response ", ""), *PAIRS, ("", "")]
    ).encode(),
    "unicode.txt": sheet(TABLE, delimiter="\t").encode("utf-16"),
    "table.tsv.gz": gzip.compress(sheet(TABLE, delimiter="\t").encode()),
    "turns.csv": sheet([["messages"], *([json.dumps(sharegpt(*x))] for x in PAIRS)]).encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert found(tmp_path / name) == expected()


def test_parquet(tmp_path, monkeypatch):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def saved(rows):
        parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "data.parquet")
        return tmp_path / "data.parquet"

    assert found(saved([{"messages": sharegpt(*x), "image": b"\xff"} for x in PAIRS])) == expected()
    with pytest.raises(ValueError, match=r"row 1: .*Give a string"):
        found(saved([{"prompt": "a", "completion": b"bytes"}]))
    monkeypatch.setattr(data, "MAX_BYTES", 100_000)
    with pytest.raises(ValueError, match="Give a part"):
        found(saved([{"text": "a" * 1000}] * 1000))
    (tmp_path / "data.parquet").write_bytes(b"PAR1 cut short")
    with pytest.raises(ValueError, match="not valid Parquet"):
        found(tmp_path / "data.parquet")


@pytest.mark.parametrize("delimiter", ",;\t")
def test_any_cells_come_back(tmp_path, delimiter):
    rng = random.Random(0)
    pairs = [["".join(rng.choices(',;\t"\n aé', k=6)) + "x" for _ in "ab"] for _ in range(200)]
    (path := tmp_path / "data.csv").write_text(
        sheet([TABLE[0], *pairs], delimiter=delimiter), "utf-8"
    )
    assert found(path) == expected(pairs)


def test_columns_choose_among_others(tmp_path):
    rows = [("Frage", "text", "Antwort"), *((a, "unused", b) for a, b in PAIRS)]
    (path := tmp_path / "data.csv").write_text(sheet(rows), "utf-8")
    for columns in ("prompt=Frage,completion=antwort", "Frage, Antwort"):
        assert found(path, columns) == expected()
    assert read_data(path, "Frage").records[1].text == "007"
    assert read_data(path, "Frage").digest != read_data(path, "Antwort").digest
    for columns, cause in (("prompt=Nothing", "names nothing"), ("ask=Frage", "a list like")):
        with pytest.raises(ValueError, match=cause):
            found(path, columns)


def test_earlier_turns_and_calls(tmp_path):
    call = {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 1}}'}
    asked, said = sharegpt("a", "b")
    rows = [{"instruction": "c", "output": "d", "history": [["a", "b"]]}]
    rows.append({"conversations": [asked, call, {"from": "observation", "value": "1"}, said]})
    (path := tmp_path / "data.json").write_text(json.dumps(rows))
    earlier, calling = read_data(path).records
    assert [turn["content"] for turn in earlier.messages] == [*"abcd"]
    assert [turn["role"] for turn in calling.messages] == ["user", "assistant", "tool", "assistant"]
    assert earlier.answers == calling.answers == {1, 3}


def test_a_folder(tmp_path):
    for name in ("b.md", "a/one.txt", ".DS_Store", "empty.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name * (name != "empty.txt"))
    assert [record.text for record in read_data(tmp_path).records] == ["a/one.txt", "b.md"]
    (tmp_path / "rows.csv").write_bytes(FORMS["excel.csv"])
    with pytest.raises(ValueError, match=r"both plain text .b\.md. and rows"):
        read_data(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"prompt,completion\na,b\n\nwell, c,d", "line 4: it has more cells"),
        ("a.csv", b'prompt,completion\n"a\nb",c\n"open,b\nc,d', "line 4: a double quote"),
        ("a.csv", b"prompt,completion\nalone", 'line 2: the row has only ."prompt"'),
        ("a.csv", b"prompt,completion,Prompt\na,b,c", "two columns"),
        ("a.csv", b"What is it?,A cat", "no known header.*--columns"),
        ("a.csv", "prompt,completion\né,b".encode("cp1252"), "not UTF-8 text .line 2"),
        ("a.txt.gz", gzip.compress(b"text" * 99)[:-9], "not a whole gzip"),
        ("a.txt.gz", gzip.compress(bytes(2 << 20)), "larger than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_file_names_its_cause(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr(data, "MAX_BYTES", 1 << 20)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_data(tmp_path / name)
