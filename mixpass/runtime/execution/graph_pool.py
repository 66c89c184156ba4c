"""Captures CUDA graphs, and says how many rows a graph is padded to."""

from collections.abc import Callable
from contextlib import suppress

import torch

from mixpass.runtime.execution.collector import collector_paused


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

    def _driver_bytes(self) -> int:
        """What is in use outside torch's allocator, and so outside the working memory."""
        free, total = torch.cuda.mem_get_info(self._device)
        return total - free - torch.cuda.memory_reserved(self._device)

    def capture(self, work: Callable[[], object]) -> tuple[Callable[[], None], int]:
        """The replay and its own bytes. Nothing runs on the device, so the warm-up must have compiled every kernel."""
        graph, before = torch.cuda.CUDAGraph(), self._driver_bytes()
        # `torch.cuda.graph` would synchronize and empty the allocator's cache for each of a thousand graphs. The
        # collector might free an old engine's graphs, which CUDA forbids during a capture.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream), collector_paused():
            torch.cuda.current_blas_handle()  # cuBLAS allocates for each new thread and stream.
            try:
                # Other threads may use the device meanwhile, as `submit` does.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                work()
                graph.capture_end()
            except BaseException:
                self._recover(graph)
                raise
        return graph.replay, max(0, self._driver_bytes() - before)

    def _recover(self, failed: torch.cuda.CUDAGraph) -> None:
        """After a capture that failed, torch refuses to draw random numbers until another one has ended well."""
        with suppress(RuntimeError):
            failed.capture_end()
        with suppress(RuntimeError):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                torch.zeros(1, device=self._device)
            finally:
                graph.capture_end()
