"""Has a request answered, and sends the answer over HTTP while its client is there."""

import asyncio
import time
from collections.abc import Iterable
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from pumice.server.errors import ApiError
from pumice.server.metrics import Metrics
from pumice.server.reply import Json, Reply, encoded
from pumice.server.request import Finish, Piece, merged
from pumice.server.table import Served, Table
from pumice.server.worker import Job

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return encoded(content)


def error_response(error: ApiError, path: str) -> Response:
    """Ollama's clients expect the bare message."""
    body = {"error": str(error)} if path.startswith("/api/") else error.body()
    return JsonResponse(body, error.status, _ERROR_HEADERS.get(error.status))


class AnswerResponse(Response):
    """Its status waits for the first token, so that an error until then has its own."""

    def __init__(
        self, table: Table, served: Served, reply: Reply, owner: bytes, metrics: Metrics
    ) -> None:
        super().__init__()
        self._table, self._served, self._reply, self._owner = table, served, reply, owner
        self._tally = metrics.tally(served.card.name)
        reply.model = served.card.name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._answer(scope, receive, send))
        watching = asyncio.create_task(_until_disconnect(receive))
        try:
            await asyncio.wait([sending, watching], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            watching.cancel()
            self._tally.close()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply, started = self._reply, time.monotonic()
        try:
            if reply.request.task is None:
                await self._table.keep(self._served, reply.keep_seconds)
                self._tally.see(Finish(0))
                return await JsonResponse(reply.whole([], Finish(0)))(scope, receive, send)
            asking = self._table.job(self._served, reply.request, self._owner, reply.keep_seconds)
            async with asking as job:
                reply.load_seconds = time.monotonic() - started
                if reply.streams:
                    return await self._stream(job, send)
                response = await self._whole(job)
        except ApiError as error:
            self._tally.see(error)
            response = error_response(error, scope["path"])
        await response(scope, receive, send)

    async def _next(self, job: Job) -> Piece | Finish | ApiError:
        self._tally.see(event := await job.next())
        return event

    async def _whole(self, job: Job) -> Response:
        pieces = []
        while isinstance(event := await self._next(job), Piece):
            pieces.append(event)
        if isinstance(event, ApiError):
            raise event
        return JsonResponse(self._reply.whole(merged(pieces), event))

    async def _stream(self, job: Job, send: Send) -> None:
        async def write(chunks: Iterable[Json], end: bytes = b"", more: bool = True) -> None:
            body = b"".join(map(reply.framed, chunks)) + end
            await send({"type": "http.response.body", "body": body, "more_body": more})

        reply, event = self._reply, await self._next(job)
        if isinstance(event, ApiError):
            raise event
        headers = [(b"content-type", reply.content_type), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while isinstance(event, Piece):
            await write(reply.chunks(event))
            event = await self._next(job)
        if isinstance(event, Finish):
            await write(reply.chunks(event), reply.last_words, more=False)
        else:
            await write([reply.failure(event)], more=False)


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
