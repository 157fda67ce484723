"""What a request passes before any route sees it: the key or its origin, and its upload."""

import asyncio
import hashlib
import hmac
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from pumice.server.errors import ApiError
from pumice.server.origins import Origins
from pumice.server.sending import error_response
from pumice.server.uploads import Upload

_LINGER_SECONDS = 2.0


class Gate:
    """Leaves an `Upload` in `scope["upload"]`, and says in `scope["admitted"]` if the key fits.

    Only /health is reached without the key. A web page can't know the key, so origins matter only
    to a server that has none.
    """

    def __init__(self, app: ASGIApp, api_key: str | None, origins: Origins) -> None:
        self._app = app
        self._key = None if api_key is None else _digest(api_key.encode())
        self._origins = origins
        self._uploads: set[Upload] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, upload = Request(scope), Upload(self._uploads)
        try:
            admitted = self._admits(request)
            await upload.read(receive, int(request.headers.get("content-length", 0)))
        except ApiError as error:
            upload.release()
            await _refuse(error, scope["path"], receive, send)
        except ClientDisconnect:
            pass
        else:
            await self._app({**scope, "upload": upload, "admitted": admitted}, receive, send)
        finally:
            upload.release()

    def _admits(self, request: Request) -> bool:
        if self._key is None:
            self._origins.check(request)
            return True
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(_digest(key.strip(" ").encode("latin-1")), self._key)
        admitted = matches and scheme.lower() == "bearer"
        if not admitted and request.scope["path"] != "/health":
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise ApiError(401, message, code="invalid_api_key")
        return admitted


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them doesn't give away the key's."""
    return hashlib.sha256(key).digest()


async def _refuse(error: ApiError, path: str, receive: Receive, send: Send) -> None:
    """Answers at once, then for a moment discards what still comes.

    Many clients read only when they have sent everything, and to close the connection under them
    would show them a reset in place of the answer.
    """

    async def discard() -> None:
        while (await receive()).get("more_body"):
            pass

    response = error_response(error, path)
    headers = [*response.raw_headers, (b"connection", b"close")]
    await send({"type": "http.response.start", "status": error.status, "headers": headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(discard(), _LINGER_SECONDS)
    await send({"type": "http.response.body"})
