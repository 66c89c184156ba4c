"""Programs and pickles of earlier releases, and releases of torch and transformers that differ from the tested ones."""

import importlib
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import transformers

import mixpass
from mixpass import aliases, torch_private
from mixpass.hf import transformers_private
from tests import oracle

ROOT = Path(__file__).parents[1]


def test_every_earlier_module_has_its_earlier_names():
    """Each line of the file is a module, and the names that it defined."""
    for line in (ROOT / "tests/earlier_names.txt").read_text().splitlines():
        path, *names = line.split()
        module = importlib.import_module(path)
        assert [name for name in names if not hasattr(module, name)] == [], path


def test_an_old_module_is_the_new_one():
    for old, new in aliases.MODULES.items():
        module = importlib.import_module(f"mixpass.{old}")
        assert module is sys.modules[f"mixpass.{new}"] and module.__spec__.name == f"mixpass.{new}"
    assert not hasattr(importlib.import_module("mixpass.runtime.settings"), "Unknown")


def test_an_old_path_may_be_the_first_import():
    code = "from mixpass.serving.choice import Piece; from mixpass import addressing; import mixpass.compiler.sketch"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_a_pickle_from_before_the_newer_options():
    fast = oracle.exact(oracle.shared_model("deepseek_v3"))
    del vars(fast.engine.options)["cpu_graphs"], vars(fast.engine.options)["custom_passes"]
    stored = pickle.dumps(fast, protocol=0)
    assert b"mixpass.api\n_compiled\n" in stored and b"mixpass.config\nOptions\n" in stored
    oracle.assert_same([oracle.greedy(pickle.loads(stored), [1, 2], 3)], [oracle.greedy(fast, [1, 2], 3)])


@pytest.mark.parametrize("library", [torch_private, transformers_private])
def test_every_private_name_exists(library):
    assert all(torch_private.resolve(path, "") for paths in library.NEEDED_FOR.values() for path in paths)


def test_a_missing_private_name_disables_its_own_feature_only(monkeypatch):
    monkeypatch.delattr(transformers.GenerationMixin, "_get_candidate_generator")
    torch_private.resolve.cache_clear()
    engine = oracle.assert_generates_alike(oracle.shared_model("deepseek_v3")).engine
    with pytest.raises(mixpass.ConfigError, match=r"speculative decoding needs .*_get_candidate_generator.* lacks"):
        engine.submit([1, 2], max_new_tokens=2, prompt_lookup_num_tokens=2)


def test_a_newer_release_warns_once(monkeypatch):
    monkeypatch.setitem(torch_private.NEWEST_TESTED, "torch", "2.1")
    torch_private.warn_if_untested.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            oracle.exact(oracle.shared_model("deepseek_v3"))
    assert sum(f"up to 2.1, and this is {torch.__version__[:4]}" in str(each.message) for each in caught) == 1
