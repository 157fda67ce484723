"""Bounds how long and how many connections may wait on their clients.

uvicorn waits for ever for a request's headers. Clients that vanish, or that connect and say
nothing, would use up the process's descriptors, and nobody else could connect.
"""

import asyncio
import time

from uvicorn.protocols.http.h11_impl import H11Protocol

# Longer than clients keep an idle connection, so that none is closed just as it is used again.
IDLE_SECONDS = 120
_HEADER_SECONDS = 30.0
# A process usually has 1,024 descriptors. The loop may accept a few backlogs before we see them.
_MAX_CONNECTIONS, BACKLOG = 512, 128


# Not httptools, which drops the body of a request that offers HTTP/2, as Java's clients do.
class Connection(H11Protocol):
    _timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request(_HEADER_SECONDS)
        peers = [each for each in self.connections if isinstance(each, Connection)]
        peers = [each for each in peers if not each.transport.is_closing()]
        if len(peers) > _MAX_CONNECTIONS:
            stalled = filter(Connection._waits_for_client, peers)
            min(stalled, key=lambda each: each._since).transport.abort()

    def on_response_complete(self) -> None:
        self._timer.cancel()
        if not self.transport.is_closing():
            self._expect_request(IDLE_SECONDS + _HEADER_SECONDS)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _expect_request(self, seconds: float) -> None:
        self._since = time.monotonic()
        self._timer = self.loop.call_later(seconds, self._give_up)

    def _give_up(self) -> None:
        if self._is_between_requests():
            self.transport.abort()

    def _is_between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _waits_for_client(self) -> bool:
        return self._is_between_requests() or self.cycle.more_body or self.flow.write_paused
