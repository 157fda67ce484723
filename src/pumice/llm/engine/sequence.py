"""One request, as the engine sees it: its tokens so far, and how the next ones are chosen."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Protocol

from pumice.host.types import Floats
from pumice.llm.engine.prefixes import Prefix

# Called with the work done so far and the work in all.
Progress = Callable[[int, int], None]

# A reader in another thread is often a token behind, and must not drop out of the batch for that.
_MOST_UNREAD = 2


class Drafter(Protocol):
    """Guesses the next tokens of one sequence, so that one step can check several."""

    def propose(self, ids: list[int], most: int) -> list[int]: ...

    def judge(self, proposed: int, accepted: int) -> None: ...


@dataclass(eq=False)
class Sequence:
    """The first `prompt` of its `ids` are computed as a prompt, and any others as decoded tokens.

    `draw` picks a token from logits. It is called once for each of at most `limit` new tokens, in
    their order, whatever was drafted. With a limit of 0 the ids are only computed.
    """

    ids: list[int]
    prompt: int
    limit: int = 0
    draw: Callable[[Floats], int] = lambda logits: int(logits.argmax())
    end_ids: Collection[int] = ()
    drafter: Drafter | None = None
    watch: Callable[[int, Floats], None] | None = None
    """Is given the position of each chunk of the prompt, and the logits of all its rows."""
    lasting: int | None = None
    """How many of `ids` the next prompt will likely start with, if not all."""
    marks: Collection[int] = ()
    """The lengths at which to keep a recurrent state. Default: the scheduler's choice."""
    owner: object = None
    """It reuses nothing that was computed for another owner."""
    least_shared: int = 0
    """It reuses nothing of a prompt from which it parts within so many tokens."""
    is_exact: bool = True
    """Whether it reuses only what was computed as a prompt, and so gets an empty cache's logits."""
    is_private: bool = False
    """Whether it neither reuses anything nor leaves anything in the cache."""

    held: Prefix | None = field(default=None, init=False)
    """What is computed of it, while it runs."""
    cached_tokens: int | None = field(default=None, init=False)
    """How many tokens it found in the cache, once it has started."""
    is_over: bool = field(default=False, init=False)
    """Whether it has ended or failed. Any thread may set this to cancel it."""
    has_failed: bool = field(default=False, init=False)
    error: Exception | None = field(default=None, init=False)
    """Until its reader has raised it."""

    def __post_init__(self) -> None:
        self.stop = len(self.ids) + self.limit
        self.read = len(self.ids)
        """How many of `ids` its reader has taken."""
        self.ticket = object()
        """Stands for it in what outlives it."""
        if self.is_private:
            self.owner = self.ticket

    @property
    def is_wanted(self) -> bool:
        """An answer that nobody reads isn't computed any further."""
        return not self.is_over and len(self.ids) - self.read < _MOST_UNREAD

    @property
    def reusable(self) -> int:
        """No logits are kept, so a token that the next is drawn from is always computed."""
        return len(self.ids) - bool(self.limit)

    def fail(self, error: Exception) -> None:
        self.error, self.has_failed, self.is_over = error, True, True
