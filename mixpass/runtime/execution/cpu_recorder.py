"""A CPU's decode steps as lists of native calls.

Between two matmuls the caches hold little but weights, so Python runs several times slower there than in a loop.
Rows are not padded, since each would cost a CPU its own experts.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mixpass.errors import MixpassError
from mixpass.kernels.cpu.recording import NotReplayable, Recording
from mixpass.ops.addressing import StepLayout
from mixpass.runtime.execution.batch import Chunk
from mixpass.runtime.execution.inputs import host_inputs, host_values
from mixpass.runtime.execution.replays import DecodeStep, Forward, Recorder, Replay, context_bucket

MOST_ROWS = 32  # With more, the Python matters less, and Inductor's kernels are worth their threads.


class CpuRecorder(Recorder):
    most_bytes = 128 << 20

    def covers(self, requests: int, rows: int) -> bool:
        return rows <= MOST_ROWS

    def prepare(self, chunks: Sequence[Chunk], layout: StepLayout) -> DecodeStep:
        inputs = host_inputs(chunks, layout, self.kinds)
        values = host_values(chunks, layout, inputs, self.memory) | {"embeddings": None}
        context = context_bucket(int(layout.tokens.lengths.max()))
        shape = context, *map(len, inputs.given())  # A compressor has rows only in the steps that end a group.
        return DecodeStep(shape, layout.tokens.queries, context, inputs, values)

    def record(self, step: DecodeStep, forward: Forward) -> tuple[Replay, Sequence[Tensor]]:
        largest = self.largest_step(step)
        pairs = zip(step.inputs.arrays(), largest.arrays(), strict=True)
        # torch aligns its memory as Inductor's kernels expect.
        tensors = [torch.from_numpy(np.zeros((len(own), *most.shape[1:]), own.dtype)).clone() for own, most in pairs]
        buffers, named, recording = [tensor.numpy() for tensor in tensors], largest.by_name(tensors), Recording()

        def load(step: DecodeStep) -> None:
            """Past a page table's end, its buffer keeps what it held. No row reads that."""
            named.update(step.values)
            for buffer, array in zip(buffers, step.inputs.given(), strict=True):
                if array.size:
                    buffer[..., : array.shape[-1]] = array

        def run(step: DecodeStep) -> Sequence[Tensor]:
            load(step)
            recording.replay()
            return results

        load(step)
        try:
            results = recording.record(lambda: forward(named, recording))
        except NotReplayable as op:
            raise MixpassError(f"a step that calls {op} cannot be replayed: pass cpu_graphs=False") from None
        return Replay(run, recording.nbytes + sum(buffer.nbytes for buffer in buffers)), results
