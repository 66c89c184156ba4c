"""Each operator passes torch's checks of its schema, mutations and fake implementation, on the calls of real steps."""

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tests import oracle, zoo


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
