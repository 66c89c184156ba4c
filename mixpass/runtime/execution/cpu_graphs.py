"""A CPU's decode steps of a few requests, replayed from tapes as a GPU's are from CUDA graphs.

A tape fixes every shape and host value, so a step takes the page tables and the bounds of its bucket of context. Rows
are not padded, since each would cost a CPU its own experts.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mixpass.ops.addressing import Ints
from mixpass.runtime.execution.batch import Batch
from mixpass.runtime.execution.graphs import StepGraphs, context_bucket
from mixpass.runtime.execution.inputs import HostInputs, host_inputs, host_values, lay_out
from mixpass.runtime.execution.tape import Tape

MOST_ROWS = 8  # A tape holds all of a step's activations, and with more rows the Python matters less.
KEPT_TAPES = 8
STEPS_BEFORE_RECORDING = 8  # of one shape. Recording costs about one more step.


@dataclass(frozen=True)
class _Recording:
    tape: Tape
    arrays: list[Ints]  # the memory of its inputs
    step: dict[str, Any]
    results: Sequence[Tensor]


def _fill(held: list[Ints], inputs: HostInputs) -> None:
    """Past a page table's end, its buffer keeps what it held. No row reads that."""
    for buffer, array in zip(held, inputs.given(), strict=True):
        if array.size:
            buffer[..., : array.shape[-1]] = array


class CpuGraphs(StepGraphs):
    steps_before_recording = STEPS_BEFORE_RECORDING

    def clear(self) -> None:
        self._recordings: dict[Hashable, _Recording] = {}  # the least recently used first
        self._seen = Counter[Hashable]()

    def covers(self, batch: Batch) -> bool:
        return len(batch.chunks) <= MOST_ROWS and super().covers(batch)

    def run(self, batch: Batch, forward: Callable[..., Sequence[Tensor]]) -> Sequence[Tensor]:
        layout = lay_out(batch, self._options, self._memory)
        inputs = host_inputs(batch.chunks, layout, self._program.kinds)
        values = host_values(batch.chunks, layout, inputs, self._memory) | {"embeddings": None}
        context = context_bucket(int(layout.tokens.lengths.max()))
        key = context, *map(len, inputs.given())  # A compressor has rows only in the steps that end a group.
        if recording := self._recordings.pop(key, None):
            _fill(recording.arrays, inputs)
            recording.step.update(values)
            recording.tape.replay()
        elif self._seen[key] < self.steps_before_recording:
            self._seen[key] += 1
            return forward(inputs.by_name(map(torch.from_numpy, inputs.arrays())) | values)
        else:
            del self._seen[key]
            recording = self._record(forward, inputs, self._largest_step(len(batch.chunks), context), values)
        self._recordings[key] = recording
        if len(self._recordings) > KEPT_TAPES:
            del self._recordings[next(iter(self._recordings))]
        return [result.clone() for result in recording.results]

    def _record(
        self, forward: Callable[..., Any], inputs: HostInputs, largest: HostInputs, values: dict[str, Any]
    ) -> _Recording:
        pairs = zip(inputs.arrays(), largest.arrays(), strict=True)
        # torch aligns its memory as Inductor's kernels expect.
        tensors = [torch.from_numpy(np.zeros((len(own), *most.shape[1:]), own.dtype)).clone() for own, most in pairs]
        tape, arrays, step = Tape(), [tensor.numpy() for tensor in tensors], largest.by_name(tensors) | values
        _fill(arrays, inputs)
        with tape:
            return _Recording(tape, arrays, step, forward(step, tape))
