"""What crosses between the host and the GPU in a step, and when kernels compile. The GPU is a fake one."""

import pytest
import torch

import mixpass
from tests import oracle
from tests.hf.support import as_on_a_gpu, experts_layer

pytest.importorskip("triton")
from tests.gpu.fake_cuda import CUDA, FakeCuda

ONE_EACH = {"copies": 1, "waits": 1}


@pytest.fixture
def gpu(monkeypatch):
    return FakeCuda(monkeypatch)


def engine_on(gpu, model):
    model = gpu.moved(model)
    with gpu:
        return mixpass.compile(model, compiler="eager", max_cache_tokens=2048, batch_max_tokens=150).engine


def traffic(gpu, engine, *requests):
    """Of each step that these requests take."""
    steps = []
    with gpu:
        for request in requests:
            engine.submit(max_new_tokens=2, **request)
        while engine.busy:
            gpu.events.clear()
            engine.step()
            steps.append(dict(gpu.events))
    return steps


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
def test_a_step_has_one_copy_and_one_wait_and_compiles_nothing(gpu, name):
    layers = {"mlp_layer_types": ["sparse"]}
    if name == "deepseek_v4":
        layers = {"mlp_layer_types": ["moe"], "layer_types": ["compressed_sparse_attention"]}
    engine = engine_on(gpu, oracle.one_layer(name, **layers, index_topk=12))
    compiled = set(gpu.kernels)
    with gpu:
        engine.submit([1, 2], max_new_tokens=4)
        engine.step()
    # V4 saves a snapshot near the prompt's end, and sends the numbers of its pages for that.
    saving = {"copies": 3, "waits": 1} if name == "deepseek_v4" else ONE_EACH
    assert traffic(gpu, engine, {"token_ids": oracle.prompts(300)[0]}) == [ONE_EACH, saving, ONE_EACH, ONE_EACH]
    assert engine.stats.mixed_steps and gpu.kernels == compiled


def test_fp8_experts_embeddings_and_sampling(gpu, monkeypatch):
    engine, ids = engine_on(gpu, as_on_a_gpu(experts_layer())), {"token_ids": [1, 2, 3]}
    monkeypatch.setattr(engine.runner, "takes_embeddings", lambda: True)
    with gpu:
        embeddings = {"inputs_embeds": torch.zeros(3, 64, device=CUDA)}
    alike = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 5, "logprobs": 2}
    assert traffic(gpu, engine, ids | alike, embeddings | alike, ids | alike) == [ONE_EACH] * 2
    unlike = [alike, {"repetition_penalty": 1.2}, alike, {"min_new_tokens": 2, "eos_token_id": 9, "prompt_logprobs": 1}]
    assert traffic(gpu, engine, *(ids | each for each in unlike)) == [{"copies": 2, "waits": 1}] * 2


def test_the_fake_gpu_sees_each_way_across(gpu):
    with gpu:
        x = torch.zeros(3, device=CUDA)
        for action, events in [
            (lambda: x.sum().item(), {"waits": 1}),
            (lambda: x.cpu(), {"waits": 1}),
            (lambda: x[:1].tolist(), {"waits": 1}),
            (lambda: torch.ones(3).to(CUDA), ONE_EACH),
            (lambda: x[[0, 2]], ONE_EACH),
        ]:
            gpu.events.clear()
            action()
            assert gpu.events == events
        with pytest.raises(Exception, match="nonzero"):
            x.nonzero()
