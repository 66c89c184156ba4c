"""Decode steps as CUDA graphs: one launch for a step, in place of thousands.

A step is padded to a bucket of rows, so that a few graphs serve every batch.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from mixpass.compiler.pipeline import Program
from mixpass.config import Options
from mixpass.errors import ConfigError
from mixpass.ops.addressing import Ints, Requests, StepLayout
from mixpass.ops.backends import choose_backend
from mixpass.runtime.execution.batch import Chunk
from mixpass.runtime.execution.collector import collector_paused
from mixpass.runtime.execution.inputs import HostInputs, host_inputs
from mixpass.runtime.execution.replays import DecodeStep, Forward, Recorder, Replay, context_bucket, padding
from mixpass.runtime.execution.transfer import packed, unpacked
from mixpass.scheduling import windows

USUAL_CONTEXT = 8192  # Graphs for up to this context are captured before the first request.


def rows_bucket(rows: int) -> int:
    """1, 2, 4, 8, 12, 16, 24, 32, 48 and so on."""
    power = 1 << (rows - 1).bit_length()
    return power * 3 // 4 if 8 < rows <= power * 3 // 4 else power


class GraphPool:
    """Captures graphs that share their working memory, and so must never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def _driver_bytes(self) -> int:
        """What is in use outside torch's allocator, and so outside the working memory."""
        free, total = torch.cuda.mem_get_info(self._device)
        return total - free - torch.cuda.memory_reserved(self._device)

    def capture(self, step: Callable[[], None]) -> tuple[Callable[[], None], int]:
        """The replay and its own bytes. `step` runs once first: compiling and cuBLAS's set-up cannot be captured."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        # A failed capture does not go back to the caller's stream by itself. And the collector might free an old
        # engine's graphs, which CUDA forbids during a capture.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream), collector_paused():
            step()
            graph, before = torch.cuda.CUDAGraph(), self._driver_bytes()
            # Other threads may use the device meanwhile, as `submit` does.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                step()
        return graph.replay, max(0, self._driver_bytes() - before)


def check_device(options: Options, device: torch.device) -> None:
    backend = choose_backend(options.backend, device)
    if (device.type, backend) != ("cuda", "triton"):
        raise ConfigError(f'cuda_graphs needs a model on a GPU and backend="triton", not {device} and "{backend}"')


def takes_cuda_graphs(program: Program, options: Options, device: torch.device, in_one_place: bool) -> bool:
    """Where graphs are asked for and cannot hold, `True` raises and `"auto"` warns."""
    if not options.cuda_graphs:
        return False
    try:
        if not in_one_place:
            raise ConfigError("cuda_graphs needs a model on one device, neither offloaded nor sharded over ranks")
        if program.calls:
            part = "recurrent layers" if program.recurrent else "rope, which depends on length,"
            raise ConfigError(f"cuda_graphs cannot hold for this model: its {part} must run in Python at each step")
        check_device(options, device)
    except ConfigError as obstacle:
        if options.cuda_graphs != "auto":
            raise
        warnings.warn(f"{obstacle}. mixpass runs without graphs.", stacklevel=2)
        return False
    return True


class CudaRecorder(Recorder):
    most_bytes = 2 << 30

    @property
    def _most_rows(self) -> int:
        return min(self.options.max_running_requests, self.most_tokens)

    def clear(self) -> None:
        self._pool = GraphPool(self.device)
        self._results: list[Tensor] = []

    def covers(self, requests: int, rows: int) -> bool:
        return rows == requests <= self._most_rows

    def prepare(self, chunks: Sequence[Chunk], layout: StepLayout) -> DecodeStep:
        rows = min(rows_bucket(len(chunks)), self._most_rows)
        return self._padded_step(chunks, layout, rows, context_bucket(int(layout.tokens.lengths.max())))

    def _padded_step(self, chunks: Sequence[Chunk], layout: StepLayout, rows: int, context: int) -> DecodeStep:
        layout = layout.padded(rows - len(chunks))
        inputs = host_inputs([*chunks, *[padding()] * (rows - len(chunks))], layout, self.kinds)
        return DecodeStep((rows, context), layout.tokens.queries, context, inputs, {"embeddings": None})

    def usual_steps(self, longest: int) -> Iterator[DecodeStep]:
        """The cache must be empty, as one row writes to its first page. `longest` is the most that a request holds."""
        contexts = {context_bucket(length) for length in range(1, min(longest, USUAL_CONTEXT) + 1)}
        counts = {min(rows_bucket(count), self._most_rows) for count in range(1, self._most_rows + 1)}
        one, zero = np.ones(1, np.int64), np.zeros(1, np.int64)
        first_token = functools.partial(Requests, one, one, one, zero[:, None])
        recent = dict.fromkeys(self.memory.windows, first_token(windows.PAGE_SIZE))
        layout = StepLayout(first_token(self.options.page_size), recent, 1, zero, zero)
        # The largest comes first, so that the others fit in its working memory.
        for rows, context in sorted(itertools.product(counts, contexts), reverse=True):
            yield self._padded_step([padding()], layout, rows, context)

    def record(self, step: DecodeStep, forward: Forward) -> tuple[Replay, Sequence[Tensor]]:
        """The step runs twice in all, which does no harm: it writes the same values to the same slots."""
        largest, rows = self.largest_step(step), len(step.queries)
        shapes = [array.shape for array in largest.arrays()]
        arrays = _padded(step.inputs, shapes)
        buffer = packed(arrays, self.device).to(self.device, non_blocking=True)
        named = largest.by_name(unpacked(buffer, arrays)) | step.values

        routing: list[Tensor] = []

        def captured() -> None:
            results = forward(named)
            results, routing[:] = results[:2], results[2:]
            # One place for all graphs' results, or each would hold on to its logits.
            self._results = self._results or [each.new_empty(1, self._most_rows, *each.shape[2:]) for each in results]
            for place, result in zip(self._results, results, strict=True):
                place[:, :rows] = result

        def run(step: DecodeStep) -> Sequence[Tensor]:
            buffer.copy_(packed(_padded(step.inputs, shapes), self.device), non_blocking=True)
            replay()
            return [*self._results, *routing]

        try:
            replay, nbytes = self._pool.capture(captured)
        except RuntimeError as error:
            error.add_note(f"mixpass was capturing a CUDA graph of {rows} rows. cuda_graphs=False runs without them.")
            raise
        replay()
        return Replay(run, nbytes + buffer.nbytes), [*self._results, *routing]


def _padded(inputs: HostInputs, shapes: list[tuple[int, ...]]) -> list[Ints]:
    """A plan's arrays are filled up with -1, which stands for no slot."""
    padded = []
    for number, (array, shape) in enumerate(zip(inputs.arrays(), shapes, strict=True)):
        if array.shape != shape:
            part, array = array, np.full(shape, 0 if number < len(inputs.named) else -1, array.dtype)
            array[tuple(map(slice, part.shape))] = part
        padded.append(array)
    return padded
