"""What a model is asked and what it gives back, whichever API the client speaks."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from pumice.llm.text.calls.argument_types import Schema
from pumice.llm.text.calls.parser import Part


@dataclass(frozen=True, kw_only=True)
class Request:
    """By itself, it only asks that a model be loaded or unloaded."""

    task: ClassVar[str | None] = None
    """That of the models that can answer it."""


@dataclass(frozen=True, kw_only=True)
class EmbedRequest(Request):
    task = "embed"
    texts: list[str]
    truncate: bool
    dimensions: int | None = None
    prompt_name: str | None = None


@dataclass(frozen=True, kw_only=True)
class RerankRequest(Request):
    task = "rerank"
    query: str
    documents: list[str]
    truncate: bool


@dataclass(frozen=True, kw_only=True)
class TextRequest(Request):
    task = "generate"
    options: dict[str, Any]
    """Those of `Model.generate`."""
    copies: int = 1
    """How many answers each prompt gets."""
    schema: Schema | None = None


@dataclass(frozen=True, kw_only=True)
class CompletionRequest(TextRequest):
    prompts: list[str | list[int]]


class Tools(NamedTuple):
    shown: list[Any]
    """As the client sent them, since a template writes their keys in that order."""
    callable: dict[str, Schema]
    """The parameters of those that the model may call, by name."""
    held: dict[str, Schema]
    """The same, as a grammar can enforce them."""
    needs_grammar: bool = False
    must_call: bool = False
    several_calls: bool = True


NO_TOOLS = Tools([], {}, {})


@dataclass(frozen=True, kw_only=True)
class ChatRequest(TextRequest):
    messages: list[Any]
    tools: Tools = NO_TOOLS
    think: bool | None = None
    """A wish: a model that can't think answers all the same."""
    effort: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    """For the template, which must read each of them."""
    continues: bool | None = None
    """Whether a last message of the assistant's starts the answer. None means if it can."""
    forgets: bool = False
    """Whether the oldest turns may go if the context is full."""
    or_prompt: str | None = None
    """What a model without a chat template continues instead."""


class Odds(NamedTuple):
    """A token, the logarithm of its probability, and the likeliest tokens in its place."""

    spelling: bytes
    logprob: float
    rivals: tuple["Odds", ...] = ()

    def as_json(self) -> dict[str, Any]:
        """Both APIs write it so."""
        text = self.spelling.decode(errors="replace")
        return {"token": text, "logprob": self.logprob, "bytes": list(self.spelling)}

    def with_rivals(self) -> dict[str, Any]:
        return self.as_json() | {"top_logprobs": [each.as_json() for each in self.rivals]}


class Piece(NamedTuple):
    """What one token adds to one of a request's answers. Text that is held back comes later."""

    choice: int
    parts: list[Part]
    odds: tuple[Odds, ...] = ()
    reason: Literal["stop", "length", "tool_calls"] | None = None
    """Why the answer ends, in its last piece."""


class Finish(NamedTuple):
    """Follows the last piece. The counts are of all the answers, with each prompt counted once."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    prompt_seconds: float = 0.0
    answer_seconds: float = 0.0
    result: Any = None
    """A chat's first answer as a list of parts, or an encoder's array."""


def merged(pieces: list[Piece]) -> list[Piece]:
    """One piece for each answer, in their order."""
    groups: dict[int, list[Piece]] = {}
    for piece in pieces:
        groups.setdefault(piece.choice, []).append(piece)
    return [
        Piece(
            choice,
            [part for piece in group for part in piece.parts],
            tuple(odds for piece in group for odds in piece.odds),
            group[-1].reason,
        )
        for choice, group in sorted(groups.items())
    ]
