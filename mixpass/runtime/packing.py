"""From the scheduler's plan to the runner's chunks, and from the runner's logits back to the requests."""

import torch

from mixpass.runtime.execution.batch import Chunk
from mixpass.runtime.request import Request
from mixpass.runtime.sampler import LogitsRow
from mixpass.scheduling.scheduler import Plan


def pack(plan: Plan[Request]) -> dict[Request, Chunk]:
    chunks = {}
    for request, size in plan.prefills:
        start, end, prompt_length = request.computed, request.computed + size, request.prompt_length
        logit_rows = size if request.scores_prompt else int(end == len(request.ids))
        embedded = None if request.embeddings is None or start >= prompt_length else request.embeddings[start:end]
        tokens = request.ids[start:end]
        chunks[request] = Chunk(tokens, start, request.pages, request.state_slot, prompt_length, logit_rows, embedded)
        chunks[request].all_hidden_states = bool(request.drafter and request.drafter.reads_hidden_states)
    for request in plan.decodes:
        tokens = request.ids[-1:]
        if request.drafts:
            tokens += request.drafts
        chunks[request] = Chunk(
            tokens, request.computed, request.pages, request.state_slot, request.prompt_length, len(tokens)
        )
        chunks[request].drafts = len(request.drafts)
    for request, pages in plan.restores.items():
        chunks[request].restore = pages
    for request, snapshots in plan.saves.items():
        chunks[request].saves = snapshots
    return chunks


def rows_to_sample(chunks: dict[Request, Chunk], logits: torch.Tensor) -> tuple[list[LogitsRow], torch.Tensor]:
    """The rows of the requests that choose their own tokens, and those rows' logits."""
    rows, skipped = list[LogitsRow](), list[int]()
    for request, chunk in chunks.items():
        if (settings := request.settings) is None:
            first = len(rows) + len(skipped)
            skipped += range(first, first + chunk.logit_rows)
        elif chunk.logit_rows == 1 and request.num_prompt_logprobs is None:
            rows.append(LogitsRow(request, settings, len(request.ids), request.forced_token, ()))
        else:
            guesses = chunk.tokens[len(request.ids) - chunk.start :]
            for length in _lengths(chunk):
                given = request.ids[length] if length < request.prompt_length else request.forced_token
                rows.append(LogitsRow(request, settings, length, given, guesses))
    return rows, logits[sorted(set(range(len(logits))).difference(skipped))] if skipped and rows else logits


def logits_to_hold(chunks: dict[Request, Chunk], logits: torch.Tensor) -> dict[Request, dict[int, torch.Tensor]]:
    """The logits of the requests whose owner picks their tokens, by the sequence length that they follow."""
    held, first = {}, 0
    if [request for request in chunks if request.settings is None]:
        copies = logits.to(torch.float32, copy=True).unbind()  # the runner may reuse its buffer
        for request, chunk in chunks.items():
            if request.settings is None:
                held[request] = dict(zip(_lengths(chunk), copies[first : first + chunk.logit_rows], strict=True))
            first += chunk.logit_rows
    return held


def show_hidden_states(chunks: dict[Request, Chunk], hidden_states: torch.Tensor) -> None:
    if [request for request in chunks if request.drafter]:
        first = 0
        for request, chunk in chunks.items():
            if (drafter := request.drafter) and drafter.reads_hidden_states:
                drafter.observe(chunk.start, hidden_states[first : first + chunk.hidden_rows])
            first += chunk.hidden_rows


def _lengths(chunk: Chunk) -> range:
    end = chunk.start + len(chunk.tokens) + 1
    return range(end - chunk.logit_rows, end)
