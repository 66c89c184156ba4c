"""An error with its HTTP status, in OpenAI's shape and in Anthropic's."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from mixpass.chat.params import FieldError

HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def speaks_anthropic(request: Request) -> bool:
    return request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers


class ApiError(FieldError):
    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message, param, code=code)
        self.status = status

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        # Anthropic's errors have no code, so clients know an overflow by these words.
        message = f"prompt is too long: {self}" if self.code == "context_length_exceeded" else str(self)
        return {"error": {"type": ANTHROPIC_TYPES.get(self.status, "invalid_request_error"), "message": message}}

    def response(self, request: Request, headers: Mapping[str, str] | None = None) -> Response:
        body = {"type": "error", **self.for_anthropic()} if speaks_anthropic(request) else self.for_openai()
        text = json.dumps(body, separators=(",", ":"))
        return Response(text, self.status, headers or HEADERS.get(self.status), media_type="application/json")
