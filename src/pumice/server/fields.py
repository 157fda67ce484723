"""Reads a request's body, and the fields that the APIs have in common.

Whatever is wrong with a request and can be seen without the model is refused here, before it waits.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from pumice.llm.schemas import MAX_SCHEMA_BYTES, enforceable
from pumice.llm.text.calls.argument_types import Schema
from pumice.llm.text.calls.grammar import arguments_schema
from pumice.llm.text.messages import ROLES, ConversationError, read_messages
from pumice.llm.text.strict_json import read_json
from pumice.server.errors import ApiError, invalid, unsupported
from pumice.server.reply import Reply
from pumice.server.request import NO_TOOLS, Tools

MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024
MAX_TOOLS = 256
MAX_RIVALS = 20
MAX_TEXTS = 2048
ANY_OBJECT = {"type": "object"}


def _whole(number: Any) -> Any:
    """JSON has one kind of number, and a client's slider gives 100.0."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _stops(stop: Any) -> Any:
    """Some clients send an empty string for none."""
    stops = [stop] if isinstance(stop, str) else stop
    return [text for text in stops if text != ""] if isinstance(stops, list) else stops


def _texts(given: Any) -> Any:
    """Ids would be those of OpenAI's tokenizer, and mean something else to the model."""
    if isinstance(given, list) and given and isinstance(given[0], int | list):
        raise ValueError(
            "Send text, not token ids. In LangChain, set check_embedding_ctx_length=False."
        )
    return [given] if isinstance(given, str) else given


Texts = Annotated[list[str], Field(max_length=MAX_TEXTS, fail_fast=True), BeforeValidator(_texts)]
Whole = Annotated[int, BeforeValidator(_whole)]
Rivals = Annotated[Whole, Field(ge=0, le=MAX_RIVALS)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]


class Fields(BaseModel):
    """A JSON object whose values are never coerced, and in which null means absent."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("It must be an object.")
        return {key: item for key, item in value.items() if item is not None}


class Body(Fields):
    """Each option is honoured, or can't change the answer, or is refused by name."""

    HARMLESS: ClassVar[Collection[str] | None] = ()
    """Options without an effect. None stands for every option that isn't known."""
    NEUTRAL: ClassVar[Mapping[str, Any]] = {}
    """Options that aren't built, with the value that asks for nothing."""

    model: Any = None
    # These say whose cached prompts the request may reuse.
    user: Any = None
    prompt_cache_key: Any = None
    safety_identifier: Any = None

    def reply(self) -> Reply:
        """The neutral request, with the way to answer it. Raises `ApiError`."""
        raise NotImplementedError


class Sampling(Fields):
    """How tokens are drawn. llama.cpp and Ollama say `repeat_penalty`."""

    stop: Annotated[list[_Stop], Field(max_length=MAX_STOPS), BeforeValidator(_stops)] = Field([])
    seed: Whole | None = None
    temperature: float | None = Field(None, ge=0)
    top_k: Whole | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    typical_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(
        None, gt=0, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    repeat_last_n: Whole | None = Field(None, ge=-1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)

    def sampling(self) -> dict[str, Any]:
        """As `Model.generate` takes them."""
        return self.model_dump(include=Sampling.model_fields.keys() - {"repeat_last_n"}) | {
            "seed": None if self.seed in (None, -1) else (self.seed or 0) % 2**64,
            "top_k": self.top_k and max(self.top_k, 0),
            # The smallest nucleus is the likeliest token.
            "top_p": 1e-9 if self.top_p == 0 else self.top_p,
            "repetition_window": None if self.repeat_last_n == -1 else self.repeat_last_n,
        }


B = TypeVar("B", bound=Body)


def read_body(kind: type[B], content: bytes) -> B:
    """Raises `ApiError` for the first thing that is wrong."""
    try:
        body = read_json(content)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    known = set(kind.model_fields)
    for each in kind.model_fields.values():
        if isinstance(each.validation_alias, AliasChoices):
            known.update(map(str, each.validation_alias.choices))
    for name, value in body.items():
        if value is None or name in known:
            continue
        if name in kind.NEUTRAL:
            if value != kind.NEUTRAL[name]:
                raise unsupported(name, f"Leave it out, or give {json.dumps(kind.NEUTRAL[name])}.")
        elif kind.HARMLESS is not None and name not in kind.HARMLESS:
            raise unsupported(name[:80], "Leave it out.")
    return validated(kind, body)


F = TypeVar("F", bound=Fields)


def validated(kind: type[F], value: Any, place: str = "") -> F:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
        param = (place + "".join(steps)).removeprefix(".")
        raise invalid(param, first["msg"].removeprefix("Value error, ")) from None


def checked_messages(values: list[Any], param: str = "messages") -> list[Any]:
    try:
        for message in read_messages(values):
            if message.role not in ROLES:
                part = f"messages[{message.place}].role"
                raise ConversationError(part, f"It must be one of {', '.join(ROLES)}.")
    except ConversationError as error:
        raise invalid(error.part if param == "messages" else param, error.args[1]) from None
    return values


def checked_schema(schema: Schema, param: str) -> Schema:
    try:
        enforceable(schema)
    except ValueError as error:
        raise invalid(param, str(error), "invalid_schema") from None
    return schema


class _Function(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] = Field({})
    strict: bool = False


class _Tool(Fields):
    type: Literal["function"]
    function: _Function


def read_tools(given: list[Any], choice: Any = "auto", several_calls: bool = True) -> Tools:
    """`given` and `choice` are as in OpenAI's chats."""
    if len(given) > MAX_TOOLS:
        raise invalid("tools", f"There may be {MAX_TOOLS} at most.")
    functions = [validated(_Tool, x, f"tools[{n}]").function for n, x in enumerate(given)]
    mode, names = _choice(choice)
    if mode == "none" or (mode == "auto" and names == []):
        return NO_TOOLS
    offered: dict[str, Schema] = {function.name: function.parameters for function in functions}
    if missing := [name for name in names or () if name not in offered]:
        raise invalid("tool_choice", f"There is no tool named {missing[0]!r:.80} among the tools.")
    allowed = offered if names is None else {name: offered[name] for name in names}
    if mode != "auto" and not allowed:
        raise invalid("tool_choice", "A call is required, but there are no tools.")
    return Tools(
        shown=given,
        callable=allowed,
        held={name: schema for name, schema in _held(functions) if name in allowed},
        needs_grammar=mode != "auto" or names is not None or any(x.strict for x in functions),
        must_call=mode != "auto",
        several_calls=several_calls and mode != "one",
    )


def _held(functions: list[_Function]) -> Iterator[tuple[str, Schema]]:
    """The limit on a schema's size holds for all tools together, and strict ones come first."""
    room = MAX_SCHEMA_BYTES
    for index, each in sorted(enumerate(functions), key=lambda pair: not pair[1].strict):
        room -= len(json.dumps(each.parameters, ensure_ascii=False).encode())
        try:
            if room < 0 and each.strict:
                raise ValueError(
                    f"Strict tools may have {MAX_SCHEMA_BYTES} bytes of schemas in all."
                )
            yield (
                each.name,
                arguments_schema(each.parameters, each.strict) if room >= 0 else ANY_OBJECT,
            )
        except ValueError as error:
            raise invalid(
                f"tools[{index}].function.parameters", str(error), "invalid_schema"
            ) from None


def _choice(choice: Any) -> tuple[str, list[str] | None]:
    """A mode, and the names of the tools that it is limited to."""
    match choice:
        case "auto" | "none" | "required":
            return choice, None
        case {"type": "function", "function": {"name": str(name)}} | {
            "type": "function",
            "name": str(name),
        }:
            return "one", [name]
        case {"type": "allowed_tools", "allowed_tools": dict(inner)}:
            return _choice(inner | {"type": "allowed_tools", "allowed_tools": None})
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            return mode, [name for tool in tools for name in _choice(tool)[1] or ()]
    raise invalid("tool_choice", 'It must be "auto", "none", "required" or a named function.')
