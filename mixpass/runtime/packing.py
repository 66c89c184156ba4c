"""From the scheduler's plan to the runner's chunks, and from the runner's logits back to the requests."""

import torch

from mixpass.runtime.execution.batch import Chunk
from mixpass.runtime.request import Lockstep, Request
from mixpass.runtime.sampler import LogitsRow
from mixpass.scheduling.scheduler import Plan

Rows = tuple[list[LogitsRow], torch.Tensor]  # with their logits


def prefill_chunk(request: Request, start: int, end: int) -> Chunk:
    logit_rows = end - start if request.scores_prompt else int(end == len(request.ids))
    tokens, prompt_length = request.ids[start:end], request.prompt_length
    embedded = None if request.embeddings is None or start >= prompt_length else request.embeddings[start:end]
    chunk = Chunk(tokens, start, request.pages, request.state_slot, prompt_length, logit_rows, embedded)
    chunk.keeps_routing = request.routing is not None
    chunk.all_hidden_states = chunk.keeps_routing or bool(request.drafter and request.drafter.reads_hidden_states)
    return chunk


def pack(plan: Plan[Request]) -> dict[Request, Chunk]:
    chunks = {each: prefill_chunk(each, each.computed, each.computed + size) for each, size in plan.prefills}
    for request in plan.decodes:
        tokens = request.ids[-1:]
        chunks[request] = chunk = Chunk(
            tokens, request.computed, request.pages, request.state_slot, request.prompt_length, 1
        )
        chunk.keeps_routing = request.routing is not None
        if request.drafts:
            tokens += request.drafts
            chunk.logit_rows, chunk.drafts = len(tokens), len(request.drafts)
    for request, pages in plan.restores.items():
        chunks[request].restore = pages
    for request, snapshots in plan.saves.items():
        chunks[request].saves = snapshots
    return chunks


def rows_to_sample(chunks: dict[Request, Chunk], logits: torch.Tensor) -> Rows:
    """The rows that can be sampled at once. Those in lockstep go to their groups instead."""
    rows, grouped = list[LogitsRow](), list[int]()
    for request, chunk in chunks.items():
        if group := request.lockstep:
            own = range(first := len(rows) + len(grouped), first + chunk.logit_rows)
            copied = logits[own.start : own.stop].to(torch.float32, copy=True)  # the runner may reuse its buffer
            group.logits[request] = dict(zip(_lengths(chunk), copied, strict=True))
            grouped += own
        elif chunk.logit_rows == 1 and request.num_prompt_logprobs is None:
            rows.append(LogitsRow(request, request.settings, len(request.ids), request.forced_token, ()))
        else:
            guesses = chunk.tokens[len(request.ids) - chunk.start :]
            for length in _lengths(chunk):
                given = request.ids[length] if length < request.prompt_length else request.forced_token
                rows.append(LogitsRow(request, request.settings, length, given, guesses))
    return rows, logits[sorted(set(range(len(logits))).difference(grouped))] if grouped and rows else logits


def next_column(group: Lockstep) -> Rows | None:
    """A row for each of the group's requests, once all that are unfinished have the logits for their next token."""
    going = [request for request in group.requests if not request.finish_reason]
    if group.column_untaken or not going or any(request.computed != len(request.ids) for request in going):
        return None
    column, logits = going[0].new_tokens, {each: group.logits[each].pop(len(each.ids)) for each in going}
    rows = []
    for each in group.requests:  # A finished one is shown with padding, and any logits will do for it.
        padding = [each.forced_token or 0] * (column - each.new_tokens)
        rows.append(LogitsRow(each, each.settings, each.prompt_length + column, each.forced_token, padding))
    return rows, torch.stack([logits.get(each, logits[going[0]]) for each in group.requests]).to(group.device)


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
