"""What a request passes before any route sees it: the API key, and the limit on its body."""

import asyncio
import hashlib
import hmac
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from pumice.llm.server.errors import ApiError
from pumice.llm.server.responses import error_response

MAX_BODY_BYTES = 4 << 20
_LINGER_SECONDS = 2.0


class Gate:
    """Leaves the body in `scope["body"]`. /health needs no key."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._key = None if api_key is None else _digest(api_key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if scope["path"] != "/health":
                self._check_key(request)
            body = await _read_body(request)
        except ApiError as error:
            await _refuse(error, receive, send)
        except ClientDisconnect:
            pass
        else:
            await self._app({**scope, "body": body}, receive, send)

    def _check_key(self, request: Request) -> None:
        if self._key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(_digest(key.strip(" ").encode("latin-1")), self._key)
        if scheme.lower() != "bearer" or not matches:
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise ApiError(401, message, code="invalid_api_key")


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them doesn't give away the key's."""
    return hashlib.sha256(key).digest()


async def _read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body))
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Send less."
        raise ApiError(413, message, code="request_too_large")


async def _refuse(error: ApiError, receive: Receive, send: Send) -> None:
    """Answers at once, then for a moment discards what still comes.

    Many clients read only when they have sent everything, and to close the connection under them
    would show them a reset in place of the answer.
    """

    async def discard() -> None:
        while (await receive()).get("more_body"):
            pass

    response = error_response(error)
    headers = [*response.raw_headers, (b"connection", b"close")]
    await send({"type": "http.response.start", "status": error.status, "headers": headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(discard(), _LINGER_SECONDS)
    await send({"type": "http.response.body"})
