"""Checks a row of training data, and makes a text or a conversation of it."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from pumice.llm.text.messages import REASONING, ROLES, Message, read_messages, read_tools
from pumice.llm.text.strict_json import read_json
from pumice.torch.finetune.columns import FORMS, plain

# Keys that hold an instruction or an answer. Data sets often repeat a row's words under them.
_WORDS = (
    *("text", "prompt", "completion", "system", "system_prompt", "system_message"),
    *("instruction", "instructions", "input", "output", "response", "question", "answer"),
)
# Keys that hold tools, calls or earlier turns, of which no text is a copy.
_STRUCTURES = ("tools", "functions", "tool_calls", "function_call", "history")
_WEIGHTS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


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
    source: str = ""
    """What comes before `line` in an error: the file, and the word for a line of it."""


def read_record(line: int, row: dict[str, Any]) -> Record:
    """`row` has the standard names for its columns."""
    rest = dict(row)
    if "messages" in rest:
        record = _conversation(line, rest.pop("messages"), 0, rest)
    elif "prompt" in rest and "completion" in rest:
        record = _pair(line, rest.pop("prompt"), rest.pop("completion"), rest)
    elif "text" in rest:
        record = Record(line, text=_filled(rest.pop("text"), '"text"'))
    else:
        keys = f"has only {json.dumps(list(rest)):.100}" if rest else "is empty or all null"
        raise ValueError(f"the row {keys}. {FORMS}")
    _check_nothing_is_left(record, rest)
    return record


def _check_nothing_is_left(record: Record, rest: dict[str, Any]) -> None:
    """`rest` holds the keys that the record's form doesn't use. They may only repeat its words."""
    known = (*_WORDS, *_STRUCTURES)
    left = [key for key, item in rest.items() if plain(key) in known and item and item != "[]"]
    if not left:
        return
    texts = _texts(list(record.messages)) if record.messages else [record.text]
    for key in left:
        given = rest[key]
        # A "text" beside messages is their copy in some template. Anything else is a part of one.
        is_copy = plain(key) == "text" and isinstance(given, str) and _holds_in_order(given, texts)
        is_part = plain(key) in _WORDS and _holds_in_order("\n".join(texts), _texts(given))
        if not (is_copy or is_part):
            form = '"text"' if record.text else "the conversation"
            raise ValueError(f'"{key}" would not be learnt. Move it into {form}, or remove it.')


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
    if isinstance(variables, str):
        with suppress(ValueError):
            variables = read_json(variables)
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
    weight = next((item for key, item in message.fields.items() if plain(key) == "weight"), None)
    if message.role != "assistant" or weight in (None, ""):
        return message.role == "assistant"
    # A spreadsheet exports a number as text.
    if (is_learnt := _WEIGHTS.get(plain(str(weight)))) is None:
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
