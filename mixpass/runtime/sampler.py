"""From a step's logits to tokens and log-probabilities, in batches, synchronizing with the device once.

Unseeded rows with equal settings need no copy to the device. All that other rows need goes in one copy.
"""

import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike

from mixpass.ops.sparse import ordinals
from mixpass.runtime.execution.transfer import in_one_copy
from mixpass.runtime.filters import merged
from mixpass.runtime.grammar import as_bias
from mixpass.runtime.request import Request
from mixpass.runtime.settings import Processor, SamplingSettings
from mixpass.runtime.top_p import quicker

BLOCK = 256  # tokens
Logprobs = dict[int, tuple[float, dict[int, float]]]  # by row: the token's own, and the likeliest tokens'


@dataclass(slots=True)  # A step makes one for each token, and a named tuple is slower to make and to read.
class LogitsRow:
    """The logits that follow the first `length` tokens of a request. A row inside the prompt is only scored."""

    request: Request
    settings: SamplingSettings
    length: int
    given: int | None  # the token, if it is known already
    guesses: Sequence[int]  # the drafts that follow the request's ids in this step


@dataclass
class Draws:
    """The sampler's results, by row index."""

    tokens: list[int]  # -1 where the scores hold NaN, or sampling finds every token excluded
    scores: torch.Tensor
    errors: dict[int, Exception]
    logprobs: Logprobs = field(default_factory=dict)


class _Outbox:
    """Arrays of integers that go to the device together, when the first is taken. None can be put in after that."""

    def __init__(self, device: torch.device) -> None:
        self._arrays: list[np.ndarray] = []
        self._device = device

    @functools.cached_property
    def _sent(self) -> list[torch.Tensor]:
        return in_one_copy(self._arrays, self._device)

    def put(self, values: ArrayLike) -> Callable[[], torch.Tensor]:
        place = len(self._arrays)
        self._arrays.append(np.asarray(values, np.int64))
        return lambda: self._sent[place]

    def put_floats(self, values: ArrayLike) -> Callable[[], torch.Tensor]:
        bits = self.put(np.asarray(values, np.float64).view(np.int64))
        return lambda: bits().view(torch.float64).float()

    def put_rows(self, indices: list[int]) -> Callable[[], slice | torch.Tensor]:
        """An index of these rows, which must ascend: a slice if they are neighbours."""
        first, end = (indices[0], indices[-1] + 1) if indices else (0, 0)
        return self.put(indices) if end - first > len(indices) else lambda: slice(first, end)


def sample(logits: torch.Tensor, rows: list[LogitsRow]) -> Draws:
    """What a row raises is among the results, and costs the other rows nothing."""
    errors: dict[int, Exception] = {}
    outbox = _Outbox(logits.device)
    drawing = _Drawing(rows, logits.shape[1], outbox)
    scores = _process(logits, rows, errors, outbox)
    try:
        tokens, logprobs = drawing(logits, scores)
    except Exception:
        tokens, logprobs = [-1] * len(rows), {}
        for index, row in enumerate(rows):
            try:
                alone = _Drawing([row], logits.shape[1], _Outbox(logits.device))
                (tokens[index],), own = alone(logits[index, None], scores[index, None])
                logprobs |= {index: own[0]} if own else {}
            except Exception as error:
                errors.setdefault(index, error)
    return Draws(tokens, scores, errors, logprobs)


class _Drawing:
    """Chooses tokens. It is made before the processors run, so that its indices go to the device with theirs."""

    def __init__(self, rows: list[LogitsRow], vocab_size: int, outbox: _Outbox) -> None:
        self._rows, self._counts, given = rows, dict[int, int](), dict[int, int]()
        by_method: dict[Callable[..., torch.Tensor], list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            request = row.request
            by_method[_method(row) if row.settings.do_sample else choose].append(index)
            if row.given is not None:
                given[index] = row.given
            count = request.num_prompt_logprobs if row.length < request.prompt_length else request.num_logprobs
            if count is not None:
                self._counts[index] = count
        self._methods = [(method, outbox.put_rows(group)) for method, group in by_method.items()]
        if seeded := by_method.get(_by_blocks):
            self._noise = outbox.put_floats([_seeded_noise(rows[index], vocab_size) for index in seeded])
        self._given = (outbox.put_rows(list(given)), outbox.put(list(given.values()))) if given else None
        self._scored_rows = outbox.put_rows(list(self._counts))
        processed = [at for at, index in enumerate(self._counts) if rows[index].request.processed_logprobs]
        self._processed = outbox.put_rows(processed) if processed else None

    def __call__(self, logits: torch.Tensor, scores: torch.Tensor) -> tuple[list[int], Logprobs]:
        tokens, counts = scores.new_empty(len(self._rows), dtype=torch.int64), self._counts
        for method, place in self._methods:
            own = scores[place()]
            tokens[place()] = _by_blocks(own, self._noise()) if method is _by_blocks else method(own)
        if self._given:
            given_rows, given_tokens = self._given
            tokens[given_rows()] = given_tokens().where(tokens[given_rows()] >= 0, -1)
        if not counts:
            return tokens.cpu().tolist(), {}

        scored = self._scored_rows()
        reported = logits[scored].to(torch.float32, copy=self._processed is not None)
        if self._processed:
            reported[self._processed()] = scores[scored][self._processed()].float()
        logprobs = reported.log_softmax(-1)
        most = max(counts.values())  # How topk breaks a tie depends on this, and so on the other rows.
        top = (ordinals(logprobs) if most else logprobs).topk(most).indices
        values = logprobs.gather(1, torch.cat([tokens[scored][:, None].clamp(min=0), top], 1))
        results = [tokens, top.flatten(), values.double().view(torch.int64).flatten()]
        drawn, top_ids, all_values = torch.cat(results).cpu().split([len(result) for result in results])
        by_row = top_ids.view(top.shape).numpy(), all_values.view(torch.float64).view(values.shape).numpy()
        return drawn.tolist(), {
            index: (float(own[0]), dict(zip(ids[:count].tolist(), own[1 : count + 1].tolist(), strict=True)))
            for (index, count), ids, own in zip(counts.items(), *by_row, strict=True)
        }


def _method(row: LogitsRow) -> Callable[..., torch.Tensor]:
    if row.request.lockstep:  # A finished row still takes its random numbers.
        return _multinomial
    if row.given is not None:
        return choose
    return _unseeded if row.request.seed is None else _by_blocks


def _process(
    logits: torch.Tensor, rows: list[LogitsRow], errors: dict[int, Exception], outbox: _Outbox
) -> torch.Tensor:
    by_history: dict[Hashable, list[int]] = defaultdict(list)
    by_filters: dict[str, list[int]] = defaultdict(list)
    ruled_out: list[int] = []  # indices into the flattened scores
    masks: dict[int, np.ndarray] = {}
    vocab_size, on_cpu = logits.shape[1], logits.is_cpu
    for index, row in enumerate(rows):
        request, settings, length = row.request, row.settings, row.length
        if length < request.prompt_length:
            continue
        if matcher := request.matcher:
            try:
                masks[index] = matcher.mask([*request.tokens, *row.guesses][: length - request.prompt_length])
            except Exception as error:
                errors[index] = error
        if settings.held_back and length + request.shown_offset < settings.min_length:
            ruled_out += [index * vocab_size + token for token in settings.held_back if 0 <= token < vocab_size]
        if settings.processors:
            by_history[settings, length + request.shown_offset].append(index)
        if settings.filters:
            # A GPU's launches must not grow with the batch. On a CPU, equal rows go through a quicker top-p.
            by_filters[settings.filters_key if on_cpu else settings.filters_kind].append(index)
    if not (by_history or by_filters or ruled_out or masks):
        return logits

    scores = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    histories = [
        outbox.put([row.request.history(row.length, row.guesses).numpy() for row in map(rows.__getitem__, group)])
        for group in by_history.values()
    ]
    places = iter([outbox.put_rows(group) for group in (*by_history.values(), *by_filters.values())])
    chains = [merged([rows[index].settings for index in group], outbox.put_floats) for group in by_filters.values()]
    ruled_out_places = outbox.put(ruled_out)
    if masks:
        masked_rows, words = outbox.put_rows(list(masks)), outbox.put(list(masks.values()))
        scores[masked_rows()] += as_bias(words(), vocab_size)
    if ruled_out:
        scores.view(-1).index_fill_(0, ruled_out_places(), -math.inf)

    for group, history in zip(by_history.values(), histories, strict=True):
        first = rows[group[0]]
        chain, whole = first.settings.processors, bool(first.request.lockstep)
        errors |= _apply(chain, scores, group, next(places)(), history(), whole)
    for group, chain in zip(by_filters.values(), chains, strict=True):
        no_ids = scores.new_empty(len(group), 0, dtype=torch.int64)
        errors |= _apply(chain, scores, group, next(places)(), no_ids)
    return scores


def _apply(
    chain: tuple[Processor, ...],
    scores: torch.Tensor,
    group: list[int],
    where: slice | torch.Tensor,
    ids: torch.Tensor,
    whole: bool = False,
) -> dict[int, Exception]:
    """Processes the group's rows of `scores` in place, and returns each one's error. If `whole`, they fail together."""
    try:
        processed = scores[where]
        for processor in chain:
            processed = quicker(processor)(ids, processed)
        scores[where] = processed
        return {}
    except Exception as error:
        if whole or len(group) == 1:
            return dict.fromkeys(group, error)
    errors: dict[int, Exception] = {}
    for index, own_ids in zip(group, ids, strict=True):  # one row's NaN makes some filters raise, and must end no other
        errors |= _apply(chain, scores, [index], slice(index, index + 1), own_ids[None])
    return errors


def choose(weights: torch.Tensor, noise: torch.Tensor | None = None) -> torch.Tensor:
    """The index of each row's largest weight, or -1 if the row holds NaN. Every token is chosen here.

    Probabilities over exponential `noise` give a fair draw: the very one that `torch.multinomial` makes.
    """
    best, index = (weights if noise is None else weights / noise.clamp_(min=2.0**-126)).max(-1)
    return index.masked_fill_(best.isnan(), -1)


def draw(probabilities: torch.Tensor) -> torch.Tensor:
    """Samples each row, with the random numbers that `torch.multinomial` would take from torch's generator."""
    return choose(probabilities, torch.empty_like(probabilities).exponential_())


def _multinomial(scores: torch.Tensor) -> torch.Tensor:
    return draw(scores.float().softmax(-1))


def _by_blocks(scores: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Draws a block of the vocabulary, then a token in it. That takes little enough noise to make it on the host."""
    blocks = F.pad(scores.float().softmax(-1), (0, -scores.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    block = choose(blocks.sum(-1), noise[:, :-BLOCK])
    token = choose(blocks.take_along_dim(block.clamp(min=0)[:, None, None], 1)[:, 0], noise[:, -BLOCK:])
    return (block * BLOCK + token).clamp_(min=-1)


def _noise_width(vocab_size: int) -> int:
    return -(-vocab_size // BLOCK) + BLOCK


def _seeded_noise(row: LogitsRow, vocab_size: int) -> np.ndarray:
    """A function of seed and position, so neighbours, drafts and interrupted steps cannot shift a draw."""
    digest = hashlib.blake2b(f"{row.request.seed} {row.length}".encode(), digest_size=16).digest()
    return np.random.default_rng(int.from_bytes(digest)).standard_exponential(_noise_width(vocab_size))


def _unseeded(scores: torch.Tensor) -> torch.Tensor:
    noise = scores.new_empty(len(scores), _noise_width(scores.shape[1]), dtype=torch.float32)
    return _by_blocks(scores, noise.exponential_())
