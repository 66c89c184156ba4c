"""Decode steps that are recorded once and then replayed: one cache, with a recorder for a CPU and one for a GPU.

A recording fixes every address, shape and host value. So a step takes the page tables and the bounds of the largest
step in its bucket of context, and only the contents of its input buffers change.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mixpass.config import Options
from mixpass.ops.addressing import Ints, Requests, StepLayout
from mixpass.ops.plan import Kind
from mixpass.runtime.execution.batch import Batch, Chunk
from mixpass.runtime.execution.inputs import HostInputs, host_inputs, lay_out
from mixpass.runtime.execution.memory import Memory
from mixpass.scheduling import windows
from mixpass.scheduling.job import MOST_DRAFTS
from mixpass.torch_private import pytree

LEAST_CONTEXT = 512

# From a step's inputs to its logits and hidden states [1, rows, ...], and then each MoE layer's expert ids.
Forward = Callable[..., Sequence[Tensor]]


def context_bucket(length: int) -> int:
    return max(LEAST_CONTEXT, 1 << (length - 1).bit_length())


def padding(rows: int = 1) -> Chunk:
    return Chunk(tokens=[0] * rows, start=-1, pages=(), state_slot=-1, prompt_length=0, logit_rows=rows, shift=1)


class DecodeStep(NamedTuple):
    """A step as a recorder takes it."""

    shape: Hashable  # equal for the steps that one recording serves
    queries: Ints  # the rows of each request, padding included
    context: int
    inputs: HostInputs
    values: dict[str, Any]  # for the modules that run outside the graph


class Replay(NamedTuple):
    run: Callable[[DecodeStep], Sequence[Tensor]]  # Its results last until the next replay.
    nbytes: int


class Recorder(ABC):
    most_bytes: int  # of all its recordings

    def __init__(
        self, kinds: Sequence[Kind], options: Options, memory: Memory, device: torch.device, most_tokens: int
    ) -> None:
        self.kinds, self.options, self.memory, self.device = kinds, options, memory, device
        self.most_tokens = most_tokens

    @abstractmethod
    def covers(self, requests: int, rows: int) -> bool:
        """Whether it records a decode step of that size. Rows beyond the requests are drafts."""

    @abstractmethod
    def prepare(self, chunks: Sequence[Chunk], layout: StepLayout) -> DecodeStep: ...

    @abstractmethod
    def record(self, step: DecodeStep, forward: Forward) -> tuple[Replay, Sequence[Tensor]]:
        """A CPU's recorder runs the step too, and returns its results."""

    def clear(self) -> None:  # noqa: B027
        """Frees what its recordings shared."""

    def largest_step(self, step: DecodeStep) -> HostInputs:
        """One whose sizes and host values bound those of every step of this shape."""
        queries = np.ones_like(step.queries)
        queries[0] += step.queries.sum() - len(queries)

        def requests(length: int, page_size: int) -> Requests:
            page_table = np.zeros((len(queries), -(-length // page_size)), np.int64)
            return Requests(queries, queries, np.full_like(queries, length), page_table, page_size)

        # At such a length, every request completes a group of each size.
        multiple = math.lcm(*(kind.ratio or 1 for kind in self.kinds))
        tokens = requests(-(-max(step.context, queries[0]) // multiple) * multiple, self.options.page_size)
        slack = windows.PAGE_SIZE + MOST_DRAFTS + queries[0]  # The last step's drafts may hold a window back.
        recent = {window: requests(window + slack, windows.PAGE_SIZE) for window in self.memory.windows}
        layout = StepLayout(tokens, recent, len(queries), *tokens.last_items(queries))
        return host_inputs(list(map(padding, queries.tolist())), layout, self.kinds)


class ReplayCache:
    """Keeps the most recently used recordings that fit its recorder's bytes."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._addresses: list[int] = []
        self._derived: Any = None
        self.clear()

    @property
    def nbytes(self) -> int:
        return sum(replay.nbytes for replay in self._replays.values())

    def clear(self) -> None:
        """Call it when the model has changed."""
        self._replays: dict[Hashable, Replay] = {}  # the least recently used first
        self.recorder.clear()

    def release(self) -> None:
        """Call it when the caches are freed."""
        self.clear()

    def rebind(self, weights: Sequence[Tensor], derived: Any) -> Any:
        """Returns what is `derived` from the weights, at the addresses where the recordings read it."""
        addresses = [weight.data_ptr() for weight in weights]
        if addresses != self._addresses:
            self.clear()
            self._derived, self._addresses = derived, addresses
        for held, new in zip(pytree.tree_leaves(self._derived), pytree.tree_leaves(derived), strict=True):
            if isinstance(held, Tensor) and held.data_ptr() != new.data_ptr():
                held.untyped_storage().copy_(new.untyped_storage())  # it may be a view that repeats its elements
        return self._derived

    def covers(self, batch: Batch) -> bool:
        chunks = batch.chunks
        return (
            batch.decodes == len(chunks)
            and all(len(chunk.tokens) == chunk.logit_rows and chunk.embeddings is None for chunk in chunks)
            and self.recorder.covers(len(chunks), sum(chunk.logit_rows for chunk in chunks))
        )

    def run(self, batch: Batch, forward: Forward) -> Sequence[Tensor]:
        layout = lay_out(batch, self.recorder.options, self.recorder.memory)
        step = self.recorder.prepare(batch.chunks, layout)
        results = self._use(step.shape).run(step) if step.shape in self._replays else self.record(step, forward)
        return [*(result[:, : len(layout.positions)].clone() for result in results[:2]), *results[2:]]

    def _use(self, shape: Hashable) -> Replay:
        replay = self._replays[shape] = self._replays.pop(shape)
        return replay

    def record(self, step: DecodeStep, forward: Forward) -> Sequence[Tensor]:
        self._replays[step.shape], results = self.recorder.record(step, forward)
        while self.nbytes > self.recorder.most_bytes:
            del self._replays[next(iter(self._replays))]
        return results
