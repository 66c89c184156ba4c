"""Experts that are offloaded from a GPU."""

import pytest
import torch

import mixpass
from mixpass import ops
from mixpass.hf.loading.pretrained import load_model
from tests import oracle, zoo

SMALL = {"compiler": "eager", "kv_cache_dtype": "auto", "max_running_requests": 2, "max_cache_tokens": 128}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = zoo.build("deepseek_v3", num_hidden_layers=1, first_k_dense_replace=0)
    model.save_pretrained(folder := tmp_path_factory.mktemp("offloading"))
    return folder, model


def test_experts_run_on_the_cpu_and_the_rest_on_the_gpu(saved):
    folder, model = saved
    fast, prompt = mixpass.load(folder, device_map="cuda", offload_experts="cpu", **SMALL), oracle.prompts(5)
    assert all(weight.is_cuda for weight in fast.parameters()) and fast.engine.runner.backend == "triton"
    assert all(weight.is_cpu for weight in fast.offloaded_layers[0].cache.weights)
    out = fast.generate(
        torch.tensor(prompt, device="cuda"), max_new_tokens=3, output_logits=True, return_dict_in_generate=True
    )
    expected = model(out.sequences.cpu()[:, :-1]).logits[0, -3:]
    torch.testing.assert_close(torch.cat(out.logits).cpu(), expected.detach(), atol=1e-4, rtol=0)
    assert fast.engine.stats.expert_hits and not fast.engine.stats.expert_misses


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_cache_on_the_gpu_gives_the_same_bits(saved, dtype):
    whole = load_model(saved[0], device_map="cuda", dtype=dtype).model.layers[0].mlp.experts
    most = sum(weight.nbytes for weight in whole.parameters()) // 2
    model = load_model(saved[0], device_map="cuda", dtype=dtype, offload_experts="disk", max_expert_memory=most)
    offloaded = [
        each for name in ("gate_up_proj", "down_proj") for each in model.model.layers[0].mlp.experts.packed_weight(name)
    ]
    plain = whole.gate_up_proj.detach(), None, "plain", whole.down_proj.detach(), None, "plain"
    for ids in [[3, 1]], [[0, 1], [2, 3], [1, -1]]:
        given = torch.randn(len(ids), 64).to("cuda", dtype), torch.tensor(ids).cuda(), torch.rand(len(ids), 2).cuda()
        ours, theirs = (ops.fused_experts(*given, *each, "silu", 7.0, "triton") for each in (offloaded, plain))
        assert torch.equal(ours, theirs)
