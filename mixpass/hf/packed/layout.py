"""How a packed weight lies in memory: on huge pages, and interleaved where the CPU's integer kernels read it."""

import mmap
import tempfile
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from mixpass.kernels.cpu.build import multiplies_integers
from mixpass.kernels.weights import TILE_ROWS, Packed
from mixpass.torch_private import local_part

HUGE_PAGE = 2 << 20


def on_huge_pages(like: Tensor) -> Tensor:
    """An empty CPU tensor, on huge pages where the system has them. Streaming weights misses the TLB on each page."""
    if like.nbytes < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty_like(like, device="cpu")
    memory = mmap.mmap(-1, like.nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel with no transparent huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=like.dtype).view(like.shape)


def in_a_temporary_file(tensor: Tensor) -> Tensor:
    """A copy that the system can drop from memory, and read again."""
    with tempfile.NamedTemporaryFile(prefix="mixpass-") as file:
        file.write(tensor.view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


def wants_interleaving(device: torch.device, activations: torch.dtype) -> bool:
    return device.type == "cpu" and activations.itemsize == 2 and multiplies_integers()


def _shards_cut_tiles(codes: Any) -> bool:
    """If they do, the interleaved shards would not add up to the interleaved whole."""
    dims = {each.dim - codes.ndim for each in getattr(codes, "placements", ()) if hasattr(each, "dim")}
    return -1 in dims or (-2 in dims and codes.shape[-2] % (TILE_ROWS * codes.device_mesh.size()) > 0)


def _sharded_like(local: Tensor, whole: Any) -> Tensor:
    return type(whole).from_local(local, whole.device_mesh, whole.placements) if hasattr(whole, "placements") else local


def rearranged(weight: Packed, interleaved: bool) -> Packed:
    """The weight in that layout, if it can take it. Of a sharded weight, each rank rearranges its own shard."""
    own = Packed(local_part(weight.codes), local_part(weight.scales), weight.format)
    if own.interleaved == interleaved or not own.can_interleave or own.codes.is_meta or _shards_cut_tiles(weight.codes):
        return weight
    other = own.in_other_layout(on_huge_pages if own.codes.is_cpu else torch.empty_like)
    return Packed(_sharded_like(other.codes, weight.codes), _sharded_like(other.scales, weight.scales), weight.format)
