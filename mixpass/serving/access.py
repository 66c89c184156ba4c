"""Who may call the server."""

import hmac
import re
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from mixpass.serving.errors import ApiError

LOCAL_NAMES = (
    "localhost",
    "*.localhost",
    "*.internal",
)  # Nobody can register these. Containers reach the host by the last.


class HostCheck:
    """A page can point its own name at a loopback address, and then read the server with no `Origin`.

    Its `Host` has that name, and the server's own port. A proxy's has another port, and an address is no name.
    """

    def __init__(self, app: ASGIApp, allowed_origins: Sequence[str]) -> None:
        named = [urlsplit(origin).hostname or "" for origin in allowed_origins if "*" not in origin]
        hosts = ["*"] if "*" in allowed_origins else [*LOCAL_NAMES, socket.gethostname().lower(), *named]
        self._app, self._checked = app, TrustedHostMiddleware(self._pass, hosts, www_redirect=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        host = Request(scope).headers.get("host", "")
        name, port = re.findall(r"(?s)\A(.*?)(?::(\d+))?\Z", host)[0]
        if (port or "80") != str(scope["server"][1]) or re.fullmatch(r"[\d.]*|\[.*]", name):
            return await self._app(scope, receive, send)
        cause = f"the host {host!r} is not this machine's: give --api-key, or name it in --allowed-origins"
        scope["state"]["error"] = ApiError(cause, status=403)  # for the log, unless it passes
        await self._checked(scope, receive, send)

    async def _pass(self, scope: Scope, receive: Receive, send: Send) -> None:
        del scope["state"]["error"]
        await self._app(scope, receive, send)


async def check_origin(allowed: Sequence[str], request: Request) -> None:
    """A browser sends a page's plain POST with no preflight, and CORS only hides the reply.

    The server has no pages, so an origin that equals `Host` is foreign too: a page can point its own name here.
    """
    origin = request.headers.get("origin")
    if origin is not None and origin not in allowed and "*" not in allowed:
        raise ApiError(f"the origin {origin!r} is not among --allowed-origins", status=403, code="origin_not_allowed")


async def check_key(key: str | None, request: Request) -> None:
    if key is None:
        return
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    sent = bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
    if not any(hmac.compare_digest(each.encode("latin-1").strip(), key.encode()) for each in sent):
        cause = "send the API key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        raise ApiError(cause, status=401, code="invalid_api_key")
