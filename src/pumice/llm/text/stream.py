"""Turns tokens into text as they come, holding back what may yet change.

That is a character whose bytes aren't all there, and an ending that may become a stop string.
"""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def check_stops(stop: str | Sequence[str] | None) -> list[str]:
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(text, str) and text for text in stops):
        raise ValueError("A stop string must be a string of at least one character.")
    return stops


class TextStream:
    """The text that follows the ids `after`, up to the first of the `stops`."""

    def __init__(self, decode: Decode, stops: Sequence[str], after: Sequence[int] = ()) -> None:
        self.stopped = False
        self._decode = decode
        self._stops = stops
        # A token's text depends on its forerunner: SentencePiece drops a space at the very start.
        self._lead = self._lead_from(after)
        self._pending: list[int] = []
        self._held = ""

    @property
    def is_holding(self) -> bool:
        return bool(self._pending or self._held)

    def push(self, token: int) -> str:
        """Takes a token, and returns the text that is now certain."""
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith(_INCOMPLETE):
            return ""
        ids = self._lead + self._pending
        self._lead, self._pending = self._lead_from(ids) or self._pending, []
        return self._release(text)

    def finish(self) -> str:
        """Returns what was held back, now that nothing follows."""
        if self.stopped:
            return ""
        text = self._release(self._pending_text()) + self._held
        self._pending, self._held = [], ""
        return text

    def _pending_text(self) -> str:
        return self._decode(self._lead + self._pending)[len(self._decode(self._lead)) :]

    def _lead_from(self, ids: Sequence[int]) -> list[int]:
        """The shortest ending of `ids` that is whole characters, if there is a short one."""
        for count in range(1, min(len(ids), 8) + 1):
            text = self._decode(ids[-count:])
            if text and _INCOMPLETE not in text:
                return list(ids[-count:])
        return []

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
