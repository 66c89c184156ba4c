"""Which CUDA graphs there are, and when each is captured. No step captures one.

A decode step replays one graph. Any other step, or one whose graph is missing, replays piecewise graphs.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from mixpass.compiler.lowering.pieces import cut_into_pieces
from mixpass.config import Options
from mixpass.errors import ConfigError
from mixpass.ops.backends import choose_backend
from mixpass.runtime.execution.batch import Batch
from mixpass.runtime.execution.cuda_recorder import CudaRecorder
from mixpass.runtime.execution.graph_pool import rows_buckets
from mixpass.runtime.execution.inputs import lay_out
from mixpass.runtime.execution.piecewise import Bound, PiecewiseGraphs
from mixpass.runtime.execution.replays import Forward, ReplayCache, context_bucket

USUAL_CONTEXT = 8192  # Graphs for up to this context are captured before the first request.


def _obstacle(options: Options, device: torch.device, in_one_place: bool) -> str | None:
    backend = choose_backend(options.backend, device)
    if not in_one_place:
        return "a model on one device, neither offloaded nor sharded over ranks"
    if (device.type, backend) != ("cuda", "triton"):
        return f'a model on a GPU and backend="triton", not {device} and "{backend}"'
    return None


def takes_cuda_graphs(options: Options, device: torch.device, in_one_place: bool) -> bool:
    obstacle = _obstacle(options, device, in_one_place)
    if obstacle and options.cuda_graphs is True:
        raise ConfigError(f"cuda_graphs needs {obstacle}")
    return bool(options.cuda_graphs) and not obstacle


class CudaGraphs(ReplayCache):
    recorder: CudaRecorder

    def __init__(self, recorder: CudaRecorder, main: GraphModule) -> None:
        self._main = main
        self._pieces = PiecewiseGraphs(
            cut_into_pieces(main.graph, recorder.device), recorder.device, recorder.most_tokens
        )
        super().__init__(recorder)

    def clear(self) -> None:
        self._pieces.clear()
        self.release()

    def release(self) -> None:
        """The pieces stay, as they never touch the cache."""
        super().clear()
        self._missed: set[tuple[int, int]] = set()
        self._pieces.missed.clear()  # An idle capture would allocate the cache again.
        self._just_cleared = True

    def covers(self, batch: Batch) -> bool:
        if not (self._pieces.plan.whole and super().covers(batch)):
            return False
        if (shape := self.recorder.shape(batch.chunks)) not in self._replays:
            self._missed.add(shape)
        return shape in self._replays

    def run(self, batch: Batch, forward: Forward) -> Sequence[Tensor]:
        step = self.recorder.prepare(batch.chunks, lay_out(batch, self.recorder.options, self.recorder.memory))
        logits, hidden_states, *routing = self._use(step.shape).run(step)
        return [logits[:, : len(batch.chunks)], hidden_states[:, : len(batch.chunks)], *routing]

    def run_in_pieces(self, step: dict[str, Any], bound: Bound) -> Sequence[Tensor]:
        if len(step["positions"]) > self._pieces.most_tokens:
            return self._main.forward(step, *bound)
        return self._pieces.run(step, bound)

    def _capture(self, shape: tuple[int, int], bound: Bound) -> None:
        self.record(self.recorder.example(*shape), lambda step: self._main.forward(step, *bound))
        self._missed.discard(shape)

    def capture_usual(self, bound: Bound, longest: int) -> None:
        """`longest` is the most tokens that a request can hold."""
        for rows in rows_buckets(self._pieces.most_tokens):
            self._pieces.capture(rows, bound)
        contexts = sorted({context_bucket(length + 1) for length in range(min(longest, USUAL_CONTEXT))}, reverse=True)
        for shape in (
            itertools.product(rows_buckets(self.recorder.most_rows), contexts) if self._pieces.plan.whole else ()
        ):
            self._capture(shape, bound)
        self._just_cleared = False

    def owes_a_capture(self) -> bool:
        """Ask when the engine is idle. A loop that frees the cache after each call would capture in vain."""
        if not (self._missed or self._pieces.missed):
            return False
        just_cleared, self._just_cleared = self._just_cleared, False
        return not just_cleared

    def capture_missed(self, bound: Bound) -> None:
        """Captures one shape that a step has done without."""
        if self._pieces.missed:
            self._pieces.capture(max(self._pieces.missed), bound)
        else:
            self._capture(max(self._missed), bound)
