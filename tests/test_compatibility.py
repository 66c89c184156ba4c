"""Releases of torch and transformers that differ from the tested ones."""

import warnings

import pytest
import torch
import transformers

import mixpass
from mixpass import torch_private
from mixpass.hf import transformers_private
from tests import oracle


@pytest.mark.parametrize("library", [torch_private, transformers_private])
def test_every_private_name_exists(library):
    assert all(torch_private.resolve(path, "") is not None for paths in library.NEEDED_FOR.values() for path in paths)


def test_a_missing_private_name_disables_its_own_feature_only(monkeypatch):
    monkeypatch.delattr(transformers.GenerationMixin, "_get_candidate_generator")
    torch_private.resolve.cache_clear()
    engine = oracle.assert_generates_alike(oracle.shared_model("deepseek_v3")).engine
    with pytest.raises(mixpass.ConfigError, match=r"speculative decoding needs .*_get_candidate_generator.* lacks"):
        engine.submit([1, 2], max_new_tokens=2, assistant_model=engine.model, assistant_tokenizer=object())


def test_a_newer_release_warns_once(monkeypatch):
    monkeypatch.setitem(torch_private.NEWEST_TESTED, "torch", "2.1")
    torch_private.warn_if_untested.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            oracle.exact(oracle.shared_model("deepseek_v3"))
    assert sum(f"up to 2.1, and this is {torch.__version__[:4]}" in str(each.message) for each in caught) == 1
