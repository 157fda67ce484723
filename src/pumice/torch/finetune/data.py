"""Reads training data: plain text, JSON Lines or a JSON array. A fault is named by its line."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pumice.llm.files.decoding import decode_text

MAX_BYTES = 64 << 20

_FORMS = 'Give "text", "messages", or "prompt" and "completion".'
_ROLES = ("system", "developer", "user", "assistant", "tool")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OTHER_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".docx", ".pdf", ".gz", ".zip")
_OTHER_FORMS = {
    "conversations": 'It is in ShareGPT\'s form: rename "conversations" to "messages", '
    '"from" to "role" (user or assistant) and "value" to "content".',
    "instruction": 'It is in Alpaca\'s form: join "instruction" and "input" as "prompt", '
    'and rename "output" to "completion".',
}
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
# Joining files leaves their byte-order marks in the middle, and people add commas to JSON Lines.
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


@dataclass(frozen=True)
class Record:
    """A text, or else a conversation. `is_pair` says that it was a prompt and its completion."""

    line: int
    text: str = ""
    messages: tuple[dict[str, Any], ...] = ()
    tools: Any = None
    is_pair: bool = False


@dataclass(frozen=True)
class Data:
    path: Path
    records: list[Record]
    digest: str

    def fault(self, line: int, cause: object) -> ValueError:
        return ValueError(f"{self.path}, line {line}: {cause}")


def read_data(path: Path) -> Data:
    suffix = path.suffix.lower()
    if suffix in _OTHER_SUFFIXES:
        raise ValueError(f"{path} is a {suffix} file. Save it as JSON Lines or as plain text.")
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Give a part of it.")
    text = decode_text(content, str(path))
    data = Data(path, [], hashlib.sha256(text.encode()).hexdigest())
    if suffix in _JSON_SUFFIXES or _LOOKS_LIKE_JSON.match(text):
        for line, value in _json_values(text, data):
            try:
                data.records.append(_record(line, value))
            except ValueError as error:
                raise data.fault(line, error) from None
    elif text.strip():
        data.records.append(Record(1, text=text.strip("\n")))
    if not data.records:
        raise ValueError(f"{path} holds nothing to train on. Give text or JSON Lines.")
    return data


def _json_values(text: str, data: Data) -> Iterator[tuple[int, Any]]:
    """Each value and the line where it starts, whether it takes one line or several."""
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    text = text.rstrip()
    start, end = _skip(text, 0), len(text)
    if text.startswith("[", start):
        if not text.endswith("]"):
            last = text.count("\n") + 1
            raise data.fault(last, "the array has no closing ]. Check that the file is whole.")
        start, end = _skip(text, start + 1), end - 1
    line, counted = 1, 0
    while start < end:
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, stop = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            cause = f"{error.msg.removesuffix(' at')} at {place}"
            raise data.fault(line, f"not valid JSON ({cause}). Correct or remove it.") from None
        except (ValueError, RecursionError) as error:
            raise data.fault(line, f"{error}. Correct or remove it.") from None
        yield line, value
        start = _skip(text, stop)


def _skip(text: str, position: int) -> int:
    found = _BETWEEN_VALUES.match(text, position)
    return found.end() if found else position


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Tables that are exported as JSON have null in the columns that a row doesn't use."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f'the key "{key:.40}" appears twice')
        if value is not None:
            values[key] = value
    return values


def _record(line: int, value: Any) -> Record:
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object, but found {json.dumps(value):.40}. {_FORMS}")
    if "messages" in value:
        return Record(line, messages=_messages(value["messages"]), tools=value.get("tools"))
    if "prompt" in value and "completion" in value:
        return _pair(line, value)
    if "text" in value and "completion" not in value:
        return Record(line, text=_filled(value["text"], '"text"'))
    cure = next((cure for key, cure in _OTHER_FORMS.items() if key in value), _FORMS)
    keys = f"has only {json.dumps(list(value)):.100}" if value else "is empty or all null"
    raise ValueError(f"the object {keys}. {cure}")


def _pair(line: int, value: dict[str, Any]) -> Record:
    prompt, completion = value["prompt"], value["completion"]
    if isinstance(prompt, list) and isinstance(completion, list):
        context = [m | {"weight": 0} if isinstance(m, dict) else m for m in prompt]
        return Record(line, messages=_messages(context + completion), tools=value.get("tools"))
    turns = {
        "system": _string(value.get("system", ""), '"system"'),
        "user": _string(prompt, '"prompt"'),
        "assistant": _filled(completion, '"completion"'),
    }
    if not turns["system"]:
        del turns["system"]
    messages = tuple({"role": role, "content": content} for role, content in turns.items())
    return Record(line, messages=messages, is_pair=True)


def _messages(values: Any) -> tuple[dict[str, Any], ...]:
    if not isinstance(values, list):
        raise ValueError('"messages" must be a list like [{"role": "user", "content": "Hi"}].')
    messages = tuple(_message(value, f"message {n}") for n, value in enumerate(values, 1))
    if not any(map(is_learnt, messages[1:])):
        raise ValueError('there is no answer to learn. Add a message with the role "assistant".')
    return messages


def is_learnt(message: dict[str, Any]) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def _message(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict) or "role" not in value:
        raise ValueError(f'{name} has no "role". Write {{"role": "user", "content": "Hi"}}.')
    if value["role"] not in _ROLES:
        found = json.dumps(value["role"])
        raise ValueError(f"{name} has the role {found:.40}. Use one of {', '.join(_ROLES)}.")
    content = value.get("content", "" if "tool_calls" in value else None)
    if isinstance(content, list):
        if not all(isinstance(part, dict) and "text" in part for part in content):
            raise ValueError(f"{name} has a part that is not text. Remove it.")
        content = "".join(_string(part["text"], f"the text of {name}") for part in content)
    check = _filled if is_learnt(value) and "tool_calls" not in value else _string
    return value | {"content": check(content, f'the "content" of {name}')}


def _string(value: Any, name: str) -> str:
    if not isinstance(value, str):
        found = "missing" if value is None else f"{json.dumps(value):.40}"
        raise ValueError(f"{name} is {found}. Give a string, in quotes.")
    if re.search("[\ud800-\udfff]", value):
        raise ValueError(f"{name} has half of a Unicode character. Remove that \\u escape.")
    return value


def _filled(value: Any, name: str) -> str:
    text = _string(value, name)
    if not text.strip():
        raise ValueError(f"{name} is empty. Fill it in or remove the line.")
    return text
