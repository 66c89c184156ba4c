"""Whole requests on a GPU, or in the simulator. Triton's interpreter would take minutes."""

import warnings

import pytest
import torch

import mixpass
from mixpass.hf.loading.pretrained import load_model
from tests import oracle, zoo
from tests.hardware import DEVICE, model_on_device
from tests.hf.support import as_on_a_gpu, experts_layer
from tests.oracle import together

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


@pytest.fixture(autouse=True)
def graphs_must_work():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "CUDA graphs do not work")
        yield


@pytest.mark.parametrize(
    ("weights", "dtype"), [(None, torch.float32), (None, torch.bfloat16), ("int4", torch.bfloat16)]
)
def test_load_and_generate_with_every_default(tmp_path, weights, dtype):
    """The fp8 cache, Inductor and graphs. Logits are compared on the tokens that it chose."""
    zoo.build("deepseek_v3").to(dtype).save_pretrained(tmp_path)
    fast, ids = mixpass.load(tmp_path, weights, device_map=DEVICE), torch.tensor(oracle.prompts(6, 6), device=DEVICE)
    out = fast.generate(ids, max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True)
    with torch.no_grad():
        expected = load_model(tmp_path, weights, "reference", device_map=DEVICE)(out.sequences[:, :-1]).logits[:, -4:]
    similarity = torch.cosine_similarity(torch.stack(out.logits, dim=1).float(), expected.float(), dim=2)
    assert similarity.median() > 0.99 and similarity.min() > 0.97 and fast.engine.runner.graphs


def test_padding_writes_nothing_to_the_fp8_cache():
    model, batch, new = oracle.one_layer().to(DEVICE), oracle.prompts(3, 5, 1), (3, 3, 3)
    options = {"backend": "triton", "kv_cache_dtype": "fp8", "page_size": 4, "max_cache_tokens": 256}
    engines = [oracle.exact(model, cuda_graphs=choice, **options).engine for choice in (True, False)]
    for engine in engines:
        for cache in engine.runner.memory.caches:
            cache.fill_(0xFF)
    for (tokens, logits), expected in zip(*(together(engine, batch, new) for engine in engines), strict=True):
        assert tokens == expected[0] and torch.cosine_similarity(logits, expected[1]).min() > 0.999
    for cache in engines[0].runner.memory.caches:
        assert (cache != 0xFF).any(dim=1).sum() == sum(map(len, batch)) + 2 * len(batch)


@pytest.mark.parametrize("split", [True, False])
def test_mixed_steps_give_the_models_logits(split):
    fast = oracle.assert_generates_alike(model_on_device("deepseek_v3"), backend="triton", split_decode_attn=split)
    assert fast.engine.stats.mixed_steps


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_the_defaults_in_bf16(cuda_graphs):
    """Inductor and the fp8 cache, with enough context for a KV split. Logits are compared on the tokens it chose."""
    model, ids = zoo.build("youtu").to(DEVICE), torch.tensor(oracle.prompts(300, 300, 300), device=DEVICE)
    fast = mixpass.compile(zoo.build("youtu").to(DEVICE, torch.bfloat16), cuda_graphs=cuda_graphs)
    out = fast.generate(ids, max_new_tokens=8, do_sample=False, output_logits=True, return_dict_in_generate=True)
    with torch.no_grad():
        expected = model(out.sequences[:, :-1]).logits[:, -8:]
    assert torch.cosine_similarity(torch.stack(out.logits, dim=1), expected, dim=2).min() > 0.97


@pytest.mark.parametrize("name", ["kimi_linear", "glm_moe_dsa"])
def test_other_families(name):
    oracle.assert_generates_alike(model_on_device(name), backend="triton")


def test_a_window_with_sinks_on_the_compact_cache():
    """V4's uncompressed layer, which every supported transformers spells alike."""
    layer = {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}
    model, (prompt,) = oracle.one_layer("deepseek_v4", **layer).to(DEVICE), oracle.prompts(30)
    oracle.assert_generates_alike(model, backend="triton")
    tokens, logits = oracle.greedy(oracle.exact(model, backend="triton", kv_cache_dtype="fp8"), prompt, 3)
    with torch.no_grad():
        expected = model(torch.tensor([prompt + tokens[:-1]], device=DEVICE)).logits[0, -3:]
    assert torch.cosine_similarity(logits, expected).median() > 0.99


def test_fp8_weights():
    plain, batch = experts_layer(), oracle.prompts(9, 4)
    fast = oracle.exact(as_on_a_gpu(plain).to(DEVICE), backend="triton")
    expected = [oracle.greedy(plain.to(DEVICE), prompt, 4) for prompt in batch]
    oracle.assert_same(oracle.staggered(fast.engine, batch, 4), expected)


@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_packed_weights_with_inductor_and_graphs(tmp_path, weights):
    zoo.build("deepseek_v3").save_pretrained(tmp_path)
    fast = mixpass.load(tmp_path, weights, device_map=DEVICE, kv_cache_dtype="auto", cuda_graphs=True)
    twin, batch = load_model(tmp_path, weights, "reference", device_map=DEVICE), oracle.prompts(9, 4)
    twin.load_state_dict(fast.engine.model.state_dict())  # The two quantizers may round a scale differently.
    oracle.assert_same(oracle.staggered(fast.engine, batch, 4), [oracle.greedy(twin, prompt, 4) for prompt in batch])


def test_a_seed_gives_the_same_tokens_beside_any_neighbours():
    engine, (first, second) = (
        oracle.exact(model_on_device("deepseek_v3"), backend="triton").engine,
        oracle.prompts(5, 9),
    )
    settings = {"max_new_tokens": 8, "do_sample": True, "top_p": 0.9, "seed": 1, "logprobs": 2}
    alone = list(engine.submit(first, **settings).stream())
    requests = [engine.submit(first, **settings), engine.submit(second, max_new_tokens=8, repetition_penalty=1.2)]
    requests.append(engine.submit(first, **settings))
    engine.run_until(lambda: not engine.busy)
    assert requests[0].tokens == requests[2].tokens == alone and requests[1].finish_reason == "length"
