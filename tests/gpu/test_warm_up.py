"""A card that the kernels cannot serve, and a kernel that is wrong on it, are refused by name."""

from types import SimpleNamespace

import pytest
import torch

import mixpass
from mixpass.kernels import reference
from mixpass.kernels.layout import FP8, CacheLayout, CompactLayout
from mixpass.ops import warm_up
from mixpass.ops.backends import choose_backend, load_backend
from tests.hardware import DEVICE
from tests.kernels.packed import FORMATS, moved, random_packed

pytest.importorskip("triton")
BF16, LAYOUT = torch.bfloat16, CacheLayout(32, 8, FP8)


@pytest.mark.parametrize(
    ("card", "hip", "message"),
    [(("Tesla T4", 7, 5), None, "Tesla T4 is sm_75"), (("AMD Instinct MI300X", 9, 4), "6.4", "MI300X runs on ROCm")],
)
def test_other_cards_are_refused(monkeypatch, card, hip, message):
    properties = SimpleNamespace(name=card[0], major=card[1], minor=card[2])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    with pytest.raises(mixpass.ConfigError, match=f'{message}; backend="reference"'):
        choose_backend("auto", torch.device("cuda"))
    assert choose_backend("reference", torch.device("cuda")) == "reference"


def check_a_layer(kernels, device):
    warm_up.checked_weights.clear()
    warm_up.attention(kernels, LAYOUT, 16, 2, BF16, device, False, (16, 20))
    warm_up.attention(kernels, CompactLayout(32, 8, 1), 1, 1, BF16, device, True, None)
    warm_up.indexer(kernels, CacheLayout(16, 0, FP8), 16, 4, torch.float32, BF16, device)
    x = torch.empty(0, 64, dtype=BF16, device=device)
    warm_up.matmul(kernels, x, moved(random_packed(FORMATS[0], 24, 64), device), x.new_ones(24))
    warm_up.matmul(kernels, x, torch.randn(2, 24, 64).to(x))
    weights = (moved(random_packed(FORMATS[5], 3, *shape), device) for shape in ((64, 64), (64, 32)))
    warm_up.experts(kernels, x, 2, *weights, ("silu", 7.0))


def test_the_triton_kernels_pass_and_draw_no_random_number_of_the_callers():
    kernels, state = load_backend("triton"), torch.get_rng_state()
    warm_up.attention(kernels, LAYOUT, 16, 2, BF16, torch.device(DEVICE), False, (16, 20))
    assert torch.equal(torch.get_rng_state(), state)
    check_a_layer(kernels, torch.device(DEVICE))


class OneWrong:
    """The reference kernels, but the first tensor that one of them takes, other than a cache, is slightly off."""

    def __init__(self, wrong):
        self.wrong = "linears" if wrong == "linear" else wrong

    def __getattr__(self, name):
        def kernel(*arguments):
            if name != self.wrong:
                return getattr(reference, name)(*arguments)
            at = 2 if name.endswith("_cache") else 0
            off = arguments[at].roll(1) if name == "read_cache" else arguments[at] * 1.05
            return getattr(reference, name)(*arguments[:at], off, *arguments[at + 1 :])

        return kernel


@pytest.mark.parametrize(
    "name",
    ["write_cache", "read_cache", "decode", "prefill", "index_scores", "linear", "routed_linear", "fused_experts"],
)
def test_a_wrong_kernel_is_named(name):
    with pytest.raises(mixpass.ConfigError, match=f"kernel {name} differs from its reference"):
        check_a_layer(OneWrong(name), torch.device("cpu"))
