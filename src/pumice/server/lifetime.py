"""Runs the app under uvicorn until SIGTERM or Ctrl-C."""

import asyncio
import socket
from collections.abc import Callable

import uvicorn

from pumice.server.app import make_app
from pumice.server.connections import BACKLOG, IDLE_SECONDS, Connection
from pumice.server.keeper import Place
from pumice.server.origins import Origins
from pumice.server.table import Table

# How long a client that neither sends nor reads may hold up the end.
_GRACE_SECONDS = 2


class Server(uvicorn.Server):
    """`ready` is called once requests are answered, and a signal would end the server cleanly."""

    def __init__(
        self,
        table: Table,
        place: Place,
        *,
        api_key: str | None,
        origins: Origins,
        ready: Callable[[], None],
    ) -> None:
        self.table = table
        self._ready = ready
        config = uvicorn.Config(
            make_app(table, place, api_key, origins),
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
        """Returns only when every device is idle and closed."""
        try:
            await super().serve(sockets)
        finally:
            await self.table.close()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.table.stop()
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def handle_exit(self, sig: int, frame: object) -> None:
        """uvicorn's own raises the signal again later, which would kill a job on the device."""
        self.should_exit = True
