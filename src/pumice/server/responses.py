"""Sends an answer over HTTP, whole or as server-sent events, while its client is there."""

import asyncio
import json
from collections.abc import Iterable
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from pumice.llm.text.calls.parser import Part
from pumice.server.engine import Finish
from pumice.server.errors import ApiError
from pumice.server.request import Request
from pumice.server.shapes import Shapes
from pumice.server.worker import Job, Worker

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return _encoded(content)


def error_response(error: ApiError) -> Response:
    return JsonResponse(error.body(), error.status, _ERROR_HEADERS.get(error.status))


class AnswerResponse(Response):
    """Its status waits for the first token, so that an error until then has its own."""

    def __init__(self, worker: Worker, request: Request, owner: bytes, model: str) -> None:
        super().__init__()
        self._worker = worker
        self._request = request
        self._owner = owner
        self._shapes = Shapes(request, model)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._worker.submit(self._request, self._owner)
        respond = self._stream if self._request.stream else self._whole
        sending = asyncio.create_task(respond(job, scope, receive, send))
        watching = asyncio.create_task(_until_disconnect(receive))
        try:
            await asyncio.wait([sending, watching], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            self._worker.cancel(job)
            sending.cancel()
            watching.cancel()

    async def _whole(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        parts: list[Part] = []
        while isinstance(event := await job.next(), list):
            parts += event
        if isinstance(event, Finish):
            await JsonResponse(self._shapes.whole(parts, event))(scope, receive, send)
        else:
            await error_response(event)(scope, receive, send)

    async def _stream(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(objects: Iterable[Any], end: bytes = b"", more: bool = True) -> None:
            body = b"".join(b"data: %s\n\n" % _encoded(each) for each in objects) + end
            await send({"type": "http.response.body", "body": body, "more_body": more})

        event = await job.next()
        if isinstance(event, ApiError):
            return await error_response(event)(scope, receive, send)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(self._shapes.opening_chunks())
        while isinstance(event, list):
            await write(self._shapes.chunks(event))
            event = await job.next()
        if isinstance(event, Finish):
            await write(self._shapes.chunks(event), b"data: [DONE]\n\n", more=False)
        else:
            await write([event.body()], more=False)


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _encoded(content: Any) -> bytes:
    """In ASCII, since some clients end an event's line at Unicode's line separators too."""
    return json.dumps(content, separators=(",", ":")).encode()
