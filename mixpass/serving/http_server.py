"""HTTP in a thread of its own, from before the model loads until the last call has ended. It imports no torch."""

import asyncio
import ipaddress
import socket
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Self

import uvicorn
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from mixpass.serving.connection import WatchedConnection
from mixpass.serving.errors import ApiError

KEEP_ALIVE_SECONDS = 120  # longer than clients and proxies keep a connection, so that none is closed as it is reused
CLOSING_SECONDS = 5  # for clients to read their errors


def _unavailable(cause: str) -> ASGIApp:
    async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
        await ApiError(cause, status=503).response(Request(scope))(scope, receive, send)

    return refuse


class HttpServer:
    """Until `open` gives it an app, `/health` gets 503 and every other call waits."""

    def __init__(self, listener: socket.socket) -> None:
        self.is_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        self._app: Future[ASGIApp] = Future()
        config = uvicorn.Config(
            self._handle,
            interface="asgi3",
            http=WatchedConnection,
            ws="none",
            lifespan="off",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            log_config=None,
            access_log=False,
        )
        self._uvicorn, self._thread = uvicorn.Server(config), ThreadPoolExecutor(1, "mixpass-http")
        self._run = self._thread.submit(self._uvicorn.run, [listener])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self._thread.shutdown()
        self._run.result()

    def open(self, app: ASGIApp) -> None:
        self._app.set_result(app)

    def is_running(self) -> bool:
        return not self._run.done()

    def drain(self) -> None:
        """Takes no more connections, and lets every accepted call finish."""
        self._uvicorn.should_exit = True

    def close(self) -> None:
        """Stops within seconds. Any thread may call it."""
        with suppress(InvalidStateError):
            self.open(_unavailable("the server stopped before its model had loaded, and its log has the cause"))
        self.drain()
        wait([self._run], CLOSING_SECONDS)
        self._uvicorn.force_exit = True

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._app.done():
            app = self._app.result()
        elif scope["path"] == "/health":
            app = _unavailable("the model is loading")
        else:
            app = await asyncio.shield(asyncio.wrap_future(self._app))
        await app(scope, receive, send)
