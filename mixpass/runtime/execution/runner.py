"""Compiles the model, binds its live weights, and does either again when the model changes."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from mixpass import ops
from mixpass.compiler.lowering.lower import lower
from mixpass.compiler.programs import program_for
from mixpass.config import Options
from mixpass.errors import UnsupportedModelError
from mixpass.hf.adapters import settle_adapters
from mixpass.hf.packed.modules import arrange_weights
from mixpass.hf.placement import offloads_experts, placement_of
from mixpass.hf.recurrent import RecurrentLayer
from mixpass.hf.rope import depends_on_length, regime
from mixpass.hf.version import Version
from mixpass.kernels.interface import INVARIANT, KERNEL_DTYPES
from mixpass.ops.backends import choose_backend, load_backend
from mixpass.runtime.execution.batch import Batch, Chunk
from mixpass.runtime.execution.cuda_graphs import takes_cuda_graphs
from mixpass.runtime.execution.executor import Executor
from mixpass.runtime.execution.heap import keep_freed_memory
from mixpass.runtime.execution.invariance import StepwiseLayer, check_invariance, lower_invariantly
from mixpass.runtime.execution.probe import embeddings_stand_for_ids, probe
from mixpass.runtime.execution.untraced import UntracedModules
from mixpass.torch_private import local_part

CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 512, 8192


class Runner(Executor):
    version: Version  # that the replays and the derived weights were made under

    def __init__(self, model: Any, options: Options) -> None:
        super().__init__(model, options)
        self.compilations = 0
        self._compiled_structure: Hashable = None  # that the program was made under
        self._programs: dict[Hashable, Any] = {}
        self._constants: list[Tensor] = []
        self._volatile: set[int] = set()
        self.refresh()

    def read_version(self) -> Version:
        return Version(self.model, self._constants, self._volatile)

    @torch.inference_mode(False)
    def refresh(self) -> None:
        """Brings the program, the replays and the derived weights up to the model's version."""
        settle_adapters(self.model)
        version = self.read_version()
        if self.ranks.any("the start of a call", version.structure != self._compiled_structure):
            del version  # It would keep a second copy of each weight that is rearranged.
            arrange_weights(self.model)
            self._rebuild(Version(self.model))
            return
        if version != self.version:
            self._dequantized.clear()
        if self.graphs and version.objects != self.version.objects:
            self.graphs.clear()
        self._bind(version)
        self.version = version

    def _rebuild(self, version: Version) -> None:
        self._compiled_structure = None  # an error below must not leave the old program looking current
        self.ranks.require_same("the options of compile", self.options)
        with self.ranks.together("compiling"):
            self._compile(version.structure)
        self.ranks.require_same("their graphs", (self.program.collectives, self.rewindable))
        self._constants = [weight for weight in self.program.weights if isinstance(weight, Tensor)]
        self._recurrent = self._recurrent_layers(version)
        self._untraced = UntracedModules(self.model, self.program)
        self._ropes = [module for module in version.modules.values() if depends_on_length(module)]
        self._dequantized: dict[Hashable, Tensor] = {}
        self._size_memory()
        self._bind(version)
        self._volatile = version.guards.broken_by(lambda: probe(self))  # such as a hook that counts its calls
        if self.options.deterministic:
            check_invariance(self)
        self._warm_up()
        self.version = self.read_version()
        self._compiled_structure = self.version.structure

    def _compile(self, structure: Hashable) -> None:
        placement = placement_of(self.model)
        self.device = placement.main
        backend = self.backend = choose_backend(self.options.backend, self.device)
        in_one_place = placement.in_one_place and not self.ranks
        native = (backend, self.options.compiler) == ("cpu", "inductor") and in_one_place
        self._replays_on_cpu = native and self.options.cpu_graphs
        kernels = backend + INVARIANT * self.options.deterministic
        self.program = program_for(self.model, structure, kernels, self.options.custom_passes, self._programs)
        if self.options.deterministic and (path := next(iter(self.program.untraced), None)):
            raise UnsupportedModelError(
                f"deterministic=True cannot hold for {path}: it runs untraced, on torch's own kernels. "
                "mixpass.explain(model) says how to write it so that it fuses"
            )
        capturable = in_one_place and not offloads_experts(self.model)
        self._replays_on_gpu = takes_cuda_graphs(self.options, self.device, capturable)
        if strange := {cache.dtype for cache in self.program.caches} - KERNEL_DTYPES:
            raise UnsupportedModelError(f"mixpass computes in float32, bfloat16 or float16, not {strange.pop()}")
        self.vocab_size, self.rewindable = self.program.vocab_size, self.program.rewindable
        default_tokens = GPU_BATCH_TOKENS if self.device.type == "cuda" else CPU_BATCH_TOKENS
        self.batch_max_tokens = self.options.batch_max_tokens or default_tokens
        self._most_tokens = max(self.batch_max_tokens, default_tokens)  # smaller budgets share the compiled code
        self._takes_embeddings: bool | None = None
        load_backend(backend)
        subgraphs, compiler = self.program.partition.subgraphs, self.options.compiler
        if self.options.deterministic:
            self._subgraphs = lower_invariantly(subgraphs, compiler)
        else:
            self._subgraphs = lower(subgraphs, compiler, self._most_tokens)
        self.compilations += len(self._subgraphs)

    def _warm_up(self) -> None:
        """On a GPU, no request is to wait for Triton or for a capture. The probe saw only an unquantised cache."""
        page_size = self.options.page_size
        if self.device.type == "cpu":
            keep_freed_memory()
        if (self.backend, self.device.type) == ("triton", "cuda"):
            small = copy.copy(self)
            small.resize(max_cache_tokens=page_size, max_running_requests=1, cuda_graphs=False)
            small.run(Batch([Chunk([0], 0, [0], 0, 1, 1)], decodes=0))
        self.capture_usual_graphs()

    def _recurrent_layers(self, version: Version) -> list[RecurrentLayer]:
        devices, sites = placement_of(self.model).devices, self.program.recurrent
        with torch.autocast(self.device.type, enabled=False):
            layer = StepwiseLayer if self.options.deterministic else RecurrentLayer
            return [layer(site, version.modules[site.path], devices.get(site.path, self.device)) for site in sites]

    def _bind(self, version: Version) -> None:
        """Derives weights afresh even if the version is the same, since a write through `.data` does not show in it."""
        held: dict[str, Any] = version.tensors | version.offloaded
        weights = [held[weight] if isinstance(weight, str) else weight for weight in self.program.weights]
        self._weights = [local_part(each).detach() if isinstance(each, Tensor) else each for each in weights]
        self._modules = self._untraced.bind(version)
        paths = zip(self.program.weights, self._weights, strict=True)
        frozen = {id(weight): path for path, weight in paths if isinstance(path, str) and path in version.frozen}

        def dequantize(codes: Tensor, scales: Tensor, *settings: Any) -> Tensor:
            """A frozen weight is dequantized once for each version."""
            if id(codes) not in frozen:
                return ops.dequantize(codes, scales, *settings)
            if (plain := self._dequantized.get(key := (frozen[id(codes)], *settings))) is None:
                plain = self._dequantized[key] = ops.dequantize(codes, scales, *settings)
            return plain

        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            self._derived = self.program.partition.derive(self._weights, dequantize)
        if self.graphs:
            self._derived = self.graphs.rebind(self._weights, self._derived)

    def takes_embeddings(self) -> bool:
        """Whether `inputs_embeds` can stand for ids. It is checked on first use, since that costs two forwards."""
        if self._takes_embeddings is None:
            self._takes_embeddings = self.program.takes_embeddings and embeddings_stand_for_ids(self)
        return self._takes_embeddings

    def rope_regime(self, length: int) -> Hashable:
        """A key that is equal for lengths that get the same rope."""
        return tuple(regime(module, length) for module in self._ropes)
