from dataclasses import replace

import pytest
import torch

from mixpass.kernels.gpu.settings import (
    A100,
    B200,
    H100,
    MAX_SPLITS,
    RTX_4090,
    AttentionShape,
    for_attention,
    kv_splits,
    rivals,
)
from mixpass.kernels.layout import FP8, CacheLayout
from tests.kernels.cases import SIZES, decode_case, indexer_case, prefill_case


@pytest.mark.parametrize(
    ("card", "programs", "keys", "splits"),
    [
        (H100, 1, 100, 1),  # too few keys to share
        (H100, 1, 2**20, MAX_SPLITS),
        (H100, 12, 11 * 1024, 11),  # one program for each SM
        (A100, 12, 9 * 1024, 9),
        (H100, 132, 4096, 1),
        (H100, 132, 32768, 8),  # the others may be short, and must not wait for the longest
        (H100, 132 * 16, 2**17, 2),  # within bounds
        (H100, 88, 3 * 4096, 3),  # two full waves beat one that leaves a third of the SMs idle
        (H100, 0, 0, 1),
    ],
)
def test_splits_fill_the_card(card, programs, keys, splits):
    assert kv_splits(card, programs, keys) == splits


def test_a_width_that_fits_no_tile_is_refused():
    shape = AttentionShape(16, 4096, 64, 4096, False, False, torch.float32, torch.float32)
    with pytest.raises(ValueError, match="shared memory"):
        for_attention(RTX_4090, shape)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a real card runs its own tiles")
@pytest.mark.parametrize(("card", "size"), [(A100, "trained"), (RTX_4090, "glm-lite"), (B200, "v2-lite")])
def test_other_cards_tiles_give_the_same_answers(backend, monkeypatch, card, size):
    """The interpreter otherwise stands for an H100."""
    for kernel in "decode", "prefill":
        monkeypatch.setattr(f"mixpass.kernels.gpu.{kernel}.gpu_of", lambda device: card)
    size, requests = SIZES[size], [(3, 70)]
    decode_case(size, requests, window=40).check(backend, "cpu")
    prefill_case(size, requests).check(backend, "cpu")
    prefill_case(size._replace(heads=1), [(70, 90)], expanded=True, window=40).check(backend, "cpu")


def test_an_indexers_rows_share_a_program(backend, device, monkeypatch):
    """On a card of one SM few rows are enough. Runs of a request end inside a program's share, and cross its end."""
    monkeypatch.setattr("mixpass.kernels.gpu.index_scores.gpu_of", lambda device: replace(H100, processors=1))
    rows = [(1, 125 + i) for i in range(9)] + [(0, 0), (0, 1), (2, 200), (1, 5), (2, 9), (2, 129)]
    indexer_case(16, 16, rows).check(backend, device)


def test_rival_tiles_fit_the_card_and_follow_the_chosen_one():
    shape = AttentionShape(16, 512, 64, 512, False, False, FP8, torch.bfloat16, CacheLayout(512, 64, FP8))
    tiles = rivals(H100, shape)
    assert tiles[0] == for_attention(H100, shape)
    listed = [(tile.step, tile.warps, tile.stages, tile.resident) for tile in tiles]
    assert listed == [(64, 8, 5, 1), (64, 8, 7, 1), (32, 4, 5, 2), (16, 4, 7, 2)]
    assert kv_splits(H100, 132, 4096, resident=2) == 2
