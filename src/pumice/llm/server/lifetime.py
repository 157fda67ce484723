"""Runs the app under uvicorn until SIGTERM or Ctrl-C."""

import asyncio
import socket
from collections.abc import Callable

import uvicorn

from pumice.llm.server.app import make_app
from pumice.llm.server.engine import Engine
from pumice.llm.server.worker import Worker

# How long a client that neither sends nor reads may hold up the end.
_GRACE_SECONDS = 2
# Longer than clients keep an idle connection, so that none is closed just as it is used again.
_IDLE_SECONDS = 120


class Server(uvicorn.Server):
    """`ready` is called once requests are answered, and a signal would end the server cleanly."""

    def __init__(
        self,
        engine: Engine,
        name: str,
        *,
        api_key: str | None,
        max_queue: int,
        ready: Callable[[], None],
    ) -> None:
        self._worker = Worker(engine, max_queue)
        self._ready = ready
        config = uvicorn.Config(
            make_app(self._worker, engine.model, name, api_key),
            log_config=None,
            access_log=False,
            lifespan="off",
            # httptools, if installed, drops the body of a request that offers HTTP/2, as Java's do.
            http="h11",
            ws="none",
            timeout_keep_alive=_IDLE_SECONDS,
        )
        super().__init__(config)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        """Returns only when the device is idle, so that it may be closed."""
        with self._worker:
            await super().serve(sockets)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.stop()
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def handle_exit(self, sig: int, frame: object) -> None:
        """uvicorn's own raises the signal again later, which would kill a job on the device."""
        self.should_exit = True
