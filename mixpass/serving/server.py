"""The routes, and the guards in front of them."""

import asyncio
import hmac
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import prometheus_client
import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mixpass.chat.choice import Choice
from mixpass.chat.inputs import InputProcessor
from mixpass.chat.params import FieldError
from mixpass.serving.connection import WatchedConnection
from mixpass.serving.metrics import ServerMetrics
from mixpass.serving.protocol import (
    ApiError,
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from mixpass.serving.replies import CompletionReply, Reply, dumps
from mixpass.serving.response_events import ResponseReply
from mixpass.serving.responses import ResponsesBody, choices_of
from mixpass.serving.worker import ApiCall, Worker

KEEP_ALIVE_SECONDS = 120  # longer than clients and proxies keep a connection, so that none is closed as it is reused
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
# The engine's thread gives up the GIL at every torch call. Python's default would let a thread that reads a large call
# keep it for 5 ms each time.
SWITCH_SECONDS = 1e-4
JSON = "application/json"
B = TypeVar("B", bound=Body)
G = TypeVar("G", bound=GenerationBody)


class Server:
    def __init__(
        self,
        inputs: InputProcessor,
        *,
        name: str,
        api_key: str | None,
        max_body_bytes: int,
        max_queued_requests: int,
        log_level: str,
        allowed_origins: Sequence[str] = (),
    ) -> None:
        self._name, self._key = name, None if api_key is None else api_key.encode()
        self._max_body_bytes, self._max_queued = max_body_bytes, max_queued_requests
        self._created = int(time.time())
        self._inputs, self._metrics = inputs, ServerMetrics(inputs.engine)
        self._worker = Worker(inputs.engine, self._metrics)
        self._watchers: set[asyncio.Task[None]] = set()
        self._closed = threading.Event()
        self._worker.smoke_test()
        app: Any = self._app()
        if allowed_origins:  # It goes around the whole app, so that errors have its headers too.
            app = CORSMiddleware(app, allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"])
        config = uvicorn.Config(
            app, log_level=log_level, timeout_keep_alive=KEEP_ALIVE_SECONDS, http=WatchedConnection, ws="none"
        )
        self._http = uvicorn.Server(config)

    def run(self, listener: socket.socket) -> None:
        """Serves until `drain` has taken effect. The engine stays in this thread, with its device and thread pool."""
        with ThreadPoolExecutor(1, "mixpass-http") as pool:
            http = pool.submit(self._http.run, [listener])
            http.add_done_callback(lambda _: self._closed.set())
            usual = sys.getswitchinterval()
            try:
                sys.setswitchinterval(SWITCH_SECONDS)
                self._worker.run(lambda: not http.done())
            finally:
                sys.setswitchinterval(usual)
                self._http.should_exit = self._http.force_exit = True
            http.result()

    def drain(self) -> None:
        """Takes no more connections, and lets every accepted call finish."""
        self._http.should_exit = True

    def fail(self, cause: str, seconds: float = 5) -> None:
        """Stops after a fatal fault. Every open call gets an error, and `seconds` to read it."""
        self._worker.fail(cause)
        self.drain()
        self._closed.wait(seconds)

    def _app(self) -> FastAPI:
        api = APIRouter(dependencies=[Depends(self._authorize)])
        api.post("/v1/completions")(partial(self._answer, CompletionBody, InputProcessor.completion, CompletionReply))
        api.post("/v1/chat/completions")(partial(self._answer, ChatBody, InputProcessor.chat, CompletionReply))
        api.post("/v1/responses")(partial(self._answer, ResponsesBody, choices_of, ResponseReply))
        api.get("/v1/models")(self._models)
        api.get("/v1/models/{name:path}")(self._model)
        api.post("/tokenize")(self._tokenize)
        api.post("/detokenize")(self._detokenize)
        app = FastAPI(openapi_url=None)
        app.include_router(api)
        app.api_route("/health", methods=["GET", "HEAD"])(self._health)
        app.get("/metrics")(self._report)
        for kind in (FieldError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, self._refuse)
        return app

    async def _tokenize(self, request: Request) -> Response:
        def answer() -> str:
            ids = self._inputs.tokenize(
                body if body.prompt is None else body.prompt, body.add_special_tokens is not False
            )
            names = list(map(self._inputs.spellings.name, ids)) if body.return_token_strs else None
            return dumps({"count": len(ids), "max_model_len": self._inputs.context, "tokens": ids, "token_strs": names})

        body = await self._read(request, TokenizeBody)
        if (body.prompt is None) == (not body.messages):
            raise ApiError("give either it or messages", "prompt")
        if body.messages and body.add_special_tokens:
            raise ApiError("a chat has the special tokens that its template writes", "add_special_tokens")
        return Response(await asyncio.to_thread(answer), media_type=JSON)

    async def _detokenize(self, request: Request) -> Response:
        body = await self._read(request, DetokenizeBody)
        text = await asyncio.to_thread(self._inputs.detokenize, body.tokens)
        return Response(dumps({"prompt": text}), media_type=JSON)

    async def _models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self._model(self._name)]}

    async def _model(self, name: str) -> dict[str, Any]:
        self._check_name(name)
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "mixpass"}
        return card | {"max_model_len": self._inputs.context}

    async def _health(self) -> dict[str, str]:
        if fault := self._worker.fault:
            raise ApiError(f"the engine's last step failed: {fault}", status=503)
        return {"status": "ok"}

    async def _report(self) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _answer(
        self,
        kind: type[G],
        make_choices: Callable[[InputProcessor, G], list[Choice]],
        make_reply: Callable[[str, list[Choice], G], Reply],
        request: Request,
    ) -> Response:
        """An API is its body's class, a function from that to choices, and its reply's class."""
        arrival, body = time.perf_counter(), await self._read(request, kind)
        self._check_room(body)  # so that a full server spends nothing on tokenizing
        call = ApiCall(await asyncio.to_thread(make_choices, self._inputs, body), arrival, body.stream)
        reply = await asyncio.to_thread(make_reply, self._name, call.choices, body)
        self._check_room(body)
        self._worker.start(call)
        self._watchers.add(watcher := asyncio.create_task(self._cancel_when_over(request, call)))
        watcher.add_done_callback(self._watchers.discard)
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_events(call, reply), headers=headers, media_type="text/event-stream")
        parts = reply.parts([delta async for delta in call.deltas()])
        if reply.has_logprobs:  # These may come to a hundred megabytes.
            return StreamingResponse(parts, media_type=JSON)
        return Response(await asyncio.to_thread("".join, parts), media_type=JSON)

    async def _cancel_when_over(self, request: Request, call: ApiCall) -> None:
        """Frees the call on a disconnect, which ASGI reports when the client leaves and after the response."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._worker.cancel(call)

    async def _read(self, request: Request, kind: type[B]) -> B:
        body = await asyncio.to_thread(kind.parse, await self._read_bytes(request))
        self._check_name(body.model)
        return body

    async def _read_bytes(self, request: Request) -> bytes:
        raw, limit = bytearray(), self._max_body_bytes
        if int(request.headers.get("content-length", 0)) <= limit:
            async for chunk in request.stream():
                raw += chunk
                if len(raw) > limit:
                    break
            else:
                return bytes(raw)
        raise ApiError(f"the body is over the limit of {limit} bytes (--max-body-bytes)", status=413)

    async def _authorize(self, request: Request) -> None:
        if self._key is not None:
            scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
            if not (hmac.compare_digest(key.strip(), self._key) and scheme.lower() == b"bearer"):
                raise ApiError("send the API key as 'Authorization: Bearer KEY'", status=401, code="invalid_api_key")

    def _check_name(self, name: str | None) -> None:
        if name not in (None, self._name):
            raise ApiError(f"this server has only {self._name!r}", "model", status=404, code="model_not_found")

    def _check_room(self, body: GenerationBody) -> None:
        prompts = len(body.prompt) if isinstance(body, CompletionBody) else 1
        wanted, limit = prompts * body.n, f"the queue takes {self._max_queued} sequences (--max-queued-requests)"
        if wanted > self._max_queued:
            raise ApiError(f"{limit}, and this call has {wanted}", "prompt" if prompts > 1 else "n")
        if self._worker.unfinished + wanted > self._max_queued:
            raise ApiError(f"{limit} and is full: try again later", status=429, code="rate_limit_exceeded")

    async def _refuse(self, request: Request, error: Exception) -> Response:
        headers = None
        if isinstance(error, HTTPException):
            headers = error.headers
            error = ApiError(f"{error.detail}: {request.method} {request.url.path}", status=error.status_code)
        elif isinstance(error, ClientDisconnect):
            error = ApiError("the client hung up", status=499)
        elif type(error) is FieldError:
            error = ApiError(error.cause, error.param, code=error.code)
        elif not isinstance(error, ApiError):
            headers = {"Connection": "close"}  # uvicorn closes it, and would reset a next call that the client sent.
            error = ApiError("the server failed, and its log has the cause", status=500)
        self._metrics.refusals.labels(error.status).inc()
        headers = headers or ERROR_HEADERS.get(error.status)
        return Response(dumps(error.body()), error.status, headers, media_type=JSON)


async def _events(call: ApiCall, reply: Reply) -> AsyncIterator[str]:
    try:
        if opening := reply.opening():
            yield opening
        async for delta in call.deltas():
            holds_prompt = delta.choice.echo and not delta.tokens.start
            if events := await asyncio.to_thread(reply.events, delta) if holds_prompt else reply.events(delta):
                yield events
        yield reply.closing()
    except ApiError as error:
        yield reply.failure(error)
