"""Gives a row the standard columns: "text", "messages", or "prompt" and "completion".

Data sets name them in many ways. Where two columns could be meant, the user has to say which.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from pumice.llm.text.strict_json import read_json

Row = dict[str, Any]
Choice = dict[str, str]
"""The user's own column for some standard ones."""

FORMS = (
    'Give "text", "messages", or "prompt" and "completion", or name others with '
    "--columns prompt=NAME,completion=NAME."
)

_CHOSEN = ("text", "messages", "prompt", "completion", "system", "tools")
_BESIDE = ("system", "tools", "chat_template_kwargs")
_TURNS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "prompt", "question")
_MATERIAL = ("input", "context")
_ANSWERS = ("completion", "output", "response", "answer")
_KNOWN = (*_CHOSEN, *_BESIDE, *_TURNS, *_QUESTIONS, *_MATERIAL, *_ANSWERS, "history")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant"}
_SHAREGPT_ROLES |= {"bing": "assistant", "bard": "assistant", "observation": "tool"}


def plain(word: str) -> str:
    """People type a table's headings and cells with capitals and stray spaces."""
    return word.strip().strip("\ufeff").lower()


def read_choice(option: str | None) -> Choice:
    """Bare names are the text, or else the prompt and the completion."""
    if option is None:
        return {}
    parts = [[plain(word) for word in part.split("=", 1)] for part in option.split(",")]
    if len(parts) <= 2 and all(len(part) == 1 for part in parts):
        bare = ["text"] if len(parts) == 1 else ["prompt", "completion"]
        parts = [[name, *part] for name, part in zip(bare, parts, strict=True)]
    choice = {part[0]: part[-1] for part in parts if len(part) == 2 and part[0] in _CHOSEN}
    if len(choice) < len(parts) or not all(choice.values()):
        raise ValueError(
            f"--columns is a list like prompt=question,completion=answer, not {option!r:.80}. "
            f"Before each = stands one of {', '.join(_CHOSEN)}."
        )
    return choice


def is_header(names: Collection[str], choice: Choice) -> bool:
    if choice:
        return set(choice.values()) <= set(names)
    asks, answers = (not set(names).isdisjoint(x) for x in (_QUESTIONS + _MATERIAL, _ANSWERS))
    return (asks and answers) or not set(names).isdisjoint(("text", *_TURNS))


def standard_row(value: Any, choice: Choice) -> Row:
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object, but found {json.dumps(value):.40}. {FORMS}")
    row, known = dict(value), {*_KNOWN, *choice.values()}
    for key in value:
        if plain(key) in known and plain(key) not in row:
            row[plain(key)] = row.pop(key)
    row = _chosen(row, choice) if choice else row
    # A table has null or an empty cell in the columns that a row doesn't use.
    row = {key: item for key, item in row.items() if item is not None}
    if any(row.get(key) for key in ("text", *_TURNS, *_ANSWERS)):
        is_pair = any(row.get(key) for key in _ANSWERS)
        row = {key: x for key, x in row.items() if x != "" or (is_pair and key == "prompt")}
    if "system" not in row and row.get("system_prompt"):
        row["system"] = row.pop("system_prompt")
    for key in _TURNS:
        if isinstance(turns := _parsed(row.get(key)), list):
            return row | {"messages": [*map(_message, turns)]}
    if "text" in row or "messages" in row or ("prompt" in row and "completion" in row):
        return row
    return _paired(row)


def _chosen(row: Row, choice: Choice) -> Row:
    for name in choice.values():
        if name not in row:
            raise ValueError(f'--columns names "{name}", but there are {json.dumps([*row]):.200}.')
    kept: Collection[str] = row.keys() if choice.keys() <= {*_BESIDE} else _BESIDE
    if choice.keys() & {"prompt", "completion"}:
        kept = (*_BESIDE, "prompt", "completion")
    others = {key: row[key] for key in kept if key in row and key not in choice.values()}
    return others | {standard: row[own] for standard, own in choice.items()}


def _only(row: Row, keys: Collection[str], meaning: str) -> str | None:
    """The one of `keys` that the row fills, or else has."""
    found = [key for key in keys if row.get(key)] or [key for key in keys if key in row][:1]
    if len(found) > 1:
        raise ValueError(
            f'both "{found[0]}" and "{found[1]}" could be {meaning}. '
            "Remove one, or choose with --columns."
        )
    return found[0] if found else None


def _paired(row: Row) -> Row:
    """Alpaca's form and its like: a question, what it is about, an answer and earlier turns."""
    if row.keys().isdisjoint(_ANSWERS) or row.keys().isdisjoint(_QUESTIONS + _MATERIAL):
        return row
    answer = _only(row, _ANSWERS, "the completion")
    asked = [_only(row, _QUESTIONS, "the prompt"), _only(row, _MATERIAL, "what it is about")]
    parts = [row.pop(key) for key in asked if key]
    if len(parts) > 1 and not all(isinstance(part, str) for part in parts):
        raise ValueError(f'"{asked[0]}" and "{asked[1]}" must be strings, in quotes.')
    prompt = "\n\n".join(part for part in parts if part.strip()) if len(parts) > 1 else parts[0]
    row |= {"prompt": prompt, "completion": row.pop(answer or "")}
    history = _parsed(row.get("history"))
    if history and isinstance(history, list) and all(map(_is_two_texts, history)):
        texts = [*(text for pair in history for text in pair), prompt, row["completion"]]
        turns = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]
        rest = {key: x for key, x in row.items() if key not in ("history", "prompt", "completion")}
        return rest | {"messages": turns}
    return row


def _is_two_texts(pair: Any) -> bool:
    return isinstance(pair, list) and [*map(type, pair)] == [str, str]


def _parsed(value: Any) -> Any:
    """A table's cell holds a list as JSON text."""
    with suppress(ValueError):
        return read_json(value) if isinstance(value, str) else value
    return value


def _message(turn: Any) -> Any:
    """ShareGPT's turns have "from" and "value"."""
    if not isinstance(turn, dict) or turn.get("role") or not isinstance(turn.get("from"), str):
        return turn
    speaker, value = plain(turn["from"]), turn.get("value")
    rest = {key: item for key, item in turn.items() if key not in ("from", "value", "role")}
    if speaker != "function_call":
        return rest | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": value}
    calls = _parsed(value)
    listed = calls if isinstance(calls, list) else [calls]
    made = [{"type": "function", "function": call} for call in listed]
    return rest | {"role": "assistant", "tool_calls": made}
