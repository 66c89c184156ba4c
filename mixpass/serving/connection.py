"""Drops a client that has stalled. It would hold its place in the queue, and keep a stopping server alive."""

import asyncio
import socket
from contextlib import suppress

from uvicorn.protocols.http.h11_impl import H11Protocol

STALL_SECONDS, CHECKS = 20.0, 4
UNSENT_BYTES = 2**17


class WatchedConnection(H11Protocol):
    """A client has stalled if it owes the rest of a request, or has a reply to read, and no byte moves."""

    _received = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        with suppress(OSError):  # The kernel would otherwise take megabytes, and hide whether they are read.
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
        self._check(None, 0)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def _owes_body(self) -> bool:
        """While the model loads, it is the server that does not read the body, or has not asked for it."""
        return self.cycle.more_body and not (self.flow.read_paused or self.cycle.waiting_for_100_continue)

    def _check(self, before: tuple[int, int] | None, idle_checks: int) -> None:
        now = self._received, self.transport.get_write_buffer_size()
        between_calls = self.cycle is None or self.cycle.response_complete
        owes = self.timeout_keep_alive_task is None if between_calls else self._owes_body()
        idle_checks = idle_checks + 1 if now == before and (owes or now[1]) else 0
        self._next_check = self.loop.call_later(STALL_SECONDS / CHECKS, self._check, now, idle_checks)
        if idle_checks >= CHECKS:
            self.transport.abort()
