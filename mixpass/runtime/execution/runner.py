"""Compiles the model, binds its live weights, and does either again when the model changes."""

import copy
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from mixpass.compiler.lowering.lower import lower
from mixpass.compiler.programs import program_for
from mixpass.config import Options
from mixpass.errors import UnsupportedModelError
from mixpass.hf.adapters import settle_adapters
from mixpass.hf.model import Parts
from mixpass.hf.packed.modules import arrange_weights
from mixpass.hf.placement import local_part, placement_of
from mixpass.hf.recurrent import RecurrentLayer
from mixpass.hf.rope import regime
from mixpass.kernels.interface import KERNEL_DTYPES
from mixpass.ops.backends import choose_backend, load_backend
from mixpass.runtime.execution.batch import Batch, Chunk
from mixpass.runtime.execution.cuda_recorder import CudaRecorder, takes_cuda_graphs
from mixpass.runtime.execution.executor import Executor
from mixpass.runtime.execution.probe import embeddings_stand_for_ids, probe
from mixpass.runtime.execution.widened import Widened

CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 512, 8192

_version_of = operator.attrgetter("_version")


class Runner(Executor):
    def __init__(self, model: Any, options: Options) -> None:
        super().__init__(model, options)
        self.compilations = 0
        self._structure: Hashable = None
        self._programs: dict[Hashable, Any] = {}
        self._widened = Widened()
        arrange_weights(model)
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
            self._recurrent = self._recurrent_layers(parts)
            self._size_memory()
        self._bind(parts)
        if changed:
            probe(self)
            self._warm_up()
            self._structure = parts.structure()  # A hook that counts its calls has changed meanwhile.
        return changed

    def _compile(self, current: Hashable) -> None:
        placement = placement_of(self.model)
        self.device = placement.main
        backend = self.backend = choose_backend(self.options.backend, self.device)
        in_one_place = placement.in_one_place and not self.ranks
        native = (backend, self.options.compiler) == ("cpu", "inductor") and in_one_place
        self._replays_on_cpu = native and self.options.cpu_graphs
        self.program = program_for(self.model, current, backend, self.options.custom_passes, self._programs)
        self._replays_on_gpu = takes_cuda_graphs(self.program, self.options, self.device, in_one_place)
        if strange := {cache.dtype for cache in self.program.caches} - KERNEL_DTYPES:
            raise UnsupportedModelError(f"mixpass computes in float32, bfloat16 or float16, not {strange.pop()}")
        self.vocab_size, self.rewindable = self.program.vocab_size, self.program.rewindable
        default_tokens = GPU_BATCH_TOKENS if self.device.type == "cuda" else CPU_BATCH_TOKENS
        self.batch_max_tokens = self.options.batch_max_tokens or default_tokens
        self._most_tokens = max(self.batch_max_tokens, default_tokens)  # smaller budgets share the compiled code
        self._takes_embeddings: bool | None = None
        load_backend(backend)
        self._subgraphs = lower(self.program.partition.subgraphs, self.options.compiler, self._most_tokens)
        self.compilations += len(self._subgraphs)

    def _warm_up(self) -> None:
        """On a GPU, no request is to wait for Triton or for a capture. The probe saw only an unquantised cache."""
        page_size = self.options.page_size
        if (self.backend, self.device.type) == ("triton", "cuda"):
            small = copy.copy(self)
            small.resize(max_cache_tokens=page_size, max_running_requests=1, cuda_graphs=False)
            small.run(Batch([Chunk([0], 0, [0], 0, 1, 1)], decodes=0))
        if self.graphs and isinstance(self.graphs.recorder, CudaRecorder):
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                for step in self.graphs.recorder.usual_steps(self.num_pages * page_size):
                    self.graphs.record(step, self._forward)

    def _recurrent_layers(self, parts: Parts) -> list[RecurrentLayer]:
        devices, sites = placement_of(self.model).devices, self.program.recurrent
        with torch.autocast(self.device.type, enabled=False):
            return [
                RecurrentLayer(site, parts.modules[site.path], devices.get(site.path, self.device)) for site in sites
            ]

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

    def takes_embeddings(self) -> bool:
        """Checked on first use, since that costs two forwards."""
        if self._takes_embeddings is None:
            self._takes_embeddings = self.program.takes_embeddings and embeddings_stand_for_ids(self)
        return self._takes_embeddings

    def rope_regime(self, length: int) -> Hashable:
        """Equal for lengths that get the same rope."""
        return tuple(regime(module, length) for module in self._ropes)
