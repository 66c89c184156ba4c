"""Runs steps: it owns the compiled program, the weights bound to it, and the cache."""

import copy
import dataclasses
from collections.abc import Hashable
from typing import Any

import psutil
import torch
from torch import Tensor

from mixpass.backends import choose_backend, load_backend
from mixpass.compiler.lower import lower
from mixpass.compiler.programs import program_for
from mixpass.config import Options
from mixpass.errors import ConfigError, RequestError
from mixpass.kernels.layout import FP8, CacheLayout
from mixpass.model import context_length, model_device, named_tensors, structure
from mixpass.rope import depends_on_length, regime
from mixpass.runtime.batch import Batch
from mixpass.runtime.inputs import step_inputs
from mixpass.runtime.probe import probe

CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 512, 8192
CPU_MEMORY_SHARE, GPU_MEMORY_SHARE = 0.5, 0.7  # of what is free; the rest is for activations and the caller
MAX_SLOTS = 2**31 - 1


class Runner:
    def __init__(self, model: Any, options: Options) -> None:
        self.model, self.options = model, options
        self.compilations = 0
        self.rewindable = True
        self.hidden_states = torch.empty(0)
        self._structure: Hashable = None
        self._caches: list[Tensor] = []
        self.refresh()

    def refresh(self) -> bool:
        """Binds the live weights. Returns whether the model had changed so much that it was compiled again."""
        current = structure(self.model)
        changed = current != self._structure
        if changed:
            self._structure = None  # an error below must not leave the old program looking current
            self._compile(current)
        self._bind()
        if changed:
            probe(self)
            self._structure = current
        return changed

    def _compile(self, current: Hashable) -> None:
        self.release()
        self.device = model_device(self.model)
        backend = choose_backend(self.options.backend, self.device)
        self.program = program_for(self.model, current, backend)
        self.vocab_size = self.program.vocab_size
        self._size_cache()
        load_backend(backend)
        default_tokens = GPU_BATCH_TOKENS if self.device.type == "cuda" else CPU_BATCH_TOKENS
        self.batch_max_tokens = self.options.batch_max_tokens or default_tokens
        self.most_tokens = max(self.batch_max_tokens, default_tokens)  # smaller budgets share the compiled code
        self._pieces = lower(self.program.partition.pieces, self.options.compiler, self.most_tokens)
        self.compilations += len(self._pieces)

    def _bind(self) -> None:
        tensors = named_tensors(self.model)
        weights = (tensors[weight] if isinstance(weight, str) else weight for weight in self.program.weights)
        self._weights = [weight.detach() for weight in weights]
        self._modules = dict(self.model.named_modules())
        self._ropes = list(filter(depends_on_length, self._modules.values()))
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            self._derived = self.program.partition.derive(self._weights)

    def _size_cache(self) -> None:
        options = self.options
        quantized = options.kv_cache_dtype == "fp8"
        self._layouts = [
            CacheLayout(rank, rope, FP8 if quantized else dtype) for rank, rope, dtype in self.program.caches
        ]
        self.cache_bytes_per_token = sum(layout.bytes_per_token for layout in self._layouts)
        tokens = options.max_cache_tokens
        if tokens is None:
            if self.device.type == "cuda":
                budget = GPU_MEMORY_SHARE * torch.cuda.mem_get_info(self.device)[0]
            else:
                budget = CPU_MEMORY_SHARE * psutil.virtual_memory().available
            # Twice the context, since transformers lets a sequence outgrow it.
            useful = max(options.max_running_requests, Options.max_running_requests) * 2 * context_length(self.model)
            tokens = min(int(budget) // self.cache_bytes_per_token, max(useful, options.page_size), MAX_SLOTS)
        if not options.page_size <= tokens <= MAX_SLOTS:
            raise ConfigError(
                f"a cache must hold from one page ({options.page_size} tokens) to {MAX_SLOTS}, not {tokens}"
            )
        self.num_pages = tokens // options.page_size

    def unquantized(self, requests: int, length: int) -> "Runner":
        """A runner on the same program, with a cache of its own that is never quantised."""
        other = copy.copy(self)
        page_size = Options.page_size
        tokens = requests * -(-length // page_size) * page_size
        other.options = dataclasses.replace(
            self.options,
            kv_cache_dtype="auto",
            page_size=page_size,
            max_cache_tokens=tokens,
            max_running_requests=requests,
        )
        other.release()
        other._size_cache()
        return other

    def release(self) -> None:
        """Frees the cache; the next step allocates it again."""
        self._caches = []

    def _allocate(self) -> None:
        slots = self.num_pages * self.options.page_size
        try:
            self._caches = [layout.allocate(slots, self.device) for layout in self._layouts]
        except RuntimeError as error:
            gigabytes = slots * self.cache_bytes_per_token / 1e9
            raise ConfigError(
                f"no memory for a cache of {slots} tokens ({gigabytes:.1f} GB): lower max_cache_tokens"
            ) from error

    def rope_regime(self, length: int) -> Hashable:
        return tuple(regime(module, length) for module in self._ropes)

    @torch.inference_mode(False)
    @torch.no_grad()
    def run(self, batch: Batch) -> tuple[Tensor, int]:
        """The logits [rows that asked for them, vocabulary], and the number of tokens dequantised."""
        if not self._caches:
            self._allocate()
        program, options = self.program, self.options
        step, dequantized = step_inputs(batch, program.kinds, options.page_size, options.split_decode_attn, self.device)
        if step["embeddings"] is not None and not program.takes_embeddings:
            raise RequestError("this model reads its token ids after the embedding, so it cannot take inputs_embeds")
        with torch.autocast(self.device.type, enabled=False):
            logits, hidden_states = program.partition.main.forward(
                step, self._weights, self._derived, self._caches, self._pieces, program.calls, self._modules
            )
        self.hidden_states = hidden_states[0]
        return logits[0, : sum(chunk.logit_rows for chunk in batch.chunks)], dequantized
