"""The body of a request. Each option is honoured, or can't change the answer, or is refused."""

import json
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, ValidationError

from pumice.llm.text.strict_json import read_json
from pumice.server.conversation import Fields, Tool, check_messages
from pumice.server.errors import ApiError, unsupported

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024

_HARMLESS = {
    "model",
    "metadata",
    "store",
    "service_tier",
    "prompt_cache_retention",
    "prompt_cache_options",
    "prediction",
    "keep_alive",
    "cache_prompt",
}
# Options that aren't built, with the value that asks for nothing.
_NEUTRAL: dict[str, Any] = {
    "n": 1,
    "best_of": 1,
    "logprobs": False,
    "top_logprobs": 0,
    "logit_bias": {},
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "verbosity": "medium",
    "functions": [],
    "function_call": "none",
    "echo": False,
    "suffix": "",
}


def _stops(stop: Any) -> Any:
    """Some clients send an empty string for none."""
    stops = [stop] if isinstance(stop, str) else stop
    return [text for text in stops if text != ""] if isinstance(stops, list) else stops


def _one_prompt(prompt: Any) -> Any:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError("Several prompts at once are not supported. Send a request for each.")
        prompt = prompt[0]
    are_ids = isinstance(prompt, list) and all(type(id) is int and abs(id) < 2**31 for id in prompt)
    if not (are_ids or isinstance(prompt, str)):
        raise ValueError("It must be a string, or a list of token ids.")
    return prompt


def _whole(number: Any) -> Any:
    """JSON has one kind of number, and a client's slider gives 100.0."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


_Whole = Annotated[int, BeforeValidator(_whole)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]


class _StreamOptions(Fields):
    include_usage: bool = False


class Request(Fields):
    """What both routes take."""

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: _Whole | None = Field(None, ge=1)
    max_completion_tokens: _Whole | None = Field(None, ge=1)
    stop: Annotated[list[_Stop], Field(max_length=MAX_STOPS), BeforeValidator(_stops)] = Field([])
    seed: _Whole | None = None
    temperature: float | None = Field(None, ge=0)
    top_k: _Whole | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    ignore_eos: bool = False
    # These say whose cached prompts the request may reuse.
    user: Any = None
    prompt_cache_key: Any = None
    safety_identifier: Any = None

    def options(self) -> dict[str, Any]:
        """As `Model.generate` takes them."""
        as_given = {"temperature", "min_p", "stop", "ignore_eos"}
        penalties = {"repetition_penalty", "presence_penalty", "frequency_penalty"}
        return self.model_dump(include=as_given | penalties) | {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "seed": self.seed and self.seed % 2**64,
            "top_k": self.top_k and max(self.top_k, 0),
            # The smallest nucleus is the likeliest token.
            "top_p": 1e-9 if self.top_p == 0 else self.top_p,
        }


class CompletionRequest(Request):
    prompt: Annotated[Any, BeforeValidator(_one_prompt)]
    max_tokens: _Whole | None = Field(16, ge=1)


class ChatRequest(Request):
    messages: list[Any] = Field(min_length=1)
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field({})

    def model_post_init(self, _: Any) -> None:
        check_messages(self.messages)
        if self.tool_choice not in ("auto", "none"):
            raise unsupported("tool_choice", 'A call can\'t be forced: use "auto" or "none".')
        for index, tool in enumerate(self.offered_tools):
            if tool.function.strict:
                advice = "Arguments aren't held to their schema: leave it out."
                raise unsupported(f"tools[{index}].function.strict", advice)
        for name, value in self.chat_template_kwargs.items():
            param = f"chat_template_kwargs.{name:.80}"
            if name in ("messages", "tools", "add_generation_prompt") or name.endswith("_token"):
                raise unsupported(param, "The server sets it.")
            if name == "enable_thinking" and not isinstance(value, bool | None):
                raise ApiError(400, f"{param} must be true or false.", param=param)

    @property
    def offered_tools(self) -> list[Tool]:
        return self.tools if self.tool_choice == "auto" else []


R = TypeVar("R", bound=Request)


def read_request(kind: type[R], content: bytes) -> R:
    """Raises `ApiError` for the first thing that is wrong."""
    try:
        body = read_json(content)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    options = {}
    for name, value in body.items():
        if value is None or name in _HARMLESS:
            continue
        if name in kind.model_fields:
            options[name] = value
        elif name not in _NEUTRAL:
            raise unsupported(name[:80], "Leave it out.")
        # 0 equals False, yet `logprobs: 0` asks for the chosen tokens' odds.
        elif value != _NEUTRAL[name] or (value is False) != (_NEUTRAL[name] is False):
            raise unsupported(name, f"Leave it out, or give {json.dumps(_NEUTRAL[name])}.")
    try:
        return kind.model_validate(options)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
        param, reason = "".join(steps)[1:], first["msg"].removeprefix("Value error, ")
        raise ApiError(400, f"{param}: {reason.rstrip('.')}.", param=param) from None
