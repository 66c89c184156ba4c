"""One of a call's answers: an engine request, read as deltas of text."""

from dataclasses import dataclass, field
from typing import NamedTuple

from mixpass.hf.spellings import Spellings
from mixpass.runtime.request import Request
from mixpass.serving.protocol import Body
from mixpass.serving.reader import MessageReader, ReplyFormat, ToolCall
from mixpass.serving.text import Transcript


class Echo(NamedTuple):
    text: str
    offsets: list[int]  # of each token in the text


@dataclass(frozen=True)
class Delta:
    choice: "Choice"
    text: str
    tokens: range  # counted among the new ones
    finish_reason: str | None
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()


@dataclass(eq=False)
class Choice:
    """Only the engine's thread changes it. Others read what its deltas cover, which stays as it is."""

    index: int
    request: Request
    body: Body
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

    def read(self) -> None:
        """Catch up with the request. A stop string ends the choice, and leaves the request for the caller to end."""
        request, transcript = self.request, self._transcript
        if self.body.max_tokens == 0:  # the engine scores a prompt on its way to one token, which is dropped
            self.finish_reason, self.error = "error" if request.error else "length", request.error
            return
        ends = request.settings.end_tokens if request.settings else ()
        for token in request.ids[request.prompt_length + len(self.offsets) :]:
            self.offsets.append(transcript.length)
            may_stop = len(self.offsets) > self.body.min_tokens
            if token not in ends and token not in self.skipped:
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
        text, reasoning, calls = self._reader.take() if self._reader else ("".join(self._untaken), "", ())
        delta = Delta(self, text, range(self._taken, len(self.offsets)), self.finish_reason, reasoning, calls)
        self._untaken, self._taken = [], len(self.offsets)
        return delta

    def _add(self, text: str) -> None:
        if self._reader:
            self.reasoning_tokens += bool(text) and self._reader.is_reasoning
            self._reader.feed(text)
        else:
            self._untaken.append(text)

    def _finish(self, reason: str) -> None:
        if self._reader and not self.finish_reason:
            self._reader.finish(cut_short=reason != "stop" or self._transcript.stopped)
        self.finish_reason = reason
