"""Runs batches through a program that is compiled and bound to its weights. It owns the cache."""

import copy
import dataclasses
import functools
from typing import Any, Self

import torch
from torch import Tensor

from mixpass.compiler.lowering.lower import recorded
from mixpass.compiler.pipeline import Program
from mixpass.config import Options
from mixpass.errors import ConfigError, warn_caller
from mixpass.hf.model import context_length
from mixpass.hf.ranks import ranks_of
from mixpass.hf.recurrent import RecurrentLayer
from mixpass.kernels.cpu.recording import Recording
from mixpass.runtime.execution.batch import Batch, Chunk
from mixpass.runtime.execution.cpu_recorder import CpuRecorder
from mixpass.runtime.execution.cuda_graphs import CudaGraphs
from mixpass.runtime.execution.cuda_recorder import CudaRecorder
from mixpass.runtime.execution.graph_check import check_replays, trial_batches
from mixpass.runtime.execution.inputs import step_inputs
from mixpass.runtime.execution.memory import Memory
from mixpass.runtime.execution.piecewise import Bound
from mixpass.runtime.execution.replays import ReplayCache


def _contents(chunk: Chunk) -> tuple[Any, ...]:
    """Everything in a chunk that decides its logits. Page numbers may differ by rank, and are left out."""
    embeddings = None if chunk.embeddings is None else chunk.embeddings.double().sum(1).tolist()
    return (
        list(chunk.tokens),
        chunk.start,
        chunk.prompt_length,
        chunk.logit_rows,
        chunk.hidden_rows,
        chunk.shift,
        chunk.drafts,
        embeddings,
    )


class Executor:
    """`Runner` sets these attributes, and sets them again when the model changes."""

    program: Program
    device: torch.device
    vocab_size: int
    memory_share = 1.0  # the most of the free memory that a cache of the default size may take
    _most_tokens: int
    _replays_on_cpu: bool
    _replays_on_gpu: bool
    _subgraphs: list[Any]
    _weights: list[Any]
    _derived: Any
    _modules: dict[str, Any]
    _recurrent: list[RecurrentLayer]

    def __init__(self, model: Any, options: Options) -> None:
        self.model, self.options, self.ranks = model, options, ranks_of(model)
        self.hidden_states = torch.empty(0)  # of the last step's `hidden_rows`, as the output head reads them
        self.routing: list[Tensor] = []  # Its expert ids, by MoE layer. They last until the next step.

    def _size_memory(self) -> None:
        self.graphs: ReplayCache | None = None
        vars(self).pop("memory", None)  # the old cache must not count against the new one
        sizes = context_length(self.model), self._most_tokens, self.program.partition.most_loaded
        self.memory = Memory(
            self.program.caches, self.options, self.device, *sizes, self.ranks, self.memory_share, self._recurrent
        )
        self.num_pages, self.cache_bytes_per_token = self.memory.num_pages, self.memory.bytes_per_token
        self.state_bytes = self.memory.state_bytes
        recorded_with = self.program.kinds, self.options, self.memory, self.device, self._most_tokens
        if self._replays_on_cpu:
            self.graphs = ReplayCache(CpuRecorder(*recorded_with))
        elif self._replays_on_gpu and self.options.cuda_graphs:
            self.graphs = CudaGraphs(CudaRecorder(*recorded_with), self.program.partition.main)

    def unquantized(self, requests: int, length: int) -> Self:
        """A copy on the same program, with room for so many requests in a cache that is never quantised."""
        other, page_size = copy.copy(self), Options.page_size
        sizes = {"max_cache_tokens": requests * -(-length // page_size) * page_size, "max_running_requests": requests}
        other.resize(kv_cache_dtype="auto", cuda_graphs=False, page_size=page_size, **sizes)
        return other

    def limit_memory(self, share: float) -> None:
        self.memory_share = share
        self._size_memory()

    def resize(self, **options: Any) -> None:
        """Takes other options for its cache, which is then empty."""
        self.options = dataclasses.replace(self.options, **options)
        self._size_memory()

    def release(self) -> None:
        """Frees the cache; the next step allocates it again."""
        if self.graphs:  # first, or an interrupt could leave replays that use a cache which is gone
            self.graphs.release()
        self.memory.release()

    @torch.inference_mode(False)
    @torch.no_grad()
    def run(self, batch: Batch) -> tuple[Tensor, int]:
        """The logits [rows that asked for them, vocabulary], and the number of tokens dequantised."""
        if self.ranks:
            self.ranks.require_same("the requests of a step", (batch.decodes, list(map(_contents, batch.chunks))))
        bound = self._bind_caches()
        with torch.autocast(self.device.type, enabled=False):
            if self.graphs and self.graphs.covers(batch):
                results, dequantized = self.graphs.run(batch, functools.partial(self._forward, bound)), 0
            else:
                step, dequantized = step_inputs(batch, self.program.kinds, self.options, self.memory, self.device)
                piecewise = self.graphs if isinstance(self.graphs, CudaGraphs) else None
                results = piecewise.run_in_pieces(step, bound) if piecewise else self._forward(bound, step)
        logits, hidden_states, *self.routing = results
        self.memory.end_step(batch.chunks)
        self.hidden_states = hidden_states[0]
        return logits[0, : sum(chunk.logit_rows for chunk in batch.chunks)], dequantized

    def _bind_caches(self) -> Bound:
        """Allocates them if need be, which must not be part of a recording."""
        caches = self.memory.caches
        return Bound(self._weights, self._derived, caches, self._subgraphs, self.program.calls, self._modules)

    def _forward(self, bound: Bound, step: dict[str, Any], recording: Recording | None = None) -> Any:
        if recording:
            subgraphs = [recorded(subgraph, recording) for subgraph in bound.subgraphs]
            calls = [functools.partial(recording.host_call, call) for call in bound.calls]
            bound = bound._replace(subgraphs=subgraphs, calls=calls)
        return self.program.partition.main.forward(step, *bound)

    @torch.no_grad()
    def capture_usual_graphs(self) -> None:
        """Captures CUDA graphs and checks them on this GPU. The cache must be empty, and every kernel compiled."""
        if not isinstance(graphs := self.graphs, CudaGraphs):
            return
        bound, plain, page_size = self._bind_caches(), copy.copy(self), self.options.page_size
        plain.graphs = None
        batches = trial_batches(self.num_pages, page_size, self.memory.state_slots, self.vocab_size)
        itemsize = min(cache.dtype.itemsize for cache in self.program.caches)
        try:
            with torch.autocast(self.device.type, enabled=False):
                graphs.capture_usual(bound, self.num_pages * page_size)
            check_replays(batches, lambda batch: self.run(batch)[0], lambda batch: plain.run(batch)[0], itemsize)
        except Exception as error:
            if self.options.cuda_graphs is True:
                raise ConfigError(f'{_failure(error)}. cuda_graphs="auto" runs without them') from error
            self._drop_graphs(error)

    @torch.inference_mode(False)
    @torch.no_grad()
    def capture_missed_graph(self) -> bool:
        """For an idle engine: captures one shape that a step has done without. Returns whether there was one."""
        if not (isinstance(self.graphs, CudaGraphs) and self.graphs.owes_a_capture()):
            return False
        try:
            with torch.autocast(self.device.type, enabled=False):
                self.graphs.capture_missed(self._bind_caches())
        except Exception as error:
            self._drop_graphs(error)
        return True

    def _drop_graphs(self, error: Exception) -> None:
        self.graphs, self._replays_on_gpu = None, False
        warn_caller(f"{_failure(error)}. mixpass runs without them, and so is slower.")


def _failure(error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0]
    return f"CUDA graphs do not work for this model on this GPU ({type(error).__name__}: {cause})"
