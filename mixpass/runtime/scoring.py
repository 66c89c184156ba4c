"""The logits of given sequences, in chunked steps on a cache of their own that is never quantised."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mixpass.ops.plan import GroupKind
from mixpass.runtime.execution.batch import Batch, Chunk
from mixpass.runtime.execution.runner import Runner


class TokenSpan(NamedTuple):
    """The columns of a row that hold tokens, and the position of the first."""

    start: int
    end: int
    shift: int


def _steps(
    runner: Runner, input_ids: Tensor, spans: list[TokenSpan], first_kept: int, length: int
) -> Iterator[list[Chunk]]:
    pages = runner.num_pages // len(spans)
    chunks: list[Chunk] = []
    room = runner.batch_max_tokens
    for row, (ids, (start, end, shift)) in enumerate(zip(input_ids.tolist(), spans, strict=True)):
        at = start
        while at < end:
            stop = min(end, at + room)
            own, logit_rows = range(row * pages, (row + 1) * pages), max(0, stop - max(at, first_kept))
            chunks.append(Chunk(ids[at:stop], at - start, own, row, length, logit_rows, shift=shift))
            room, at = room - (stop - at), stop
            if not room:
                yield chunks
                chunks, room = [], runner.batch_max_tokens
    if chunks:
        yield chunks


def sequence_logits(runner: Runner, input_ids: Tensor, spans: list[TokenSpan], kept: int, length: int | None) -> Tensor:
    """The logits of the last `kept` columns, with zeros for padding. `length` is one past any given position."""
    if length is None and any(isinstance(kind, GroupKind) for kind in runner.program.kinds):
        spans = [span._replace(shift=0) for span in spans]  # A model that groups its tokens counts without padding.
    rows, width = input_ids.shape
    runner = runner.unquantized(rows, width)
    logits = torch.zeros(rows, kept, runner.vocab_size, dtype=runner.program.logits_dtype, device=runner.device)
    for chunks in _steps(runner, input_ids, spans, width - kept, length or width):
        parts = runner.run(Batch(chunks, decodes=0))[0].split([chunk.logit_rows for chunk in chunks])
        for chunk, part in zip(chunks, parts, strict=True):
            end = max(0, spans[chunk.state_slot].start + chunk.start + len(chunk.tokens) - width + kept)
            logits[chunk.state_slot, end - len(part) : end] = part
    return logits
