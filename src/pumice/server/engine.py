"""Answers a request with the model, as a series of events. Only the worker's thread calls it."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, NamedTuple

from pumice.errors import ContextOverflowError, ModelError
from pumice.llm.folder import Folder
from pumice.llm.generation import Generation, has_met_end_token, polled
from pumice.llm.model import Model, answer, chat_of, engine_of
from pumice.llm.sampling import FILTERS
from pumice.llm.text.calls.parser import Parser, Part, Text
from pumice.llm.text.calls.reading import Call
from pumice.server.errors import ApiError
from pumice.server.next_turn import next_start
from pumice.server.prompt import make_prompt, opens_thinking
from pumice.server.request import ChatRequest, CompletionRequest, Request


class Finish(NamedTuple):
    reason: str
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


# A token gives a list of parts, which is empty while its text is held back.
Event = list[Part] | Finish
# None says that the next event needs a step of the model's engine.
Events = Generator[Event | None, None, None]


class Engine:
    def __init__(self, model: Model, folder: Folder) -> None:
        self.model = model
        self._folder = folder
        folder.rules.check()

    def answer(self, request: Request, owner: bytes) -> Events:
        options = self._options(request)
        try:
            if isinstance(request, ChatRequest):
                return self._chat(request, options, owner)
            assert isinstance(request, CompletionRequest)
            return _continue(self.model.generate(request.prompt, **options), owner)
        except (ValueError, ModelError) as error:
            param = "messages" if isinstance(request, ChatRequest) else "prompt"
            code = "context_length_exceeded" if isinstance(error, ContextOverflowError) else None
            raise ApiError(400, str(error), param=param, code=code) from None

    def read_ahead(
        self, request: ChatRequest, parts: list[Part], owner: bytes, check: Callable[[], None]
    ) -> None:
        """Puts an answer into the cache, as the chat's next prompt will have it."""
        ids = next_start(request, parts, self.model, self._folder)
        engine_of(self.model).read_ahead(ids, owner, lambda *_: check())

    def _options(self, request: Request) -> dict[str, Any]:
        """A filter turns sampling on, which a client's habitual `top_p: 1` doesn't mean to."""
        return {
            name: value
            for name, value in request.options().items()
            if name not in FILTERS or value != getattr(self._folder.sampling, name)
        }

    def _chat(self, request: ChatRequest, options: dict[str, Any], owner: bytes) -> Events:
        if self._folder.template is None:
            message = "This model has no chat template. Use /v1/completions, or an instruct model."
            raise ApiError(400, message, param="messages")
        prompt = make_prompt(request, chat_of(self.model), self.model.context_length)
        tools = {tool.function.name: tool.function.parameters for tool in request.offered_tools}
        generation = answer(self.model, prompt, options)
        parser = Parser(tools, opens_thinking(prompt))
        return _reply(generation, owner, parser, one_call=not request.parallel_tool_calls)


def _continue(generation: Generation, owner: bytes) -> Events:
    count = 0
    with closing(generation):
        for token in polled(generation, owner):
            if token is None:
                yield None
                continue
            count += 1
            yield [Text("content", token.text)] if token.text else []
    yield _finish(generation, generation.finish_reason or "stop", count)


def _reply(generation: Generation, owner: bytes, parser: Parser, one_call: bool) -> Events:
    count, called = 0, False

    def batches() -> Generator[list[Part] | None, None, None]:
        nonlocal count
        for token in polled(generation, owner):
            count += token is not None
            yield None if token is None else parser.feed(token.text)
        yield parser.finish(cut_off=not has_met_end_token(generation))

    with closing(generation):
        for parts in batches():
            if parts is None:
                yield None
                continue
            calls = [index for index, part in enumerate(parts) if isinstance(part, Call)]
            called |= bool(calls)
            yield parts[: calls[0] + 1] if calls and one_call else parts
            if called and one_call:
                break
    is_whole = (called and one_call) or generation.finish_reason == "stop"
    reason = "length" if not is_whole else "tool_calls" if called else "stop"
    yield _finish(generation, reason, count)


def _finish(generation: Generation, reason: str, count: int) -> Finish:
    return Finish(reason, generation.prompt_tokens, generation.cached_tokens, count)
