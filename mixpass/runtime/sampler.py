"""From a step's logits to tokens and log-probabilities, in batches, with one wait for the device."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from mixpass.runtime.request import Request, as_tensor
from mixpass.runtime.settings import Processor, Settings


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


def sample(logits: torch.Tensor, rows: list[Row]) -> Draws:
    errors: dict[int, Exception] = {}
    scores = _process(logits, rows, errors)
    best, tokens = _choose(scores, rows)
    if given := {index: row.given for index, row in enumerate(rows) if row.given is not None}:
        tokens[_send(given, logits.device)] = _send(given.values(), logits.device)

    counts = {index: count for index, row in enumerate(rows) if (count := _logprobs_wanted(row)) is not None}
    results = [tokens.masked_fill(best.isnan(), -1)]
    if counts:
        scored = _select(list(counts), logits.device)
        logprobs = logits[scored].float().log_softmax(-1)
        top = logprobs.topk(max(counts.values()))
        values = torch.cat([logprobs.gather(1, tokens[scored, None]), top.values], 1)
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


def _process(logits: torch.Tensor, rows: list[Row], errors: dict[int, Exception]) -> torch.Tensor:
    by_history: dict[Hashable, list[int]] = defaultdict(list)
    by_filters: dict[str, list[int]] = defaultdict(list)
    ruled_out: list[int] = []  # indices into the flattened scores
    vocab_size, device = logits.shape[1], logits.device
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
    scores.view(-1).index_fill_(0, _send(ruled_out, device), -math.inf)

    def apply(chain: tuple[Processor, ...], group: list[int], ids: torch.Tensor) -> None:
        where = _select(group, device)
        try:
            processed = scores[where]
            for processor in chain:
                processed = processor(ids, processed)
            scores[where] = processed
        except Exception as error:
            if len(group) == 1:
                errors[group[0]] = error
            else:  # one row's NaN makes some filters raise, and must not end the others
                for index, own_ids in zip(group, ids, strict=True):
                    apply(chain, [index], own_ids[None])

    for group in by_history.values():
        members = [rows[index] for index in group]
        ids = torch.stack([row.request.history(row.length, row.guesses) for row in members])
        apply(members[0].settings.processors, group, ids.to(device, non_blocking=True))
    for group in by_filters.values():
        apply(rows[group[0]].settings.filters, group, scores.new_empty(len(group), 0, dtype=torch.int64))
    return scores


def _choose(scores: torch.Tensor, rows: list[Row]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's token, beside a value that is NaN if the row has none."""
    sampled = [index for index, row in enumerate(rows) if row.settings.do_sample and row.given is None]
    if len(sampled) == len(rows):
        return _race(scores, rows)
    best, tokens = scores.max(-1)
    if sampled:
        where = _select(sampled, scores.device)
        best = best.float()
        best[where], tokens[where] = _race(scores[where], [rows[index] for index in sampled])
    return best, tokens


def _race(scores: torch.Tensor, rows: list[Row]) -> tuple[torch.Tensor, torch.Tensor]:
    """The token with the largest probability over exponential noise is a fair draw, as in `torch.multinomial`."""
    noise = torch.empty_like(scores, dtype=torch.float32)
    if any(row.request.seed is None for row in rows):
        noise.exponential_()
    generator = torch.Generator(scores.device)
    for index, row in enumerate(rows):
        if row.request.seed is not None:
            # Noise is a function of seed and position: neighbours, drafts and interrupted steps cannot shift it.
            digest = hashlib.blake2b(f"{row.request.seed} {row.length}".encode(), digest_size=8).digest()
            noise[index].exponential_(generator=generator.manual_seed(int.from_bytes(digest)))
    best, tokens = scores.float().softmax(-1).div_(noise.clamp_(min=math.ldexp(1, -126))).max(-1)
    return best, tokens


def _select(indices: list[int], device: torch.device) -> slice | torch.Tensor:
    if indices[-1] - indices[0] + 1 == len(indices):
        return slice(indices[0], indices[-1] + 1)
    return _send(indices, device)


def _send(values: Iterable[int], device: torch.device) -> torch.Tensor:
    return as_tensor(values).to(device, non_blocking=True)
