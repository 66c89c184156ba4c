"""Runs steps: it owns the compiled program, the weights bound to it, and the memory of the requests."""

import copy
import dataclasses
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from mixpass.compiler.lowering.lower import lower
from mixpass.compiler.programs import program_for
from mixpass.config import Options
from mixpass.errors import ConfigError, UnsupportedModelError
from mixpass.hf.adapters import settle_adapters
from mixpass.hf.model import Parts, context_length
from mixpass.hf.placement import local_part, placement_of
from mixpass.hf.ranks import ranks_of
from mixpass.hf.rope import regime
from mixpass.kernels.interface import KERNEL_DTYPES
from mixpass.ops.backends import choose_backend, load_backend
from mixpass.runtime.execution.batch import Batch, Chunk
from mixpass.runtime.execution.cpu_graphs import CpuGraphs
from mixpass.runtime.execution.graphs import DecodeGraphs, StepGraphs
from mixpass.runtime.execution.inputs import step_inputs
from mixpass.runtime.execution.memory import Memory
from mixpass.runtime.execution.probe import embeddings_stand_for_ids, probe
from mixpass.runtime.execution.tape import Tape
from mixpass.runtime.execution.widened import Widened

CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 512, 8192

_version_of = operator.attrgetter("_version")


def _contents(chunk: Chunk) -> tuple[Any, ...]:
    """All of a chunk that decides its logits. Which pages hold it is each rank's own matter."""
    embeddings = None if chunk.embeddings is None else chunk.embeddings.double().sum(1).tolist()
    return (
        list(chunk.tokens),
        chunk.start,
        chunk.prompt_length,
        chunk.logit_rows,
        chunk.hidden_rows,
        chunk.shift,
        embeddings,
    )


class Runner:
    def __init__(self, model: Any, options: Options) -> None:
        self.model, self.options = model, options
        self.ranks = ranks_of(model)
        self.compilations = 0
        self.hidden_states = torch.empty(0)  # of the last step's `hidden_rows`, as the output head reads them
        self._structure: Hashable = None
        self._widened = Widened()
        self.refresh()

    @torch.inference_mode(False)
    def refresh(self) -> bool:
        """Binds the live weights. Returns whether the model had changed so much that it was compiled again."""
        settle_adapters(self.model)
        parts = Parts(self.model)
        current = parts.structure()
        changed = self.ranks.any("the start of a call", current != self._structure)
        if changed:
            self._structure = None  # an error below must not leave the old program looking current
            self.ranks.require_same("the options of compile", self.options)
            with self.ranks.together("compiling"):
                self._compile(current)
            self.ranks.require_same("their graphs", (self.program.collectives, self.rewindable))
            self._size_memory()
        self._bind(parts)
        if changed:
            probe(self)
            self._structure = current
        return changed

    def _compile(self, current: Hashable) -> None:
        placement = placement_of(self.model)
        self.device = placement.main
        if self.options.cuda_graphs and (self.ranks or not placement.in_one_place):
            raise ConfigError("cuda_graphs needs a model on one device, neither offloaded nor sharded over ranks")
        backend = self.backend = choose_backend(self.options.backend, self.device)
        native = (backend, self.options.compiler) == ("cpu", "inductor") and placement.in_one_place and not self.ranks
        self._replays_on_cpu = native and self.options.cpu_graphs
        self.program = program_for(self.model, current, backend)
        if strange := {cache.dtype for cache in self.program.caches} - KERNEL_DTYPES:
            raise UnsupportedModelError(f"mixpass computes in float32, bfloat16 or float16, not {strange.pop()}")
        self.vocab_size, self.rewindable = self.program.vocab_size, self.program.rewindable
        default_tokens = GPU_BATCH_TOKENS if self.device.type == "cuda" else CPU_BATCH_TOKENS
        self.batch_max_tokens = self.options.batch_max_tokens or default_tokens
        self._most_tokens = max(self.batch_max_tokens, default_tokens)  # smaller budgets share the compiled code
        self._takes_embeddings: bool | None = None
        load_backend(backend)
        self._pieces = lower(self.program.partition.pieces, self.options.compiler, self._most_tokens)
        self.compilations += len(self._pieces)

    def _bind(self, parts: Parts) -> None:
        held: dict[str, Any] = parts.tensors | parts.offloaded
        weights = [held[weight] if isinstance(weight, str) else weight for weight in self.program.weights]
        self._weights = [local_part(each).detach() if isinstance(each, Tensor) else each for each in weights]
        # A write to a distributed tensor and one to its shard are counted apart.
        watched = [*weights, *self._weights] if self.ranks else weights
        self._versioned = [each for each in watched if isinstance(each, Tensor) and not each.is_inference()]
        paths = zip(self.program.weights, self._weights, strict=True)
        self._widened.rebind([each for path, each in paths if isinstance(path, str) and path in parts.frozen])
        self._modules, self._ropes = parts.modules, parts.ropes
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            self._derived = self.program.partition.derive(self._weights, self._widened.dequantize)
        if self.graphs:
            self._derived = self.graphs.rebind(self._weights, self._derived)

    def weight_writes(self) -> int:
        """Grows with each in-place write that torch counts. Unlike a checksum, it is cheap enough for every step."""
        return sum(self.ranks.gather("the start of a step", sum(map(_version_of, self._versioned))))

    def _size_memory(self) -> None:
        self.graphs: StepGraphs | None = None
        vars(self).pop("memory", None)  # the old cache must not count against the new one
        sizes = context_length(self.model), self._most_tokens, self.program.partition.most_loaded
        self.memory = Memory(self.program.caches, self.options, self.device, *sizes, self.ranks)
        self.num_pages, self.cache_bytes_per_token = self.memory.num_pages, self.memory.bytes_per_token
        if self.options.cuda_graphs or self._replays_on_cpu:
            kind = DecodeGraphs if self.options.cuda_graphs else CpuGraphs
            self.graphs = kind(self.program, self.options, self.memory, self.device, self._most_tokens)

    def unquantized(self, requests: int, length: int) -> "Runner":
        """A runner on the same program, with room for so many requests in a cache that is never quantised."""
        other, page_size = copy.copy(self), Options.page_size
        sizes = {"max_cache_tokens": requests * -(-length // page_size) * page_size, "max_running_requests": requests}
        plain: dict[str, Any] = {"kv_cache_dtype": "auto", "cuda_graphs": False, "page_size": page_size, **sizes}
        other.options = dataclasses.replace(self.options, **plain)
        other._size_memory()
        return other

    def release(self) -> None:
        """Frees the cache; the next step allocates it again."""
        self.memory.release()
        if self.graphs:
            self.graphs.clear()

    def takes_embeddings(self) -> bool:
        """Checked on first use, since that costs two forwards."""
        if self._takes_embeddings is None:
            self._takes_embeddings = self.program.takes_embeddings and embeddings_stand_for_ids(self)
        return self._takes_embeddings

    def rope_regime(self, length: int) -> Hashable:
        """Equal for lengths that get the same rope."""
        return tuple(regime(module, length) for module in self._ropes)

    @torch.inference_mode(False)
    @torch.no_grad()
    def run(self, batch: Batch) -> tuple[Tensor, int]:
        """The logits [rows that asked for them, vocabulary], and the number of tokens dequantised."""
        if self.ranks:
            self.ranks.require_same("the requests of a step", (batch.decodes, list(map(_contents, batch.chunks))))
        with torch.autocast(self.device.type, enabled=False):
            if self.graphs and self.graphs.covers(batch):
                (logits, hidden_states), dequantized = self.graphs.run(batch, self._forward), 0
            else:
                step, dequantized = step_inputs(batch, self.program.kinds, self.options, self.memory, self.device)
                logits, hidden_states = self._forward(step)
        self.hidden_states = hidden_states[0]
        return logits[0, : sum(chunk.logit_rows for chunk in batch.chunks)], dequantized

    def _forward(self, step: dict[str, Any], tape: Tape | None = None) -> Any:
        pieces, calls = self._pieces, self.program.calls
        if tape:
            pieces, calls = list(map(tape.following, pieces)), list(map(tape.repeating, calls))  # type: ignore[arg-type]
        held = self._weights, self._derived, self.memory.caches
        return self.program.partition.main.forward(step, *held, pieces, calls, self._modules)
