"""Captures CUDA graphs, and says how many rows a graph is padded to."""

import threading
from collections.abc import Callable
from contextlib import suppress

import torch

from mixpass.runtime.execution.collector import collector_paused

_capturing = threading.Lock()  # torch allows one capture at a time in a process


def rows_bucket(rows: int, most: int) -> int:
    """1, 2, 4, 8, 12, 16, 24, 32, 48 and so on, and `most`."""
    power = 1 << (rows - 1).bit_length()
    return min(most, power * 3 // 4 if 8 < rows <= power * 3 // 4 else power)


def rows_buckets(most: int) -> list[int]:
    """The largest comes first, so that the others fit in its working memory."""
    return sorted({rows_bucket(rows, most) for rows in range(1, most + 1)}, reverse=True)


class GraphPool:
    """Its graphs share their working memory, and so must never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._first: torch.cuda.CUDAGraph | None = None  # torch cannot capture into a pool that lost all its graphs

    def _driver_bytes(self) -> int:
        """What is in use outside torch's allocator, and so outside the working memory."""
        free, total = torch.cuda.mem_get_info(self._device)
        return total - free - torch.cuda.memory_reserved(self._device)

    def capture(self, work: Callable[[], object]) -> tuple[Callable[[], None], int]:
        """The replay and its own bytes. Nothing runs on the device, so the warm-up must have compiled every kernel."""
        # `torch.cuda.graph` would synchronize and empty the allocator's cache for each of a thousand graphs. The
        # collector might free an old engine's graphs, which CUDA forbids during a capture.
        with _capturing, torch.cuda.device(self._device), collector_paused():
            if self._first is None:
                torch.cuda.empty_cache()  # A capture can neither use nor free cached memory, or that of old pools.
            torch.cuda.current_blas_handle()  # Each thread makes its own, which it cannot do in a capture.
            graph, before = torch.cuda.CUDAGraph(), self._driver_bytes()
            with torch.cuda.stream(self._stream):
                self._reset_stream()
                try:
                    # Other threads may use the device meanwhile, as `submit` does.
                    graph.capture_begin(self._pool, capture_error_mode="thread_local")
                    work()
                    graph.capture_end()
                except BaseException:
                    with suppress(RuntimeError):
                        graph.capture_end()
                    with suppress(RuntimeError):
                        self._reset_stream()
                    raise
            self._first = self._first or graph
            return graph.replay, max(0, self._driver_bytes() - before)

    def _reset_stream(self) -> None:
        """Captures a tiny graph and frees it, for two effects.

        Freeing any graph frees its stream's cuBLAS workspace, and pools may share a stream. So the next capture takes
        a new workspace from this pool, which outlasts its graphs. And after a capture that failed, torch refuses to
        draw random numbers until another one has ended well.
        """
        graph, scratch = torch.cuda.CUDAGraph(), torch.empty(1, device=self._device)
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            scratch.zero_()
        finally:
            graph.capture_end()
