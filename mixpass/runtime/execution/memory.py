"""The state that outlives a step: the caches, window pages and recurrent states."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mixpass.config import Options
from mixpass.errors import ConfigError
from mixpass.hf.loading.footprint import free_bytes
from mixpass.hf.ranks import ALONE, Ranks
from mixpass.ops.cache import CacheSpec
from mixpass.scheduling import windows

CPU_MEMORY_SHARE, GPU_MEMORY_SHARE = 0.5, 0.7  # of what is free; the rest is for activations and the caller
MAX_SLOTS = 2**31 - 1


def _budget(device: torch.device, reserved: int, ranks: Ranks, most: float) -> float:
    if device.type == "cuda":
        return min(most, GPU_MEMORY_SHARE) * (free_bytes(device) - reserved)
    # The ranks may all be on this host.
    return min(most, CPU_MEMORY_SHARE) * (free_bytes(device) - reserved) / max(1, len(ranks.members))


class Memory:
    """Sized at once, and allocated when first used. `reserved` is the room that offloaded weights need, by device."""

    def __init__(
        self,
        specs: Sequence[CacheSpec],
        options: Options,
        device: torch.device,
        context: int,
        batch_tokens: int,
        reserved: Mapping[torch.device, int] | None = None,
        ranks: Ranks = ALONE,
        share: float = 1.0,
    ) -> None:
        self._specs, self._devices = specs, [spec.device or device for spec in specs]
        self._state_slots, self._batch_tokens, self._ranks = options.max_running_requests, batch_tokens, ranks
        self.release()
        page_size = options.page_size
        self._per_page = [
            windows.PAGE_SIZE if spec.space.window else spec.space.slots_per_page(page_size) for spec in specs
        ]
        quantized = options.kv_cache_dtype == "fp8"
        self._layouts = [spec.layout(quantized, size) for spec, size in zip(specs, self._per_page, strict=True)]
        self.bytes_per_token = round((self._bytes(1) - self._bytes(0)) / page_size)
        if options.max_cache_tokens is None:
            # Twice the context, since transformers lets a sequence outgrow it.
            useful = max(self._state_slots, Options.max_running_requests) * 2 * context
            budgets = {each: _budget(each, (reserved or {}).get(each, 0), ranks, share) for each in set(self._devices)}
            affordable = min(self._pages_within(budget, each) for each, budget in budgets.items())
            self.num_pages = min(affordable, -(-useful // page_size), MAX_SLOTS // page_size)
        else:
            self.num_pages = options.max_cache_tokens // page_size
        self.num_pages = min(ranks.gather("the size of the cache", self.num_pages))
        if self.num_pages < 1:
            raise ConfigError("there is no memory for one page of cache: lower page_size or max_running_requests")
        if self.num_pages * page_size > MAX_SLOTS:
            raise ConfigError(f"max_cache_tokens can be at most {MAX_SLOTS}")

    def _slots(self, num_pages: int) -> list[int]:
        pages = (self.windows[spec.space.window].size if spec.space.window else num_pages for spec in self._specs)
        return [count * size for count, size in zip(pages, self._per_page, strict=True)]

    def _bytes(self, num_pages: int, device: torch.device | None = None) -> int:
        sized = zip(self._layouts, self._slots(num_pages), self._devices, strict=True)
        return sum(slots * layout.bytes_per_token for layout, slots, at in sized if device in (None, at))

    def _pages_within(self, budget: float, device: torch.device) -> int:
        fixed = self._bytes(0, device)
        return int(budget - fixed) // max(1, self._bytes(1, device) - fixed)

    def release(self) -> None:
        self._caches: list[Tensor] = []
        sizes = {spec.space.window for spec in self._specs} - {0}
        self.windows = {size: windows.WindowPages(size, self._state_slots, self._batch_tokens) for size in sizes}
        self.states: dict[Any, Any] = {}

    @property
    def caches(self) -> list[Tensor]:
        if not self._caches:
            with self._ranks.together("allocating the cache"):
                caches = self._allocate()
            self._caches = caches  # on every rank or on none
        return self._caches

    def _allocate(self) -> list[Tensor]:
        sized = zip(self._layouts, self._slots(self.num_pages), self._devices, strict=True)
        try:
            return [layout.allocate(slots, device) for layout, slots, device in sized]
        except RuntimeError as error:
            gigabytes = self._bytes(self.num_pages) / 1e9
            raise ConfigError(f"no memory for a cache of {gigabytes:.1f} GB: lower max_cache_tokens") from error
