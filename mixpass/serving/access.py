"""Who may call the server."""

import hmac
from collections.abc import Sequence

from starlette.requests import Request

from mixpass.serving.errors import ApiError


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
