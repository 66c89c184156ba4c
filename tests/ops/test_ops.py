"""Each operator passes torch's checks of its schema, mutations and fake implementation, on the calls of real steps."""

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from mixpass import ops
from tests import oracle, zoo
from tests.hardware import DEVICE


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.last = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "mixpass":
            self.last[function] = pytree.tree_map_only(torch.Tensor, torch.clone, args)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("deepseek_v3", {"split_attention", "dense_matmul", "fused_experts"}),
        ("deepseek_v4", {"split_attention", "dense_matmul", "fused_experts", "select_keys", "group_tokens"}),
    ],
)
def test_opcheck(name, expected):
    if name not in zoo.NAMES:
        pytest.skip("not in this transformers")
    options = {"kv_cache_dtype": "fp8", "max_cache_tokens": 128, "max_running_requests": 2}
    engine = oracle.exact(oracle.shared_model(name), backend="cpu", **options).engine
    for cache in engine.runner.memory.caches:
        cache.zero_()  # opcheck compares whole tensors, and NaN equals nothing
    for prompt in oracle.prompts(30, 21):
        engine.submit(prompt, max_new_tokens=4)
        with Calls() as calls:
            engine.step()
    assert {function.overloadpacket.__name__ for function in calls.last} == expected
    for function, args in calls.last.items():
        torch.library.opcheck(function, args)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("idle", [[False, True, False, True, True], [True] * 5], ids=["some", "all"])
def test_idle_rows_of_a_routed_matmul_are_zeros(backend, idle):
    device, generator = DEVICE if backend == "triton" else "cpu", torch.Generator().manual_seed(0)
    x, weight = torch.randn(5, 16, generator=generator), torch.randn(3, 32, 16, generator=generator)
    experts, idle = torch.tensor([2, 2, 0, 1, 2]), torch.tensor(idle)
    expected = torch.einsum("ti,toi->to", x, weight[experts]) * ~idle[:, None]
    x, weight, experts, idle = (each.to(device) for each in (x, weight, experts, idle))
    actual = ops.routed_matmul(x, weight, None, "plain", experts, idle, backend)
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=1e-4)


def test_an_unknown_activation_is_named():
    x, ids, weight = torch.ones(1, 2), torch.zeros(1, 1, dtype=torch.long), (torch.ones(1, 2, 2), None, "plain")
    with pytest.raises(ValueError, match=r"one of silu, .* not 'tanh'"):
        ops.fused_experts(x, ids, x[:, :1], *weight, *weight, "tanh", 1.0, "reference")


def test_a_weight_on_the_meta_device_is_an_error():
    with pytest.raises(RuntimeError, match="meta device"):
        ops.dense_matmul(torch.ones(2, 4), [torch.empty(3, 4, device="meta")], [None], "plain", [None], "cpu")
