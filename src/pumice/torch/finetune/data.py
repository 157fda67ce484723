"""Reads training data: plain text, JSON Lines or a JSON array. A fault is named by its line."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pumice.llm.text.messages import REASONING, ROLES, Message, read_messages, read_tools
from pumice.llm.text.strict_json import read_json
from pumice.store.decoding import decode_text

MAX_BYTES = 64 << 20

_FORMS = 'Give "text", "messages", or "prompt" and "completion".'
# Keys that hold an instruction or an answer. Data sets often repeat a row's words under them.
_WORDS = (
    *("text", "prompt", "completion", "system", "system_prompt", "system_message"),
    *("instruction", "instructions", "input", "output", "response"),
)
# Keys that hold tools, calls or earlier turns, of which no text is a copy.
_STRUCTURES = ("tools", "functions", "tool_calls", "function_call", "history")
_WEIGHTS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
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
    answers: frozenset[int] = frozenset()
    """The indices of the messages to learn."""
    variables: dict[str, Any] = field(default_factory=dict)
    """What else the chat template gets, such as the tools."""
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
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f'the key "{key:.40}" appears twice')
        values[key] = value
    return values


def _record(line: int, value: Any) -> Record:
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object, but found {json.dumps(value):.40}. {_FORMS}")
    # Tables that are exported as JSON have null in the columns that a row doesn't use.
    rest = {key: item for key, item in value.items() if item is not None}
    if "messages" in rest:
        record = _conversation(line, rest.pop("messages"), 0, rest)
    elif "prompt" in rest and "completion" in rest:
        record = _pair(line, rest.pop("prompt"), rest.pop("completion"), rest)
    elif "text" in rest:
        record = Record(line, text=_filled(rest.pop("text"), '"text"'))
    else:
        cure = next((cure for key, cure in _OTHER_FORMS.items() if key in rest), _FORMS)
        keys = f"has only {json.dumps(list(rest)):.100}" if rest else "is empty or all null"
        raise ValueError(f"the object {keys}. {cure}")
    _check_nothing_is_left(record, rest)
    return record


def _check_nothing_is_left(record: Record, rest: dict[str, Any]) -> None:
    """`rest` holds the keys that the record's form doesn't use. They may only repeat its words."""
    known = (*_WORDS, *_STRUCTURES)
    left = [key for key, item in rest.items() if _plain(key) in known and item and item != "[]"]
    if not left:
        return
    texts = _texts(list(record.messages)) if record.messages else [record.text]
    for key in left:
        given = rest[key]
        # A "text" beside messages is their copy in some template. Anything else is a part of one.
        is_copy = _plain(key) == "text" and isinstance(given, str) and _holds_in_order(given, texts)
        is_part = _plain(key) in _WORDS and _holds_in_order("\n".join(texts), _texts(given))
        if not (is_copy or is_part):
            form = '"text"' if record.text else "the conversation"
            raise ValueError(f'"{key}" would not be learnt. Move it into {form}, or remove it.')


def _plain(word: str) -> str:
    """People type a table's headings and cells with capitals and stray spaces."""
    return word.strip().lower()


def _texts(value: Any) -> list[str]:
    """The contents of a list of messages, or else a value as text."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        contents = (message.content for message in read_messages(value))
        return [content for content in contents if isinstance(content, str)]
    return [str(value)]


def _holds_in_order(whole: str, parts: list[str]) -> bool:
    at = 0
    return all((at := whole.find(part.strip(), at)) >= 0 for part in parts)


def _pair(line: int, prompt: Any, completion: Any, rest: dict[str, Any]) -> Record:
    is_pair = not isinstance(prompt, list) and not isinstance(completion, list)
    if not isinstance(prompt, list):
        prompt = [{"role": "user", "content": _string(prompt, '"prompt"')}]
    if not isinstance(completion, list):
        completion = [{"role": "assistant", "content": _filled(completion, '"completion"')}]
    return replace(_conversation(line, prompt + completion, len(prompt), rest), is_pair=is_pair)


def _conversation(line: int, values: Any, context: int, rest: dict[str, Any]) -> Record:
    """The first `context` messages aren't learnt. The keys that it uses are taken from `rest`."""
    if isinstance(values, str):
        with suppress(ValueError):
            values = read_json(values)
    if not isinstance(values, list):
        raise ValueError('"messages" must be a list like [{"role": "user", "content": "Hi"}].')
    # Errors count the messages as they stand in the file, so they are checked before any is added.
    messages = read_messages(values)
    answers = [m.place for m in messages if _is_learnt(m) and m.place >= context]
    for place in answers:
        _check_answer(messages[place])
    if not answers:
        raise ValueError('there is no answer to learn. Add a message with the role "assistant".')
    system = _string(rest.pop("system", ""), '"system"')
    if system and (messages[0].role, messages[0].content) != ("system", system):
        values = [{"role": "system", "content": system}, *values]
        answers = [place + 1 for place in answers]
    return Record(line, "", tuple(values), frozenset(answers), _variables(rest))


def _variables(rest: dict[str, Any]) -> dict[str, Any]:
    variables = rest.pop("chat_template_kwargs", {})
    if not isinstance(variables, dict):
        raise ValueError('"chat_template_kwargs" must be an object.')
    # "functions" is the form that OpenAI's files had before "tools".
    functions = read_tools(rest.pop("functions", None)) or []
    tools = read_tools(rest.pop("tools", None)) or [
        {"type": "function", "function": function} for function in functions
    ]
    variables = {name: value for name, value in variables.items() if value is not None}
    return variables | ({"tools": tools} if tools else {})


def _is_learnt(message: Message) -> bool:
    name = f"messages[{message.place}]"
    if message.role not in ROLES:
        found = json.dumps(message.role)
        raise ValueError(f"{name} has the role {found:.40}. Use one of {', '.join(ROLES)}.")
    if isinstance(message.content, str):
        _string(message.content, f'the "content" of {name}')
    weight = next((item for key, item in message.fields.items() if _plain(key) == "weight"), None)
    if message.role != "assistant" or weight in (None, ""):
        return message.role == "assistant"
    # A spreadsheet exports a number as text.
    if (is_learnt := _WEIGHTS.get(_plain(str(weight)))) is None:
        found = json.dumps(weight)
        raise ValueError(f'{name} has the "weight" {found:.40}. Give 1 to learn it, or 0 not to.')
    return is_learnt


def _check_answer(message: Message) -> None:
    name = f"messages[{message.place}]"
    if not message.calls:
        _filled(message.content, f'the "content" of {name}')
    for key in REASONING:
        _string(message.fields.get(key) or "", f'the "{key}" of {name}')
    if not all(call.name.strip() for call in message.calls):
        raise ValueError(f'{name} has a call with an empty "name". Fill it in or remove the line.')
    if any(isinstance(call.arguments, str) for call in message.calls):
        raise ValueError(
            f'{name} has a call whose "arguments" are no JSON object. Correct them, or give '
            'the message a "weight" of 0.'
        )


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
