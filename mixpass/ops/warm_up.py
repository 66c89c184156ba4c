"""On a GPU, a layer's first step launches each kernel that it may ever need, and checks it against the reference.

Triton compiles a kernel at its first launch. Otherwise the first request to outgrow a top-k would stall the others.
The inputs are small, but have the model's own sizes, so these are the very kernels that will serve.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mixpass.errors import ConfigError
from mixpass.kernels import reference, tolerances
from mixpass.kernels.gpu.settings import FEW_ROWS
from mixpass.kernels.interface import Backend, PagedKeys, Rows, WorkspaceKeys
from mixpass.kernels.layout import Layout
from mixpass.kernels.router import Router, choose_experts
from mixpass.kernels.weights import Packed, Weight

LENGTH = 300  # Decode shares so many keys among programs, and merges their parts.
WINDOW = 100  # One program reads these.
QUERIES = {"decode": 2, "prefill": 20}
CHECKED_OUTPUTS = 256

_once: Any = functools.cache  # a backend is a module, and so hashable, which its protocol does not say
checked_weights: set[Any] = set()


def _require(kernel: str, error: float, sizes: str) -> None:
    if not error <= 1:
        raise ConfigError(
            f"the Triton kernel {kernel} differs from its reference on this device, for {sizes}: its error is "
            f'{error:.3g} times the tolerance. backend="reference" runs without it.'
        )


def _on(device: torch.device, item: Any) -> Any:
    if isinstance(item, Rows | PagedKeys | WorkspaceKeys):
        return dataclasses.replace(item, **{name: _on(device, each) for name, each in vars(item).items()})
    return item.to(device) if isinstance(item, Tensor) else item


class _Sample:
    """One request's keys in shuffled pages, made on the host. No draw disturbs the caller's random numbers."""

    def __init__(self, layout: Layout, page_size: int, dtype: torch.dtype) -> None:
        self._generator, self.layout = torch.Generator().manual_seed(0), layout
        table = torch.randperm(-(-LENGTH // page_size), generator=self._generator).int()
        self.slots = (table[:, None] * page_size + torch.arange(page_size, dtype=torch.int32)).flatten()[:LENGTH]
        self.written = [self.normal(dtype, LENGTH * layout.latents, width) / 10 for width in (layout.rank, layout.rope)]
        self.paged = PagedKeys(layout.allocate(len(table) * page_size, "cpu").zero_(), layout, table[None], page_size)
        reference.write_cache(self.paged.cache, layout, self.written[0], self.written[1], self.slots)
        self.workspace = reference.read_cache(self.paged.cache, layout, self.slots)

    def normal(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32).to(dtype)

    def check_writing(self, kernels: Backend, device: torch.device) -> None:
        cache, (latent, rope) = torch.zeros_like(self.paged.cache).to(device), self.written
        kernels.write_cache(cache, self.layout, latent.to(device), rope.to(device), self.slots.to(device))
        held = reference.read_cache(cache.cpu(), self.layout, self.slots)
        _require("write_cache", tolerances.exact_error(held, self.workspace), str(self.layout))

    def check_reading(self, kernels: Backend, device: torch.device) -> None:
        held = kernels.read_cache(self.paged.cache.to(device), self.layout, self.slots.to(device))
        _require("read_cache", tolerances.exact_error(held.cpu(), self.workspace), str(self.layout))


def _rows(queries: int, window: int, listed: Tensor | None, lists: int) -> Rows:
    indices = None if listed is None else listed[: window or None].repeat(queries, 1)
    if indices is not None:
        indices[0, ::3] = -1
        if lists > 1:
            indices = torch.stack([indices.where(indices % lists != own, -1) for own in range(lists)], dim=1)
    return Rows(torch.tensor([0, queries]).int(), torch.tensor([LENGTH]).int(), queries, LENGTH, window, indices)


@_once
def attention(
    kernels: Backend,
    layout: Layout,
    page_size: int,
    heads: int,
    dtype: torch.dtype,
    device: torch.device,
    lists: int,
    expanded: tuple[int, int] | None,
    ordinary: bool = False,
    softcap: float = 0.0,
) -> None:
    """`lists` is how many lists of keys a row has: 0 if it is dense. `expanded` gives the widths of a head's own keys
    and values, if it has any. In `ordinary` attention the latent is only the value.
    """
    sparse, scored = lists > 0, 0 if ordinary else layout.rank

    def check(kernel: str, keys: Any, width: int, listed: Tensor, window: int = 0) -> None:
        query, query_rope = (sample.normal(dtype, QUERIES[kernel], heads, each) for each in (width, layout.rope))
        # The scores have a deviation near 1.5, so the softmax is neither flat nor one-hot.
        rows = _rows(len(query), window, listed if sparse else None, lists)
        others = query_rope, keys, rows, 15 / (width or layout.rope) ** 0.5, softcap
        actual = getattr(kernels, kernel)(*(_on(device, each) for each in (query, *others)))
        exact = getattr(reference, kernel)(query.float(), *others)
        stored = (keys.cache if kernel == "decode" else keys.keys).dtype
        error = tolerances.attention_error(kernel, stored, tuple(each.cpu() for each in actual), exact)
        _require(kernel, error, f"{heads} heads of {width or layout.rope} in {dtype}{', top-k' * sparse} and {layout}")

    if kernels is reference:
        return
    with torch.device("cpu"):
        sample, start = _Sample(layout, page_size, dtype), torch.zeros(1, dtype=torch.int32)
        sample.check_writing(kernels, device)
        sample.check_reading(kernels, device)
        for window in 0, WINDOW:
            check("decode", sample.paged, scored, sample.slots, window)
        latent, rope = sample.workspace.unflatten(0, (LENGTH, -1)).split([layout.rank, layout.rope], dim=2)
        places = torch.arange(LENGTH).int()
        check("prefill", WorkspaceKeys(latent, rope, None, start), scored, places)
        if expanded:
            keys, values = (sample.normal(dtype, LENGTH, heads, width) / 10 for width in expanded)
            check("prefill", WorkspaceKeys(keys, rope[:, 0].to(dtype), values, start), expanded[0], places)


@_once
def indexer(
    kernels: Backend,
    layout: Layout,
    page_size: int,
    heads: int,
    dtype: torch.dtype,
    key_dtype: torch.dtype,
    device: torch.device,
) -> None:
    if kernels is reference:
        return
    with torch.device("cpu"):
        sample, counts = _Sample(layout, page_size, key_dtype), torch.tensor([LENGTH, WINDOW, 1], dtype=torch.int32)
        sample.check_writing(kernels, device)
        query, weights = sample.normal(dtype, 3, heads, layout.rank), sample.normal(torch.float32, 3, heads)
        arguments = query, weights, sample.paged, torch.zeros_like(counts), counts, LENGTH
        scores = kernels.index_scores(*(_on(device, each) for each in arguments))
        error = tolerances.scores_error(scores.cpu(), reference.index_scores(*arguments))
        _require("index_scores", error, f"{heads} heads in {dtype} and {layout}")


def _on_host(weight: Weight, outputs: int | None = None) -> Tensor:
    """The exact values of a matrix, or of the last expert's. `outputs` keeps it small: a whole head takes gigabytes."""
    if len(weight.shape) == 3:
        weight = weight.expert(-1) if isinstance(weight, Packed) else weight[-1]
    if not isinstance(weight, Packed):
        return weight[:outputs].cpu()
    codes, scales, form = weight
    if outputs:
        outputs = min(outputs, len(codes) // form.parts)
        codes, scales, form = (
            codes[:outputs],
            scales[: -(-outputs // form.block[0])],
            dataclasses.replace(form, parts=1),
        )
    return reference.dequantize(Packed(codes.cpu(), scales.cpu(), form), torch.float32)


def _kind(weight: Weight) -> tuple[Any, ...]:
    """Weights of one kind share their compiled kernels."""
    return (weight.shape, weight.format) if isinstance(weight, Packed) else (weight.shape, weight.stride())


def _describe(weight: Weight) -> str:
    return f"a weight {list(weight.shape)} in {weight.format if isinstance(weight, Packed) else weight.dtype}"


def _activations(x: Tensor) -> Tensor:
    """One row more than the tile for few rows takes."""
    return torch.randn(FEW_ROWS + 1, x.shape[1], generator=torch.Generator().manual_seed(0), device="cpu").to(x.dtype)


def _slack(x: Tensor) -> float:
    """The rounding of a sum in fp32 grows with its length, and a model's are longer than the tests'."""
    return 4e-7 * math.sqrt(x.shape[1])


def _check_matmul(kernel: str, out: Tensor, sample: Tensor, weight: Weight, bias: Tensor | None = None) -> None:
    """The last rows of `out` are those of `sample`."""
    plain = _on_host(weight, CHECKED_OUTPUTS)
    if plain.isfinite().all():  # A weight that holds NaN is no fault of the kernel.
        last, added = out[-len(sample) :, : len(plain)].cpu(), None if bias is None else bias[: len(plain)].cpu()
        error = tolerances.matmul_error(last, sample[: len(last)], plain, added, _slack(sample))
        _require(kernel, error, f"{len(out)} rows and {_describe(weight)}")


def linears(kernels: Backend, x: Tensor, weights: Sequence[Weight], biases: Sequence[Tensor | None]) -> None:
    """Checks the tiles for few rows and for many, on the first weights of each kind."""
    kind = x.device, x.dtype, *map(_kind, weights), *(bias is None for bias in biases)
    if kernels is reference or kind in checked_weights:
        return
    sample = _activations(x)
    for rows in sample[:1], sample:
        for out, weight, bias in zip(kernels.linears(rows.to(x.device), weights, biases), weights, biases, strict=True):
            joined = len(rows) == 1 and x.itemsize == 2 and sum(isinstance(each, Tensor) for each in weights) > 1
            if joined or isinstance(weight, Packed):  # cuBLAS has the others, and may sum in half precision.
                _check_matmul("linear", out, sample, weight, bias)
    checked_weights.add(kind)


def matmul(kernels: Backend, x: Tensor, weight: Weight, bias: Tensor | None = None) -> None:
    """The same for `routed_linear`, on the last expert."""
    if len(weight.shape) == 2:
        return linears(kernels, x, [weight], [bias]) if isinstance(weight, Packed) else None
    if kernels is reference or (kind := (x.device, x.dtype, _kind(weight))) in checked_weights:
        return
    experts, sample = weight.shape[0], _activations(x)
    for rows in sample[:1].to(x.device), sample.to(x.device).repeat(experts, 1):
        chosen = torch.full([len(rows)], experts - 1, device=x.device)
        _check_matmul("routed_linear", kernels.routed_linear(rows, weight, chosen), sample, weight)
    checked_weights.add(kind)


@_once
def router(kernels: Any, settings: Router, experts: int, dtypes: tuple[Any, ...], device: torch.device) -> None:
    """`dtypes` are those of the logits, of the bias or None, and of the weights."""
    drawn = torch.rand(4, experts, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    logits, bias = drawn[1:].to(dtypes[0]), dtypes[1] and (drawn[0] / experts).to(dtypes[1])
    weights, ids = kernels.choose_experts(logits.to(device), _on(device, bias), settings, dtypes[2])
    exact, exact_ids = choose_experts(logits, bias, settings, torch.float32)
    error = (weights.cpu() - exact).abs().max() / (exact.abs().max() * max(1e-5, torch.finfo(dtypes[2]).eps) + 1e-30)
    _require("router", float(error) if torch.equal(ids.cpu(), exact_ids) else math.inf, str(settings))


def experts(kernels: Backend, x: Tensor, top_k: int, gate_up: Weight, down: Weight, gating: tuple[str, float]) -> None:
    """The same for `fused_experts`, whose `gating` is the activation and its limit."""
    kind = x.device, x.dtype, top_k, _kind(gate_up), _kind(down), gating
    if kernels is reference or kind in checked_weights:
        return
    count, sample, plain = (
        down.shape[0],
        _activations(x),
        (_on_host(gate_up)[None], _on_host(down, CHECKED_OUTPUTS)[None]),
    )
    ids = torch.full((len(sample), top_k), count - 1, device="cpu")
    ids[1::2, 0] = -1  # another rank's expert
    routing = torch.rand(ids.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    for tokens, repeats in (1, 1), (len(sample), -(-count // top_k)):
        rows, chosen, shares = (each[:tokens].to(x.device).repeat(repeats, 1) for each in (sample, ids, routing))
        out = kernels.fused_experts(rows, chosen, shares, gate_up, down, *gating)[-tokens:, : plain[1].shape[1]].cpu()
        if all(each.isfinite().all() for each in plain):
            inputs = sample[:tokens], ids[:tokens] - (count - 1), routing[:tokens]  # `plain` holds one expert
            error = tolerances.experts_error(out, *inputs, *plain, *gating, _slack(x))
            _require("fused_experts", error, f"{len(rows)} tokens and {_describe(gate_up)}")
    checked_weights.add(kind)
