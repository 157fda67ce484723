"""Turns a conversation into the ids that a model sees when it chats, and labels its answers.

A conversation that is longer than an example may be is learnt in parts. Each part has the system
message, the tools and the latest turns, as the prompt of a chat would that has forgotten its start.
"""

from collections.abc import Iterator
from typing import NamedTuple

from pumice.llm.engine.prefixes import shared_length
from pumice.llm.text.chat import Chat, Conversation
from pumice.llm.text.endings import Ends
from pumice.llm.text.messages import RESULT_ROLES, Message
from pumice.llm.text.tokenizer import Tokenizer

# A generous count of the tokens that a template writes around a message and before its answer.
_HEADERS = 32


class Labelled(NamedTuple):
    ids: list[int]
    answers: list[slice]
    """Where the ids to learn are."""


class Parts:
    """`end` is the token that is added to an answer if the template writes none of the `ends`."""

    def __init__(
        self, chat: Chat, tokenizer: Tokenizer, ends: Ends, end: list[int], max_length: int
    ) -> None:
        self._chat = chat
        self._tokenizer = tokenizer
        self._ends = ends
        self._end = end
        self._max_length = max_length
        self._known: tuple[str, list[int]] = ("", [])

    def of(self, conversation: Conversation) -> tuple[list[Labelled], bool]:
        """The parts, and whether the conversation was too long to be one.

        A template that rewrites earlier turns, as those that think do, needs a part for each
        answer. A part exceeds the maximum length only if a single exchange does.
        """
        messages = conversation.messages
        parts: list[Labelled] = []
        window = _Window(messages)
        for index in (index for index, message in enumerate(messages) if message.is_learnt):
            ids, start = self._answer(window.up_to(index), conversation)
            while len(ids) > self._max_length and window.forget_half():
                ids, start = self._answer(window.up_to(index), conversation)
            if start >= self._max_length and not (parts and self._is_short(window.unseen())):
                raise ValueError(
                    f"what leads to messages[{messages[index].place}] takes {start} tokens, but "
                    f"an example holds {self._max_length}. Shorten it, or raise --max-length."
                )
            window.keep()
            extends = parts and parts[-1].ids == ids[: min(len(parts[-1].ids), start)]
            answers = parts.pop().answers if extends else []
            parts.append(Labelled(ids, [*answers, slice(start, len(ids))]))
        return parts, window.has_forgotten or any(len(p.ids) > self._max_length for p in parts)

    def _answer(self, messages: list[Message], conversation: Conversation) -> tuple[list[int], int]:
        """The ids up to the end of the last message, and where among them its words start."""
        before, answered = self._chat.render_turn(messages, conversation.variables)
        prompt, ids = self._encode(before), self._encode(answered)
        start = shared_length(prompt, ids)
        said = self._tokenizer.decode(ids[start:]) if self._ends.stops else ""
        if self._ends.ids.isdisjoint(ids[start:]) and not any(s in said for s in self._ends.stops):
            ids = ids + self._end
        return ids, start

    def _is_short(self, unseen: list[Message]) -> bool:
        """Whether these messages fit in the context that a part keeps when it is cut by tokens."""
        text = "".join(f"{each.role}\n{each.content}{each.calls or ''}\n" for each in unseen)
        return len(self._tokenizer.encode_rendered(text)) + _HEADERS < self._max_length // 2

    def _encode(self, text: str) -> list[int]:
        self._known = text, self._tokenizer.encode_similar(text, *self._known)
        return self._known[1]


class _Window:
    """The messages that an answer sees. It forgets only those that an earlier answer has seen."""

    def __init__(self, messages: list[Message]) -> None:
        self.has_forgotten = False
        self._messages = messages
        self._system = messages[:1] if messages[0].role == "system" else []
        self._question: list[Message] = []
        self._start = self._seen = self._stop = len(self._system)

    def up_to(self, index: int) -> list[Message]:
        self._stop = index + 1
        return self._system + self._question + self._messages[self._start : self._stop]

    def unseen(self) -> list[Message]:
        """What comes before the answer and is in no example yet."""
        return self._messages[self._seen : self._stop - 1]

    def keep(self) -> None:
        """Notes that the present messages have become an example."""
        self._seen = self._stop

    def forget_half(self) -> bool:
        """Says whether there was anything to forget."""
        starts = list(self._possible_starts())
        if not starts:
            return False
        start = starts[(len(starts) - 1) // 2]
        asked = self._question + [
            m for m in self._messages[self._start : start] if m.role == "user"
        ]
        # In a long run of calls, the question that they serve stays.
        self._question = asked[-1:] if self._messages[start].role == "assistant" else []
        self._start, self.has_forgotten = start, True
        return True

    def _possible_starts(self) -> Iterator[int]:
        """Where a user starts to speak, and where a call follows the result of another."""
        for index in range(self._start + 1, min(self._seen + 1, self._stop - 1)):
            before, role = (message.role for message in self._messages[index - 1 : index + 1])
            if role in ("user", "system"):
                if before not in ("user", "system"):
                    yield index
            elif role == "assistant" and before in RESULT_ROLES:
                yield index
