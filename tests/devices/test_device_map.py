"""Models that accelerate has spread over devices or offloaded. The oracle is the same model in one place."""

import copy
import weakref

import pytest
import torch
import transformers as hf

import mixpass
from mixpass.cli import main
from mixpass.compiler.trace import capture
from mixpass.hf.placement import Offloaded
from tests import oracle, zoo
from tests.agreement import EXACT, PROMPTS, assert_agrees
from tests.cli.support import byte_tokenizer
from tests.devices.pretend_gpus import pretend_gpus
from tests.hf.support import as_on_a_gpu, experts_layer

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("error:mixpass cannot serve")

BATCH = oracle.prompts(23, 5)


def assert_generates_as(fast, model):
    answers = [(tokens, logits.cpu()) for tokens, logits in oracle.staggered(fast.engine, BATCH, 4)]
    oracle.assert_same(answers, [oracle.greedy(model, prompt, 4) for prompt in BATCH])


@pytest.fixture(scope="module")
def in_memory():
    return oracle.one_layer(num_hidden_layers=3, tie_word_embeddings=True)  # one dense layer, two with experts


@pytest.fixture(scope="module")
def folder(in_memory, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    in_memory.save_pretrained(path)
    byte_tokenizer().save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def on_disk(folder):
    model = hf.AutoModelForCausalLM.from_pretrained(folder, device_map={"": "disk"}, offload_folder=folder / "offload")
    return oracle.exact(model, backend="cpu", batch_max_tokens=7, page_size=4, enable_prefix_caching=True)


def test_on_disk_equals_in_memory(on_disk, in_memory, tmp_path):
    compilations = on_disk.engine.stats.compilations
    assert_generates_as(on_disk, in_memory)
    with torch.no_grad():
        torch.testing.assert_close(on_disk(PROMPTS).logits, in_memory(PROMPTS).logits, atol=1e-4, rtol=0)
    end = oracle.greedy(in_memory, PROMPTS[0].tolist(), 2)[0][-1]
    settings = {"max_new_tokens": 4, "eos_token_id": end, "prompt_lookup_num_tokens": 2}
    request = on_disk.engine.submit(PROMPTS[0], **settings)
    assert list(request.stream())[-1] == end and request.finish_reason == "stop"

    ours, theirs = (
        model.generate(PROMPTS, max_new_tokens=3, return_dict_in_generate=True) for model in (on_disk, in_memory)
    )
    caches = [[layer.keys for layer in list(out.values())[-1].layers] for out in (ours, theirs)]
    torch.testing.assert_close(*caches, atol=1e-4, rtol=0)
    with pytest.warns(UserWarning, match="offloaded modules"):
        on_disk.save_pretrained(tmp_path)  # it canonicalizes the config's dtype
    on_disk.generate(PROMPTS, max_new_tokens=1)  # filling that cache ran accelerate's hooks, which replace the weights
    assert on_disk.engine.stats.compilations == compilations
    assert all(weight.is_meta for weight in on_disk.parameters())
    with pytest.raises(mixpass.RequestError, match='on "meta"'):
        on_disk.generate(PROMPTS.to(on_disk.device))


def test_one_layer_is_in_memory_at_a_time(on_disk, monkeypatch):
    held, most, read = weakref.WeakKeyDictionary(), [], Offloaded.__call__

    def watched(weight, device):
        tensor = read(weight, device).clone()
        layer = weight.store.prefix.split(".")[:3]
        held[tensor.untyped_storage()] = tuple(layer if "layers" in layer else ["ends"])
        most.append(len(set(held.values())))
        return tensor

    on_disk.engine.submit(BATCH[1], max_new_tokens=2)
    on_disk.engine.step()
    monkeypatch.setattr(Offloaded, "__call__", watched)
    on_disk.engine.step()
    assert len(most) > 3 * 12 and max(most) == 1 and not held


def test_a_change_to_an_offloaded_weight_drops_the_prefixes():
    model = oracle.one_layer()
    weights = copy.deepcopy(model).state_dict()
    offloaded = accelerate.cpu_offload(copy.deepcopy(model), torch.device("cpu"), state_dict=weights)
    fast = oracle.exact(offloaded, page_size=4, enable_prefix_caching=True)
    assert_generates_as(fast, model)
    for name in ("kv_a_proj_with_mqa", "kv_b_proj"):  # one fills the cache, and one is derived from
        for state in (weights, model.state_dict()):
            state[f"model.layers.0.self_attn.{name}.weight"].mul_(-1.5)
    assert_generates_as(fast, model)


def test_offloaded_fp8_weights():
    plain = experts_layer()
    model = as_on_a_gpu(plain)
    assert_agrees(mixpass.compile(accelerate.cpu_offload(model, torch.device("cpu")), **EXACT), plain)


def test_the_command_line(folder, in_memory, capsys):
    tokenizer = byte_tokenizer()
    command = ["generate", str(folder), "hello", "--raw", "--max-new-tokens", "4", "--offload-folder", f"{folder}/cli"]
    exact = ["--compiler", "eager", "--kv-cache-dtype", "auto"]
    assert main([*command, *exact, "--device-map", "auto", "--max-memory", "cpu=400000"]) == 0
    expected = tokenizer.decode(oracle.greedy(in_memory, tokenizer("hello").input_ids, 4)[0])
    assert capsys.readouterr().out == f"{expected}\n" and any((folder / "cli").iterdir())
    assert main(command) == 2 and "--offload-folder needs --device-map" in capsys.readouterr().err
    assert main([*command, "--device-map", "auto", "--max-memory", "0=1GB", "--max-memory", "cuda:0=2GB"]) == 2
    assert "names a device twice" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main([*command, "--device-map", "{}"])
    assert "names no module" in capsys.readouterr().err


def spread(model, layers, **others):
    """The first and last modules on GPU 0, as `device_map="auto"` would have them with tied embeddings."""
    prefix = next(path for path, module in model.named_modules() if module is model.get_decoder())
    places = {name: "cuda:0" for name, _ in model.named_children() if name != "model"}
    for path, module in model.named_modules():
        if path.rpartition(".")[0] in ("model", prefix) and module is not model.get_decoder():
            places[path] = "cuda:0"
    del places[f"{prefix}.layers"]
    places |= {f"{prefix}.layers.{index}": device for index, device in enumerate(layers)}
    model = copy.deepcopy(model)
    model.set_experts_implementation("batched_mm")  # the default asks the GPU for its properties
    return accelerate.dispatch_model(model, places | others, main_device="cuda:0")


no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it pretends to have GPUs")


@no_gpu
def test_each_cache_is_on_its_layers_gpu(monkeypatch):
    copied = []
    monkeypatch.setattr(capture, "copy_layer", lambda *a, real=capture.copy_layer: copied.append(a[2]) or real(*a))
    untied = oracle.one_layer(num_hidden_layers=3)
    with pretend_gpus([10_000_000, 1_000_000]):
        model = spread(untied, ["cuda:0", "cuda:1", "cpu"], lm_head="cuda:1")
        fast = oracle.exact(model, batch_max_tokens=7, enable_prefix_caching=True)
        assert_generates_as(fast, untied)
        assert [cache.device.index for cache in fast.engine.runner.memory.caches] == [0, 1, 0]
        subgraphs = fast.engine.runner.program.partition.subgraphs  # Inductor compiles each for its operands' device
        assert {frozenset(each.device.index for each in subgraph.operands) for subgraph in subgraphs} == set(
            map(frozenset, [[0], [1]])
        )
        assert fast.engine.stats.total_pages == 700_000 // (64 * (32 + 8) * 4)  # what fits the fuller GPU
        with torch.no_grad():
            torch.testing.assert_close(fast(PROMPTS).logits, untied(PROMPTS).logits, atol=1e-4, rtol=0)
        with pytest.raises(mixpass.ConfigError, match="cuda_graphs needs a model on one device"):
            oracle.exact(model, cuda_graphs=True)
    assert copied == ["model.layers.2"]  # it is identical layer 1, wherever its weights are


@no_gpu
@pytest.mark.skipif("mistral_large4" not in zoo.NAMES, reason="this transformers lacks the family")
def test_layers_on_two_gpus_that_share_a_cache_and_an_indexer():
    layers = {"no_rope_layers": [1] * 3, "kv_source_layers": [0] * 3, "indexer_types": ["full", "shared", "full"]}
    model = zoo.build("mistral_large4", num_hidden_layers=3, mlp_layer_types=["dense"] * 3, **layers)
    with pretend_gpus([10**7] * 2):
        fast = oracle.exact(spread(model, ["cuda:0", "cuda:1", "cuda:1"]), batch_max_tokens=7)
        assert_generates_as(fast, model)


@no_gpu
def test_devices_with_no_hooks_between_them_are_refused():
    model = oracle.one_layer()
    with pretend_gpus([]), pytest.raises(mixpass.UnsupportedModelError, match=r"lm_head\.weight is on cuda:1"):
        for name, module in model.named_modules():
            for key, weight in module.named_parameters(recurse=False):
                setattr(module, key, torch.nn.Parameter(weight.to("cuda:1" if name == "lm_head" else "cuda:0")))
        mixpass.explain(model)
