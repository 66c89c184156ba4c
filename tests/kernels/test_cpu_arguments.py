"""The C++ works on raw pointers, so every argument that could lead it astray must raise."""

from dataclasses import replace

import pytest
import torch

from mixpass.kernels.cpu import backend
from mixpass.kernels.layout import FP8, CacheLayout
from tests.kernels.cases import BF16, SIZES, decode_case, ints, prefill_case

REQUESTS = [(1, 20), (2, 40)]
LAYOUT = CacheLayout(32, 8, FP8)


def changed(case, path, change):
    """`case` with the field at a dotted path passed through `change`."""
    name, _, rest = path.partition(".")
    value = getattr(case, name)
    return replace(case, **{name: changed(value, rest, change) if rest else change(value)})


def strided(tensor):
    return tensor.repeat_interleave(2, dim=-1)[..., ::2]


EITHER_ATTENTION = [
    ("query", lambda t: t[..., 1:], "query must have size"),
    ("query", lambda t: t[0], "query must have 3 dimensions"),
    ("query", torch.Tensor.double, "query must have dtype"),
    ("query", strided, "query must have a last stride of 1"),
    ("query_rope", lambda t: t[1:], "query_rope must have size 3"),
    ("query_rope", lambda t: t[..., 1:], "query_rope must have size 8"),
    ("rows.query_starts", lambda _: ints([0, 1, 4]), "query_starts must rise"),
    ("rows.query_starts", lambda _: ints([0, 9, 3]), "query_starts must rise"),
    ("rows.query_starts", lambda _: ints([-1, 1, 3]), "query_starts must rise"),
    ("rows.query_starts", lambda t: t[1:], "query_starts must have size 3"),
    ("rows.lengths", torch.Tensor.long, "lengths must have dtype"),
    ("rows.lengths", strided, "lengths must be contiguous"),
    ("rows.lengths", torch.neg, "lengths must not be negative"),
    ("rows.lengths", lambda _: ints([20, 2**31 - 1]), "is out of range"),
    ("rows.window", lambda _: -1, "window must not be negative"),
    ("rows.indices", lambda _: ints([[0]]), "indices must have size 3"),
    ("rows.indices", lambda _: ints([[0], [10**6], [0]]), "1000000 is out of range"),
    ("rows.indices", lambda _: ints([[0], [-2], [0]]), "-2 is out of range"),
]
DECODE = [
    ("keys.cache", lambda t: t[:, 1:], "cache must have size 64"),
    ("keys.cache", lambda t: t[:1], "slot .* is out of range"),
    ("keys.layout.dtype", lambda _: BF16, "cache must have dtype"),
    ("keys.page_table", lambda t: t[:1], "page_table must have size 2"),
    ("keys.page_table", lambda t: t[:, :2].contiguous(), "page table column 2 is out of range"),
    ("keys.page_table", lambda t: torch.full_like(t, -1), "slot -16 is out of range"),
    ("keys.page_table", lambda t: torch.full_like(t, 2**28), "slot 4294967296 is out of range"),
    ("keys.page_size", lambda _: 0, "page_size must be"),
]
ABSORBED = [
    ("keys.keys", lambda t: t.expand(-1, 4, -1), "keys must have size 1"),
    ("keys.rope", lambda t: t[1:], "rope must have size"),
    ("keys.starts", lambda t: t + 1000, "workspace row .* is out of range"),
    ("keys.starts", lambda t: t - 1000, "workspace row .* is out of range"),
]
EXPANDED = [
    ("keys.keys", lambda t: t[:, :1], "keys must have size 4"),
    ("keys.values", lambda t: t[1:], "values must have size"),
    ("rows.indices", lambda _: ints([[0], [0], [0]]), "takes no indices"),
]
FAULTS = [
    *((decode_case, {}, *fault) for fault in EITHER_ATTENTION + DECODE),
    *((prefill_case, {}, *fault) for fault in EITHER_ATTENTION + ABSORBED),
    *((prefill_case, {"expanded": True}, *fault) for fault in EXPANDED),
]


@pytest.mark.parametrize(("make", "options", "path", "change", "message"), FAULTS)
def test_attention(make, options, path, change, message):
    case = make(SIZES["tiny"], REQUESTS, **options)
    with pytest.raises((ValueError, IndexError), match=message):
        changed(case, path, change).run(backend)
    case.check(backend, "cpu")


@pytest.mark.parametrize("slot", [-1, 4])
def test_a_bad_slot_leaves_the_cache_as_it_was(slot):
    cache = LAYOUT.allocate(4, "cpu").zero_()
    with pytest.raises(IndexError, match=f"slot {slot} is out of range"):
        backend.write_cache(cache, LAYOUT, torch.ones(2, 32), torch.ones(2, 8), ints([0, slot]))
    assert not cache.any()
    with pytest.raises(IndexError, match=f"slot {slot} is out of range"):
        backend.read_cache(cache, LAYOUT, ints([0, slot]))


@pytest.mark.parametrize(
    ("latent", "rope", "slots", "message"),
    [((2, 31), (2, 8), 2, "latent"), ((2, 32), (1, 8), 2, "rope"), ((2, 32), (2, 8), 3, "slots")],
)
def test_write_cache_shapes(latent, rope, slots, message):
    with pytest.raises(ValueError, match=f"{message} must have size"):
        backend.write_cache(LAYOUT.allocate(4, "cpu"), LAYOUT, torch.ones(latent), torch.ones(rope), ints(range(slots)))


X, WEIGHT, STACK = torch.ones(2, 8), torch.ones(4, 8), torch.ones(3, 4, 8)


@pytest.mark.parametrize(
    ("kernel", "arguments", "message"),
    [
        ("linear", (X, WEIGHT.T, None), "weight must have size 8"),
        ("linear", (X, WEIGHT.bfloat16(), None), "weight must have dtype"),
        ("linear", (X, strided(WEIGHT), None), "last two strides"),
        ("linear", (X.long(), WEIGHT.long(), None), "x must have dtype"),
        ("linear", (X[None], WEIGHT, None), "x must have 2 dimensions"),
        ("linear", (X, WEIGHT, torch.ones(3)), "bias must have size 4"),
        ("linear", (X, WEIGHT, torch.ones(4).half()), "bias must have dtype"),
        ("head_linear", (torch.ones(2, 4, 8), STACK), "weight must have size 4"),
        ("routed_linear", (X, STACK, torch.tensor([0, 3])), "expert 3 is out of range"),
        ("routed_linear", (X, STACK, torch.tensor([-1, 0])), "expert -1 is out of range"),
        ("routed_linear", (X, STACK, torch.tensor([0])), "experts must have size 2"),
        ("routed_linear", (X, STACK, ints([0, 1])), "experts must have dtype"),
    ],
)
def test_linears(kernel, arguments, message):
    with pytest.raises((ValueError, IndexError), match=message):
        getattr(backend, kernel)(*arguments)


def test_a_weight_on_another_device():
    with pytest.raises(NotImplementedError, match="Meta"):
        backend.linear(X, WEIGHT.to("meta"), None)
