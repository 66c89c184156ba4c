"""A checksum of a model's weights. Nothing else sees a write through `.data`."""

from collections import defaultdict
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mixpass.hf.packed.modules import frozen_paths
from mixpass.hf.placement import stored_weights
from mixpass.hf.ranks import digest, ranks_of
from mixpass.ops.backends import choose_backend, load_backend


def weights_checksum(model: torch.nn.Module, backend: str = "auto") -> list[int]:
    """A number for each device and rank, from one read of the weights that are not frozen."""
    sums = defaultdict(list)
    for weight in stored_weights(model, frozen_paths(dict(model.named_modules()))):
        for words in _words(weight):
            kernels = load_backend(backend if backend == "reference" else choose_backend("auto", words.device))
            sums[words.device].append(kernels.checksum(words))
    own = [digest(torch.stack(parts).tolist()) for parts in sums.values()]
    return [number for shard in ranks_of(model).share("the weights' checksum", own) for number in shard]


def _words(tensor: Tensor) -> Iterator[Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):  # A subclass, such as torchao's, keeps its data in plain tensors.
        for name in tensor.__tensor_flatten__()[0]:
            yield from _words(getattr(tensor, name))
    elif not tensor.is_meta and tensor.numel():
        in_memory_order = tensor.detach().permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
        raw = in_memory_order.contiguous().view(-1).view(torch.uint8)
        if len(raw) % 4 or raw.storage_offset() % 4 or raw.data_ptr() % 4:
            raw = F.pad(raw, (0, 4 - len(raw) % 4))
        yield raw.view(torch.int32)
