"""Finds what ends an answer in a chat, by looking at what the template writes after one."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from pumice.errors import ModelError
from pumice.llm.text.markers import markers
from pumice.llm.text.messages import Call, Message
from pumice.llm.text.tokenizer import Tokenizer

Render = Callable[[list[Message]], str]

# A tokenizer may lack the token that a template ends its turns with, and then takes it as text.
_TAG = re.compile(r"\s*(<[^<>\s]+>|\[[^\[\]\s]+\])")
_SAID, _ASKED = "31415", "27182"


class Ends(NamedTuple):
    """An answer ends at any of these tokens, or at any of these texts."""

    ids: frozenset[int] = frozenset()
    stops: tuple[str, ...] = ()


def find_ends(renders: Iterable[Render], tokenizer: Tokenizer) -> Ends:
    """The tokenizer's end token, and the endings that each of a model's templates writes."""
    endings = set()
    for render in renders:
        ending = _ending(render, tokenizer.control.pattern)
        endings |= {ending, _ending_of_calls(render, tokenizer.control.pattern, ending)}
    ids = {tokenizer.control.ids.get(ending) for ending in endings if ending}
    ids.add(tokenizer.named_id("eos_token"))
    stops = (text for text in endings if text and text not in tokenizer.control.ids)
    return Ends(frozenset(id for id in ids if id is not None), tuple(stops))


def _ending(render: Render, control: re.Pattern[str]) -> str | None:
    def between(*answer: Message) -> list[str]:
        """The text before, between and after the words of an answer."""
        with suppress(ValueError, ModelError):
            return render([Message("user", "Hi"), *answer]).partition(_ASKED)[0].split(_SAID)
        return []

    answer = Message("assistant", _SAID)
    last = "".join(between(answer)[1:])
    past = "".join(between(answer, Message("user", _ASKED))[1:])
    # Some templates write more after the last answer than after a past one, or less.
    always = os.path.commonprefix([last, past])  # noqa: RUF071
    tags = [tag[1] for tag in [_TAG.match(always)] if tag]
    found = [*control.findall(always), *tags, *control.findall(last), *control.findall(past)]
    # A token that also parts thinking from words, or words from a call, doesn't end the turn.
    thinks = Message("assistant", _SAID, reasoning=_SAID)
    calls = Message("assistant", _SAID, (Call(_SAID, {}),))
    inside = "".join(between(thinks)[1:-1] + between(calls)[1:-1][:1])
    return next((ending for ending in found if ending not in inside), None)


def _ending_of_calls(render: Render, control: re.Pattern[str], usual: str | None) -> str | None:
    """Some templates end a turn that waits for a result with a token of its own, as <|eom_id|>."""
    question, call = Message("user", "Hi"), Call("find", {"query": _SAID}, "call_1")
    with suppress(ValueError, ModelError):
        text = render([question, Message("assistant", calls=(call,))])
        _, is_written, rest = text.rpartition(_SAID)
        tokens = [token for token in control.findall(rest) if token not in markers(True)]
        if is_written and tokens and usual and usual not in rest:
            # A template may open the next turn unasked, as it then does after a question too.
            return None if tokens[-1] in render([question]) else str(tokens[-1])
    return None
