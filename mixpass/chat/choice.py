"""One answer to a chat or a completion: an engine request, read as deltas of text, reasoning and tool calls."""

import logging
from dataclasses import dataclass, field
from typing import NamedTuple

from mixpass.chat.params import RolloutParams
from mixpass.chat.reader import MessageReader, Passage, ReplyFormat, ToolCall
from mixpass.chat.text import Transcript
from mixpass.hf.spellings import Spellings
from mixpass.runtime.request import Request


class Echo(NamedTuple):
    text: str
    offsets: list[int]  # of each token in the text


@dataclass(frozen=True)
class Delta:
    choice: "Choice"
    raw: str  # as the model wrote it, before reasoning and calls are taken out
    parts: tuple[Passage | ToolCall, ...]  # in the order in which they were written; none is empty
    tokens: range  # counted among the new ones
    finish_reason: str | None

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Passage) and not part.is_reasoning)

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Passage) and part.is_reasoning)

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]


@dataclass(eq=False)
class Choice:
    """Only the engine's thread changes it. Others read what its deltas cover, which stays as it is."""

    index: int
    request: Request
    params: RolloutParams
    spellings: Spellings
    stops: list[str]
    echo: Echo | None = None
    finish_reason: str | None = None
    error: BaseException | None = None
    offsets: list[int] = field(default_factory=list)  # of each new token read, in the new text
    skipped: dict[int, str] = field(default_factory=dict)  # tokens with no text, and the marker of any that may stop it
    reply_format: ReplyFormat | None = None  # Without one, all of the text is content.
    reasoning_tokens: int = 0

    def __post_init__(self) -> None:
        self._transcript = Transcript(self.stops)
        self._reader = self.reply_format and MessageReader(self.reply_format)
        self._untaken: list[str] = []
        self._taken = 0

    @property
    def has_calls(self) -> bool:
        return bool(self._reader and self._reader.calls)

    @property
    def stop_string(self) -> str | None:
        """The one that ended the answer, as the caller wrote it."""
        stop = self._transcript.stop
        marked = ((marker, self.spellings[token]) for token, marker in self.skipped.items() if marker)
        return stop and stop.translate({ord(marker): spelling.decode(errors="replace") for marker, spelling in marked})

    def read(self) -> None:
        """Catches up with the request after a step. A stop string or the last tool call ends the request here."""
        try:
            self._read()
        except Exception as error:
            logging.getLogger(__name__).exception("An answer could not be read")
            self.finish_reason, self.error = "error", error
        if self.finish_reason:
            self.end(self.finish_reason, self.error)

    def end(self, reason: str, error: BaseException | None = None) -> None:
        self.finish_reason, self.error = reason, error
        self.request.engine.finish(self.request, reason, error)

    def _read(self) -> None:
        request, transcript = self.request, self._transcript
        if self.params.max_tokens == 0:  # the engine scores a prompt on its way to one token, which is dropped
            self.finish_reason, self.error = "error" if request.error else "length", request.error
            return
        for token in request.ids[request.prompt_length + len(self.offsets) :]:
            self.offsets.append(transcript.length)
            may_stop = len(self.offsets) > self.params.min_tokens
            # In a call, a special token is part of an argument.
            is_skipped = token in self.skipped and not (self._reader and self._reader.is_calling)
            if token not in request.settings.end_tokens and not is_skipped:
                self._add(transcript.add(self.spellings[token], may_stop=may_stop))
            elif marker := self.skipped.get(token):
                self._add(transcript.add_marker(marker, may_stop=may_stop))
            if transcript.stopped or (self._reader and self._reader.has_all_calls):
                return self._finish("stop")
        if request.finish_reason:
            self._add(transcript.add(b"", last=True))
            self.error = request.error
            self._finish("stop" if transcript.stopped else request.finish_reason)

    def take(self) -> Delta:
        """All that was read since the last delta."""
        raw = "".join(self._untaken)
        parts = self._reader.take_parts() if self._reader else [Passage(raw, is_reasoning=False)] * bool(raw)
        delta = Delta(self, raw, tuple(parts), range(self._taken, len(self.offsets)), self.finish_reason)
        self._untaken, self._taken = [], len(self.offsets)
        return delta

    def _add(self, text: str) -> None:
        self._untaken.append(text)
        if self._reader:
            self.reasoning_tokens += bool(text) and self._reader.is_reasoning
            self._reader.feed(text)

    def _finish(self, reason: str) -> None:
        if self._reader and not self.finish_reason:
            self._reader.finish(cut_short=reason != "stop" or self._transcript.stopped)
        self.finish_reason = reason
