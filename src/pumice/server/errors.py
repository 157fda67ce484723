"""Errors as OpenAI's clients expect them."""

from typing import Any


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
