"""Turns tokens into text as they come, holding back what may yet change.

That is a character whose bytes aren't all there, and an ending that may become a stop string.
"""

import codecs
from collections.abc import Collection, Sequence

from pumice.llm.text.markers import END_THINK, THINK, USUAL_SPELLINGS
from pumice.llm.text.tokenizer import Tokenizer


def check_stops(stop: str | Sequence[str] | None) -> list[str]:
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(text, str) and text for text in stops):
        raise ValueError("A stop string must be a string of at least one character.")
    return stops


class TextStream:
    """The text that follows the ids `after`, up to the first of the `stops`.

    Control tokens have no text, except for those whose spellings are among `shown`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        after: Sequence[int] = (),
        shown: Collection[str] = (),
    ) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._last = next((id for id in after[::-1] if id not in tokenizer.hidden_names), None)
        self._held = ""
        # A hidden control token that a stop spells enters the text as a mark, which is a lone
        # surrogate and so can't be confused with text. The marks go when the text is released.
        pattern = tokenizer.control.pattern
        spelt = {name: name for name in shown}
        spelt |= {own: usual for own, usual in USUAL_SPELLINGS.items() if usual in shown}
        hidden = {name for stop in stops for name in pattern.findall(stop)} - {*spelt}
        marks = {name: chr(code) for code, name in enumerate(hidden, 0xD800)}
        self._marks = dict.fromkeys(map(ord, marks.values()))
        self._spellings = spelt | marks
        self._stops = {*stops, *(pattern.sub(lambda m: self._spellings[m[0]], s) for s in stops)}

    @property
    def is_holding(self) -> bool:
        return bool(self._characters.getstate()[0] or self._held)

    def push(self, token: int) -> str:
        """Takes a token, and returns the text that is now certain."""
        name = self._tokenizer.hidden_names.get(token)
        if name is None:
            text = self._characters.decode(self._tokenizer.bytes_of(token, self._last))
            self._last = token
        elif name in self._spellings:
            text = self._characters.decode(b"", final=True) + self._spellings[name]
        else:
            text = ""
        return self._release(text).translate(self._marks)

    def finish(self) -> str:
        """Returns what was held back, now that nothing follows."""
        if self.stopped:
            return ""
        text = self._release(self._characters.decode(b"", final=True)) + self._held
        self._held = ""
        return text.translate(self._marks)

    def _release(self, text: str) -> str:
        text, self._held = self._held + text, ""
        found = [text.index(stop) for stop in self._stops if stop in text]
        if found:
            self.stopped = True
            return text[: min(found)]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                text, self._held = text[:start], text[start:]
                break
        return text


class AfterThinking(TextStream):
    """The JSON of a chat's answer, without the thinking before it. No JSON starts with "<"."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], is_open: bool) -> None:
        super().__init__(tokenizer, stops, shown=(THINK, END_THINK))
        self._thought: str | None = THINK if is_open else ""
        """Its last characters, until it is over."""

    def _release(self, text: str) -> str:
        if self._thought is None:
            return super()._release(text)
        if self._thought or text.lstrip().startswith("<"):
            thought, has_ended, text = (self._thought + text).partition(END_THINK)
            self._thought = None if has_ended else thought[-len(END_THINK) :]
        elif text.strip():
            self._thought = None
        return super()._release(text)
