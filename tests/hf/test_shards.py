"""Each rank's part of a packed weight, made in one process. `tests/devices/test_ranks.py` has real ranks."""

import math
from dataclasses import replace
from itertools import product

import pytest
import torch

from mixpass.hf.loading import conversion
from mixpass.hf.loading.pretrained import load_model
from mixpass.kernels.weights import Packed
from tests.hf.support import write

RANKS = 4


@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize("kind", ["fp8", "int4", "int8", "int8 by row"])
def test_a_shard_has_the_whole_weights_values_and_reads_little_else(tmp_path, monkeypatch, kind, weights):
    loads, sizes, loaded, cut = [], [], conversion._loaded, conversion._cut
    monkeypatch.setattr(conversion, "_loaded", lambda *given: loads.append((*given, loaded(*given))) or loads[-1][-1])
    monkeypatch.setattr(conversion, "_cut", lambda *given: sizes.append(cut(*given).nbytes) or cut(*given))
    load_model(write(tmp_path, kind)[0], weights)
    whole_bytes = sum(sizes)
    monkeypatch.setattr(conversion, "_shard", lambda parameter: parameter.shard)

    def part(like, shape, axis, rank):
        shard = [slice(0, size) for size in shape]
        shard[axis] = slice(rank * shape[axis] // RANKS, (rank + 1) * shape[axis] // RANKS)
        (tensor := like.new_empty(shape)[tuple(shard)].contiguous()).shard = tuple(shard)
        return tensor

    for axis in -2, -1:
        sizes.clear()
        for (read, own, _, kernels, whole), rank in product(loads, range(RANKS)):
            if len(whole) == 1 or (axis == -2 and own.held.parts > 1):
                continue
            block = list(own.held.block)
            block[axis] = math.gcd(block[axis], own.shape[axis] // RANKS)
            held = replace(own.held, block=tuple(block))
            shapes = whole[0].shape, (*own.shape[:-2], *held.scale_shape(*own.shape[-2:]))
            parts = [part(like, shape, axis, rank) for like, shape in zip(whole, shapes, strict=True)]
            ours = Packed(*loaded(read, replace(own, held=held), parts, kernels), held)
            values = [kernels().dequantize(each, torch.float32) for each in (ours, Packed(*whole, own.held))]
            assert torch.equal(values[0], values[1].chunk(RANKS, axis)[rank])
        assert 0 < sum(sizes) < 0.8 * RANKS * whole_bytes  # These matrices are only a few blocks wide.
