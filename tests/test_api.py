"""`compile` gives a twin of the model, and leaves the model and the process as they were."""

import ast
import copy
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mixpass
from tests import oracle, zoo

ROOT = Path(__file__).parents[1]
IDS = torch.tensor(oracle.prompts(12))


def test_the_twin_is_of_the_models_class_and_shares_its_parameters(tmp_path):
    model = oracle.shared_model("deepseek_v3")
    fast = oracle.exact(model)
    assert isinstance(fast, type(model)) and not hasattr(model, "engine")
    assert all(ours is theirs for ours, theirs in zip(fast.parameters(), model.parameters(), strict=True))
    fast.save_pretrained(tmp_path)
    loaded = type(fast).from_pretrained(tmp_path)
    assert type(loaded) is type(model)
    assert loaded.config.architectures == ["DeepseekV3ForCausalLM"]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_the_model_is_left_as_it_was():
    model = oracle.one_layer(first_k_dense_replace=0, attention_dropout=0.5).train()

    def state():
        return [dict(vars(holder)) for holder in (*model.modules(), model.config)]

    before, random_state = state(), torch.get_rng_state()
    oracle.exact(model)
    assert state() == before and torch.equal(torch.get_rng_state(), random_state)


def test_copies_have_weights_of_their_own():
    model = oracle.one_layer()
    fast, expected = oracle.exact(model), oracle.greedy(model, IDS[0].tolist(), 3)
    copies = copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))
    model.lm_head.weight.data.zero_()
    oracle.assert_same([oracle.greedy(twin, IDS[0].tolist(), 3) for twin in copies], [expected] * 2)


def test_changes_to_the_model_are_taken_up():
    model = oracle.one_layer()
    fast = oracle.exact(model)
    attention = model.model.layers[0].self_attn
    changes = [
        lambda: attention.kv_b_proj.weight.data.mul_(2),
        lambda: model.load_state_dict(oracle.one_layer(seed=1).state_dict(), assign=True),
        lambda: setattr(attention, "scaling", 0.05),
        lambda: model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out * 3),
    ]
    for change in changes:
        change()
        oracle.assert_same([oracle.greedy(fast, IDS[0].tolist(), 3)], [oracle.greedy(model, IDS[0].tolist(), 3)])


@pytest.mark.parametrize("thing", [None, torch.nn.Linear(2, 2), "deepseek-ai/DeepSeek-V3"])
def test_what_is_no_language_model(thing):
    with pytest.raises(mixpass.UnsupportedModelError, match="AutoModelForCausalLM"):
        mixpass.compile(thing)


def test_offloaded_weights_are_refused():
    model = oracle.one_layer()
    model.model.layers[0].to("meta")
    with pytest.raises(mixpass.UnsupportedModelError, match=r"model\.layers\.0.* is on meta"):
        mixpass.compile(model)


def test_the_package_and_the_scheduler_import_without_torch():
    code = "import sys, mixpass.cli, mixpass.scheduling.scheduler; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.parametrize("package", ["patterns", "kernels"])
def test_imports_point_one_way(package):
    trees = [ast.parse(path.read_text()) for path in (ROOT / package).rglob("*.py")]
    imported = {node.module for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {name.split(".")[1] for name in imported if name.startswith("mixpass")} - {"torch_private"} == {package}


def test_the_matchers_and_passes_name_no_model():
    names = "|".join([*(name.replace("_", "[-_]?") for name in zoo.CONFIGS), "llama", r"\w+ForCausalLM"])
    sources = [*(ROOT / "patterns").glob("*.py"), *(ROOT / "mixpass" / "compiler").rglob("*.py")]
    assert sources and not [path for path in sources if re.search(names, path.read_text(), re.IGNORECASE)]


@torch.inference_mode()
def test_all_of_it_under_inference_mode():
    oracle.assert_generates_alike(
        oracle.one_layer(num_hidden_layers=2, first_k_dense_replace=2), enable_prefix_caching=True
    )


def test_float64_is_refused():
    with pytest.raises(mixpass.UnsupportedModelError, match=r"not torch\.float64"):
        oracle.exact(oracle.one_layer().double())
