"""One answer: an iterator that computes each token when it is asked for."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Literal, NamedTuple

from pumice.llm.engine.drafts import SmallerModel
from pumice.llm.engine.engine import Engine
from pumice.llm.engine.scheduler import MOST_SEQUENCES
from pumice.llm.engine.sequence import Progress, Sequence
from pumice.llm.sampling import Logprobs
from pumice.llm.text.stream import TextStream


class Token(NamedTuple):
    """`text` is what became certain with this token: whole characters, and perhaps none."""

    id: int
    text: str


class Answer(NamedTuple):
    """A whole answer. Its other fields are those of a `Generation`."""

    ids: list[int]
    text: str
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int
    logprobs: list[Logprobs]


class Generation(Iterator[Token]):
    """The tokens of an answer, without its end token. After an error it yields no more.

    `prompt_tokens` counts the prompt, and `cached_tokens` the part of it that wasn't computed
    again. `finish_reason` becomes "stop" at an end token or a stop string, and "length" when
    `max_new_tokens` or the context runs out. If `logprobs` were asked for, that list has an entry
    for each token that has been yielded.
    """

    def __init__(
        self,
        engine: Engine,
        sequence: Sequence,
        stream: TextStream,
        progress: Progress | None,
        drawn: list[Logprobs],
    ) -> None:
        self.prompt_tokens = sequence.prompt
        self._engine, self._sequence = engine, sequence
        # The generator doesn't refer to this object, so dropping an answer cancels it at once.
        self._ending = _Ending()
        self.logprobs: list[Logprobs] = []
        tokens = _spell(engine.follow(sequence, progress), sequence, stream, self._ending)
        self._tokens = _scored(tokens, drawn, self.logprobs)

    @property
    def cached_tokens(self) -> int:
        return self._sequence.cached_tokens or 0

    @property
    def finish_reason(self) -> Literal["stop", "length"] | None:
        return self._ending.reason

    def __next__(self) -> Token:
        while (token := next(self._tokens)) is None:
            try:
                self._engine.step()
            except BaseException:
                self.close()
                raise
        return token

    def close(self) -> None:
        """Ends the answer early."""
        self._tokens.close()


class _Ending:
    reason: Literal["stop", "length"] | None = None
    by_end_token = False


def _spell(
    ids: Generator[int | None, None, None], sequence: Sequence, stream: TextStream, ending: _Ending
) -> Generator[Token | None, None, None]:
    # A token with text held back waits for the next, since it carries that text if it is last.
    waiting = None
    with closing(ids):
        for token_id in ids if sequence.limit else ():
            if token_id is None:
                yield None
                continue
            if token_id in sequence.end_ids:
                ending.by_end_token = True
                break
            if waiting:
                yield waiting
            waiting = Token(token_id, stream.push(token_id))
            if stream.stopped:
                break
            if not stream.is_holding:
                yield waiting
                waiting = None
    rest = stream.finish()
    ending.reason = "stop" if ending.by_end_token or stream.stopped else "length"
    if waiting:
        yield Token(waiting.id, waiting.text + rest)


def _scored(
    tokens: Generator[Token | None, None, None], drawn: list[Logprobs], yielded: list[Logprobs]
) -> Generator[Token | None, None, None]:
    """The sampler runs ahead of the reader, and also draws tokens that are never yielded."""
    with closing(tokens):
        for token in tokens:
            if token and drawn:
                yielded.append(drawn[len(yielded)])
            yield token


def polled(
    generation: Generation, owner: object = None, least_shared: int = 0
) -> Iterator[Token | None]:
    """For a caller that steps the engine itself, for many answers: None asks it for a step.

    The other arguments say which cached prompts the answer may reuse, as they do in a `Sequence`.
    """
    sequence = generation._sequence
    sequence.owner, sequence.least_shared = owner, least_shared
    if isinstance(sequence.drafter, SmallerModel):
        sequence.drafter.owner = owner
    return generation._tokens


def gathered(engine: Engine, generations: list[Generation]) -> list[Answer]:
    """Computes answers side by side. As each ends, the next takes its place."""
    tokens: dict[Generation, list[Token]] = {generation: [] for generation in generations}
    waiting, running = generations[::-1], dict[Generation, Iterator[Token | None]]()
    try:
        while waiting or running:
            while waiting and len(running) < MOST_SEQUENCES:
                generation = waiting.pop()
                running[generation] = polled(generation)
            for generation, source in list(running.items()):
                tokens[generation] += iter(source.__next__, None)
                if generation.finish_reason:
                    del running[generation]
            engine.step()
    finally:
        for generation in running:
            generation.close()
    return [
        Answer(
            [token.id for token in found],
            "".join(token.text for token in found),
            generation.finish_reason or "length",
            generation.prompt_tokens,
            generation.cached_tokens,
            generation.logprobs,
        )
        for generation, found in tokens.items()
    ]


def has_met_end_token(generation: Generation) -> bool:
    """Whether the model ended its answer itself, and wasn't cut off by a limit or a stop string."""
    return generation._ending.by_end_token
