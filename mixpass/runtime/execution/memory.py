"""The state that outlives a step: the caches, window pages and recurrent states."""

import warnings
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from mixpass.config import Options
from mixpass.errors import ConfigError
from mixpass.hf.loading.footprint import free_bytes
from mixpass.hf.ranks import ALONE, Ranks
from mixpass.hf.recurrent import RecurrentLayer
from mixpass.ops.addressing import Space
from mixpass.ops.cache import CacheSpec
from mixpass.runtime.execution.batch import Chunk
from mixpass.runtime.execution.snapshots import Extent, SnapshotStore, as_pages
from mixpass.runtime.execution.states import RecurrentStates, state_parts
from mixpass.scheduling import windows

CPU_MEMORY_SHARE, GPU_MEMORY_SHARE = 0.5, 0.7  # of what is free; the rest is for activations and the caller
STATE_SHARE = 0.5  # of that, the most that windows and recurrent states take
MAX_SLOTS = 2**31 - 1
# A model whose layers all keep windows or states still needs pages, for its snapshots.
SNAPSHOT_CACHE = CacheSpec(256, 0, torch.float32, Space(), quantizable=False)


def _budget(device: torch.device, reserved: int, ranks: Ranks, most: float) -> float:
    if device.type == "cuda":
        return min(most, GPU_MEMORY_SHARE) * (free_bytes(device) - reserved)
    # The ranks may all be on this host.
    return min(most, CPU_MEMORY_SHARE) * (free_bytes(device) - reserved) / max(1, len(ranks.members))


class Memory:
    """The caches are sized at once, and allocated on first use. `reserved` is for offloaded weights, by device."""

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
        recurrent: Sequence[RecurrentLayer] = (),
    ) -> None:
        if all(spec.space.window for spec in specs):
            specs = [*specs, SNAPSHOT_CACHE]
        self._specs, self._devices = specs, [spec.device or device for spec in specs]
        self._recurrent, self._batch_tokens, self._ranks = recurrent, batch_tokens, ranks
        self.state_slots = options.max_running_requests
        page_size = options.page_size
        self._per_page = [
            windows.PAGE_SIZE if spec.space.window else spec.space.slots_per_page(page_size) for spec in specs
        ]
        quantized = options.kv_cache_dtype == "fp8"
        self._layouts = [spec.layout(quantized, size) for spec, size in zip(specs, self._per_page, strict=True)]
        self._plan_snapshots()
        self.bytes_per_token = round((self._bytes(1) - self._bytes(0)) / page_size)
        if options.max_cache_tokens is None:
            # Twice the context, since transformers lets a sequence outgrow it.
            useful = max(self.state_slots, Options.max_running_requests) * 2 * context
            devices = {*self._devices, *(part.device for part in self._states.values())}
            budgets = {each: _budget(each, (reserved or {}).get(each, 0), ranks, share) for each in devices}
            self._fit_state_slots(budgets)
            affordable = min(self._pages_within(budget, each) for each, budget in budgets.items())
            self.num_pages = min(affordable, -(-useful // page_size), MAX_SLOTS // page_size)
        else:
            self.num_pages = options.max_cache_tokens // page_size
        self.num_pages = min(ranks.gather("the size of the cache", self.num_pages))
        if self.num_pages < 1:
            raise ConfigError("there is no memory for one page of cache: lower page_size or max_running_requests")
        if self.num_pages * page_size > MAX_SLOTS:
            raise ConfigError(f"max_cache_tokens can be at most {MAX_SLOTS}")
        self.state_bytes = self._bytes(0)
        self.release()

    def _plan_snapshots(self) -> None:
        self._states = state_parts(self._recurrent)
        parts, shares = dict(self._states), []
        sized = zip(self._specs, self._layouts, self._per_page, self._devices, strict=True)
        for number, (spec, layout, slots, device) in enumerate(sized):
            size = layout.allocate(slots, "meta").nbytes
            if window := spec.space.window:
                parts[number] = Extent(windows.pages_in_snapshot(window) * size, device)
            else:
                shares.append(Extent(size, device))
        self._store = SnapshotStore(parts, shares)
        self.snapshot_pages = max(self._ranks.gather("the size of a snapshot", self._store.pages))

    def _fit_state_slots(self, budgets: Mapping[torch.device, float]) -> None:
        wanted = self.state_slots
        while self.state_slots > 1 and any(self._bytes(0, at) > STATE_SHARE * most for at, most in budgets.items()):
            self.state_slots -= -(-self.state_slots // 16)
        self.state_slots = min(self._ranks.gather("the number of state slots", self.state_slots))
        if self.state_slots < wanted != Options.max_running_requests:
            warnings.warn(
                f"there is memory for the windows and recurrent states of {self.state_slots} requests, so "
                f"max_running_requests={wanted} will not be reached",
                stacklevel=2,
            )

    def _pages(self, num_pages: int) -> list[int]:
        sizes = (spec.space.window for spec in self._specs)
        return [windows.pool_size(size, self.state_slots, self._batch_tokens) if size else num_pages for size in sizes]

    def _bytes(self, num_pages: int, device: torch.device | None = None) -> int:
        sized = zip(self._layouts, self._pages(num_pages), self._per_page, self._devices, strict=True)
        caches = [Extent(pages * slots * layout.bytes_per_token, at) for layout, pages, slots, at in sized]
        states = [Extent(self.state_slots * size, at) for size, at in self._states.values()]
        return sum(size for size, at in (*caches, *states) if device in (None, at))

    def _pages_within(self, budget: float, device: torch.device) -> int:
        fixed = self._bytes(0, device)
        return int(budget - fixed) // max(1, self._bytes(1, device) - fixed)

    def release(self) -> None:
        self._caches: list[Tensor] = []
        self._store.caches, self._window_caches = [], dict[int, dict[int, Tensor]]()
        self.states = RecurrentStates(self._recurrent, self.state_slots, self._store)
        self._empty_state_slots()

    def _empty_state_slots(self) -> None:
        sizes = {spec.space.window for spec in self._specs} - {0}
        self.windows = {size: windows.WindowPages(size, self.state_slots, self._batch_tokens) for size in sizes}
        self.states.empty_slots()
        self._half_moved = False

    @property
    def caches(self) -> list[Tensor]:
        return self._caches or self._allocate()

    def _allocate(self) -> list[Tensor]:
        pages = self._pages(self.num_pages)
        sized = zip(self._layouts, pages, self._per_page, self._devices, strict=True)
        with self._ranks.together("allocating the cache"):
            try:
                caches = [layout.allocate(count * slots, device) for layout, count, slots, device in sized]
                self.states.allocate()
            except RuntimeError as error:
                raise ConfigError(
                    f"no memory for a cache of {self._bytes(self.num_pages) / 1e9:.1f} GB: lower max_cache_tokens"
                    + " or max_running_requests" * bool(self.state_bytes)
                ) from error
        self._store.caches = []
        for number, (spec, cache, count) in enumerate(zip(self._specs, caches, pages, strict=True)):
            if spec.space.window:
                self._window_caches.setdefault(spec.space.window, {})[number] = as_pages(cache, count)
            else:
                self._store.caches.append(as_pages(cache, count))
        self._caches = caches  # on every rank or on none
        return caches

    def start_step(self, chunks: Sequence[Chunk]) -> dict[int, list[windows.Held]]:
        """Brings each chunk's state to its start. Returns the chunks' pages in each size of window."""
        if not self.snapshot_pages:
            return {}
        if not self._caches:
            self._allocate()
        if self._half_moved:  # Two slots may share a page or a row. After an interrupt, every request starts anew.
            self._empty_state_slots()
        self._half_moved = True
        self._store.start_step()
        if self._recurrent:
            self.states.start_step(chunks)
        spans = [
            (chunk.state_slot, chunk.start, chunk.start + len(chunk.tokens), chunk.drafts, bool(chunk.restore))
            for chunk in chunks
        ]
        held = {size: pool.advance(spans) for size, pool in self.windows.items()}
        self._half_moved = False
        for chunk in chunks:
            for part, cache, index in self._window_before(chunk.state_slot, chunk.start) if chunk.restore else ():
                rows = self._store.read(part, chunk.restore, cache.new_empty(len(index), cache.shape[1]))
                cache.index_copy_(0, index, rows)
        return held

    def end_step(self, chunks: Sequence[Chunk]) -> None:
        """Saves the windows. The recurrent layers have saved their states as they ran."""
        for chunk in chunks if self.windows else ():
            for position, pages in chunk.saves:
                for part, cache, index in self._window_before(chunk.state_slot, position):
                    self._store.write(part, pages, cache.index_select(0, index))

    def _window_before(self, state_slot: int, position: int) -> Iterator[tuple[int, Tensor, Tensor]]:
        for size, pool in self.windows.items():
            pages = pool.before(state_slot, position)
            for part, cache in self._window_caches[size].items():
                yield part, cache, self._store.index(pages, cache.device)
