"""Which experts each token was sent to, for the requests that ask."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mixpass.compiler.passes.export_routing import Router
from mixpass.compiler.pipeline import Program
from mixpass.errors import RequestError
from mixpass.runtime.execution.batch import Chunk


class Routing:
    """One request's expert ids, by position. Those past its accepted tokens are of drafts."""

    def __init__(self, program: Program) -> None:
        if path := next(iter(program.untraced), None):
            raise RequestError(f"return_routed_experts cannot see into {path}, which runs untraced")
        if not (routers := program.routers):
            raise RequestError("return_routed_experts needs a model with routed experts")
        if path := next((router.path for router in routers if not router.top_k), None):
            raise RequestError(f"return_routed_experts finds no one tensor of expert ids [tokens, top-k] in {path}")
        if len(widths := {router.top_k for router in routers}) > 1:
            raise RequestError(f"return_routed_experts needs one top-k in all layers, not {sorted(widths)}")
        self._shape, self._bytes = (len(routers), routers[0].top_k), bytearray()
        self._token_bytes = len(routers) * routers[0].top_k * np.dtype(np.int32).itemsize

    def __len__(self) -> int:
        return len(self._bytes) // self._token_bytes

    def write(self, position: int, ids: np.ndarray) -> None:
        self._bytes[position * self._token_bytes :] = ids.tobytes()

    def first(self, tokens: int) -> Tensor:
        ids = np.frombuffer(self._bytes[: tokens * self._token_bytes], np.int32)
        return torch.from_numpy(ids.reshape(-1, *self._shape).astype(np.int64))


class RoutingByPage:
    """The expert ids of the tokens in the cache's pages. A prefix hit reads here those of the tokens that it skips.

    Requests that ask for routing share pages only with each other, so every page that they find was written here.
    """

    def __init__(self, page_size: int) -> None:
        self._page_size, self._pages = page_size, dict[int, np.ndarray]()

    def clear(self) -> None:
        self._pages = {}

    def write(self, chunks: Sequence[Chunk], routers: Sequence[Router], results: Sequence[Tensor]) -> None:
        """`chunks` are all of a step's, and `results` its routers'. It synchronizes with the device once."""
        flat = torch.cat([ids.flatten() for ids in results]).cpu().split([ids.numel() for ids in results])
        layers = [ids.view(-1, router.top_k).numpy() for ids, router in zip(flat, routers, strict=True)]
        row = hidden_row = 0
        for chunk in chunks:
            if chunk.keeps_routing:
                starts = (hidden_row if router.trimmed else row for router in routers)
                own = [ids[at : at + len(chunk.tokens)] for ids, at in zip(layers, starts, strict=True)]
                for position, ids in enumerate(np.stack(own, 1), chunk.start):
                    page, offset = chunk.pages[position // self._page_size], position % self._page_size
                    if not offset:  # The model's layers may have changed since the page was last used.
                        self._pages[page] = np.empty((self._page_size, *ids.shape), np.int32)
                    self._pages[page][offset] = ids
            row, hidden_row = row + len(chunk.tokens), hidden_row + chunk.hidden_rows

    def read(self, pages: Sequence[int], start: int, end: int) -> np.ndarray:
        first, offset = divmod(start, self._page_size)
        held = [self._pages[page] for page in pages[first : -(-end // self._page_size)]]
        return np.concatenate(held)[offset : offset + end - start]
