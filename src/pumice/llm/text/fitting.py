"""Rewrites a conversation that OpenAI's API allows into one that a stricter template takes.

Each rewrite is called a fit. A template needs a fit if it mangles that fit's small sample, and
takes the sample once it is fitted. No fit drops any of the user's text.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile, zip_longest
from typing import Any

from pumice.llm.text.messages import RESULT_ROLES, Call, Message

Messages = list[Message]
Fit = Callable[[Messages], Messages]


def fitted(messages: Messages, fits: Sequence[Fit]) -> Messages:
    for fit in fits:
        messages = fit(messages)
    return messages


def needed_fits(takes: Callable[[Messages], bool]) -> list[Fit]:
    """The fits to apply, in order. `takes` says whether the template renders messages whole."""
    needed: list[Fit] = []
    for sample, *choices in _SAMPLES:
        # Later samples have fits that run earlier, so that their results are fitted in turn.
        tried = [needed, *(choice + needed for choice in choices)]
        needed = next((fits for fits in tried if takes(fitted(sample, fits))), needed)
    return needed


def one_system_message(messages: Messages) -> Messages:
    """Many clients start with two, and most templates have a place for only one."""
    leading = list(takewhile(lambda message: message.role == "system", messages))
    return _joined(leading) + messages[len(leading) :]


def with_optional_fields(tool: dict[str, Any]) -> dict[str, Any]:
    """A function needs only its name, but Hermes' template reads all of its fields."""
    if "function" not in tool:
        return tool
    blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": tool["function"] | (blank | tool["function"])}


def _joined(messages: Messages) -> Messages:
    if len(messages) < 2 or not all(isinstance(each.content, str) for each in messages):
        return messages
    return [replace(messages[0], content="\n\n".join(each.content for each in messages))]


def _text_as_parts(messages: Messages) -> Messages:
    return [
        replace(m, content=[{"type": "text", "text": m.content}])
        if isinstance(m.content, str)
        else m
        for m in messages
    ]


def _calls_with(messages: Messages, change: Callable[[Call], Call]) -> Messages:
    return [replace(m, calls=tuple(map(change, m.calls))) if m.calls else m for m in messages]


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _arguments_as_text(messages: Messages) -> Messages:
    return _calls_with(messages, lambda call: replace(call, arguments=_as_json(call.arguments)))


def _broken_arguments_in_an_object(messages: Messages) -> Messages:
    def change(call: Call) -> Call:
        is_broken = isinstance(call.arguments, str)
        return replace(call, arguments={"arguments": call.arguments}) if is_broken else call

    return _calls_with(messages, change)


def _null_beside_calls(messages: Messages) -> Messages:
    return [replace(m, content=None) if m.calls and not m.content else m for m in messages]


def _short_ids(messages: Messages) -> Messages:
    """Mistral's templates want every call and result to have an id of nine letters or digits."""

    def short(id: object) -> str:
        return hashlib.sha256(ascii(id).encode()).hexdigest()[:9]

    return [
        replace(m, fields={**m.fields, "tool_call_id": short(m.fields.get("tool_call_id"))})
        if m.role in RESULT_ROLES
        else m
        for m in _calls_with(messages, lambda call: replace(call, id=short(call.id)))
    ]


def _results_as_text(messages: Messages) -> Messages:
    return [
        replace(m, content=_as_json(m.content)) if m.role in RESULT_ROLES else m for m in messages
    ]


def _users_joined(messages: Messages) -> Messages:
    result = []
    for is_user, group in groupby(messages, lambda message: message.role == "user"):
        run = list(group)
        result += _joined(run) if is_user else run
    return result


def _blank_between(first: Sequence[str | None], role: str, second: Sequence[str | None]) -> Fit:
    """Puts an empty turn between messages of these roles. None is the start or the end."""

    def turns(messages: Messages) -> Iterator[Message]:
        before = None
        for message in messages:
            if before in first and message.role in second:
                yield Message(role, place=message.place)
            if before or message.role != "system":
                before = message.role
            yield message
        if before in first and None in second:
            yield Message(role, place=messages[-1].place)

    return lambda messages: list(turns(messages))


def _space_for_no_answer(messages: Messages) -> Messages:
    """Ministral 3's template wants an answer between a result and a user, but no empty one."""
    return [
        replace(m, content=" ") if m.role == "assistant" and not (m.content or m.calls) else m
        for m in messages
    ]


def _words_before_calls(messages: Messages) -> Messages:
    """An answer to learn stays whole: the model would learn to end its turn before it calls."""
    result = []
    for message in messages:
        if message.calls and message.content and not message.is_learnt:
            result += [replace(message, calls=()), replace(message, content="", reasoning=None)]
        else:
            result.append(message)
    return result


def _single_calls(messages: Messages) -> Messages:
    """Llama 3's template takes one call a turn, though its models write several."""
    single: Messages = []
    rest = messages[::-1]
    while rest:
        turn = rest.pop()
        if len(turn.calls) < 2:
            single.append(turn)
            continue
        results = []
        while rest and rest[-1].role in RESULT_ROLES:
            results.append(rest.pop())
        places = {str(each.fields.get("tool_call_id")): n for n, each in enumerate(results)}
        calls = sorted(turn.calls, key=lambda call: places.get(str(call.id), len(results)))
        for call, result in zip_longest(calls, results):
            single += [replace(turn, calls=(call,))] if call else []
            single += [result] if result else []
            turn = replace(turn, content="", reasoning=None)
    return single


def _results_from_the_user(messages: Messages) -> Messages:
    return [
        replace(m, role="user", content=_as_json(m.content)) if m.role in RESULT_ROLES else m
        for m in messages
    ]


def _later_system_from_the_user(messages: Messages) -> Messages:
    """It keeps its place, so that the prompt before it stays as it is in the cache."""
    return messages[:1] + [_from_the_user(message) for message in messages[1:]]


def _system_in_the_first_turn(messages: Messages) -> Messages:
    first, *rest = messages
    if first.role == "system" and rest and rest[0].role == "user":
        return _joined([_from_the_user(first), rest[0]]) + rest[1:]
    return [_from_the_user(first), *rest]


def _from_the_user(message: Message) -> Message:
    return replace(message, role="user") if message.role == "system" else message


_SYSTEM, _USER, _ANSWER = (Message(role, "Words") for role in ("system", "user", "assistant"))
_CALL = Call("find", {"query": "words"}, "call_1")
_CALLS = Message("assistant", calls=(_CALL,))
_RESULT = Message("tool", "Words", fields={"tool_call_id": _CALL.id})
_FOUND = replace(_RESULT, content={"found": "words"})

SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": _CALL.name,
        "description": "Finds words.",
        "parameters": {
            "type": "object",
            "properties": {"query": {"type": "string", "description": "The words."}},
            "required": ["query"],
        },
    },
}

# Each row is a sample, and then the choices of fits for it.
_SAMPLES: list[tuple[Any, ...]] = [
    ([_USER, _ANSWER, _USER], [_text_as_parts]),
    (
        [_USER, _CALLS],
        [_arguments_as_text],
        [_null_beside_calls],
        [_arguments_as_text, _null_beside_calls],
        [_short_ids],
    ),
    ([_USER, Message("assistant"), _USER], [_space_for_no_answer]),
    ([_USER, _USER], [_users_joined]),
    ([_SYSTEM], [_blank_between([None], "user", [None])]),
    ([_ANSWER, _USER], [_blank_between([None], "user", ["assistant", "tool"])]),
    ([_ANSWER], [_blank_between([None], "user", ["assistant", "tool"])]),
    ([_USER, _ANSWER, _ANSWER, _USER], [_blank_between(["assistant"], "user", ["assistant"])]),
    ([_USER, _CALLS, _RESULT], [_results_from_the_user]),
    ([_USER, _CALLS, _RESULT, _USER], [_blank_between(["tool"], "assistant", ["user"])]),
    ([_USER, _CALLS, _FOUND], [_results_as_text]),
    ([_USER, _ANSWER, _FOUND], [_results_as_text]),
    (
        [_USER, replace(_CALLS, calls=(replace(_CALL, arguments='{"query": "wo'),)), _RESULT],
        [_broken_arguments_in_an_object],
    ),
    ([_USER, replace(_CALLS, content="Words"), _RESULT], [_words_before_calls]),
    ([_USER, replace(_CALLS, calls=(_CALL, _CALL)), _RESULT, _RESULT], [_single_calls]),
    ([_SYSTEM, _USER, _ANSWER, _USER], [_system_in_the_first_turn]),
    ([_SYSTEM, _USER, _ANSWER], [_system_in_the_first_turn]),
    ([_SYSTEM, _USER, _ANSWER, _SYSTEM, _USER], [_later_system_from_the_user]),
]
