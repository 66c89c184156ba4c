"""A line of the log for each call: its outcome, tokens and timings, and never its text."""

import logging
import time
from collections import Counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mixpass.chat.outputs import usage_json
from mixpass.serving.worker import ApiCall

POLLED = ("/health", "/metrics")
LONGEST_LINE = 1000
log = logging.getLogger(__name__)


class CallLog:
    """A route leaves its `call`, and the `error` that refused or ended it, in the request's state."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status, state = time.perf_counter(), 0, scope.setdefault("state", {})

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            # An open connection keeps its last scope, which must not keep the call.
            call, error = state.pop("call", None), state.pop("error", None)
            level = logging.WARNING if error and error.status != 499 else logging.INFO  # A client may hang up.
            if log.isEnabledFor(level) and (scope["path"] not in POLLED or (error and error.status == 403)):
                client = (scope.get("client") or ["-"])[0]
                line = f"{client} {scope['method']} {scope['path']} {status} in {time.perf_counter() - start:.2f} s"
                line += (f": {_summary(call)}" if call else "") + (f": {error}" if error else "")
                # A path or an error may quote a client, which must not forge a line or drive a terminal.
                log.log(
                    level, "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line[:LONGEST_LINE])
                )


def _summary(call: ApiCall) -> str:
    requests = [choice.request for choice in call.choices]
    usage = usage_json(call.choices, sum(len(choice.offsets) for choice in call.choices))
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    facts = [f"{usage['prompt_tokens']} prompt tokens ({cached} cached)", f"{usage['completion_tokens']} new"]
    if waits := [each.scheduled_time - each.submit_time for each in requests if each.scheduled_time is not None]:
        facts.append(f"queued {min(waits):.2f} s")
    if times := [each.token_times for each in requests if each.token_times]:
        first, last = min(each[0] for each in times), max(each[-1] for each in times)
        facts.append(f"first token at {first - call.arrival:.2f} s")
        if last > first:
            facts.append(f"{sum(len(each) - 1 for each in times) / (last - first):.1f} tokens/s")
    reasons = Counter(choice.finish_reason or "cancelled" for choice in call.choices)
    return ", ".join(facts + [reason if count == 1 else f"{count} {reason}" for reason, count in reasons.items()])
