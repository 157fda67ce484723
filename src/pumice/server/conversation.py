"""Checks that messages and tools are in OpenAI's form. `llm/text/` takes them from there."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, model_validator

from pumice.llm.text.messages import ROLES, ConversationError, read_messages
from pumice.server.errors import ApiError


class Fields(BaseModel):
    """A JSON object whose values are never coerced, and in which null means absent."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("It must be an object.")
        return {key: item for key, item in value.items() if item is not None}


def check_messages(values: list[Any]) -> None:
    """A malformed request is refused at once, and doesn't wait in the queue first."""
    try:
        for message in read_messages(values):
            if message.role not in ROLES:
                part = f"messages[{message.place}].role"
                raise ConversationError(part, f"It must be one of {', '.join(ROLES)}.")
    except ConversationError as error:
        raise ApiError(400, str(error), param=error.part) from None


class _Function(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: _Function
    _given: Any = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _remembering(cls, value: Any, validate: Any) -> Any:
        tool = validate(value)
        tool._given = value
        return tool

    def for_template(self) -> Any:
        """As it was sent, since a template writes its keys in their order."""
        return self._given
