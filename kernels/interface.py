"""What every backend implements, and the arguments that its kernels share.

Shapes: T query rows, H heads, L latents a token, R requests, N workspace rows. Activations are fp32, bf16 or fp16, and
may have any strides as long as the last is 1. `rope` may be 0. Index tensors are contiguous int32, on the kernel's
device.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from mixpass.kernels.layout import Layout
from mixpass.kernels.weights import Packed, Weight

KERNEL_DTYPES = {torch.float32, torch.bfloat16, torch.float16}
HASH_FACTORS = 0x1E3779B1, 0x7FEB352D, 0x2C1B3C6D  # odd, so that multiplying by them loses no bit
# It ends the name of a backend's batch-invariant form, in which a row's bits depend on nothing but that row.
INVARIANT = "-invariant"
# Of an expert's gate. The C++ kernels number them in this order.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
}


@dataclass(frozen=True)
class Rows:
    """Which keys each packed query row reads.

    Request `r` owns rows `query_starts[r]:query_starts[r + 1]`, which are the last of its `lengths[r]` tokens. A row
    reads its request's keys up to its own; with a `window`, only the last `window` of those. With `indices` it reads
    the slots (in prefill, the workspace rows) listed there instead, where -1 stands for none.
    """

    query_starts: Tensor  # [R + 1], from 0 to T
    lengths: Tensor  # [R]
    max_queries: int  # host-side bounds over the requests, so that no launcher waits for the device
    max_length: int
    window: int = 0
    indices: Tensor | None = None  # [T, top-k], or [T, L, top-k] if each latent has its own list


@dataclass(frozen=True)
class PagedKeys:
    """Token `i` of request `r` is in slot `page_table[r, i // page_size] * page_size + i % page_size`."""

    cache: Tensor
    layout: Layout
    page_table: Tensor  # [R, pages]; entries for pages that no row reads hold anything
    page_size: int  # any size from 1


@dataclass(frozen=True)
class WorkspaceKeys:
    """Token `i` of request `r` is in row `starts[r] + i`.

    In the absorbed form `keys` holds the latents, which are the values too. In the expanded form each head has its own
    keys and `values`, and `Rows.indices` is not taken.
    """

    keys: Tensor  # absorbed [N, L, rank], expanded [N, H, nope]
    rope: Tensor  # [N, rope], or [N, L, rope] if each latent has its own
    values: Tensor | None  # absorbed None, expanded [N, H, value]
    starts: Tensor  # [R]


class Backend(Protocol):
    """A module of kernels.

    Both attention kernels score a key as `scale * (query . key + query_rope . key_rope)`. They return the output
    [T, H, width of a value] in the query's dtype, and the scores' natural log-sum-exp [T, H] in fp32. A row with no
    key gives 0 and -inf. Slots that no row reads may hold NaN. The query's dtype need not be the keys'.

    Each H / L consecutive heads read one latent. A `query` of width 0 leaves the latent out of the score, and that is
    ordinary attention: the latent is a KV head's value, and the rope key is its key. A positive `softcap` turns a score
    into `softcap * tanh(score / softcap)`.
    """

    def write_cache(self, cache: Tensor, layout: Layout, latent: Tensor, rope: Tensor, slots: Tensor) -> None:
        """Stores latent [T * L, rank] and rope [T * L, rope] in slots [T]. What is not finite must read back so."""

    def read_cache(self, cache: Tensor, layout: Layout, slots: Tensor) -> Tensor:
        """The workspace [N * L, rank + rope] of slots [N], in `layout.workspace_dtype`."""

    def decode(
        self, query: Tensor, query_rope: Tensor, keys: PagedKeys, rows: Rows, scale: float, softcap: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Absorbed attention of query [T, H, rank or 0] and query_rope [T, H, rope], on the cache in place."""

    def prefill(
        self, query: Tensor, query_rope: Tensor, keys: WorkspaceKeys, rows: Rows, scale: float, softcap: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Attention of query [T, H, rank, nope or 0] and query_rope [T, H, rope] on a workspace."""

    def index_scores(
        self, query: Tensor, weights: Tensor, keys: PagedKeys, requests: Tensor, counts: Tensor, width: int
    ) -> Tensor:
        """An indexer's scores [T, width] in fp32, never holding a rows x heads x keys tensor.

        Row `t` of query [T, H, rank] scores key `i` of request `requests[t]` as the sum over heads of fp32 weights
        [T, H] times relu(query . key), and as -inf from `counts[t]` on. The keys have a `CacheLayout` with no rope.
        """

    def linears(self, x: Tensor, weights: Sequence[Weight], biases: Sequence[Tensor | None]) -> list[Tensor]:
        """x [T, in] times each weight [out, in], plus its bias [out]. All that is not packed has one dtype."""

    def head_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """x [T, H, in] times each head's weight [H, out, in]. Either of the weight's last two strides is 1."""

    def routed_linear(self, x: Tensor, weight: Weight, experts: Tensor) -> Tensor:
        """Row `t` of x [T, in] times `weight[experts[t]]`, of weight [E, out, in]. `experts` is int64.

        Either of a plain weight's last two strides is 1.
        """

    def fused_experts(
        self, x: Tensor, ids: Tensor, routing: Tensor, gate_up: Weight, down: Weight, activation: str, limit: float
    ) -> Tensor:
        """Each token of x [T, hidden] through its experts ids [T, K], summed with the weights routing [T, K].

        An expert computes `down @ (activation(min(gate, limit)) * clamp(up, -limit, limit))`, where gate and up are
        the two halves of `gate_up @ x`. The weights are [E, 2 * intermediate, hidden] and [E, hidden, intermediate],
        with a last stride of 1. `ids` is int64 and `routing` fp32, both contiguous. An id outside [0, E) is another
        rank's expert: it costs nothing and adds nothing, whatever its weight.
        """

    def dequantize(self, weight: Packed, dtype: torch.dtype) -> Tensor:
        """The plain weight: each code's value times its scale in fp32, rounded once."""

    def checksum(self, words: Tensor) -> Tensor:
        """An int64 scalar from one read of int32 words [N]: the sum of each word's hash, as an unsigned number.

        A hash is one to one and depends on the word's place, so one changed word always changes the sum.
        """


def dense_shapes(x: Tensor, weights: Sequence[Tensor], *_: object) -> list[Tensor]:
    """Empty results of `linears`, for a trace. A packed weight is given by its codes."""
    return [x.new_empty(x.shape[0], weight.shape[0]) for weight in weights]


def routed_shape(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1])
