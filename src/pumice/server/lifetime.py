"""Runs the app under uvicorn until SIGTERM or Ctrl-C."""

import asyncio
import socket
from collections.abc import Callable

import uvicorn

from pumice.server.app import make_app
from pumice.server.connections import BACKLOG, IDLE_SECONDS, Connection
from pumice.server.keeper import Keeper
from pumice.server.origins import Origins
from pumice.server.worker import Worker

# How long a client that neither sends nor reads may hold up the end.
_GRACE_SECONDS = 2


class Server(uvicorn.Server):
    """`ready` is called once requests are answered, and a signal would end the server cleanly."""

    def __init__(
        self,
        keeper: Keeper,
        name: str,
        *,
        api_key: str | None,
        origins: Origins,
        parallel: int,
        max_queue: int,
        ready: Callable[[], None],
    ) -> None:
        self._worker = Worker(keeper, parallel, max_queue)
        self._ready = ready
        config = uvicorn.Config(
            make_app(self._worker, name, api_key, origins),
            log_config=None,
            access_log=False,
            lifespan="off",
            http=Connection,
            ws="none",
            timeout_keep_alive=IDLE_SECONDS,
            backlog=BACKLOG,
            # Otherwise a client on this machine could claim another's address in a header.
            proxy_headers=False,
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
