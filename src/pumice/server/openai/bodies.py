"""The bodies of /v1/chat/completions and /v1/completions, with llama.cpp's spellings too."""

from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from pumice.llm.text.calls.argument_types import Schema
from pumice.server.errors import invalid, unsupported
from pumice.server.fields import (
    ANY_OBJECT,
    Body,
    Fields,
    Rivals,
    Sampling,
    Whole,
    checked_messages,
    checked_schema,
    read_tools,
)
from pumice.server.openai.chunks import ChatReply, CompletionReply
from pumice.server.request import ChatRequest, CompletionRequest

MAX_ANSWERS = 128
HARMLESS = {
    *("metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_retention", "prompt_cache_options"),
    *("keep_alive", "cache_prompt", "id_slot", "n_keep", "timings_per_token", "return_progress"),
}


def _limit(tokens: int) -> int:
    if tokens < 1 and tokens != -1:
        raise ValueError("It must be 1 or more, or -1 for no limit.")
    return tokens


def _prompts(prompt: Any) -> Any:
    are_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    for each in (prompts := prompt if are_several else [prompt]):
        are_ids = isinstance(each, list) and all(type(id) is int and abs(id) < 2**31 for id in each)
        if not (are_ids or isinstance(each, str)):
            raise ValueError("It must be a string or a list of token ids, or a list of those.")
    return prompts


def _biases(given: Any) -> Any:
    """llama.cpp also takes a list of pairs, in which false bans a token."""
    pairs = list(given.items()) if isinstance(given, dict) else given
    biases = {}
    for pair in pairs if isinstance(pairs, list) else [None]:
        match pair:
            case (int(id) | str(id), int(bias) | float(bias)) if (
                str(id).isdecimal() and abs(bias) <= 100
            ):
                biases[int(id)] = -100.0 if bias is False else float(bias)
            case _:
                raise ValueError("It must map token ids to numbers from -100 to 100.")
    return biases


_Limit = Annotated[Whole, AfterValidator(_limit)]


def read_format(given: Any, param: str) -> Schema | None:
    """The schema in a `response_format`, or in the flatter `text.format` of /v1/responses."""
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_schema" | "json_object",
            "schema": dict(schema),
        }:
            return checked_schema(schema, param)
        case {"type": "json_object"}:
            return ANY_OBJECT
    raise invalid(param, 'Its type must be "text", "json_object", or "json_schema" with a schema.')


def thinks_at(effort: str | None) -> bool | None:
    return None if effort is None else effort != "none"


class _StreamOptions(Fields):
    include_usage: bool = False


class _TextBody(Body, Sampling):
    HARMLESS: ClassVar = HARMLESS
    NEUTRAL: ClassVar = {
        "best_of": 1,
        "modalities": ["text"],
        "verbosity": "medium",
        "functions": [],
        "function_call": "none",
        "echo": False,
        "suffix": "",
        "mirostat": 0,
        "grammar": "",
        "reasoning_format": "auto",
    }

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: _Limit | None = Field(
        None, validation_alias=AliasChoices("max_tokens", "n_predict")
    )
    max_completion_tokens: _Limit | None = None
    n: Whole = Field(1, ge=1, le=MAX_ANSWERS)
    ignore_eos: bool = False
    logit_bias: Annotated[dict[int, float], BeforeValidator(_biases)] = Field({})
    n_probs: Rivals = 0
    response_format: Any = None
    json_schema: dict[str, Any] | None = None

    def shared(self, rivals: int | None, usual_limit: int | None = None) -> dict[str, Any]:
        """The fields of a `TextRequest`."""
        limit = self.max_completion_tokens or self.max_tokens or usual_limit
        options = self.sampling() | {
            "max_new_tokens": 2**31 if limit == -1 else limit,
            "ignore_eos": self.ignore_eos,
            "logit_bias": self.logit_bias,
            "logprobs": self.n_probs or rivals,
        }
        schema = read_format(self.response_format, "response_format")
        if schema is None and self.json_schema is not None:
            schema = checked_schema(self.json_schema, "json_schema")
        return {"options": options, "copies": self.n, "schema": schema}


class CompletionBody(_TextBody):
    NEUTRAL: ClassVar = {**_TextBody.NEUTRAL, "top_logprobs": 0}

    prompt: Annotated[Any, BeforeValidator(_prompts)]
    logprobs: Annotated[Rivals | None, BeforeValidator(lambda x: None if x is False else x)] = None

    def reply(self) -> CompletionReply:
        if len(self.prompt) * self.n > MAX_ANSWERS:
            raise invalid("prompt", f"A request may ask for {MAX_ANSWERS} answers in all.")
        request = CompletionRequest(prompts=self.prompt, **self.shared(self.logprobs, 16))
        return CompletionReply(request, self.stream, self.stream_options.include_usage)


class ChatBody(_TextBody):
    messages: list[Any] = Field(min_length=1)
    tools: list[Any] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Rivals = 0
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    continue_final_message: bool | None = None

    def reply(self) -> ChatReply:
        request = ChatRequest(
            messages=checked_messages(self.messages),
            tools=read_tools(self.tools, self.tool_choice, self.parallel_tool_calls),
            think=thinks_at(self.reasoning_effort),
            effort=self.reasoning_effort,
            variables=self._variables(),
            continues=self.continue_final_message,
            **self.shared(self.top_logprobs if self.logprobs or self.top_logprobs else None),
        )
        return ChatReply(request, self.stream, self.stream_options.include_usage)

    def _variables(self) -> dict[str, Any]:
        for name, value in self.chat_template_kwargs.items():
            param = f"chat_template_kwargs.{name:.80}"
            if name in ("messages", "tools", "add_generation_prompt") or name.endswith("_token"):
                raise unsupported(param, "The server sets it.")
            if name == "enable_thinking" and not isinstance(value, bool | None):
                raise invalid(param, "It must be true or false.")
        return {k: v for k, v in self.chat_template_kwargs.items() if v is not None}
