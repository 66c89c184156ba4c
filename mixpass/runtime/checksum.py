"""A checksum of a model's weights. Nothing else sees a write through `.data`."""

from collections import defaultdict

import torch

from mixpass.placement import stored_weights
from mixpass.ranks import ranks_of

WORDS = (torch.int64, torch.int32, torch.int16, torch.int8)
GOLDEN = -0x61C8864680B583EB  # 2**64 over the golden ratio, as an int64


def weights_checksum(model: torch.nn.Module) -> list[int]:
    """A number for each device and rank, from each matrix's row and column sums over its bits as wrapping integers.

    They show a change of a single bit, and a permutation. Flips of a word's top bit cancel in pairs, so the rows are
    summed as floats too. The cost is three reads of the weights.
    """
    sums = defaultdict(list)
    for tensor in stored_weights(model):
        if tensor.is_meta or not tensor.numel():
            continue
        words = _as_words(tensor.detach())
        if len(words) == 1:
            sums[tensor.device].append(words[0])
        else:
            sums[tensor.device] += [words.sum(1, dtype=words.dtype), words.sum(0, dtype=words.dtype)]
            if tensor.is_floating_point() and tensor.itemsize > 1:
                sums[tensor.device].append(_as_words(tensor.detach().sum(-1).flatten())[0])
    own = [_fold(torch.cat(parts).long()) for parts in sums.values()]
    return [number for shard in ranks_of(model).share("the weights' checksum", own) for number in shard]


def _as_words(tensor: torch.Tensor) -> torch.Tensor:
    rows = tensor.contiguous().view(-1).view(torch.int8).view(tensor.shape[:-1].numel(), -1)
    word = next(w for w in WORDS if rows.shape[1] % w.itemsize == 0 and rows.storage_offset() % w.itemsize == 0)
    return rows.view(word)


def _fold(sums: torch.Tensor) -> int:
    sums += torch.arange(len(sums), device=sums.device) * GOLDEN
    for _ in range(3):  # each round is one to one, and spreads every bit further
        sums.bitwise_xor_(sums >> 32 & 0xFFFFFFFF).mul_(GOLDEN)
    return int(sums.sum())
