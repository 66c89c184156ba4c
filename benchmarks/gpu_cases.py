"""What `gpu.py` times: each kernel at DeepSeek's sizes, in bf16 on the fp8 cache, and the same work for its peers."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from mixpass.kernels import reference
from mixpass.kernels.gpu import backend
from mixpass.kernels.gpu.decode import decode_shape
from mixpass.kernels.gpu.prefill import prefill_shape
from mixpass.kernels.gpu.settings import AttentionShape
from mixpass.kernels.interface import PagedKeys, Rows, WorkspaceKeys
from mixpass.kernels.layout import FP8, CacheLayout, CompactLayout, Layout
from mixpass.kernels.router import Router, choose_experts
from mixpass.kernels.weights import Packed, WeightFormat

PAGE, CHECKED_ROWS = 64, 4
PEER_ROWS = 1024  # keeps the keys that a peer gathers below 2**31 elements
LATENT, COMPACT, INDEX_KEYS = CacheLayout(512, 64, FP8), CompactLayout(512, 64, PAGE), CacheLayout(128, 0, FP8)
FORMATS = {
    "FP8": WeightFormat("e4m3", (128, 128), torch.float32),
    "FP4": WeightFormat("e2m1", (1, 32), torch.float8_e8m0fnu),
    "INT4": WeightFormat("uint4b8", (1, 32), torch.bfloat16),
    "INT8": WeightFormat("uint8b128", (1, 32), torch.bfloat16),
}

Call = Callable[[], Tensor]
Keys = Callable[[slice], Tensor]  # of some tokens, [tokens, keys, width] in bf16


class Target(NamedTuple):
    """The speed that a kernel should reach on an H100."""

    figure: float
    unit: str  # " TFLOPS", or "% of copy"


@dataclass
class Case:
    run: Callable[..., Tensor]  # attention also takes a `tile`
    expected: Call  # the first rows of its result, from the reference implementation
    flops: int
    bytes: int  # each input read once, and each output written once
    shape: AttentionShape | None = None
    peers: dict[str, Callable[[], Call]] = field(default_factory=dict)  # the outer call prepares, and is not timed


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _ints(values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int32)


def _paged(layout: Layout, requests: int, length: int) -> tuple[PagedKeys, Tensor]:
    """Random keys in shuffled pages, and the slots [requests, length]."""
    table = _ints(torch.randperm(requests * length // PAGE)).view(requests, -1)
    slots = (table[..., None] * PAGE + _ints(torch.arange(PAGE))).flatten(1)
    cache = layout.allocate(slots.numel(), table.device)
    for own in slots:
        backend.write_cache(cache, layout, _random(length, layout.rank), _random(length, layout.rope), own)
    return PagedKeys(cache, layout, table, PAGE), slots


def _lists(places: Tensor, tokens: int, top_k: int) -> Tensor:
    """Random top-k indices for each of a request's tokens, drawn from its `places`."""
    own = places.repeat_interleave(tokens, dim=0)
    return own.gather(1, torch.rand(own.shape).topk(top_k).indices)


def _attention(kernel: str, query: Tensor, keys: Any, rows: Rows, pairs: int, value: int, key_bytes: int) -> Case:
    """An attention case. `pairs` is the number of query-key pairs, which gives its flops."""
    (tokens, heads, width), rope = query.shape, keys.layout.rope if kernel == "decode" else keys.rope.shape[1]
    queries, scale = query.split([width - rope, rope], dim=2), width**-0.5
    first = replace(rows, query_starts=rows.query_starts[:2], lengths=rows.lengths[:1])
    count = rows.max_queries
    if rows.indices is not None:
        count = min(count, CHECKED_ROWS)
        first = replace(first, indices=rows.indices[:count])
    return Case(
        lambda **tile: getattr(backend, kernel)(*queries, keys, rows, scale, **tile)[0],
        lambda: getattr(reference, kernel)(*(part[:count].float() for part in queries), keys, first, scale)[0],
        flops=2 * pairs * heads * (width + value),
        bytes=key_bytes + 2 * tokens * heads * (width + value),
        shape=(decode_shape if kernel == "decode" else prefill_shape)(queries[0], keys, rows),
    )


def _flex(query: Tensor) -> Callable[..., Any]:
    if not query.is_cuda:
        return flex_attention
    torch.compiler.reset()  # past a few shapes, it would run uncompiled
    compiled = torch.compile(flex_attention, dynamic=False)
    # Its own tiles for heads this wide do not fit in shared memory.
    narrow = {"BLOCK_M": 16, "BLOCK_N": 32, "num_stages": 1} if query.shape[-1] > 256 else None
    return functools.partial(compiled, kernel_options=narrow)


def _torch_peers(query: Tensor, rank: int, prepare: Callable[[], Keys]) -> dict[str, Callable[[], Call]]:
    """torch's own attention ops, with each token's heads as the rows of one query."""

    def peer(attend: Callable[..., Any], keys: Keys) -> Call:
        def some(rows: slice) -> Tensor:
            held = keys(rows)[:, None]
            return attend(query[rows, None], held, held[..., :rank])[:, 0]

        return lambda: torch.cat([some(slice(top, top + PEER_ROWS)) for top in range(0, len(query), PEER_ROWS)])

    return {
        "SDPA": lambda: peer(F.scaled_dot_product_attention, prepare()),
        "FlexAttention": lambda: peer(_flex(query), prepare()),
    }


def decode(heads: int, requests: int, length: int, top_k: int = 0, tokens: int = 1, layout: Layout = LATENT) -> Case:
    """A decode case. Peers get bf16 keys, except FlashMLA's top-k kernel, which reads the same fp8 cache."""
    (keys, slots), query = (
        _paged(layout, requests, length),
        _random(requests * tokens, heads, layout.rank + layout.rope),
    )
    indices = _lists(slots, tokens, top_k) if top_k else None
    rows = Rows(_ints(torch.arange(requests + 1) * tokens), _ints([length] * requests), tokens, length, 0, indices)
    pairs = len(query) * (top_k or length)
    case = _attention("decode", query, keys, rows, pairs, layout.rank, pairs * layout.bytes_per_token)

    def dequantized() -> Tensor:
        return backend.read_cache(keys.cache, layout, _ints(torch.arange(slots.numel())))

    def prepare() -> Keys:
        held = dequantized() if top_k else dequantized()[slots]
        return lambda some: held[some if indices is None else indices[some]]

    def flash_mla() -> Call:
        from flash_mla import flash_mla_with_kvcache, get_mla_metadata

        cache = (keys.cache if top_k else dequantized()).view(slots.numel() // PAGE, PAGE, 1, -1)
        sparse = {} if indices is None else {"is_fp8_kvcache": True, "indices": indices.view(requests, tokens, -1)}
        schedule = get_mla_metadata(rows.lengths, tokens * heads, 1, heads, bool(top_k), top_k or None)
        arguments = query.unflatten(0, (requests, tokens)), cache, keys.page_table, rows.lengths, layout.rank, *schedule
        return lambda: flash_mla_with_kvcache(*arguments, **sparse)[0].flatten(0, 1)

    case.peers = _torch_peers(query, layout.rank, prepare) | {"FlashMLA": flash_mla}
    return case


def top_k_prefill(heads: int, tokens: int, length: int, top_k: int) -> Case:
    held, query = _random(length, 576), _random(tokens, heads, 576)
    indices = _lists(_ints(torch.arange(length))[None], tokens, top_k)
    keys = WorkspaceKeys(held[:, None, :512], held[:, 512:], None, _ints([0]))
    rows = Rows(_ints([0, tokens]), _ints([length]), tokens, length, 0, indices)
    case = _attention("prefill", query, keys, rows, tokens * top_k, 512, held.nbytes + indices.nbytes)

    def flash_mla() -> Call:
        from flash_mla import flash_mla_sparse_fwd

        return lambda: flash_mla_sparse_fwd(query, held[:, None], indices[:, None], 576**-0.5)[0]

    case.peers = _torch_peers(query, 512, lambda: lambda some: held[indices[some]]) | {"FlashMLA": flash_mla}
    return case


def causal_prefill(heads: int, tokens: int) -> Case:
    query, nope, values = (_random(tokens, heads, width) for width in (192, 128, 128))
    keys = WorkspaceKeys(nope, _random(tokens, 64), values, _ints([0]))
    rows = Rows(_ints([0, tokens]), _ints([tokens]), tokens, tokens)
    case = _attention("prefill", query, keys, rows, tokens * (tokens + 1) // 2, 128, 2 * nope.nbytes + keys.rope.nbytes)

    def peer(attend: Callable[..., Any], **causal: Any) -> Call:
        joined = torch.cat([nope, keys.rope[:, None].expand(-1, heads, -1)], dim=2)
        operands = [part.transpose(0, 1)[None] for part in (query, joined, values)]
        return lambda: attend(*operands, **causal)[0].transpose(0, 1)

    def mask() -> Any:
        return create_block_mask(lambda _, __, row, key: row >= key, None, None, tokens, tokens, query.device)

    case.peers = {
        "SDPA": lambda: peer(F.scaled_dot_product_attention, is_causal=True),
        "FlexAttention": lambda: peer(_flex(query), block_mask=mask()),
    }
    return case


def indexer(heads: int, requests: int, length: int, tokens: int = 1) -> Case:
    (keys, _), count = _paged(INDEX_KEYS, requests, length), requests * tokens
    query, weights = _random(count, heads, 128), torch.rand(count, heads)
    owners, counts = _ints(torch.arange(count) // tokens), _ints([length] * count)
    return Case(
        lambda: backend.index_scores(query, weights, keys, owners, counts, length),
        lambda: reference.index_scores(query[:1], weights[:1], keys, owners[:1], counts[:1], length),
        flops=2 * count * length * heads * 128,
        bytes=requests * length * INDEX_KEYS.bytes_per_token + query.nbytes + 4 * count * length,
    )


def read_cache(tokens: int) -> Case:
    keys, (slots,) = _paged(LATENT, 1, tokens)
    return Case(
        lambda: backend.read_cache(keys.cache, LATENT, slots),
        lambda: reference.read_cache(keys.cache, LATENT, slots[:PAGE]),
        flops=0,
        bytes=tokens * (LATENT.bytes_per_token + 2 * 576),
    )


def write_cache(tokens: int) -> Case:
    written = _random(tokens, 512), _random(tokens, 64), _ints(torch.randperm(tokens))

    def write(kernels: Any, cache: Tensor) -> Tensor:
        kernels.write_cache(cache, LATENT, *written)
        return cache

    ours, expected = (LATENT.allocate(tokens, written[0].device) for _ in range(2))
    return Case(lambda: write(backend, ours), lambda: write(reference, expected), 0, ours.nbytes + tokens * 2 * 576)


def experts(rows: int, count: int, outputs: int, inputs: int) -> Case:
    x, weight, routes = _random(rows, inputs), _random(count, outputs, inputs), torch.randperm(rows) % count
    return Case(
        lambda: backend.routed_linear(x, weight, routes),
        lambda: reference.routed_linear(x[:CHECKED_ROWS], weight, routes[:CHECKED_ROWS]),
        flops=2 * rows * outputs * inputs,
        bytes=weight.nbytes + x.nbytes + 2 * rows * outputs,
    )


def _packed(form: WeightFormat, count: int, outputs: int, inputs: int) -> Packed:
    codes = torch.randint(256, (count, outputs, inputs // form.per_byte), dtype=torch.uint8)
    if form.codes == "e4m3":
        codes &= 0xFE  # so that none is NaN
    scales = (torch.rand(count, *form.scale_shape(outputs, inputs)) + 0.1) / 100
    return Packed(codes, scales.to(form.scale_dtype), form)


def packed_linear(form: WeightFormat, rows: int, count: int, outputs: int, inputs: int) -> Case:
    """A matmul with `count` packed experts, or with a dense weight if `count` is 1."""
    x, weight, routes = _random(rows, inputs), _packed(form, count, outputs, inputs), torch.randperm(rows) % count
    one = weight.expert(0)
    return Case(
        lambda: backend.linears(x, [one], [None])[0] if count == 1 else backend.routed_linear(x, weight, routes),
        lambda: reference.routed_linear(x[:CHECKED_ROWS], weight, routes[:CHECKED_ROWS]),
        flops=2 * rows * outputs * inputs,
        bytes=min(rows, count) * (one.codes.nbytes + one.scales.nbytes) + x.nbytes + 2 * rows * outputs,
    )


def moe(form: WeightFormat | None, tokens: int, top_k: int, count: int, width: int, intermediate: int) -> Case:
    """A whole MoE block through `fused_experts`, with plain weights if there is no `form`."""
    shapes = (count, 2 * intermediate, width), (count, width, intermediate)
    weights = [_packed(form, *shape) if form else _random(*shape) / shape[2] ** 0.5 for shape in shapes]
    x, (routing, ids) = _random(tokens, width), torch.rand(tokens, count).topk(top_k)
    held = sum(each.codes.nbytes + each.scales.nbytes if isinstance(each, Packed) else each.nbytes for each in weights)
    first = [part[:CHECKED_ROWS] for part in (x, ids, routing)]
    return Case(
        lambda: backend.fused_experts(x, ids, routing, *weights, "silu", math.inf),
        lambda: reference.fused_experts(*first, *weights, "silu", math.inf),
        flops=6 * tokens * top_k * width * intermediate,
        bytes=held * len(ids.unique()) // count + 2 * x.nbytes,
    )


def router(tokens: int, count: int) -> Case:
    logits, bias = torch.randn(tokens, count), torch.rand(count) / 10
    settings = Router(8, "sigmoid", groups=8, top_groups=4, per_group=2, excluded=-math.inf, epsilon=1e-20, scale=2.5)
    return Case(
        lambda: backend.choose_experts(logits, bias, settings, torch.float32)[0],
        lambda: choose_experts(logits[:CHECKED_ROWS], bias, settings, torch.float32)[0],
        flops=0,
        bytes=logits.nbytes,
    )


def joined_linears(kernels: Any, rows: int, outputs: tuple[int, ...], inputs: int) -> Case:
    """Plain weights on one input. The reference implementation gives each to cuBLAS."""
    x, weights = _random(rows, inputs), [_random(count, inputs) for count in outputs]
    return Case(
        lambda: kernels.linears(x, weights, [None] * len(weights))[-1],
        lambda: x.float() @ weights[-1].float().T,
        flops=2 * rows * sum(outputs) * inputs,
        bytes=sum(weight.nbytes for weight in weights) + x.nbytes + 2 * rows * sum(outputs),
    )


def dequantize(form: WeightFormat, outputs: int, inputs: int) -> Case:
    weight = _packed(form, 1, outputs, inputs)
    return Case(
        lambda: backend.dequantize(weight, torch.bfloat16),
        lambda: reference.dequantize(weight, torch.bfloat16),
        flops=0,
        bytes=weight.codes.nbytes + weight.scales.nbytes + 2 * outputs * inputs,
    )


def checksum(count: int) -> Case:
    """A checksum case. The result is compared as bytes, so that a tolerance cannot hide its low bits."""
    words = torch.randn(count).view(torch.int32)
    return Case(
        lambda: backend.checksum(words)[None].view(torch.uint8),
        lambda: reference.checksum(words)[None].view(torch.uint8),
        flops=0,
        bytes=words.nbytes,
    )


class Entry(NamedTuple):
    name: str
    real: Callable[[], Case]
    tiny: Callable[[], Case] | None = None
    target: Target | None = None
    compared: bool = False  # with its peers, and with its rival tiles


def entries(tiny: bool) -> list[tuple[Entry, Callable[[], Case]]]:
    return [(entry, build) for entry in ENTRIES if (build := entry.tiny if tiny else entry.real)]


case = functools.partial
ENTRIES = [
    Entry(
        "decode, 16 heads, 128 requests of 8k",
        case(decode, 16, 128, 8192),
        case(decode, 2, 1, 64),
        Target(80, "% of copy"),
        compared=True,
    ),
    Entry(
        "decode, 128 heads, top 2k of 32k, 128 requests of 2 tokens",
        case(decode, 128, 128, 32768, 2048, 2),
        case(decode, 2, 1, 64, 16, 2),
        Target(300, " TFLOPS"),
        compared=True,
    ),
    Entry(
        "prefill, 128 heads, top 2k of 32k, 4k rows",
        case(top_k_prefill, 128, 4096, 32768, 2048),
        case(top_k_prefill, 2, 2, 64, 16),
        Target(400, " TFLOPS"),
        compared=True,
    ),
    Entry("prefill, 16 heads, causal, 8k rows", case(causal_prefill, 16, 8192), case(causal_prefill, 1, 9), None, True),
    Entry("decode, 16 heads, 1 request of 32k", case(decode, 16, 1, 32768)),
    Entry("decode, 128 heads, top 2k of 32k, 2 requests", case(decode, 128, 2, 32768, 2048)),
    Entry("decode, 128 heads, 128 requests of 8k", case(decode, 128, 128, 8192)),
    Entry("V4 decode, 64 heads, top 512 of 8k, 128 requests", case(decode, 64, 128, 8192, 512, layout=COMPACT)),
    Entry("indexer, 64 heads, 128 requests of 32k", case(indexer, 64, 128, 32768), case(indexer, 2, 1, 64)),
    Entry("indexer, 64 heads, 512 rows on 32k", case(indexer, 64, 1, 32768, 512)),
    Entry("read the cache, 1M tokens", case(read_cache, 1 << 20), case(read_cache, 64)),
    Entry("write the cache, 8k tokens", case(write_cache, 8192), case(write_cache, 2)),
    Entry("64 experts of V2-Lite, 768 rows", case(experts, 768, 64, 2816, 2048), case(experts, 4, 2, 16, 16)),
    Entry("64 experts of V2-Lite, 48k rows", case(experts, 49152, 64, 2816, 2048)),
    Entry("MoE block of V2-Lite, 1 token", case(moe, None, 1, 6, 64, 2048, 1408), case(moe, None, 2, 2, 3, 32, 16)),
    Entry("MoE block of V2-Lite, 128 tokens", case(moe, None, 128, 6, 64, 2048, 1408)),
    Entry("MoE block of V2-Lite, 8k tokens", case(moe, None, 8192, 6, 64, 2048, 1408)),
    Entry("MoE block of 32 of V3's experts, FP8, 16 tokens", case(moe, FORMATS["FP8"], 16, 8, 32, 7168, 2048)),
    Entry(
        "MoE block of 32 of V3's experts, INT4, 16 tokens",
        case(moe, FORMATS["INT4"], 16, 8, 32, 7168, 2048),
        case(moe, FORMATS["INT4"], 1, 1, 2, 32, 32),
    ),
    Entry("router of V3, 128 tokens", case(router, 128, 256), case(router, 1, 32)),
    *(
        Entry(
            f"V3's query and latent projections, 8 rows, {name}",
            case(joined_linears, kernels, 8, (1536, 576), 7168),
            case(joined_linears, kernels, 2, (16, 8), 32),
        )
        for name, kernels in {"in one launch": backend, "by cuBLAS": reference}.items()
    ),
    Entry(
        "dequantise FP8, 7k by 16k",
        case(dequantize, FORMATS["FP8"], 7168, 16384),
        case(dequantize, FORMATS["FP8"], 8, 32),
    ),
    Entry("checksum, 512 MB", case(checksum, 1 << 27), case(checksum, 100)),
]
# The real and the tiny sizes of `packed_linear`. The weights are V3's `o_proj`, and an eighth of its experts.
PACKED = {
    "dense 7k by 16k, 1 row": ((1, 1, 7168, 16384), (1, 1, 16, 32)),
    "dense 7k by 16k, 16 rows": ((16, 1, 7168, 16384), None),
    "dense 7k by 16k, 4k rows": ((4096, 1, 7168, 16384), None),
    "32 experts of V3, 8 rows": ((8, 32, 4096, 7168), (2, 2, 16, 32)),
    "32 experts of V3, 128 rows": ((128, 32, 4096, 7168), None),
    "32 experts of V3, 8k rows": ((8192, 32, 4096, 7168), None),
}
ENTRIES += [
    Entry(f"{name}, {load}", case(packed_linear, form, *real), tiny and case(packed_linear, form, *tiny))
    for name, form in FORMATS.items()
    for load, (real, tiny) in PACKED.items()
]
