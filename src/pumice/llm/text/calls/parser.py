"""Sorts a model's text, as it comes, into thinking, content and tool calls.

Text waits until no continuation could change what it is, so the result doesn't depend on where the
text was split. Only markers, and the white space next to them, are dropped: whatever turns out to
be no call is content.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from pumice.llm.text.calls.reading import OPENERS, Call, Tools, read_calls
from pumice.llm.text.markers import END_THINK, THINK

Field = Literal["content", "reasoning_content"]


class Text(NamedTuple):
    field: Field
    text: str


Part = Text | Call


class Signs(NamedTuple):
    """Under a grammar, only what that holds to a schema may count as a call."""

    opener: str
    bare_key: str | None = None
    """If a call needs no opener, the key of its arguments."""
    answers_json: bool = False


def joined(parts: list[Part], field: Field) -> str:
    return "".join(part.text for part in parts if isinstance(part, Text) and part.field == field)


class Parser:
    """`thinking` says that the prompt has opened the thinking. Without tools nothing is a call.

    `is_begun` says that the prompt ends in the answer's first words, which the text goes on from.

    Each state is a method that takes what it can from the start of the held text, and returns
    whether it moved on to another.
    """

    def __init__(
        self,
        tools: Tools,
        thinking: bool = False,
        only: Signs | None = None,
        is_begun: bool = False,
    ) -> None:
        self._tools = tools
        self._openers = () if not tools else (only.opener,) if only else OPENERS
        _, self._bare_key, self._answers_json = only or Signs("")
        bare_starts = ("{",) if self._bare_key else () if only else ("{", "[")
        self._bare_starts = bare_starts if tools else ()
        self._state: Callable[[], bool] = self._start
        if is_begun:
            self._state = self._reasoning if thinking else self._content
        self._thinking = thinking
        self._held = ""
        self._ended = False
        self._cut_off = False
        self._parts: list[Part] = []
        self._after_marker = False
        self._after_call = False
        self._has_content = False

    def feed(self, text: str) -> list[Part]:
        """Takes more text, and returns the parts that are now certain."""
        self._held += text
        while self._state():
            pass
        parts, self._parts = self._parts, []
        return parts

    def finish(self, cut_off: bool = False) -> list[Part]:
        """Returns what was held back. `cut_off` says that the model had not ended its answer."""
        self._ended, self._cut_off = True, cut_off
        return self.feed("")

    def _start(self) -> bool:
        text = self._held.lstrip()
        if text.startswith(THINK):
            self._held, self._thinking = text.removeprefix(THINK), True
        elif self._may_become(text, THINK):
            return False
        self._after_marker = self._thinking or self._answers_json
        return self._enter(self._reasoning if self._thinking else self._bare_call)

    def _reasoning(self) -> bool:
        if not self._release_until([END_THINK, *self._openers], "reasoning_content"):
            return False
        text = self._held.lstrip()
        if not text.startswith(END_THINK):
            return self._enter(self._call_in_thinking)
        self._held, self._after_marker = text.removeprefix(END_THINK), True
        return self._enter(self._bare_call)

    def _call_in_thinking(self) -> bool:
        """A model may forget to close its thinking. Calls that end its answer count all the same.

        A call that anything else follows was only a draft, and stays thinking.
        """
        thought, closed, _ = self._held.partition(END_THINK)
        calls: list[Call] = []
        rest = thought
        while not closed and (rest := rest.lstrip()).startswith(self._openers):
            found = read_calls(rest, self._tools, self._ended)
            if found is None:
                return False
            rest = rest[found.end :]
            if not found.calls:
                calls = []
                break
            calls += found.calls
        if calls and self._may_become(rest, *self._openers):
            return False
        if calls and not rest and not self._cut_off:
            return self._called(calls, "")
        draft = thought if closed else thought[: len(thought) - len(rest)]
        self._release(len(draft.rstrip()), "reasoning_content")
        return self._enter(self._reasoning)

    def _content(self) -> bool:
        if self._answers_json and not self._held.lstrip().startswith(self._openers):
            if self._may_become(self._held.lstrip(), *self._openers):
                return False
            self._openers = ()  # the answer's strings may spell anything
        return self._release_until(self._openers, "content") and self._enter(self._marked_call)

    def _bare_call(self) -> bool:
        """Llama's call has no marker. It starts the answer, or follows another and a semicolon."""
        text = self._held.lstrip()
        if self._after_call:
            text = text.removeprefix(";").lstrip()
        is_bare = text.startswith(self._bare_starts) and not text.startswith(self._openers)
        if is_bare or (self._bare_starts and not text):
            return self._call(text)
        return self._enter(self._content)

    def _marked_call(self) -> bool:
        return self._call(self._held.lstrip())

    def _call(self, text: str) -> bool:
        """`text` is the held text, from where a call may start."""
        found = read_calls(text, self._tools, self._ended)
        if found is None:
            return False
        if found.calls and not (self._bare_key and f'"{self._bare_key}"' not in text[: found.end]):
            return self._called(found.calls, text[found.end :])
        if found.end:
            self._release(len(self._held) - len(text) + found.end, "content")
        return self._enter(self._content)

    def _called(self, calls: list[Call], rest: str) -> bool:
        self._parts += calls
        # Content that goes on after a call keeps its white space, or two words would become one.
        self._held, self._after_call, self._after_marker = rest, True, not self._has_content
        return self._enter(self._bare_call)

    def _release_until(self, ends: Sequence[str], field: Field) -> bool:
        """Releases what can't belong to one of `ends`, and says whether one of them is next."""
        held = self._held
        found = [held.index(end) for end in ends if end in held]
        stop = min(found, default=len(held))
        last = max(held.rfind("<"), held.rfind("["))
        if not found and last >= 0 and self._may_become(held[last:], *ends):
            stop = last
        only_follows_call = self._after_call and held.isspace()
        if found or only_follows_call or (ends and not self._ended):
            stop = len(held[:stop].rstrip())
        self._release(stop, field)
        return bool(found)

    def _release(self, stop: int, field: Field) -> None:
        text, self._held = self._held[:stop], self._held[stop:]
        if text := text.lstrip() if self._after_marker else text:
            self._parts.append(Text(field, text))
            self._after_marker = self._after_call = False
            self._has_content = field == "content"

    def _may_become(self, text: str, *words: str) -> bool:
        return not self._ended and any(word.startswith(text) for word in words)

    def _enter(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True
