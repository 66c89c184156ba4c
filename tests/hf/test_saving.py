"""A save completes or changes nothing, and what it saves loads again, whole."""

import errno
import itertools
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

import mixpass
from mixpass.hf.loading import staging
from mixpass.hf.loading.prediction_layer import load_prediction_layer
from mixpass.hf.loading.pretrained import load_model
from mixpass.hf.loading.saving import save_pretrained
from tests import zoo
from tests.agreement import EXACT
from tests.hf import released

OLD = {"config.json": "old", "a": "old", "gone": "old", "sub/b": "old", "tokenizer": "kept"}
NEW = {"config.json": "new", "a": "new", "added": "new", "sub/b": "new"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def visible(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and staging.PREFIX not in str(path))
    return {str(path.relative_to(folder)): path.read_bytes().decode("latin-1") for path in paths}


def replace(folder):
    with staging.replacing(folder, lambda _: [Path("gone")]) as new:
        fill(new, NEW)


@pytest.mark.parametrize("killed", [False, True])
def test_a_failure_or_a_kill_at_each_step_leaves_the_old_files_or_the_new(tmp_path, monkeypatch, killed):
    """After a kill, no later call has any effect."""
    after, outcomes = NEW | {"tokenizer": "kept"}, []
    for failing in itertools.count():
        fill(folder := tmp_path / str(failing), OLD)
        calls = itertools.count()

        def unreliable(function, calls=calls, failing=failing):
            def call(*args, **kwargs):
                if (number := next(calls)) == failing or (killed and number > failing):
                    raise OSError(errno.ENOSPC, "full")
                return function(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", lambda _: None)
            for name in "link", "symlink", "replace", "unlink", "rmdir", "mkdir", "fsync":
                patch.setattr(os, name, unreliable(getattr(os, name)))
            with suppress(OSError):
                replace(folder)
        outcomes.append([OLD, after].index(visible(folder)))
        if next(calls) <= failing:
            break
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", lambda _: None)
            replace(folder)
        assert visible(folder) == after and not any(path.is_symlink() for path in folder.rglob("*"))
        assert not list(folder.glob(".*"))
    assert outcomes.count(0) > 10 and outcomes.count(1) > 10


def test_a_file_system_with_no_links_and_no_flushing(tmp_path, monkeypatch):
    fill(tmp_path, OLD)
    for name, code in {"link": errno.EPERM, "symlink": errno.EPERM, "fsync": errno.EINVAL}.items():
        monkeypatch.setattr(os, name, Mock(side_effect=OSError(code, os.strerror(code))))
    replace(tmp_path)
    assert visible(tmp_path) == NEW | {"tokenizer": "kept"} and not list(tmp_path.glob(".*"))


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """In FP8 with static activation scales, and with a prediction layer."""
    folder = tmp_path_factory.mktemp("saving") / "release"
    model = zoo.build("deepseek_v3", **released.SIZES | {"num_hidden_layers": 2, "first_k_dense_replace": 0})

    def pack(stem, weight):
        stored, values = released.fp8(stem, weight)
        return stored | {f"{stem}.activation_scale": torch.tensor(0.5)}, values

    released.release(model, folder, released.projections(pack), released.FP8 | {"activation_scheme": "static"})
    extra = {f"{name}.weight": torch.ones(64) for name in ("enorm", "hnorm", "shared_head.norm")}
    extra["eh_proj.weight"] = torch.eye(64, 128)
    released.edit_tensors(folder, lambda held: held.update({f"model.layers.1.{key}": extra[key] for key in extra}))
    released.edit_config(folder, num_hidden_layers=1)
    return folder


@pytest.fixture(scope="module")
def repacked(release):
    folder = shutil.copytree(release, release.with_name("repacked"))
    return mixpass.load(folder, weights="int4", **EXACT), folder


def test_activation_scales_and_the_prediction_layer_are_saved(release, tmp_path):
    folder, stored = shutil.copytree(release, tmp_path / "copy"), load_file(release / "model.safetensors")
    fast = mixpass.load(folder, **EXACT)
    for _ in range(2):  # The first save replaces the file that the prediction layer is read from.
        fast.save_pretrained(folder)
        saved = load_file(folder / "model.safetensors")
        assert saved.keys() == stored.keys()
        assert all(torch.equal(saved[key].float(), stored[key].float()) for key in stored)
    shutil.rmtree(folder)
    with pytest.raises(mixpass.ConfigError, match=r"is gone\. prediction_layer=False"):
        fast.save_pretrained(folder)
    fast.save_pretrained(folder, prediction_layer=False)
    assert load_file(folder / "model.safetensors").keys() == {key for key in stored if ".layers.1." not in key}


def test_a_failed_save_in_place_changes_nothing_and_no_old_file_shadows_a_new_one(repacked, monkeypatch):
    fast, folder = repacked
    layer = load_prediction_layer(fast.engine.model).state_dict()
    fill(folder, {"adapter_config.json": "{}", "adapter_model.safetensors": "trained", "pytorch_model.bin": ""})
    before = visible(folder)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("transformers.modeling_utils.safe_save_file", lambda *_, **__: 1 / 0)
        fast.save_pretrained(folder)
    assert visible(folder) == before and not list(folder.glob(".*"))

    fast.save_pretrained(folder, max_shard_size="100KB")
    after = visible(folder)
    assert not after.keys() & {"model.safetensors", "pytorch_model.bin", "adapter_config.json"}
    assert after["earlier_adapter/adapter_model.safetensors"] == "trained"
    torch.testing.assert_close(load_model(folder).state_dict(), fast.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(load_prediction_layer(load_model(folder, "int4")).state_dict(), layer)
    assert "model.layers.1.eh_proj" in json.loads(after["config.json"])["quantization_config"]["ignore"]
    fast.save_pretrained(folder)
    assert [name for name in os.listdir(folder) if name.startswith("model")] == ["model.safetensors"]


def test_a_model_that_its_config_does_not_describe_is_refused(repacked, tmp_path, monkeypatch):
    monkeypatch.setattr(repacked[0].config, "n_routed_experts", 8)
    with pytest.raises(
        mixpass.ConfigError, match=r"would not load again: .*experts.* is \[4, .* \[8, .* by its config"
    ):
        repacked[0].save_pretrained(tmp_path)
    assert not os.listdir(tmp_path)


def test_a_packed_layer_that_has_moved_is_refused(release, tmp_path):
    zoo.build("deepseek_v3").save_pretrained(tmp_path / "plain")
    for model in load_model(tmp_path / "plain", "int4"), load_model(release, num_hidden_layers=2):
        del model.model.layers[0]
        with pytest.raises(mixpass.ConfigError, match=r"layers\.0\..* has moved"):
            model.save_pretrained(tmp_path / "pruned")


def test_a_variant_leaves_no_old_index_and_stacked_experts_no_stray_keys(tmp_path, monkeypatch):
    stacked = {"variant": "v", "save_original_format": False, "max_shard_size": "200KB"}
    zoo.build("deepseek_v3", **released.SIZES).save_pretrained(tmp_path, **stacked)
    model = load_model(tmp_path, "int4", variant="v")
    save_pretrained(model, model.save_pretrained, {"save_directory": tmp_path, "variant": "v"})
    assert [name for name in os.listdir(tmp_path) if name.startswith("model")] == ["model.v.safetensors"]
    assert "model.layers.1.mlp.experts.down_proj_shape" in load_file(tmp_path / "model.v.safetensors")
    reports = []
    monkeypatch.setattr("transformers.modeling_utils.log_state_dict_report", lambda **given: reports.append(given))
    load_model(tmp_path, variant="v")
    assert [each["loading_info"].unexpected_keys for each in reports] == [set()]
