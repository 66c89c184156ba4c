import pytest
import torch

import mixpass
from mixpass.config import SPLIT_VARIABLES, Options
from mixpass.ops.backends import choose_backend

OURS, SGLANG = SPLIT_VARIABLES


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_max_tokens": 0}, "batch_max_tokens"),
        ({"max_running_requests": None}, "max_running_requests"),
        ({"prefill_interval": -1}, "prefill_interval"),
        ({"page_size": 1.5}, "page_size"),
        ({"page_size": True}, "page_size"),
        ({"max_cache_tokens": 63}, "less than one page"),
        ({"kv_cache_dtype": "int4"}, "'fp8', 'auto'"),
        ({"backend": "cuda"}, "backend"),
        ({"split_decode_attn": "off"}, "True or False"),
        ({"batch_size": 4}, "unknown option batch_size"),
    ],
)
def test_invalid_options_are_refused_before_the_model_is_looked_at(options, message):
    with pytest.raises(mixpass.ConfigError, match=message) as caught:
        mixpass.compile(None, **options)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, True),
        ({OURS: "0"}, False),
        ({SGLANG: "No"}, False),
        ({OURS: "ON", SGLANG: "0"}, True),
        ({OURS: "", SGLANG: "off"}, False),
    ],
)
def test_the_environment_sets_the_default_split(monkeypatch, environment, expected):
    for variable in SPLIT_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    for variable, word in environment.items():
        monkeypatch.setenv(variable, word)
    assert Options().split_decode_attn is expected
    assert Options(split_decode_attn=not expected).split_decode_attn is not expected


def test_an_unknown_word_names_its_variable(monkeypatch):
    monkeypatch.setenv(SGLANG, "maybe")
    with pytest.raises(mixpass.ConfigError, match=SGLANG):
        Options()


@pytest.mark.parametrize(
    ("backend", "device"), [("cpu", "cuda"), ("triton", "cpu"), ("triton", "mps"), ("auto", "mps")]
)
def test_a_backend_that_the_device_lacks(monkeypatch, backend, device):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(mixpass.ConfigError, match="backend="):
        choose_backend(backend, torch.device(device))
