"""The C++ works on raw pointers, so every argument that could lead it astray must raise."""

from dataclasses import replace

import pytest
import torch

from mixpass.kernels.cpu import backend
from mixpass.kernels.interface import PagedKeys
from mixpass.kernels.layout import FP8, CacheLayout, CompactLayout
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
    ("keys.keys", lambda t: t.expand(-1, 3, -1), "4 heads cannot be shared out among keys with 3"),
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


@pytest.mark.parametrize(
    ("layout", "slot", "message"),
    [
        (CompactLayout(32, 8, 3), 6, "slot 6 is out of range"),
        (CompactLayout(32, 8, 4), 0, "cache must have size 224"),
        (CompactLayout(32, 8, 0), 0, "page_size must be"),
        (CompactLayout(32, 33, 3), 0, "tail must be"),
        (CompactLayout(32, -1, 3), 0, "tail must be"),
    ],
)
def test_compact_layouts(layout, slot, message):
    with pytest.raises((ValueError, IndexError), match=message):
        backend.read_cache(CompactLayout(32, 8, 3).allocate(6, "cpu"), layout, ints([slot]))


def index_keys(pages, rope=0):
    layout = CacheLayout(16, rope, FP8)
    return PagedKeys(layout.allocate(8, "cpu"), layout, ints([pages]), 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": torch.ones(2, 4, 15)}, "query must have size 16"),
        ({"weights": torch.ones(2, 3)}, "weights must have size 4"),
        ({"keys": index_keys([0, 1], rope=8)}, "must have no rope"),
        ({"keys": index_keys([0, 2])}, "slot 8 is out of range"),
        ({"keys": index_keys([0])}, "page table column 1 is out of range"),
        ({"requests": ints([0, 1])}, "request 1 is out of range"),
        ({"requests": ints([0])}, "requests must have size 2"),
        ({"counts": ints([5])}, "counts must have size 2"),
        ({"counts": ints([5, -1])}, "row 1 has -1"),
        ({"width": 7}, "row 1 has 8"),
        ({"width": -1}, "width must not be negative"),
    ],
)
def test_index_scores(change, message):
    rows = {"query": torch.ones(2, 4, 16), "weights": torch.ones(2, 4), "requests": ints([0, 0])}
    with pytest.raises((ValueError, IndexError), match=message):
        backend.index_scores(**{**rows, "keys": index_keys([0, 1]), "counts": ints([5, 8]), "width": 8, **change})


X, WEIGHT, STACK = torch.ones(2, 8), torch.ones(4, 8), torch.ones(3, 4, 8)


@pytest.mark.parametrize(
    ("kernel", "arguments", "message"),
    [
        ("linears", (X, [WEIGHT.T], [None]), "weight must have size 8"),
        ("linears", (X.bfloat16(), [WEIGHT], [None]), "weight must have dtype"),
        ("linears", (X, [strided(WEIGHT)], [None]), "last two strides"),
        ("linears", (X.long(), [WEIGHT.long()], [None]), "x must have dtype"),
        ("linears", (X[None], [WEIGHT], [None]), "x must have 2 dimensions"),
        ("linears", (X, [WEIGHT], [torch.ones(3)]), "bias must have size 4"),
        ("linears", (X, [WEIGHT], [torch.ones(4).half()]), "bias must have dtype"),
        ("linears", (X, [WEIGHT, WEIGHT], [None]), "2 weights, but 1 biases"),
        ("linears", (X, [WEIGHT, WEIGHT.T.contiguous().T], [None, None]), "each must have a last stride of 1"),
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
        backend.head_linear(torch.ones(2, 3, 8), STACK.to("meta"))
