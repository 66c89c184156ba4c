"""On a GPU, a layer's first step launches each kernel that it may ever need, and checks it against its twin.

Triton compiles a kernel at its first launch. Otherwise the first request to outgrow a top-k would stall the others.
The inputs are small, but have the model's own sizes, so these are the very kernels that will serve.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from mixpass.errors import ConfigError
from mixpass.kernels import reference, tolerances
from mixpass.kernels.gpu.settings import FEW_ROWS
from mixpass.kernels.interface import Backend, PagedKeys, Rows, WorkspaceKeys
from mixpass.kernels.layout import Layout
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
            f"the Triton kernel {kernel} differs from its torch twin on this device, for {sizes}: its error is "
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
        self.written = [self.normal(dtype, LENGTH, width) / 10 for width in (layout.rank, layout.rope)]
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


def _rows(queries: int, window: int, listed: Tensor | None) -> Rows:
    indices = None if listed is None else listed[: window or None].repeat(queries, 1)
    if indices is not None:
        indices[0, ::3] = -1
    return Rows(torch.tensor([0, queries]).int(), torch.tensor([LENGTH]).int(), queries, LENGTH, window, indices)


@_once
def attention(
    kernels: Backend,
    layout: Layout,
    page_size: int,
    heads: int,
    dtype: torch.dtype,
    device: torch.device,
    sparse: bool,
    expanded: tuple[int, int] | None,
) -> None:
    """`expanded` gives the widths of a head's own keys and values, if it has any."""

    def check(kernel: str, keys: Any, width: int, listed: Tensor, window: int = 0) -> None:
        query, query_rope = (sample.normal(dtype, QUERIES[kernel], heads, each) for each in (width, layout.rope))
        # The scores have a deviation near 1.5, so the softmax is neither flat nor one-hot.
        others = query_rope, keys, _rows(len(query), window, listed if sparse else None), 15 / width**0.5
        actual = getattr(kernels, kernel)(*(_on(device, each) for each in (query, *others)))
        exact = getattr(reference, kernel)(query.float(), *others)
        stored = (keys.cache if kernel == "decode" else keys.keys).dtype
        error = tolerances.attention_error(kernel, stored, tuple(each.cpu() for each in actual), exact)
        _require(kernel, error, f"{heads} heads of {width} in {dtype}{', top-k' * sparse} and {layout}")

    if kernels is reference:
        return
    with torch.device("cpu"):
        sample, start = _Sample(layout, page_size, dtype), torch.zeros(1, dtype=torch.int32)
        sample.check_writing(kernels, device)
        sample.check_reading(kernels, device)
        for window in 0, WINDOW:
            check("decode", sample.paged, layout.rank, sample.slots, window)
        (latent, rope), places = sample.workspace.split([layout.rank, layout.rope], dim=1), torch.arange(LENGTH).int()
        check("prefill", WorkspaceKeys(latent[:, None], rope, None, start), layout.rank, places)
        if expanded:
            keys, values = (sample.normal(dtype, LENGTH, heads, width) / 10 for width in expanded)
            check("prefill", WorkspaceKeys(keys, rope.to(dtype), values, start), expanded[0], places)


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


def _first_outputs(weight: Weight) -> Tensor:
    """On the host, and exact. Widening a whole weight could take gigabytes."""
    if not isinstance(weight, Packed):
        return weight[:CHECKED_OUTPUTS].cpu()
    count = min(CHECKED_OUTPUTS, weight.shape[0] // weight.format.parts)
    codes, scales = weight.codes[:count].cpu(), weight.scales[: -(-count // weight.format.block[0])].cpu()
    return reference.dequantize(Packed(codes, scales, dataclasses.replace(weight.format, parts=1)), torch.float32)


def product(kernels: Backend, x: Tensor, weight: Weight, bias: Tensor | None = None) -> None:
    """Checks the tiles for few rows and for many on the first weight of each kind. Of experts, it takes the last."""
    form, stored = (weight.format, weight.codes) if isinstance(weight, Packed) else (None, weight)
    routed, kind = stored.ndim == 3, (x.device, x.dtype, stored.shape, stored.stride(), form, bias is None)
    if kernels is reference or not (form or routed) or kind in checked_weights:
        return
    experts = len(stored) if routed else 1
    plain = _first_outputs(weight if not routed else weight.expert(-1) if isinstance(weight, Packed) else weight[-1])
    added = None if bias is None else bias[: len(plain)].cpu()
    sample = torch.randn(FEW_ROWS + 1, x.shape[1], generator=torch.Generator().manual_seed(0), device="cpu").to(x.dtype)
    for rows in sample[:1].to(x.device), sample.to(x.device).repeat(experts, 1):
        chosen = torch.full([len(rows)], experts - 1, device=x.device)
        out = kernels.routed_linear(rows, weight, chosen) if routed else kernels.linear(rows, weight, bias)
        out = out[-len(sample) :, : len(plain)].cpu()
        if plain.isfinite().all():  # A weight that holds NaN is no fault of the kernel.
            sizes = f"{len(rows)} rows and a weight {list(weight.shape)} in {form or stored.dtype}"
            # The rounding of a sum in fp32 grows with its length, and a model's are longer than the tests'.
            error = tolerances.product_error(out, sample[: len(out)], plain, added, slack=4e-7 * x.shape[1] ** 0.5)
            _require("routed_linear" if routed else "linear", error, sizes)
    checked_weights.add(kind)
