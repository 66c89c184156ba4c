"""Turns a batch into the program's inputs, with one copy to the device."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mixpass.addressing import Ints, Requests, StepLayout, starts_of
from mixpass.compiler.paging import group_numbers_name, plan_names
from mixpass.config import Options
from mixpass.plan import GroupKind, Kind, completed_groups
from mixpass.runtime.batch import Batch, Chunk
from mixpass.runtime.memory import Memory
from mixpass.scheduling import windows

ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is less aligned
DTYPES = {4: torch.int32, 8: torch.int64}


def in_one_copy(arrays: Sequence[Ints], device: torch.device) -> list[Tensor]:
    starts = [0, *itertools.accumulate(-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays)]
    host = torch.empty(starts[-1], dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    for array, start in zip(arrays, starts, strict=False):
        host.numpy()[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
    packed = host.to(device, non_blocking=True)
    return [
        packed[start : start + array.nbytes].view(DTYPES[array.itemsize]).view(array.shape)
        for array, start in zip(arrays, starts, strict=False)
    ]


def _requests(queries: Ints, lengths: Ints, pages: Sequence[Sequence[int]], page_size: int) -> Requests:
    used = -(-lengths // page_size)
    page_table = np.zeros((len(pages), used.max()), dtype=np.int64)
    for row, own, count in zip(page_table, pages, used.tolist(), strict=True):
        row[:count] = own[:count]
    return Requests(queries, queries, lengths, page_table, page_size)


def _layout(batch: Batch, options: Options, memory: Memory) -> StepLayout:
    chunks = batch.chunks
    queries = np.array([len(chunk.tokens) for chunk in chunks])
    lengths = queries + np.array([chunk.start for chunk in chunks])
    tokens = _requests(queries, lengths, [chunk.pages for chunk in chunks], options.page_size)
    recent = {}
    for window, pool in memory.windows.items():
        held = pool.advance([(chunk.seat, chunk.start, chunk.start + len(chunk.tokens)) for chunk in chunks])
        covered = np.array([seat.end - seat.first for seat in held])
        recent[window] = _requests(queries, covered, [seat.pages for seat in held], windows.PAGE_SIZE)
    # With the split off, a step that prefills sends all its rows that way; one that only decodes is never mixed.
    decodes = batch.decodes if options.split_decode_attn or batch.decodes == len(chunks) else 0
    return StepLayout(tokens, recent, decodes, *tokens.last_items(queries))


def step_inputs(
    batch: Batch, kinds: Sequence[Kind], options: Options, memory: Memory, device: torch.device
) -> tuple[dict[str, Any], int]:
    """The inputs by name, and how many cached tokens a layer copies to the prefill workspace, at most."""
    chunks, layout = batch.chunks, _layout(batch, options, memory)
    logit_counts, shifts, prompt_lengths = np.array([(c.logit_rows, c.shift, c.prompt_length) for c in chunks]).T
    positions, row_starts = layout.positions + shifts[layout.owners], starts_of(layout.tokens.queries)
    logit_rows = np.flatnonzero(np.arange(len(positions)) >= (row_starts[1:] - logit_counts)[layout.owners])
    named = {
        "input_ids": np.fromiter(itertools.chain.from_iterable(chunk.tokens for chunk in chunks), np.int64)[None],
        "positions": positions,
        "logit_rows": logit_rows if len(logit_rows) else np.array([0]),  # a kernel cannot run on no rows
    }
    ratios = {kind.ratio for kind in kinds if isinstance(kind, GroupKind)}
    named |= {group_numbers_name(ratio): completed_groups(layout, ratio)[1].clip(0) for ratio in ratios}
    plans = [kind.plan(layout) for kind in kinds]
    indices = (np.ascontiguousarray(array, np.int32) for plan in plans for array in plan.arrays)
    arrays = [*named.values(), *indices]
    tensors = iter(map(torch.from_numpy, arrays) if device.type == "cpu" else in_one_copy(arrays, device))
    step: dict[str, Any] = {name: next(tensors) for name in named}
    for number, plan in enumerate(plans):
        step.update(zip(plan_names(number), ([next(tensors) for _ in plan.arrays], plan.counts), strict=True))
    step.update(chunks=chunks, states=memory.states, embeddings=_embeddings(chunks, row_starts[:-1].tolist(), device))
    step["rope_lengths"] = np.maximum(prompt_lengths[layout.owners], positions + 1)
    return step, max(plan.workspace_tokens for plan in plans)


def _embeddings(chunks: Sequence[Chunk], starts: list[int], device: torch.device) -> tuple[Tensor, Tensor] | None:
    given = [
        (start, chunk.embeddings) for start, chunk in zip(starts, chunks, strict=True) if chunk.embeddings is not None
    ]
    if not given:
        return None
    rows = torch.cat([torch.arange(start, start + len(part), device=device) for start, part in given])
    return rows, torch.cat([part.to(device) for _, part in given])
