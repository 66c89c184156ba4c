"""Decode steps as CUDA graphs: one launch for a step, in place of thousands.

A graph fixes every address, shape and host value. So a step is padded to a bucket of rows and of context, and given
the shapes and host bounds of that bucket's largest step. Only the contents of one input buffer change.
"""

import functools
import itertools
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mixpass.compiler.pipeline import Program
from mixpass.config import Options
from mixpass.errors import ConfigError
from mixpass.ops.addressing import Ints, Requests, StepLayout
from mixpass.ops.backends import choose_backend
from mixpass.runtime.execution.batch import Batch, Chunk
from mixpass.runtime.execution.collector import collector_paused
from mixpass.runtime.execution.inputs import HostInputs, host_inputs, lay_out
from mixpass.runtime.execution.memory import Memory
from mixpass.runtime.execution.transfer import packed, unpacked
from mixpass.scheduling import windows
from mixpass.scheduling.job import MOST_DRAFTS
from mixpass.torch_private import pytree

LEAST_CONTEXT = 512
USUAL_CONTEXT = 8192  # Graphs for up to this context are captured before the first request.
PADDING = Chunk(tokens=[0], start=-1, pages=(), state_slot=-1, prompt_length=0, logit_rows=1, shift=1)

Forward = Callable[..., Sequence[Tensor]]  # from a step's inputs to results [1, rows, ...]


def rows_bucket(rows: int) -> int:
    """1, 2, 4, 8, 12, 16, 24, 32, 48 and so on."""
    power = 1 << (rows - 1).bit_length()
    return power * 3 // 4 if 8 < rows <= power * 3 // 4 else power


def context_bucket(length: int) -> int:
    return max(LEAST_CONTEXT, 1 << (length - 1).bit_length())


class Recorder:
    """Captures graphs that share their working memory, and so must never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """Runs `step` once first: compiling and cuBLAS's set-up cannot be captured."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        # A failed capture does not go back to the caller's stream by itself. And the collector might free an old
        # engine's graphs, which CUDA forbids during a capture.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream), collector_paused():
            step()
            graph = torch.cuda.CUDAGraph()
            # Other threads may use the device meanwhile, as `submit` does.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                step()
        return graph.replay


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


@dataclass(frozen=True)
class _Graph:
    replay: Callable[[], None]
    buffer: Tensor  # its inputs
    shapes: list[tuple[int, ...]]


class StepGraphs(ABC):
    """Decode steps that are recorded once and then replayed, on weights and caches at fixed addresses."""

    def __init__(
        self, program: Program, options: Options, memory: Memory, device: torch.device, most_tokens: int
    ) -> None:
        self._program, self._options, self._memory, self._device = program, options, memory, device
        self._most_rows = min(options.max_running_requests, most_tokens)
        self._addresses: list[int] = []
        self._derived: Any = None
        self.clear()

    @abstractmethod
    def clear(self) -> None:
        """Call it when the caches are freed."""

    @abstractmethod
    def run(self, batch: Batch, forward: Forward) -> Sequence[Tensor]: ...

    def rebind(self, weights: Sequence[Tensor], derived: Any) -> Any:
        """Returns what is `derived` from the weights, at the addresses where the graphs read it."""
        addresses = [weight.data_ptr() for weight in weights]
        if addresses != self._addresses:
            self._addresses, self._derived = addresses, derived
            self.clear()
        for held, new in zip(pytree.tree_leaves(self._derived), pytree.tree_leaves(derived), strict=True):
            if isinstance(held, Tensor) and held.data_ptr() != new.data_ptr():
                held.untyped_storage().copy_(new.untyped_storage())  # it may be a view that repeats its elements
        return self._derived

    def covers(self, batch: Batch) -> bool:
        """Not a step with prefill chunks or with drafts."""
        return batch.decodes == len(batch.chunks) <= self._most_rows and all(
            len(chunk.tokens) == chunk.logit_rows == 1 and chunk.embeddings is None for chunk in batch.chunks
        )

    def _largest_step(self, rows: int, context: int) -> HostInputs:
        ones = np.ones(rows, np.int64)

        def requests(length: int, page_size: int) -> Requests:
            return Requests(ones, ones, length * ones, np.zeros((rows, -(-length // page_size)), np.int64), page_size)

        # At such a length, every row completes a group of each size.
        multiple = math.lcm(*(kind.ratio or 1 for kind in self._program.kinds))
        tokens = requests(-(-context // multiple) * multiple, self._options.page_size)
        slack = windows.PAGE_SIZE + MOST_DRAFTS  # The step before may have had drafts, which hold a window back.
        recent = {window: requests(window + slack, windows.PAGE_SIZE) for window in self._memory.windows}
        layout = StepLayout(tokens, recent, rows, *tokens.last_items(ones))
        return host_inputs([PADDING] * rows, layout, self._program.kinds)


class DecodeGraphs(StepGraphs):
    """A bucket's graph is captured by `capture_usual`, or else by the first step that falls in it."""

    def clear(self) -> None:
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._results: list[Tensor] = []
        self._recorder = Recorder(self._device)

    def run(self, batch: Batch, forward: Forward) -> list[Tensor]:
        count, layout = len(batch.chunks), lay_out(batch, self._options, self._memory)
        bucket = min(rows_bucket(count), self._most_rows), context_bucket(int(layout.tokens.lengths.max()))
        spare = bucket[0] - count
        inputs = host_inputs([*batch.chunks, *[PADDING] * spare], layout.padded(spare), self._program.kinds)
        if graph := self._graphs.get(bucket):
            graph.buffer.copy_(packed(_padded(inputs, graph.shapes), self._device), non_blocking=True)
        else:
            graph = self._graphs[bucket] = self._capture(forward, inputs, *bucket)
        graph.replay()
        return [result[:, :count].clone() for result in self._results]

    def capture_usual(self, forward: Forward, longest: int) -> None:
        """The cache must be empty, as one row writes to its first page. `longest` is the most that a request holds."""
        contexts = {context_bucket(length) for length in range(1, min(longest, USUAL_CONTEXT) + 1)}
        counts = {min(rows_bucket(count), self._most_rows) for count in range(1, self._most_rows + 1)}
        one, zero = np.ones(1, np.int64), np.zeros(1, np.int64)
        first_token = functools.partial(Requests, one, one, one, zero[:, None])
        recent = dict.fromkeys(self._memory.windows, first_token(windows.PAGE_SIZE))
        layout = StepLayout(first_token(self._options.page_size), recent, 1, zero, zero)
        # The largest comes first, so that the others fit in its working memory.
        for rows, context in sorted(itertools.product(counts, contexts), reverse=True):
            inputs = host_inputs([PADDING] * rows, layout.padded(rows - 1), self._program.kinds)
            self._graphs[rows, context] = self._capture(forward, inputs, rows, context)

    def _capture(self, forward: Forward, inputs: HostInputs, rows: int, context: int) -> _Graph:
        """The step runs twice in all, which does no harm: it writes the same values to the same slots."""
        largest = self._largest_step(rows, context)
        shapes = [array.shape for array in largest.arrays()]
        arrays = _padded(inputs, shapes)
        buffer = packed(arrays, self._device).to(self._device, non_blocking=True)
        static = largest.by_name(unpacked(buffer, arrays)) | {"embeddings": None}

        def step() -> None:
            results = forward(static)
            # One place for all graphs' results, or each would hold on to its logits.
            self._results = self._results or [each.new_empty(1, self._most_rows, *each.shape[2:]) for each in results]
            for place, result in zip(self._results, results, strict=True):
                place[:, :rows] = result

        try:
            return _Graph(self._recorder.record(step), buffer, shapes)
        except RuntimeError as error:
            error.add_note(f"mixpass was capturing a CUDA graph of {rows} rows. cuda_graphs=False runs without them.")
            raise


def _padded(inputs: HostInputs, shapes: list[tuple[int, ...]]) -> list[Ints]:
    """A plan's arrays are filled up with -1, which stands for no slot."""
    padded = []
    for number, (array, shape) in enumerate(zip(inputs.arrays(), shapes, strict=True)):
        if array.shape != shape:
            part, array = array, np.full(shape, 0 if number < len(inputs.named) else -1, array.dtype)
            array[tuple(map(slice, part.shape))] = part
        padded.append(array)
    return padded
