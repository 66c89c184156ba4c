"""Decode steps as CUDA graphs: one launch for a step, in place of thousands.

A step is padded to a bucket of rows, so that a few graphs serve every batch.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mixpass.ops.addressing import Ints, Requests, StepLayout
from mixpass.runtime.execution.batch import Chunk
from mixpass.runtime.execution.graph_pool import GraphPool, rows_bucket
from mixpass.runtime.execution.inputs import HostInputs, host_inputs
from mixpass.runtime.execution.replays import DecodeStep, Forward, Recorder, Replay, context_bucket, padding
from mixpass.runtime.execution.transfer import packed, unpacked
from mixpass.scheduling import windows


class CudaRecorder(Recorder):
    most_bytes = 2 << 30

    @property
    def most_rows(self) -> int:
        return min(self.options.max_running_requests, self.most_tokens)

    def clear(self) -> None:
        self._pool = GraphPool(self.device)
        self._results: Tensor | None = None

    def covers(self, requests: int, rows: int) -> bool:
        return rows == requests <= self.most_rows

    def shape(self, chunks: Sequence[Chunk]) -> tuple[int, int]:
        """The rows and the context of the graph that serves these."""
        return rows_bucket(len(chunks), self.most_rows), context_bucket(max(chunk.start for chunk in chunks) + 1)

    def prepare(self, chunks: Sequence[Chunk], layout: StepLayout) -> DecodeStep:
        return self._padded_step(chunks, layout, *self.shape(chunks))

    def _padded_step(self, chunks: Sequence[Chunk], layout: StepLayout, rows: int, context: int) -> DecodeStep:
        layout = layout.padded(rows - len(chunks))
        inputs = host_inputs([*chunks, *[padding()] * (rows - len(chunks))], layout, self.kinds)
        return DecodeStep((rows, context), layout.tokens.queries, context, inputs, {"embeddings": None})

    def example(self, rows: int, context: int) -> DecodeStep:
        """A step of this shape to capture. It must not run, since one row would write to the cache's first page."""
        one, zero = np.ones(1, np.int64), np.zeros(1, np.int64)
        first_token = functools.partial(Requests, one, one, one, zero[:, None])
        recent = dict.fromkeys(self.memory.windows, first_token(windows.PAGE_SIZE))
        layout = StepLayout(first_token(self.options.page_size), recent, 1, zero, zero)
        return self._padded_step([padding()], layout, rows, context)

    def record(self, step: DecodeStep, forward: Forward) -> tuple[Replay, Sequence[Tensor]]:
        """A capture does not run the step. Each replay's logits and hidden states are the caller's to keep."""
        largest, rows = self.largest_step(step), len(step.queries)
        shapes = [array.shape for array in largest.arrays()]
        arrays = _padded(step.inputs, shapes)
        buffer = packed(arrays, self.device).to(self.device, non_blocking=True)
        named = largest.by_name(unpacked(buffer, arrays)) | step.values
        layouts: list[tuple[torch.dtype, torch.Size]] = []
        held: list[Tensor] = []

        def captured() -> None:
            logits, hidden_states, *routing = forward(named)
            # All graphs copy these two to one place, or each would hold on to its logits.
            parts = [each.reshape(-1).view(torch.uint8) for each in (logits, hidden_states)]
            if logits.itemsize < hidden_states.itemsize:  # The second must start at a multiple of its item size.
                parts.reverse()
            size = sum(map(len, parts))
            if self._results is None:
                self._results = parts[0].new_empty(size // rows * self.most_rows)
            held[:] = torch.cat(parts, out=self._results[:size]), *routing
            layouts[:] = ((each.dtype, each.shape) for each in (logits, hidden_states))

        def run(step: DecodeStep) -> Sequence[Tensor]:
            buffer.copy_(packed(_padded(step.inputs, shapes), self.device), non_blocking=True)
            replay()
            return [*_split(held[0].clone(), layouts), *held[1:]]

        replay, nbytes = self._pool.capture(captured)
        return Replay(run, nbytes + buffer.nbytes), ()


def _split(joined: Tensor, layouts: list[tuple[torch.dtype, torch.Size]]) -> list[Tensor]:
    """The tensors whose bytes lie in `joined`, those with the larger items first."""
    tensors, start = {}, 0
    for at, (dtype, shape) in sorted(enumerate(layouts), key=lambda pair: -pair[1][0].itemsize):
        end = start + math.prod(shape) * dtype.itemsize
        tensors[at], start = joined[start:end].view(dtype).view(shape), end
    return [tensors[at] for at in range(len(layouts))]


def _padded(inputs: HostInputs, shapes: list[tuple[int, ...]]) -> list[Ints]:
    """A plan's arrays are filled up with -1, which stands for no slot."""
    padded = []
    for number, (array, shape) in enumerate(zip(inputs.arrays(), shapes, strict=True)):
        if array.shape != shape:
            part, array = array, np.full(shape, 0 if number < len(inputs.named) else -1, array.dtype)
            array[tuple(map(slice, part.shape))] = part
        padded.append(array)
    return padded
