"""The routes, and the guards in front of them."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mixpass.chat.choice import Choice, Delta
from mixpass.chat.inputs import InputProcessor
from mixpass.chat.params import FieldError
from mixpass.serving.access import HostCheck, check_key, check_origin
from mixpass.serving.call_log import CallLog
from mixpass.serving.errors import ApiError, speaks_anthropic
from mixpass.serving.http_server import HttpServer
from mixpass.serving.message_events import MessageReply
from mixpass.serving.messages import CountBody, MessagesBody
from mixpass.serving.metrics import ServerMetrics
from mixpass.serving.protocol import Body, ChatBody, CompletionBody, DetokenizeBody, GenerationBody, TokenizeBody
from mixpass.serving.replies import CompletionReply, Reply, dumps
from mixpass.serving.response_events import ResponseReply
from mixpass.serving.responses import ResponsesBody
from mixpass.serving.worker import ApiCall, Worker

QUIET_SECONDS = 2.0  # the longest that a stream sends nothing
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
        http: HttpServer,
        *,
        name: str,
        api_key: str | None,
        max_body_bytes: int,
        max_queued_requests: int,
        allowed_origins: Sequence[str] = (),
    ) -> None:
        self._name, self._http = name, http
        self._max_body_bytes, self._max_queued = max_body_bytes, max_queued_requests
        self._created = int(time.time())
        self._inputs, self._metrics = inputs, ServerMetrics(inputs.engine)
        self._worker = Worker(inputs.engine, self._metrics)
        self._watchers: set[asyncio.Task[None]] = set()
        self._worker.smoke_test()
        app: Any = self._routes(api_key, allowed_origins)
        if allowed_origins:  # It goes around the whole app, so that errors have its headers too.
            app = CORSMiddleware(app, allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"])
        if http.is_loopback and api_key is None:
            app = HostCheck(app, allowed_origins)
        self.app = CallLog(app)

    def run(self) -> None:
        """Serves until HTTP has drained. The engine stays in this thread, with its device and thread pool."""
        usual = sys.getswitchinterval()
        try:
            sys.setswitchinterval(SWITCH_SECONDS)
            self._worker.run(self._http.is_running)
        finally:
            sys.setswitchinterval(usual)

    def fail(self, cause: str) -> None:
        """Stops after a fatal fault. Every open call gets an error."""
        self._worker.fail(cause)
        self._http.close()

    def _routes(self, api_key: str | None, allowed_origins: Sequence[str]) -> FastAPI:
        api = APIRouter(dependencies=[Depends(partial(check_key, api_key))])
        api.post("/v1/completions")(partial(self._answer, CompletionBody, CompletionReply))
        api.post("/v1/chat/completions")(partial(self._answer, ChatBody, CompletionReply))
        api.post("/v1/responses")(partial(self._answer, ResponsesBody, ResponseReply))
        api.post("/v1/messages")(partial(self._answer, MessagesBody, MessageReply))
        api.post("/v1/messages/count_tokens")(self._count_tokens)
        api.get("/v1/models")(self._models)
        api.get("/v1/models/{name:path}")(self._model)
        api.post("/tokenize")(self._tokenize)
        api.post("/detokenize")(self._detokenize)
        app = FastAPI(openapi_url=None, dependencies=[Depends(partial(check_origin, allowed_origins))])
        app.include_router(api)
        app.api_route("/health", methods=["GET", "HEAD"])(self._health)
        app.get("/metrics")(self._report)
        for kind in (FieldError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, self._refuse)
        return app

    async def _count_tokens(self, request: Request) -> dict[str, int]:
        body = await self._read(request, CountBody)
        return {"input_tokens": len(await asyncio.to_thread(body.prompt_ids, self._inputs))}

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

    async def _models(self, request: Request) -> dict[str, Any]:
        page = {"has_more": False, "first_id": self._name, "last_id": self._name}
        head = page if speaks_anthropic(request) else {"object": "list"}
        return {**head, "data": [await self._model(request, self._name)]}

    async def _model(self, request: Request, name: str) -> dict[str, Any]:
        self._check_name(name)
        context = self._inputs.context
        if not speaks_anthropic(request):
            return {
                "id": name,
                "object": "model",
                "created": self._created,
                "owned_by": "mixpass",
                "max_model_len": context,
            }
        created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._created))
        card = {"id": name, "type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
        return card | {"max_input_tokens": context, "max_tokens": context}

    async def _health(self) -> dict[str, str]:
        if fault := self._worker.fault:
            raise ApiError(f"the engine's last step failed: {fault}", status=503)
        return {"status": "ok"}

    async def _report(self) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _answer(
        self, kind: type[G], make_reply: Callable[[str, list[Choice], G], Reply], request: Request
    ) -> Response:
        """An API is its body's class, which makes the chat layer's choices, and its reply's class."""
        arrival, body = time.perf_counter(), await self._read(request, kind)
        self._check_room(body)  # so that a full server spends nothing on tokenizing
        call = ApiCall(await asyncio.to_thread(body.choices, self._inputs), arrival, body.stream)
        reply = await asyncio.to_thread(make_reply, self._name, call.choices, body)
        self._check_room(body)
        self._worker.start(call)
        request.state.call = call
        self._watchers.add(watcher := asyncio.create_task(self._cancel_when_over(request, call)))
        watcher.add_done_callback(self._watchers.discard)
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_events(request, call, reply), headers=headers, media_type="text/event-stream")
        parts = reply.parts([await call.next_delta() for _ in call.choices])
        if reply.is_large:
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
        request.state.error = error
        return error.response(request, headers)


async def _events(request: Request, call: ApiCall, reply: Reply) -> AsyncIterator[str]:
    clock, events, due = asyncio.get_running_loop().time, reply.opening(), None
    try:
        while call.unfinished:
            if events:
                yield events
            if events or due is None:
                due = clock() + QUIET_SECONDS
            try:
                async with asyncio.timeout_at(due):
                    delta = await call.next_delta()
            except TimeoutError:
                events = reply.keep_alive()
            else:
                events = await asyncio.to_thread(reply.events, delta) if _is_slow(delta, reply) else reply.events(delta)
        yield events + reply.closing()
    except ApiError as error:
        request.state.error = error
        yield reply.failure(error)


def _is_slow(delta: Delta, reply: Reply) -> bool:
    """A choice's first delta may hold all of its prompt, and its last all of its routed experts."""
    return bool(reply.is_large or delta.choice.echo) and bool(delta.finish_reason or not delta.tokens.start)
