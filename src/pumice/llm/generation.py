"""One answer: an iterator that computes each token when it is asked for."""

from collections.abc import Collection, Generator, Iterator
from typing import Literal, NamedTuple

from pumice.llm.runner import Progress, Runner
from pumice.llm.sampling import Sampler
from pumice.llm.text.stream import TextStream


class Token(NamedTuple):
    """`text` is what became certain with this token: whole characters, and perhaps none."""

    id: int
    text: str


class Generation(Iterator[Token]):
    """The tokens of an answer, without its end token. After an error it yields no more.

    `prompt_tokens` counts the prompt, and `cached_tokens` the part of it that wasn't computed
    again. `finish_reason` becomes "stop" at an end token or a stop string, and "length" when
    `max_new_tokens` or the context runs out.
    """

    def __init__(
        self,
        runner: Runner,
        prompt: list[int],
        *,
        limit: int,
        end_ids: Collection[int],
        sampler: Sampler,
        stream: TextStream,
        progress: Progress | None,
        lasting: int | None = None,
    ) -> None:
        self.prompt_tokens = len(prompt)
        self.cached_tokens = 0
        self._lasting = lasting
        self._has_ended = False
        self.finish_reason: Literal["stop", "length"] | None = None
        ids = self._draw(runner, prompt, limit, sampler, progress)
        self._tokens = self._spell(ids, end_ids, stream)

    def __next__(self) -> Token:
        return next(self._tokens)

    def close(self) -> None:
        """Ends the answer early."""
        self._tokens.close()

    def _draw(
        self,
        runner: Runner,
        prompt: list[int],
        limit: int,
        sampler: Sampler,
        progress: Progress | None,
    ) -> Iterator[int]:
        ids = list(prompt)
        for index in range(limit):
            if index == 0:
                logits, self.cached_tokens = runner.prefill(ids, progress, self._lasting)
            else:
                logits = runner.decode(ids)
            ids.append(sampler.draw(logits))
            yield ids[-1]

    def _spell(
        self, ids: Iterator[int], end_ids: Collection[int], stream: TextStream
    ) -> Generator[Token, None, None]:
        # A token with text held back waits for the next, since it carries that text if it is last.
        waiting = None
        for token_id in ids:
            if token_id in end_ids:
                self._has_ended = True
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
        self.finish_reason = "stop" if self._has_ended or stream.stopped else "length"
        if waiting:
            yield Token(waiting.id, waiting.text + rest)


def has_met_end_token(generation: Generation) -> bool:
    """Whether the model ended its answer itself, and wasn't cut off by a limit or a stop string."""
    return generation._has_ended
