"""From a step's logits to tokens and log-probabilities, in batches, with one wait for the device.

Rows that are treated alike need no copy to the device. All that others need goes in one.
"""

import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from mixpass.runtime.execution.transfer import in_one_copy
from mixpass.runtime.request import Request
from mixpass.runtime.settings import Processor, Settings
from mixpass.runtime.top_p import quicker


class Row(NamedTuple):
    """The logits that follow the first `length` tokens of a request. A row inside the prompt is only scored."""

    request: Request
    settings: Settings
    length: int
    given: int | None  # the token, if it is known already
    guesses: Sequence[int]  # the drafts that follow the request's ids in this step


@dataclass
class Draws:
    """What came of the rows, by their index."""

    tokens: list[int]  # -1 where the scores hold NaN, or sampling finds every token excluded
    scores: torch.Tensor
    errors: dict[int, Exception]  # what a processor raised
    logprobs: dict[int, tuple[float, dict[int, float]]] = field(default_factory=dict)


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

    def put_rows(self, indices: list[int]) -> Callable[[], slice | torch.Tensor]:
        """They must ascend."""
        first, end = (indices[0], indices[-1] + 1) if indices else (0, 0)
        return self.put(indices) if end - first > len(indices) else lambda: slice(first, end)


def sample(logits: torch.Tensor, rows: list[Row]) -> Draws:
    errors: dict[int, Exception] = {}
    given = {index: row.given for index, row in enumerate(rows) if row.given is not None}
    sampled = [index for index, row in enumerate(rows) if row.settings.do_sample and row.given is None]
    counts = {index: count for index, row in enumerate(rows) if (count := _logprobs_wanted(row)) is not None}
    outbox = _Outbox(logits.device)
    given_rows, sampled_rows, scored_rows = (outbox.put_rows(list(each)) for each in (given, sampled, counts))
    given_tokens = outbox.put(list(given.values()))

    scores = _process(logits, rows, errors, outbox)
    best, tokens = _choose(scores, [rows[index] for index in sampled], sampled_rows())
    if given:
        tokens[given_rows()] = given_tokens()

    results = [tokens.masked_fill(best.isnan(), -1)]
    if counts:
        scored = scored_rows()
        logprobs = logits[scored].float().log_softmax(-1)
        top = logprobs.topk(max(counts.values()))
        values = torch.cat([logprobs.gather(1, tokens[scored][:, None]), top.values], 1)
        results += [top.indices.flatten(), values.double().view(torch.int64).flatten()]
    drawn, *rest = torch.cat(results).cpu().split([len(result) for result in results])

    draws = Draws(drawn.tolist(), scores, errors)
    if counts:
        top_ids = rest[0].view(top.indices.shape).tolist()
        all_values = rest[1].view(torch.float64).view(values.shape).tolist()
        for (index, count), best_ids, (own, *best_values) in zip(counts.items(), top_ids, all_values, strict=True):
            draws.logprobs[index] = own, dict(zip(best_ids[:count], best_values, strict=False))
    return draws


def _logprobs_wanted(row: Row) -> int | None:
    request = row.request
    return request.num_prompt_logprobs if row.length < request.prompt_length else request.num_logprobs


def _process(logits: torch.Tensor, rows: list[Row], errors: dict[int, Exception], outbox: _Outbox) -> torch.Tensor:
    by_history: dict[Hashable, list[int]] = defaultdict(list)
    by_filters: dict[str, list[int]] = defaultdict(list)
    ruled_out: list[int] = []  # indices into the flattened scores
    vocab_size = logits.shape[1]
    for index, (request, settings, length, _, _) in enumerate(rows):
        if length < request.prompt_length:
            continue
        if settings.held_back and length + request.shown_offset < settings.min_length:
            ruled_out += [index * vocab_size + token for token in settings.held_back if 0 <= token < vocab_size]
        if settings.processors:
            by_history[settings, length + request.shown_offset].append(index)
        if settings.filters:
            by_filters[settings.filters_key].append(index)
    if not (by_history or by_filters or ruled_out):
        return logits

    scores = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    histories = [
        outbox.put([row.request.history(row.length, row.guesses).numpy() for row in map(rows.__getitem__, group)])
        for group in by_history.values()
    ]
    places = iter([outbox.put_rows(group) for group in (*by_history.values(), *by_filters.values())])
    if ruled_out:
        scores.view(-1).index_fill_(0, outbox.put(ruled_out)(), -math.inf)

    for group, history in zip(by_history.values(), histories, strict=True):
        errors |= _apply(rows[group[0]].settings.processors, scores, group, next(places)(), history())
    for group in by_filters.values():
        no_ids = scores.new_empty(len(group), 0, dtype=torch.int64)
        errors |= _apply(rows[group[0]].settings.filters, scores, group, next(places)(), no_ids)
    return scores


def _apply(
    chain: tuple[Processor, ...], scores: torch.Tensor, group: list[int], where: slice | torch.Tensor, ids: torch.Tensor
) -> dict[int, Exception]:
    """Processes the group's rows of `scores` in place, and returns what that raised for each."""
    try:
        processed = scores[where]
        for processor in chain:
            processed = quicker(processor)(ids, processed)
        scores[where] = processed
        return {}
    except Exception as error:
        if len(group) == 1:
            return {group[0]: error}
    errors: dict[int, Exception] = {}
    for index, own_ids in zip(group, ids, strict=True):  # one row's NaN makes some filters raise, and must end no other
        errors |= _apply(chain, scores, [index], slice(index, index + 1), own_ids[None])
    return errors


def _choose(scores: torch.Tensor, sampled: list[Row], where: slice | torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's token, beside a value that is NaN if the row has none. The `sampled` rows are at `where`."""
    if len(sampled) == len(scores):
        return _draw(scores, sampled)
    best, tokens = scores.max(-1)
    if sampled:
        best = best.float()
        best[where], tokens[where] = _draw(scores[where], sampled)
    return best, tokens


def _draw(scores: torch.Tensor, rows: list[Row]) -> tuple[torch.Tensor, torch.Tensor]:
    """On a CPU, noise for every token is slow, so rows with no seed take one number each and invert their distribution.

    Seeded rows always race: a race's winner hardly ever changes with the last bits of the scores.
    """
    free = [index for index, row in enumerate(rows) if row.request.seed is None]
    if not (free and scores.is_cpu):
        return _race(scores, rows)
    if len(free) < len(rows):
        seeded = [index for index, row in enumerate(rows) if row.request.seed is not None]
        best, tokens = torch.empty(len(rows), dtype=torch.float32), torch.empty(len(rows), dtype=torch.int64)
        for group in free, seeded:
            best[group], tokens[group] = _draw(scores[group], [rows[index] for index in group])
        return best, tokens
    mass = scores.float().softmax(-1).cumsum_(-1)
    total = mass[:, -1:]
    tokens = torch.searchsorted(mass, (1 - torch.rand_like(total)) * total)
    return total[:, 0], tokens[:, 0].clamp_(max=mass.shape[1] - 1)  # only NaN goes past the end


def _race(scores: torch.Tensor, rows: list[Row]) -> tuple[torch.Tensor, torch.Tensor]:
    """The token with the largest probability over exponential noise is a fair draw, as in `torch.multinomial`."""
    noise = torch.empty_like(scores, dtype=torch.float32)
    if any(row.request.seed is None for row in rows):
        noise.exponential_()
    for index, row in enumerate(rows):
        if row.request.seed is not None:
            # Noise is a function of seed and position: neighbours, drafts and interrupted steps cannot shift it.
            digest = hashlib.blake2b(f"{row.request.seed} {row.length}".encode(), digest_size=8).digest()
            noise[index].exponential_(generator=torch.Generator(scores.device).manual_seed(int.from_bytes(digest)))
    best, tokens = scores.float().softmax(-1).div_(noise.clamp_(min=math.ldexp(1, -126))).max(-1)
    return best, tokens
