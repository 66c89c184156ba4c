"""The simulator sees what it claims to see."""

from collections import Counter

import pytest
import torch
import triton
import triton.language as tl
from ttsem.sanitize import KernelFault

from mixpass.runtime.execution.graph_pool import GraphPool
from tests.simulator import device
from tests.simulator.tensors import CUDA


@triton.jit
def number_kernel(out, stride: tl.constexpr):
    tl.store(out + tl.program_id(0) * stride, tl.program_id(0))


WAITS = {
    "item": lambda x: x.sum().item(),
    "cpu": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
    "pageable": lambda x: torch.ones(3).to(CUDA, non_blocking=True),
    "list": lambda x: x[[0, 2]],
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "synchronize": lambda x: torch.cuda.synchronize(),
}
REFUSED = WAITS | {
    "pinned": lambda x: torch.empty(3, pin_memory=True),
    "empty_cache": lambda x: torch.cuda.empty_cache(),
    "compilation": lambda x: number_kernel[(1,)](x, 7),
}


@pytest.mark.parametrize("name", WAITS)
def test_each_wait_is_seen(name):
    with device.logged() as events:
        WAITS[name](torch.ones(3, device=CUDA))
    assert Counter(event.kind for event in events)["wait"] == 1


@pytest.mark.parametrize("name", REFUSED)
def test_a_capture_refuses_it_and_the_pool_recovers(name):
    x = torch.ones(3, device=CUDA)
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        GraphPool(CUDA).capture(lambda: REFUSED[name](x))
    assert torch.rand(3, device=CUDA).sum() > 0 and torch.cuda.current_stream() is device.DEFAULT_STREAM


def test_a_capture_runs_nothing_and_a_replay_keeps_addresses_and_host_values():
    held = {"x": torch.ones(3, device=CUDA), "factor": 2}
    x, out = held["x"], torch.zeros(3, device=CUDA)
    replay, _ = GraphPool(CUDA).capture(lambda: out.add_(held["x"] * held["factor"]))
    assert out.tolist() == [0] * 3
    held.update(x=x * 100, factor=100)
    x.fill_(4)
    replay()
    assert out.tolist() == [8] * 3
    del x
    with pytest.raises(RuntimeError, match="memory that was freed"):
        replay()


def test_a_replay_may_overwrite_what_a_later_graph_of_its_pool_made():
    x, pool, results = torch.ones(3, device=CUDA), GraphPool(CUDA), []
    first, second = (pool.capture(lambda: results.append(x + 1))[0] for _ in range(2))
    second()
    assert results[1].tolist() == [2] * 3
    first()
    assert results[1].isnan().all()


def test_a_graph_keeps_its_cublas_workspace_when_others_are_freed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda *_, shared=device.Stream(): shared)  # noqa: B008
    x, out = torch.ones(2, 2, device=CUDA), torch.zeros(2, 2, device=CUDA)
    freed, kept = (GraphPool(CUDA).capture(lambda: out.copy_(x @ x))[0] for _ in range(2))
    del freed
    kept()
    assert (out == 2).all()


def test_devices_do_not_mix_and_unwritten_memory_is_nan():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device=CUDA) + torch.ones(3)
    assert torch.empty(3, device=CUDA).isnan().all()


@pytest.mark.parametrize(("stride", "words"), [(2, "past the end"), (0, "both touch")])
def test_a_store_out_of_bounds_and_a_race_are_caught(stride, words):
    with pytest.raises(KernelFault, match=words):
        number_kernel[(3,)](torch.zeros(3, dtype=torch.int32, device=CUDA), stride)
