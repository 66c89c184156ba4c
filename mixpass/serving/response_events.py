"""The reply of `/v1/responses`: a list of items, and the events that build it."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any

from mixpass.chat.choice import Choice, Delta
from mixpass.chat.params import blaming
from mixpass.chat.reader import ToolCall
from mixpass.serving.errors import ApiError
from mixpass.serving.replies import dumps, named_event
from mixpass.serving.response_tools import free_text
from mixpass.serving.responses import ResponsesBody

ECHOED = {"instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p"}
ECHOED |= {"tools", "tool_choice", "parallel_tool_calls"}
# By the type of an item that holds text: how its id begins, its other keys, and its one part when empty.
TEXT_ITEMS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "reasoning": ("rs", {"summary": []}, {"type": "reasoning_text", "text": ""}),
    "message": ("msg", {"role": "assistant"}, {"type": "output_text", "text": "", "annotations": [], "logprobs": []}),
}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


class ResponseReply:
    """Builds the response event by event. A call that does not stream gets its final state."""

    is_large = False

    def __init__(self, model: str, choices: list[Choice], body: ResponsesBody) -> None:
        (self._choice,), self._tools = choices, body.tool_set
        self._output: list[dict[str, Any]] = []
        self._response = {"id": _new_id("resp"), "object": "response", "created_at": int(time.time()), "model": model}
        self._response |= {"status": "in_progress", "error": None, "incomplete_details": None, "store": False}
        self._response |= {"previous_response_id": None, "background": False, "truncation": "disabled"}
        echoed = body.model_dump(include=ECHOED)
        required = {"function": {"parameters": None, "strict": None}}  # in a reply, though a call may leave them out
        echoed["tools"] = [required.get(str(tool.get("type")), {}) | tool for tool in echoed["tools"]]
        for name, value in echoed.items():
            with blaming(name, ValueError):  # Python reads NaN, which a reply cannot hold.
                dumps(value)
        self._response |= echoed | {"output": self._output, "usage": None}
        self._texts: list[str] = []  # of the last item, while it is open
        self._numbers = itertools.count()

    def parts(self, deltas: list[Delta]) -> Iterator[str]:
        for delta in deltas:
            self.events(delta)
        yield dumps(self._response)

    def opening(self) -> str:
        return "".join(self._event(kind, response=self._response) for kind in ("created", "in_progress"))

    def events(self, delta: Delta) -> str:
        events = ""
        for part in delta.parts:
            if isinstance(part, ToolCall):
                events += self._call(part)
            else:
                events += self._write("reasoning" if part.is_reasoning else "message", part.text)
        if delta.finish_reason and not self._output:
            events += self._write("message", "")
        if delta.finish_reason:
            status = "completed" if delta.finish_reason == "stop" else "incomplete"
            details = None if status == "completed" else {"reason": "max_output_tokens"}
            self._response |= {"status": status, "incomplete_details": details, "usage": self._usage()}
            events += self._close(status)
        return events

    def keep_alive(self) -> str:
        """An event, since Codex times the gaps between events and does not see a comment."""
        return self._event("in_progress", response=self._response)

    def closing(self) -> str:
        return self._event(str(self._response["status"]), response=self._response)

    def failure(self, error: ApiError) -> str:
        """The openai SDK raises on an event with the key `error`, and other clients look for this type."""
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response=self._response, **error.for_openai())

    def _write(self, kind: str, text: str) -> str:
        (prefix, keys, part), events = TEXT_ITEMS[kind], ""
        if not self._texts or self._output[-1]["type"] != kind:
            events = self._open({"id": _new_id(prefix), "type": kind, **keys, "content": []})
            events += self._item_event("content_part.added", content_index=0, part=part)
        self._texts.append(text)
        return events + self._text_event("delta", delta=text)

    def _call(self, call: ToolCall) -> str:
        tool = self._tools.named(call.name)
        item = {"call_id": call.id, "name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.is_custom:
            text = free_text(call.arguments)
            events = self._open({"id": _new_id("ctc"), "type": "custom_tool_call", **item, "input": ""})
            events += self._item_event("custom_tool_call_input.delta", delta=text)
            events += self._item_event("custom_tool_call_input.done", input=text)
            return events + self._done("completed", input=text)
        events = self._open({"id": _new_id("fc"), "type": "function_call", **item, "arguments": ""})
        events += self._item_event("function_call_arguments.delta", delta=call.arguments)
        events += self._item_event("function_call_arguments.done", name=tool.name, arguments=call.arguments)
        return events + self._done("completed", arguments=call.arguments)

    def _open(self, item: dict[str, Any]) -> str:
        events = self._close("completed")
        self._output.append(item | {"status": "in_progress"})
        return events + self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _close(self, status: str) -> str:
        """Ends the last item, if it is a text that is still open."""
        if not self._texts:
            return ""
        part, self._texts = TEXT_ITEMS[self._output[-1]["type"]][2] | {"text": "".join(self._texts)}, []
        events = self._text_event("done", text=part["text"])
        events += self._item_event("content_part.done", content_index=0, part=part)
        return events + self._done(status, content=[part])

    def _done(self, status: str, **keys: Any) -> str:
        self._output[-1] |= keys | {"status": status}
        return self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _text_event(self, stage: str, **keys: Any) -> str:
        part = TEXT_ITEMS[self._output[-1]["type"]][2]
        keys |= {"logprobs": []} if "logprobs" in part else {}
        return self._item_event(f"{part['type']}.{stage}", content_index=0, **keys)

    def _item_event(self, kind: str, **keys: Any) -> str:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **keys)

    def _event(self, kind: str, **keys: Any) -> str:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **keys)

    def _usage(self) -> dict[str, Any]:
        choice, request = self._choice, self._choice.request
        return {
            "input_tokens": request.prompt_length,
            "input_tokens_details": {"cached_tokens": request.cached_tokens or 0, "cache_write_tokens": 0},
            "output_tokens": len(choice.offsets),
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": request.prompt_length + len(choice.offsets),
        }
