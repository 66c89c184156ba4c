"""Turns a batch into the program's inputs, with one copy to the device."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mixpass.compiler.paging import group_numbers_name, plan_names
from mixpass.config import Options
from mixpass.ops.addressing import Ints, Requests, StepLayout, starts_of
from mixpass.ops.plan import GroupKind, HostPlan, Kind, completed_groups
from mixpass.runtime.execution.batch import Batch, Chunk
from mixpass.runtime.execution.memory import Memory
from mixpass.runtime.execution.transfer import in_one_copy
from mixpass.runtime.execution.workspace import decodes_in_place
from mixpass.scheduling import windows


@dataclass(frozen=True)
class HostInputs:
    named: dict[str, Ints]
    plans: list[HostPlan]

    def given(self) -> list[Ints]:
        return [*self.named.values(), *(array for plan in self.plans for array in plan.arrays)]

    def arrays(self) -> list[Ints]:
        indices = (np.ascontiguousarray(array, np.int32) for plan in self.plans for array in plan.arrays)
        return [*self.named.values(), *indices]

    def by_name(self, arrays: Iterable[Tensor]) -> dict[str, Any]:
        """The program's inputs, given `arrays()` on the device."""
        tensors = iter(arrays)
        step: dict[str, Any] = {name: next(tensors) for name in self.named}
        for number, plan in enumerate(self.plans):
            step.update(zip(plan_names(number), ([next(tensors) for _ in plan.arrays], plan.counts), strict=True))
        return step


def _requests(queries: Ints, lengths: Ints, pages: Sequence[Sequence[int]], page_size: int) -> Requests:
    used = -(-lengths // page_size)
    page_table = np.zeros((len(pages), used.max()), dtype=np.int64)
    for row, own, count in zip(page_table, pages, used.tolist(), strict=True):
        row[:count] = own[:count]
    return Requests(queries, queries, lengths, page_table, page_size)


def lay_out(batch: Batch, options: Options, memory: Memory) -> StepLayout:
    """Call it once for each step: it slides the windows, and restores snapshots."""
    chunks = batch.chunks
    queries = np.array([len(chunk.tokens) for chunk in chunks])
    lengths = queries + np.array([chunk.start for chunk in chunks])
    tokens = _requests(queries, lengths, [chunk.pages for chunk in chunks], options.page_size)
    recent = {}
    for window, held in memory.start_step(chunks).items():
        covered = np.array([state_slot.end - state_slot.first for state_slot in held])
        recent[window] = _requests(queries, covered, [state_slot.pages for state_slot in held], windows.PAGE_SIZE)
    in_place = decodes_in_place(len(chunks), batch.decodes, options) if batch.in_place is None else batch.in_place
    if options.deterministic:  # One kernel, on one form of the keys, serves every row.
        in_place = len(chunks)
    return StepLayout(tokens, recent, in_place, *tokens.last_items(queries))


def _last_rows(counts: Ints, sizes: Ints) -> Ints:
    """The last `counts` rows of each run of `sizes` rows. If that is none, row 0: a kernel cannot run on no rows."""
    rows = np.arange(counts.sum()) + np.repeat(np.cumsum(sizes - counts), counts)
    return rows if len(rows) else np.array([0])


def host_inputs(chunks: Sequence[Chunk], layout: StepLayout, kinds: Sequence[Kind]) -> HostInputs:
    logits, hidden, shifts = np.array([(chunk.logit_rows, chunk.hidden_rows, chunk.shift) for chunk in chunks]).T
    named = {
        "input_ids": np.fromiter(itertools.chain.from_iterable(chunk.tokens for chunk in chunks), np.int64)[None],
        "positions": layout.positions + shifts[layout.owners],
        "hidden_rows": _last_rows(hidden, layout.tokens.queries),
        "logit_rows": _last_rows(logits, hidden),
    }
    ratios = sorted({kind.ratio for kind in kinds if isinstance(kind, GroupKind)})
    named |= {group_numbers_name(ratio): completed_groups(layout, ratio)[1].clip(0) for ratio in ratios}
    return HostInputs(named, [kind.plan(layout) for kind in kinds])


def host_values(chunks: Sequence[Chunk], layout: StepLayout, inputs: HostInputs, memory: Memory) -> dict[str, Any]:
    """For the modules that run outside the graph."""
    prompt_lengths = np.array([chunk.prompt_length for chunk in chunks])
    rope_lengths = np.maximum(prompt_lengths[layout.owners], inputs.named["positions"] + 1)
    return {"rope_lengths": rope_lengths, "states": memory.states}


def step_inputs(
    batch: Batch, kinds: Sequence[Kind], options: Options, memory: Memory, device: torch.device
) -> tuple[dict[str, Any], int]:
    """The inputs by name, and how many cached tokens a layer copies to the prefill workspace, at most."""
    chunks, layout = batch.chunks, lay_out(batch, options, memory)
    inputs = host_inputs(chunks, layout, kinds)
    starts = starts_of(layout.tokens.queries)
    given = [(at, chunk.embeddings) for at, chunk in zip(starts, chunks, strict=False) if chunk.embeddings is not None]
    if given:
        inputs.named["embedded_rows"] = np.concatenate([at + np.arange(len(part)) for at, part in given])
    step = inputs.by_name(in_one_copy(inputs.arrays(), device))
    step["embeddings"] = (step["embedded_rows"], torch.cat([part.to(device) for _, part in given])) if given else None
    step |= host_values(chunks, layout, inputs, memory)
    return step, max(plan.workspace_tokens for plan in inputs.plans)
