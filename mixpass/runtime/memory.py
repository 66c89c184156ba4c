"""All that requests leave behind from one step to the next: the caches, window pages and recurrent states."""

from collections.abc import Sequence
from typing import Any

import psutil
import torch
from torch import Tensor

from mixpass.cache import CacheSpec
from mixpass.config import Options
from mixpass.errors import ConfigError
from mixpass.scheduling import windows

CPU_MEMORY_SHARE, GPU_MEMORY_SHARE = 0.5, 0.7  # of what is free; the rest is for activations and the caller
MAX_SLOTS = 2**31 - 1


def _budget(device: torch.device) -> float:
    if device.type == "cuda":
        return GPU_MEMORY_SHARE * torch.cuda.mem_get_info(device)[0]
    return float(CPU_MEMORY_SHARE * psutil.virtual_memory().available)


class Memory:
    """Sized at once, and allocated when first used."""

    def __init__(
        self, specs: Sequence[CacheSpec], options: Options, device: torch.device, context: int, batch_tokens: int
    ) -> None:
        self._specs, self._device = specs, device
        self._seats, self._batch_tokens = options.max_running_requests, batch_tokens
        self.release()
        page_size = options.page_size
        self._per_page = [
            windows.PAGE_SIZE if spec.space.window else spec.space.slots_per_page(page_size) for spec in specs
        ]
        quantized = options.kv_cache_dtype == "fp8"
        self._layouts = [spec.layout(quantized, size) for spec, size in zip(specs, self._per_page, strict=True)]
        page_bytes = self._bytes(1) - self._bytes(0)
        self.bytes_per_token = round(page_bytes / page_size)
        if options.max_cache_tokens is None:
            # Twice the context, since transformers lets a sequence outgrow it.
            useful = max(self._seats, Options.max_running_requests) * 2 * context
            affordable = int(_budget(device) - self._bytes(0)) // max(1, page_bytes)
            self.num_pages = min(affordable, -(-useful // page_size), MAX_SLOTS // page_size)
        else:
            self.num_pages = options.max_cache_tokens // page_size
        if self.num_pages < 1:
            raise ConfigError("there is no memory for one page of cache: lower page_size or max_running_requests")
        if self.num_pages * page_size > MAX_SLOTS:
            raise ConfigError(f"max_cache_tokens can be at most {MAX_SLOTS}")

    def _slots(self, num_pages: int) -> list[int]:
        pages = (self.windows[spec.space.window].size if spec.space.window else num_pages for spec in self._specs)
        return [count * size for count, size in zip(pages, self._per_page, strict=True)]

    def _bytes(self, num_pages: int) -> int:
        return sum(
            slots * layout.bytes_per_token for slots, layout in zip(self._slots(num_pages), self._layouts, strict=True)
        )

    def release(self) -> None:
        self._caches: list[Tensor] = []
        sizes = {spec.space.window for spec in self._specs} - {0}
        self.windows = {size: windows.WindowPages(size, self._seats, self._batch_tokens) for size in sizes}
        self.states: dict[Any, Any] = {}

    @property
    def caches(self) -> list[Tensor]:
        if not self._caches:
            sized = zip(self._layouts, self._slots(self.num_pages), strict=True)
            try:
                self._caches = [layout.allocate(slots, self._device) for layout, slots in sized]
            except RuntimeError as error:
                gigabytes = self._bytes(self.num_pages) / 1e9
                raise ConfigError(f"no memory for a cache of {gigabytes:.1f} GB: lower max_cache_tokens") from error
        return self._caches
