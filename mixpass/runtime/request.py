"""A request on the engine: its prompt and settings, and its results so far."""

import operator
import threading
import time
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from mixpass.errors import RequestError
from mixpass.runtime.drafting import Drafter
from mixpass.runtime.grammar import Matcher
from mixpass.runtime.routing import Routing
from mixpass.runtime.settings import SamplingSettings
from mixpass.scheduling.job import Job


class RequestOwner(Protocol):
    """What a request, and the code that makes one, need of their engine."""

    model: Any
    vocab_size: int
    takes_embeddings: Callable[[], bool]

    def drafter(self, config: Any, prompt: list[int], max_length: int, **assistant: Any) -> Drafter | None: ...

    def new_routing(self) -> Routing: ...

    def finish(self, request: "Request", reason: str, error: BaseException | None = None) -> None: ...

    def run_until(self, done: Callable[[], bool]) -> None: ...


@dataclass(eq=False, repr=False, kw_only=True, slots=True)
class Request(Job):
    """`docs/engine.md` lists the public attributes."""

    engine: RequestOwner
    prompt_length: int
    settings: SamplingSettings
    shown_prompt: list[int]  # what callbacks see as the prompt: with its padding, and empty for bare embeddings
    embeddings: torch.Tensor | None = None  # they stand in for the prompt
    forced_token: int | None = None
    seed: int | None = None
    num_logprobs: int | None = None
    num_prompt_logprobs: int | None = None
    processed_logprobs: bool = False  # whether `logprobs` are those of the scores that the token was drawn from
    cache_salt: str | None = None
    routing: Routing | None = None  # if it was asked for
    drafter: Drafter | None = None
    matcher: Matcher | None = None
    streamer: Any = None
    lockstep: "Lockstep | None" = None
    arguments: Any = None  # what it was made from, where other ranks must make it too

    finish_reason: str | None = None
    error: BaseException | None = None
    cached_tokens: int | None = None  # of the prompt, found in the cache when the request first ran
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    prompt_logprobs: list[float | None] = field(default_factory=list)
    top_prompt_logprobs: list[dict[int, float] | None] = field(default_factory=list)
    scores: list[torch.Tensor] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)
    submit_time: float = field(default_factory=time.perf_counter)
    scheduled_time: float | None = None  # when its first step began
    token_times: list[float] = field(default_factory=list)

    shown: "array[int]" = field(default_factory=lambda: array("q"))  # `history` so far
    drafted_at: int = 0  # the length of `ids` when the drafter was last asked
    streamed: int = 0  # ids handed to the streamer
    criterion_met: tuple[int, str] | None = None  # the length of `ids` at which one ends it, and the reason

    def __repr__(self) -> str:
        return f"Request({self.prompt_length} prompt tokens, {self.new_tokens} new, {self.finish_reason=})"

    @property
    def prompt(self) -> list[int]:
        return self.ids[: self.prompt_length]

    @property
    def tokens(self) -> list[int]:
        return self.ids[self.prompt_length :]

    @property
    def new_tokens(self) -> int:
        return len(self.ids) - self.prompt_length

    @property
    def time_to_first_token(self) -> float | None:
        return self.token_times[0] - self.submit_time if self.token_times else None

    @property
    def routed_experts(self) -> torch.Tensor | None:
        """[tokens, layers with experts, top-k], for all ids but the last, which the model has not read."""
        return None if self.routing is None else self.routing.first(len(self.ids) - bool(self.new_tokens))

    @property
    def scores_prompt(self) -> bool:
        return self.num_prompt_logprobs is not None and not self.new_tokens

    @property
    def shown_offset(self) -> int:
        return len(self.shown_prompt) - self.prompt_length

    def skippable(self) -> int:
        tokens = Job.skippable(self)
        return min(tokens, self.drafter.skippable(self)) if tokens and self.drafter else tokens

    def cancel(self) -> None:
        """Free the request's pages now. It keeps its tokens so far, and a finished request stays as it is."""
        self.engine.finish(self, "cancelled")

    def stream(self) -> Iterator[int]:
        """Yield the new tokens as they come, stepping the engine if nobody else does. Raises the request's error."""
        position = self.prompt_length

        def has_news() -> bool:
            return self.finish_reason is not None or len(self.ids) > position

        while True:
            self.engine.run_until(has_news)
            if position == len(self.ids):
                break
            yield self.ids[position]
            position += 1
        if self.error is not None:
            raise self.error

    def history(self, length: int, guesses: Iterable[int]) -> torch.Tensor:
        """What callbacks are shown of the first `length` tokens, where `guesses` continue the known ids."""
        if not self.shown:
            self.shown.extend(self.shown_prompt)
        self.shown.extend(self.ids[len(self.shown) - self.shown_offset :])
        return as_tensor(self.shown + array("q", guesses))[: length + self.shown_offset]

    def flush_streamer(self) -> None:
        """Call the streamer as transformers does: the prompt, each token, the end."""
        streamer, ended = self.streamer, self.finish_reason is not None
        if streamer is None:
            return
        if not self.streamed:
            prompt, self.streamed = torch.tensor([self.shown_prompt], dtype=torch.long), self.prompt_length
            streamer.put(prompt)
        while self.streamed < len(self.ids):
            token, self.streamed = torch.tensor([self.ids[self.streamed]]), self.streamed + 1
            streamer.put(token)
        if ended:
            self.streamer = None
            streamer.end()

    def end_reason(self) -> str | None:
        """Why the request ends with the ids that it has, if it does."""
        ids = self.ids
        if self.criterion_met and self.criterion_met[0] == len(ids):
            return self.criterion_met[1]
        if ids[-1] in self.settings.end_tokens and len(ids) > self.prompt_length:
            return "stop"
        return "length" if len(ids) >= self.max_length else None


@dataclass(eq=False)
class Lockstep:
    """Requests that are sampled as one batch, a column of tokens at a time, as transformers samples its rows."""

    requests: list[Request]
    device: torch.device  # of their logits processors
    thread: int = field(default_factory=threading.get_ident)  # the caller's, which runs the streamer and the criteria
    column_untaken: bool = False  # The next one must wait, since the criteria may yet end some rows.
    error: BaseException | None = None  # that a column raised, which ends them all
    # A column's rows may come from several steps, and drafts give several columns. By request, then by length.
    logits: dict[Request, dict[int, torch.Tensor]] = field(default_factory=dict)


def as_tensor(values: Iterable[int]) -> torch.Tensor:
    words = array("q", values)  # several times quicker than `torch.tensor` on a list
    return torch.frombuffer(words, dtype=torch.int64) if words else torch.empty(0, dtype=torch.int64)


def as_ids(token_ids: Any) -> list[int]:
    """A copy of a prompt given as a list, an array or a tensor."""
    try:
        if isinstance(token_ids, str | bytes):
            raise TypeError("tokenize text first")
        if getattr(token_ids, "ndim", 1) > 1:
            raise TypeError("submit each row of a batch by itself")
        return list(map(operator.index, token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids))
    except TypeError as error:
        raise RequestError(f"a prompt must be one flat sequence of whole token ids: {error}") from None
