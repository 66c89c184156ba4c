"""An engine on a CPU interleaves a model's packed weights. Nothing that a user does with the model may notice."""

import copy
import gc
import pickle
import weakref

import accelerate
import pytest
import torch

import mixpass
from mixpass.hf.loading.pretrained import load_model
from mixpass.kernels.cpu.build import multiplies_integers
from tests import zoo
from tests.agreement import EXACT
from tests.hf import released

pytestmark = pytest.mark.skipif(not multiplies_integers(), reason="this CPU's kernels read no interleaved weights")
IDS = torch.arange(3, 12)[None]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("layout")
    for seed in 0, 1:
        zoo.build("deepseek_v3", seed=seed, **released.SIZES).save_pretrained(root / str(seed))
    return root / "0", root / "1"


def row_major(folder):
    return load_model(folder, "int4", dtype=torch.bfloat16)


def interleaved(folder):
    fast = mixpass.compile(model := row_major(folder), compiler="eager")
    assert model.lm_head.weight.packed.interleaved and model.model.layers[1].mlp.experts.down_proj.packed.interleaved
    return model, fast


def test_no_second_copy_stays_and_the_model_computes_the_same(folders):
    model = row_major(folders[0])
    before, stored = model(IDS).logits.detach(), weakref.ref(model.lm_head.weight_packed.untyped_storage())
    fast = mixpass.compile(model, compiler="eager")
    gc.collect()
    assert stored() is None and fast.lm_head.weight.packed.interleaved
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(each(IDS).logits, before)


def test_the_layout_follows_the_dtype(folders):
    model, fast = interleaved(folders[0])
    for dtype in torch.float32, torch.bfloat16:
        model.to(dtype), fast.engine.refresh()
        assert model.lm_head.weight.packed.interleaved == (dtype == torch.bfloat16)


def test_the_saved_files_are_the_same(folders, tmp_path):
    row_major(folders[0]).save_pretrained(tmp_path / "before")
    interleaved(folders[0])[1].save_pretrained(tmp_path / "after")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("before", "after")}) == 1


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_loads_into_the_other_layout(folders, assign):
    for source, target in (
        (interleaved(folders[0])[0], row_major(folders[1])),
        (row_major(folders[0]), interleaved(folders[1])[0]),
    ):
        target.load_state_dict(source.state_dict(), assign=assign)
        assert torch.equal(target(IDS).logits, source(IDS).logits)


def test_a_model_leaves_the_cpu_in_the_stored_layout(folders):
    assert not interleaved(folders[0])[0].to("meta").lm_head.weight.packed.interleaved


def test_an_offloaded_weight_is_saved_in_the_stored_layout(folders, tmp_path):
    model = interleaved(folders[0])[0]
    accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "disk"}, offload_dir=tmp_path, main_device="cpu")
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(load_model(tmp_path / "saved")(IDS).logits, row_major(folders[0])(IDS).logits)


def test_scales_without_their_codes_are_refused(folders):
    scales = {"lm_head.weight_scale": row_major(folders[0]).lm_head.weight_scale}
    with pytest.raises(mixpass.MixpassError, match="loaded together"):
        interleaved(folders[0])[0].load_state_dict(scales, strict=False)


def test_weights_that_are_loaded_in_inference_mode_are_watched(folders):
    ids, settings = torch.arange(3, 140)[None], {"max_new_tokens": 4, "do_sample": False}
    with torch.inference_mode():
        fast, other = mixpass.load(folders[0], weights="int8", **EXACT), load_model(folders[1], "int8")
        fast.generate(ids, **settings)
        fast.load_state_dict({key: each for key, each in other.state_dict().items() if ".weight_" in key}, strict=False)
        fast.generate(ids, **settings)
    assert fast.engine.stats.prefix_hit_tokens == 0
