"""Drops the oldest turns of a conversation that has outgrown the model's context.

A turn is what the user says, and all that follows until the user speaks again. System messages and
the last turn always stay.
"""

from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from pumice.errors import ContextOverflowError

M = TypeVar("M", bound=Mapping[str, object])


def remembered(
    messages: Sequence[M],
    count_tokens: Callable[[list[M]], int],
    context: int,
    longest_answer: int | None,
) -> list[M]:
    """The messages that leave room for the answer, or for a quarter of the context if that is less.

    After each loss the model must read all the rest again. So turns go in batches, whose bounds
    stay where they are while the conversation grows. More than half of the turns that fit stay.
    """
    room = context - min(longest_answer or context, context // 4)
    roles = [message["role"] for message in messages]
    asked = [n for n, role in enumerate(roles) if role == "user" and roles[n - 1 : n] != ["user"]]
    starts = [0, *asked[1:]]

    def since(start: int) -> list[M]:
        earlier = zip(messages[:start], roles, strict=False)
        return [*(x for x, role in earlier if role in ("system", "developer")), *messages[start:]]

    def fits(start: int) -> bool:
        try:
            return count_tokens(since(start)) <= room
        except ContextOverflowError:
            return False

    if len(starts) == 1 or fits(0):
        return list(messages)
    lost = bisect(starts, False, 1, len(starts) - 1, key=fits)
    batch = 1 << max((len(starts) - lost).bit_length() - 2, 0)
    return since(starts[lost + -lost % batch])
