"""One of a call's answers: an engine request, read as deltas of text."""

from dataclasses import dataclass, field
from typing import NamedTuple

from mixpass.hf.spellings import Spellings
from mixpass.runtime.request import Request
from mixpass.serving.protocol import Body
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

    def __post_init__(self) -> None:
        self._transcript = Transcript(self.stops)
        self._untaken: list[str] = []
        self._taken = 0

    def read(self) -> None:
        """Catch up with the request. A stop string ends the choice, and leaves the request for the caller to end."""
        request, transcript = self.request, self._transcript
        if self.body.max_tokens == 0:  # the engine scores a prompt on its way to one token, which is dropped
            self.finish_reason, self.error = "error" if request.error else "length", request.error
            return
        ends = request.settings.end_tokens if request.settings else ()
        for token in request.ids[request.prompt_length + len(self.offsets) :]:
            self.offsets.append(transcript.length)
            if token not in ends and not (self.body.skip_special_tokens and token in self.spellings.special):
                may_stop = len(self.offsets) > self.body.min_tokens
                self._untaken.append(transcript.add(self.spellings[token], may_stop=may_stop))
            if transcript.stopped:
                self.finish_reason = "stop"
                return
        if request.finish_reason:
            self._untaken.append(transcript.add(b"", last=True))
            self.finish_reason, self.error = "stop" if transcript.stopped else request.finish_reason, request.error

    def take(self) -> Delta:
        """All that was read since the last delta."""
        delta = Delta(self, "".join(self._untaken), range(self._taken, len(self.offsets)), self.finish_reason)
        self._untaken, self._taken = [], len(self.offsets)
        return delta
