"""Turns a batch into the program's inputs, with one copy to the device."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mixpass.compiler.page_attention import plan_names
from mixpass.plan import AttentionKind, Ints, Requests, make_plan
from mixpass.runtime.batch import Batch, Chunk

ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is less aligned
DTYPES = {4: torch.int32, 8: torch.int64}


def _upload(arrays: Sequence[Ints], device: torch.device) -> list[Tensor]:
    if device.type == "cpu":
        return [torch.from_numpy(array) for array in arrays]
    starts = [0, *itertools.accumulate(-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays)]
    host = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
    for array, start in zip(arrays, starts, strict=False):
        host.numpy()[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
    packed = host.to(device, non_blocking=True)
    return [
        packed[start : start + array.nbytes].view(DTYPES[array.itemsize]).view(array.shape)
        for array, start in zip(arrays, starts, strict=False)
    ]


def _requests(chunks: Sequence[Chunk], page_size: int) -> Requests:
    queries = np.array([len(chunk.tokens) for chunk in chunks])
    lengths = queries + [chunk.start for chunk in chunks]
    used = -(-lengths // page_size)
    page_table = np.zeros((len(chunks), used.max()), dtype=np.int64)
    for row, chunk, count in zip(page_table, chunks, used.tolist(), strict=True):
        row[:count] = chunk.pages[:count]
    return Requests(queries, lengths, page_table, page_size)


def step_inputs(
    batch: Batch, kinds: Sequence[AttentionKind], page_size: int, split: bool, device: torch.device
) -> tuple[dict[str, Any], int]:
    """The inputs by name, and how many cached tokens the step copies to the prefill workspace."""
    chunks, requests = batch.chunks, _requests(batch.chunks, page_size)
    # With the split off, a step that prefills sends all its rows that way; one that only decodes is never mixed.
    decodes = batch.decodes if split or batch.decodes == len(chunks) else 0
    owners, positions = requests.last_positions(requests.queries)
    positions += np.array([chunk.shift for chunk in chunks])[owners]
    ends = np.cumsum(requests.queries)
    logit_rows = np.flatnonzero(np.arange(ends[-1]) >= (ends - [chunk.logit_rows for chunk in chunks])[owners])
    plans = [make_plan(kind, requests, decodes) for kind in kinds]
    input_ids = np.fromiter(itertools.chain.from_iterable(chunk.tokens for chunk in chunks), np.int64)
    # The head is never run on no rows at all: a kernel cannot be launched on an empty grid.
    arrays = [input_ids[None], positions, logit_rows if len(logit_rows) else ends[:1] - 1]
    tensors = iter(_upload([*arrays, *(array for plan_arrays, _ in plans for array in plan_arrays)], device))
    step: dict[str, Any] = {name: next(tensors) for name in ("input_ids", "positions", "logit_rows")}
    for number, (plan_arrays, counts) in enumerate(plans):
        step.update(zip(plan_names(number), ([next(tensors) for _ in plan_arrays], counts), strict=True))
    step["rope_lengths"] = np.maximum(np.array([chunk.prompt_length for chunk in chunks])[owners], positions + 1)
    step["embeddings"] = _embeddings(chunks, (ends - requests.queries).tolist(), device)
    prefills = requests[: len(chunks) - decodes]
    return step, max(int(prefills.keys(kind.window).sum()) for kind in kinds)


def _embeddings(chunks: Sequence[Chunk], starts: list[int], device: torch.device) -> tuple[Tensor, Tensor] | None:
    given = [
        (start, chunk.embeddings) for start, chunk in zip(starts, chunks, strict=True) if chunk.embeddings is not None
    ]
    if not given:
        return None
    rows = torch.cat([torch.arange(start, start + len(part), device=device) for start, part in given])
    return rows, torch.cat([part.to(device) for _, part in given])
