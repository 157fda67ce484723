"""Errors as OpenAI's clients expect them."""

from typing import Any

from pumice.errors import ContextOverflowError


class ApiError(Exception):
    """`param` names the option at fault, and `code` is a word that a program can test."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        if self.status == 429:
            kind = "rate_limit_error"
        fields = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}


def unsupported(param: str, advice: str) -> ApiError:
    message = f"{param} is not supported as given. {advice}"
    return ApiError(400, message, param=param, code="unsupported_parameter")


def invalid(param: str, reason: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param}: {reason.rstrip('.')}.", param=param, code=code)


def refusal(error: Exception, param: str) -> ApiError:
    """For what a model says of its input."""
    code = "context_length_exceeded" if isinstance(error, ContextOverflowError) else None
    return ApiError(400, str(error), param=param, code=code)


def queue_full(bound: int) -> ApiError:
    message = f"The model is busy and its queue of {bound} is full. Try again."
    return ApiError(429, message, code="queue_full")


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down")
