"""The reply of Anthropic's `/v1/messages`: a list of content blocks, and the events that build it."""

import uuid
from collections.abc import Iterator
from typing import Any

from mixpass.chat.choice import Choice, Delta
from mixpass.chat.reader import Passage, ToolCall
from mixpass.serving.errors import ApiError
from mixpass.serving.messages import MessagesBody, signature
from mixpass.serving.replies import JsonText, json_pieces, named_event


class MessageReply:
    is_large = False

    def __init__(self, model: str, choices: list[Choice], body: MessagesBody) -> None:
        (self._choice,), self._stops = choices, body.stop_sequences + body.stop
        self._omits_thinking = bool(body.thinking and body.thinking.display == "omitted")
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._index = -1  # of the last block
        self._open: str | None = None  # its type, until it has ended
        self._omitted: list[str] = []

    def parts(self, deltas: list[Delta]) -> Iterator[str]:
        content = [self._block(part) for delta in deltas for part in delta.parts]
        yield from json_pieces({**self._head, "content": content, **self._ending(), "usage": self._usage()})

    def opening(self) -> str:
        """What the cache holds of the prompt is not known until it runs. `message_delta` has the final counts."""
        usage = self._input_usage(cached=0) | {"output_tokens": 0}
        message: dict[str, Any] = {
            **self._head,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }
        return named_event("message_start", message=message)

    def events(self, delta: Delta) -> str:
        return "".join(map(self._part_events, delta.parts))

    def keep_alive(self) -> str:
        return named_event("ping")

    def closing(self) -> str:
        events = self._stop_block() + named_event("message_delta", delta=self._ending(), usage=self._usage())
        return events + named_event("message_stop")

    def failure(self, error: ApiError) -> str:
        return named_event("error", **error.for_anthropic())

    def _block(self, part: Passage | ToolCall) -> dict[str, Any]:
        if isinstance(part, ToolCall):
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": JsonText(part.arguments)}
        if part.is_reasoning:
            shown, omitted = ("", part.text) if self._omits_thinking else (part.text, "")
            return {"type": "thinking", "thinking": shown, "signature": signature(omitted)}
        return {"type": "text", "text": part.text}

    def _part_events(self, part: Passage | ToolCall) -> str:
        if isinstance(part, ToolCall):
            events = self._start_block(self._block(part) | {"input": {}})
            return events + self._delta("input_json_delta", partial_json=part.arguments) + self._stop_block()
        if not part.is_reasoning:
            return self._start_block({"type": "text", "text": ""}) + self._delta("text_delta", text=part.text)
        events = self._start_block({"type": "thinking", "thinking": "", "signature": ""})
        if self._omits_thinking:
            self._omitted.append(part.text)
            return events
        return events + self._delta("thinking_delta", thinking=part.text)

    def _start_block(self, block: dict[str, Any]) -> str:
        """Nothing, if a block of that type is open."""
        if self._open == block["type"]:
            return ""
        events = self._stop_block()
        self._index, self._open = self._index + 1, block["type"]
        return events + named_event("content_block_start", index=self._index, content_block=block)

    def _stop_block(self) -> str:
        kind, omitted, self._open, self._omitted = self._open, "".join(self._omitted), None, []
        events = self._delta("signature_delta", signature=signature(omitted)) if kind == "thinking" else ""
        return events + named_event("content_block_stop", index=self._index) if kind else ""

    def _delta(self, kind: str, **keys: str) -> str:
        return named_event("content_block_delta", index=self._index, delta={"type": kind, **keys})

    def _ending(self) -> dict[str, str | None]:
        choice = self._choice
        if choice.finish_reason != "stop":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if choice.stop_string in self._stops:  # and not one of the model's own
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_string}
        return {"stop_reason": "tool_use" if choice.has_calls else "end_turn", "stop_sequence": None}

    def _input_usage(self, cached: int) -> dict[str, Any]:
        """The three add up to the prompt."""
        uncached = self._choice.request.prompt_length - cached
        return {"input_tokens": uncached, "cache_creation_input_tokens": 0, "cache_read_input_tokens": cached}

    def _usage(self) -> dict[str, Any]:
        choice = self._choice
        output = {
            "output_tokens": len(choice.offsets),
            "output_tokens_details": {"thinking_tokens": choice.reasoning_tokens},
        }
        return self._input_usage(choice.request.cached_tokens or 0) | output
