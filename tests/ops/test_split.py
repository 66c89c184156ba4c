"""Which rows take which path."""

import numpy as np
import pytest
import torch

from mixpass.kernels import reference
from mixpass.ops import split
from mixpass.ops.addressing import Requests, StepLayout
from mixpass.ops.plan import AttentionKind, CachePlan
from tests import oracle


@pytest.fixture
def calls(monkeypatch):
    """The rows of each call of these kernels."""
    seen = []
    for name, argument in (("read_cache", 2), ("prefill", 0), ("decode", 0)):

        def spy(*args, name=name, argument=argument, kernel=getattr(reference, name)):  # noqa: B008
            seen.append((name, len(args[argument])))
            return kernel(*args)

        monkeypatch.setattr(reference, name, spy)
    return seen


def mixed_step(calls, **options):
    """A request with 40 tokens cached decodes while a prompt of 9 arrives."""
    engine = oracle.exact(oracle.shared_model("deepseek_v3"), **options).engine
    long, short = oracle.prompts(40, 9)
    engine.submit(long, max_new_tokens=5)
    engine.step()
    engine.submit(short, max_new_tokens=5)
    before = engine.stats.dequantized_tokens
    calls.clear()
    step = engine.step()
    assert (step.prefill_tokens, step.decode_tokens) == (9, 1)
    return engine, engine.stats.dequantized_tokens - before, calls[: len(calls) // 2]


def test_the_workspace_covers_no_decode_request(calls):
    _, dequantized, first_layer = mixed_step(calls, kv_cache_dtype="fp8")
    assert dequantized == 9
    # The reference decode kernel reads its own request through read_cache.
    assert first_layer == [("read_cache", 9), ("prefill", 9), ("decode", 1), ("read_cache", 41)]


def test_with_the_split_off_every_row_of_a_mixed_step_takes_the_prefill_path(calls):
    engine, dequantized, first_layer = mixed_step(calls, kv_cache_dtype="fp8", split_decode_attn=False)
    assert dequantized == 9 + 41
    assert first_layer == [("read_cache", 9), ("prefill", 9), ("read_cache", 41), ("prefill", 1)]
    calls.clear()
    engine.step()
    assert ("decode", 2) in calls


def sections(queries, lengths, decodes, **kind):
    queries, lengths = np.array(queries), np.array(lengths)
    tokens = Requests(queries, queries, lengths, np.zeros((len(queries), 1024), int), 64)
    step = StepLayout(tokens, {}, decodes, *tokens.last_items(queries))
    arrays, counts, _ = AttentionKind(128, 512, 64, 128, 128, True, **kind).plan(step)
    return [section.rows for section in CachePlan.unpack(arrays, counts)[2:]]


def test_prefill_is_expanded_only_where_that_is_less_work():
    assert sections([512, 8, 1], [4096, 4096, 99], decodes=1) == [512, 8, 1]
    assert sections([8], [8], decodes=0) == [8, 0, 0]
    assert sections([512, 512], [2048, 2049], decodes=0, top_k=2048) == [512, 512, 0]


def test_a_long_context_is_expanded_a_few_heads_at_a_time(calls, monkeypatch):
    monkeypatch.setattr(split, "EXPANSION_BYTES", 3 * 30 * 36 * torch.float32.itemsize)
    oracle.assert_generates_alike(oracle.shared_model("deepseek_v3"), (30,), batch_max_tokens=30)
    assert calls.count(("prefill", 30)) == 2 * 2
