"""Answers requests for text, each as a series of events. Only the worker's thread calls it."""

import itertools
import logging
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from pumice.errors import ModelError
from pumice.llm.constraint import grammar_of
from pumice.llm.generation import Generation, has_met_end_token, polled
from pumice.llm.model import Model, answer, chat_of, engine_of, origin_of
from pumice.llm.sampling import FILTERS
from pumice.llm.text.calls.grammar import Constraint
from pumice.llm.text.calls.parser import Parser, Part, Text
from pumice.llm.text.calls.reading import Call
from pumice.llm.text.tokenizer import Tokenizer
from pumice.server.errors import ApiError, invalid, refusal
from pumice.server.keeper import Events
from pumice.server.next_turn import next_start
from pumice.server.prompt import fitted, make_prompt
from pumice.server.request import (
    ChatRequest,
    CompletionRequest,
    Finish,
    Odds,
    Piece,
    Request,
    TextRequest,
)

_log = logging.getLogger("pumice.serve")

# Of one request's answers. More would leave too few places in the batch for other clients.
_SIDE_BY_SIDE = 4
# Any two of a client's chats start alike. So few tokens aren't worth copying a page of the cache.
_LEAST_SHARED = 24

_Options = dict[str, Any]


class Writer:
    """`draft` is as `Model.generate` takes it."""

    def __init__(self, model: Model, draft: Model | str | None = "lookup") -> None:
        self.model, self._draft = model, draft
        self._folder, _ = origin_of(model)
        self._folder.rules.check()

    @property
    def cache_bytes(self) -> tuple[int, int]:
        engine = engine_of(self.model)
        size = engine.runner.network.geometry.page_bytes
        return engine.prefixes.count * size, engine.prefixes.capacity * size

    def step(self) -> None:
        engine_of(self.model).step()

    def check(self) -> None:
        engine_of(self.model).check()

    def answer(self, request: Request, owner: bytes) -> Events:
        assert isinstance(request, TextRequest)
        options, copies = self._options(request), request.copies
        if max(options.get("logit_bias") or [0]) >= (size := self._folder.config.vocab_size):
            raise invalid("logit_bias", f"An id is outside the vocabulary of {size}.")
        try:
            starters = self._starters(request, options)
            # The first answer to each prompt starts now, so that a bad one is refused at once.
            firsts = [start(options) for start in starters]
        except (ValueError, ModelError) as error:
            param = "messages" if isinstance(request, ChatRequest) else "prompt"
            raise refusal(error, param) from None

        def answers() -> Iterator[_Answer]:
            for first, start in zip(firsts, starters, strict=True):
                yield first
                for number in range(1, copies):
                    seed = None if options["seed"] is None else options["seed"] + number
                    yield start(options | {"seed": seed})

        return _side_by_side(answers(), firsts, owner)

    def read_ahead(
        self, request: Request, finish: Finish, owner: bytes, check: Callable[[], None]
    ) -> None:
        """Puts an answer into the cache, as the chat's next prompt will have it."""
        if isinstance(request, ChatRequest) and self._folder.template:
            ids = next_start(request, finish.result, self.model, self._folder)
            engine_of(self.model).read_ahead(ids, owner, lambda *_: check())

    def _options(self, request: TextRequest) -> _Options:
        """A filter turns sampling on, which a client's habitual `top_p: 1` doesn't mean to."""
        return {"draft": self._draft} | {
            name: value
            for name, value in request.options.items()
            if name not in FILTERS or value != getattr(self._folder.sampling, name)
        }

    def _starters(
        self, request: TextRequest, options: _Options
    ) -> list[Callable[[_Options], "_Answer"]]:
        """For each prompt, a function that starts an answer to it."""
        tokenizer = self._folder.tokenizer

        def continuing(prompt: str | list[int], options: _Options) -> _Answer:
            generation = self.model.generate(prompt, schema=request.schema, **options)
            return _Answer(generation, tokenizer, options)

        if isinstance(request, CompletionRequest):
            return [partial(continuing, prompt) for prompt in request.prompts]
        assert isinstance(request, ChatRequest)
        if self._folder.template is None:
            if request.or_prompt:
                return [partial(continuing, request.or_prompt)]
            message = "This model has no chat template. Use /v1/completions, or an instruct model."
            raise ApiError(400, message, param="messages")
        chat, kept = chat_of(self.model), fitted(request, self.model, self._folder)
        prompt, grammar = make_prompt(kept, chat, self.model.context_length), None
        if lost := len(request.messages) - len(kept.messages):
            _log.info("The context is full, so the oldest %d messages are left out", lost)
        if constraint := self._constraint(request):
            grammar = grammar_of(constraint, tokenizer, chat.thinking_after(prompt), prompt.shown)

        def chatting(options: _Options) -> _Answer:
            generation = answer(self.model, prompt, options | {"schema": grammar})
            thinking = prompt.thinking == "open"
            parser = Parser(
                request.tools.callable, thinking, constraint and constraint.signs, prompt.is_begun
            )
            return _Answer(generation, tokenizer, options, parser, request.tools.several_calls)

        return [chatting]

    def _constraint(self, request: ChatRequest) -> Constraint | None:
        """A model that wasn't trained on its tools' prompt is always held to the form of a call."""
        tools = request.tools
        if not tools.callable:
            return None if request.schema is None else Constraint(schema=request.schema)
        calling = chat_of(self.model).calling
        if not tools.needs_grammar and request.schema is None and calling.place != "system text":
            return None
        return Constraint(
            tools.held, calling.form, tools.must_call, tools.several_calls, request.schema
        )


class _Answer:
    """One of a request's answers. Without a parser, all its text is content."""

    def __init__(
        self,
        generation: Generation,
        tokenizer: Tokenizer,
        options: _Options,
        parser: Parser | None = None,
        several_calls: bool = True,
    ) -> None:
        self.generation = generation
        self.tokens = self.reasoning_tokens = 0
        self.parts: list[Part] = []
        self._tokenizer, self._parser, self._several_calls = tokenizer, parser, several_calls
        self._has_odds = options["logprobs"] is not None
        self._has_called = False
        self._last: int | None = None

    def pieces(self, choice: int, owner: bytes) -> Generator[Piece | None, None, None]:
        """None asks for a step of the engine."""
        with closing(self.generation):
            for token in polled(self.generation, owner, _LEAST_SHARED):
                if token is None:
                    yield None
                    continue
                odds = (self._odds(token.id),) if self._has_odds else ()
                self.tokens, self._last = self.tokens + 1, token.id
                plain: list[Part] = [Text("content", token.text)] if token.text else []
                parts = self._kept(self._parser.feed(token.text) if self._parser else plain)
                if self._has_last_call:
                    yield Piece(choice, parts, odds, "tool_calls")
                    return
                yield Piece(choice, parts, odds)
            cut_off = not has_met_end_token(self.generation)
            parts = self._kept(self._parser.finish(cut_off) if self._parser else [])
        if self.generation.finish_reason == "stop" or self._has_last_call:
            yield Piece(choice, parts, reason="tool_calls" if self._has_called else "stop")
        else:
            yield Piece(choice, parts, reason="length")

    @property
    def _has_last_call(self) -> bool:
        return self._has_called and not self._several_calls

    def _kept(self, parts: list[Part]) -> list[Part]:
        for index, part in enumerate(parts):
            if isinstance(part, Call):
                self._has_called = True
                if not self._several_calls:
                    del parts[index + 1 :]
            elif part.field == "reasoning_content":
                self.reasoning_tokens = self.tokens
        self.parts += parts
        return parts

    def _odds(self, token: int) -> Odds:
        def spelling(id: int) -> bytes:
            name = self._tokenizer.hidden_names.get(id)
            return name.encode() if name else self._tokenizer.bytes_of(id, self._last)

        logprob, top = self.generation.logprobs[self.tokens]
        return Odds(spelling(token), logprob, tuple(Odds(spelling(id), each) for id, each in top))


def _side_by_side(answers: Iterator[_Answer], firsts: list[_Answer], owner: bytes) -> Events:
    started, first_token = time.monotonic(), None
    coming, running = enumerate(answers), list[Generator[Piece | None, None, None]]()
    tokens = reasoning_tokens = 0
    begun: dict[int, _Answer] = {}
    try:
        while True:
            for choice, each in itertools.islice(coming, _SIDE_BY_SIDE - len(running)):
                begun[choice] = each
                running.append(each.pieces(choice, owner))
            if not running:
                break
            count = len(running)
            for source in list(running):
                for piece in iter(source.__next__, None):
                    first_token = first_token or time.monotonic()
                    yield piece
                    if piece.reason:
                        ended = begun.pop(piece.choice)
                        tokens += ended.tokens
                        reasoning_tokens += ended.reasoning_tokens
                        running.remove(source)
                        source.close()
            if len(running) == count:
                yield None
    finally:
        for source in running:
            source.close()
    first_token = first_token or started
    yield Finish(
        prompt_tokens=sum(each.generation.prompt_tokens for each in firsts),
        cached_tokens=sum(each.generation.cached_tokens for each in firsts),
        completion_tokens=tokens,
        reasoning_tokens=reasoning_tokens,
        prompt_seconds=first_token - started,
        answer_seconds=time.monotonic() - first_token,
        result=firsts[0].parts,
    )
