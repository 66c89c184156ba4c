"""Faults that are planted in a compiled kernel or in a graph must be caught before a request meets them."""

import pytest
import torch

import mixpass
from mixpass.ops import warm_up
from mixpass.runtime.execution import cuda_recorder
from tests import oracle
from tests.simulator import device, launches

SMALL = {"backend": "triton", "max_running_requests": 2, "max_cache_tokens": 128, "batch_max_tokens": 7}


@pytest.mark.parametrize(
    ("kernel", "right", "wrong"), [("merge", "arith.addf", "arith.subf"), ("router", "arith.divf", "arith.mulf")]
)
def test_a_wrong_instruction_in_a_kernel_is_caught(monkeypatch, kernel, right, wrong):
    def planted(record, *others, real=launches.harness.ir_for_launch):
        text = real(record, *others)
        return text.replace(right, wrong) if record.fn_name == f"{kernel}_kernel" else text

    monkeypatch.setattr(launches.harness, "ir_for_launch", planted)
    warm_up.attention.cache_clear(), warm_up.router.cache_clear()
    named = "decode" if kernel == "merge" else kernel
    with pytest.raises(mixpass.ConfigError, match=f"kernel {named} differs from its reference"):
        oracle.exact(oracle.one_layer(first_k_dense_replace=0).to("cuda"), **SMALL)


def without_writes_to_the_cache(monkeypatch):
    def capture_end(graph, real=device.Graph.capture_end):
        graph.launches = [launch for launch in graph.launches if launch[1] != "write_cache_kernel"]
        real(graph)

    monkeypatch.setattr(device.Graph, "capture_end", capture_end)


def with_a_wait(monkeypatch):
    def record(recorder, step, forward, real=cuda_recorder.CudaRecorder.record):
        return real(recorder, step, lambda named: (named["positions"].tolist(), forward(named))[1])

    monkeypatch.setattr(cuda_recorder.CudaRecorder, "record", record)


@pytest.mark.parametrize(
    ("plant", "words"), [(without_writes_to_the_cache, "decode step differ"), (with_a_wait, "stream is capturing")]
)
def test_a_fault_in_a_graph_makes_the_warm_up_fall_back(monkeypatch, plant, words):
    plant(monkeypatch)
    with pytest.warns(UserWarning, match=f"{words}.*runs without them"):
        fast = oracle.assert_generates_alike(oracle.one_layer().to("cuda"), lengths=(3, 2), new=3, **SMALL)
    with device.logged() as events:
        fast.generate(torch.tensor([[1, 2]], device="cuda"), max_new_tokens=2, do_sample=True)
    assert not any(event.kind in ("graph", "capture") for event in events)
