"""OpenAI's messages and tools, checked, and put in the form that chat templates expect."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from pumice.llm.text.strict_json import read_json
from pumice.llm.text.template import join_parts


class Fields(BaseModel):
    """A JSON object whose values are never coerced, and in which null means absent."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("It must be an object.")
        return {key: item for key, item in value.items() if item is not None}


def _text(content: Any) -> Any:
    return join_parts(content) if isinstance(content, list) else content


def _object(arguments: Any) -> Any:
    """OpenAI's clients send arguments as JSON text, and templates take them apart."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return read_json(arguments.strip() or "{}")
    except ValueError as error:
        raise ValueError(f"It is not valid JSON: {error}.") from None


class _Invocation(Fields):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_object)] = {}


class _ToolCall(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Invocation


class Message(Fields):
    """Clients send an answer back with fields of their own, so unknown ones are passed over."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, value: Any) -> Any:
        if isinstance(value, dict):
            for name in ("audio", "images", "function_call"):
                if value.get(name):
                    raise ValueError(f"{name} is not supported. Send text, or tool_calls.")
            if value.get("content") is None and value.get("role") != "assistant":
                raise ValueError("It needs a role and content.")
        return value

    def for_template(self) -> dict[str, Any]:
        # Llama's template takes any message that has the key for a call.
        fields = self.model_dump(exclude=None if self.tool_calls else {"tool_calls"})
        return fields | {"role": "system" if self.role == "developer" else self.role}


class _Function(Fields):
    model_config = ConfigDict(extra="allow")

    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: _Function

    def for_template(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude={"function": {"strict"}})
