"""Two ways to guess an answer's next tokens. A wrong guess costs time, and changes no token."""

from collections import defaultdict

from pumice.errors import PumiceError
from pumice.llm.engine.engine import Engine
from pumice.llm.engine.sequence import Sequence

_KEY = 3  # tokens that a match has at least
_LONGEST = 24  # a match of so many is trusted, however often others have misled
_PLACES = 4  # the latest ones of a key, among which the longest match wins
_SHORT_DRAFT = 3


class Lookup:
    """Finds the last tokens earlier in the sequence, and proposes what followed them there.

    After a miss it asks for a match twice as long, so it falls silent on text that doesn't repeat.
    """

    def __init__(self) -> None:
        self._places = defaultdict[tuple[int, ...], list[int]](list)
        # The first draft has a program compiled for its rows, which a chance match isn't worth.
        self._indexed, self._needed = _KEY, 2 * _KEY
        self._was_right = False

    def propose(self, ids: list[int], most: int) -> list[int]:
        for place in range(self._indexed, len(ids)):
            self._places[tuple(ids[place - _KEY : place])].append(place)
        self._indexed = max(self._indexed, len(ids))
        places = self._places.get(tuple(ids[-_KEY:]), [])[-_PLACES:]
        length, place = max(((_match(ids, place), place) for place in places), default=(0, 0))
        if length < self._needed:
            return []
        count = most if self._was_right else min(most, _SHORT_DRAFT)
        return (ids[place : place + count] * count)[:count]  # a match may reach its own end

    def judge(self, proposed: int, accepted: int) -> None:
        self._was_right = accepted == proposed
        if self._was_right:
            self._needed = max(_KEY, self._needed // 2)
        elif accepted < 2:
            self._needed = min(_LONGEST, self._needed * 2)


def _match(ids: list[int], place: int) -> int:
    """How many tokens before `place` equal the last ones."""
    most = min(place, _LONGEST)
    return next((n for n in range(_KEY, most) if ids[place - 1 - n] != ids[-1 - n]), most)


class SmallerModel:
    """Proposes the greedy tokens of another model, whose ids below `vocabulary` mean the same."""

    def __init__(self, engine: Engine, context_length: int, vocabulary: int) -> None:
        self._engine, self._context_length, self._vocabulary = engine, context_length, vocabulary
        self._prompt = 0
        self.owner: object = None
        """That of the answer. The smaller model has a cache of prompts too."""

    def propose(self, ids: list[int], most: int) -> list[int]:
        count = min(most, _SHORT_DRAFT, self._context_length - len(ids) + 1)
        if count < 1 or max(ids) >= self._vocabulary:
            return []
        self._prompt = self._prompt or len(ids)
        sequence = Sequence(list(ids), self._prompt, count, marks=[len(ids)], is_exact=False)
        sequence.owner = self.owner
        sequence.draw = lambda logits: int(logits[: self._vocabulary].argmax())
        try:
            return self._engine.finish(sequence)
        except (PumiceError, MemoryError):
            self._context_length = 0  # the answer goes on without its help
            return []

    def judge(self, proposed: int, accepted: int) -> None:
        """Its engine finds out from the next ids what it can keep."""
