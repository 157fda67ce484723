"""Receives the bodies of requests, within limits on each one's size and time, and on their sum.

When the sum is reached, an upload that has been holding memory is given up in favour of the one
that is moving. To refuse the newcomer would let a few stalled clients lock all others out.
"""

import asyncio
import time

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from pumice.server.errors import ApiError

MAX_BODY_BYTES = 4 << 20
_TOTAL_BYTES = 128 << 20
_SILENT_SECONDS = 20.0
_TOTAL_SECONDS = 60.0


class Upload:
    """One body. It counts towards the sum until `release`. `peers` are all that count."""

    def __init__(self, peers: set["Upload"]) -> None:
        self._chunks: list[bytes] = []  # one buffer that grows would leave holes in the heap
        self._size = 0
        self._peers = peers
        self._started = time.monotonic()
        self._is_whole = False
        self._given_up = asyncio.get_running_loop().create_future()

    async def read(self, receive: Receive, announced: int) -> None:
        """Raises `ApiError` past a limit, and `ClientDisconnect`."""
        _check_size(announced)
        self._peers.add(self)
        while not self._is_whole:
            message = await self._next(receive)
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk = message.get("body", b"")
            _check_size(self._size + len(chunk))
            self._make_room(len(chunk))
            self._chunks.append(chunk)
            self._size += len(chunk)
            self._is_whole = not message.get("more_body")

    def body(self) -> bytes:
        return b"".join(self._chunks)

    def release(self) -> None:
        self._peers.discard(self)
        self._chunks, self._size = [], 0

    async def _next(self, receive: Receive) -> Message:
        patience = min(_SILENT_SECONDS, self._started + _TOTAL_SECONDS - time.monotonic())
        coming = asyncio.ensure_future(receive())
        try:
            either = [coming, self._given_up]
            await asyncio.wait(either, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            if self._given_up.done():
                raise _crowded()
            if not coming.done() or patience <= 0:
                message = (
                    f"The body must come within {_TOTAL_SECONDS:.0f} s, with no pause of "
                    f"{_SILENT_SECONDS:.0f} s. Send it again."
                )
                raise ApiError(408, message, code="request_timeout")
            return coming.result()
        finally:
            coming.cancel()

    def _make_room(self, size: int) -> None:
        while sum(each._size for each in self._peers) + size > _TOTAL_BYTES:
            others = [each for each in self._peers if not each._is_whole and each is not self]
            worst = max(others, key=Upload._byte_seconds, default=None)
            if worst is None or not worst._size:
                raise _crowded()
            worst.release()
            worst._given_up.set_result(None)

    def _byte_seconds(self) -> float:
        return self._size * (time.monotonic() - self._started)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Send less."
        raise ApiError(413, message, code="request_too_large")


def _crowded() -> ApiError:
    return ApiError(429, "Too many bodies are being sent at once. Try again.", code="uploads_full")
