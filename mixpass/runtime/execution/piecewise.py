"""Piecewise CUDA graphs, for the steps that no one graph holds.

The pieces are token-wise, so they run on rows that are padded to a bucket, and the padding may hold anything. What runs
between them sees only the step's own rows.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixpass.compiler.lowering.partition import Operand
from mixpass.compiler.lowering.pieces import Pieces
from mixpass.runtime.execution.graph_pool import GraphPool, rows_bucket

MOST_TOKENS = 1024  # A longer step is bound by its matmuls, so padding it would cost more than its launches do.


class Bound(NamedTuple):
    """The arguments of a program's main graph that follow the step."""

    weights: list[Any]
    derived: Any
    caches: list[Tensor]
    subgraphs: list[Any]
    calls: list[Any]
    modules: dict[str, Any]


def _own_rows(padded: Tensor, like: Operand, tokens: int) -> Tensor:
    assert like.token_dim is not None
    return padded.narrow(like.token_dim, 0, tokens * like.shape[like.token_dim])


class PiecewiseGraphs:
    def __init__(self, plan: Pieces, device: torch.device, most_tokens: int) -> None:
        self.plan, self._device, self.most_tokens = plan, device, min(most_tokens, MOST_TOKENS)
        with torch.inference_mode(False):  # Steps write to them outside the caller's mode.
            self._buffers = [
                torch.zeros(math.prod(like.shape) * self.most_tokens, dtype=like.dtype, device=device)
                for like in plan.buffers
            ]
        self._addresses = {buffer.data_ptr() for buffer in self._buffers}
        self._views: dict[tuple[int, int], Tensor] = {}
        self.clear()

    def clear(self) -> None:
        self._pool = GraphPool(self._device)
        self._replays: dict[int, list[Callable[[], None]]] = {}  # by rows, one for each piece
        self.missed: set[int] = set()  # the rows for which steps found none

    def _padded(self, buffer: int, rows: int) -> Tensor:
        if (buffer, rows) not in self._views:
            like = self.plan.buffers[buffer]
            shape = [extent * rows if dim == like.token_dim else extent for dim, extent in enumerate(like.shape)]
            self._views[buffer, rows] = self._buffers[buffer][: math.prod(shape)].view(shape)
        return self._views[buffer, rows]

    def _launch(self, bound: Bound, number: int, rows: int) -> None:
        piece = self.plan.pieces[number]
        inputs = (self._padded(buffer, rows) for buffer in piece.inputs)
        results = piece.module.forward(bound.weights, bound.derived, bound.subgraphs, *inputs)
        # If each graph kept its own results, they would take memory for every layer and bucket.
        for buffer, result in zip(piece.outputs, results, strict=True):
            self._padded(buffer, rows).copy_(result)

    def capture(self, rows: int, bound: Bound) -> None:
        launches = (functools.partial(self._launch, bound, number, rows) for number in range(len(self.plan.pieces)))
        self._replays[rows] = [self._pool.capture(launch)[0] for launch in launches]
        self.missed.discard(rows)

    def _run_piece(self, bound: Bound, number: int, *inputs: Tensor) -> list[Tensor]:
        piece, buffers = self.plan.pieces[number], self.plan.buffers
        first = buffers[piece.inputs[0]]
        assert first.token_dim is not None
        tokens = inputs[0].shape[first.token_dim] // first.shape[first.token_dim]
        rows = rows_bucket(tokens, self.most_tokens)

        def own(buffer: int) -> Tensor:
            return _own_rows(self._padded(buffer, rows), buffers[buffer], tokens)

        for place in piece.fresh:
            own(piece.inputs[place]).copy_(inputs[place])
        if rows in self._replays:
            self._replays[rows][number]()
        else:
            self.missed.add(rows)
            self._launch(bound, number, rows)
        return [own(buffer).contiguous() for buffer in piece.outputs]

    def run(self, step: dict[str, Any], bound: Bound) -> Sequence[Tensor]:
        """As the main graph, for a step of at most `most_tokens`."""
        results = self.plan.main.forward(functools.partial(self._run_piece, bound), step, *bound)
        kept = (each.clone() if each.untyped_storage().data_ptr() in self._addresses else each for each in results[:2])
        return [*kept, *results[2:]]
