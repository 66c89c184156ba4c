import pytest
import torch
import torch.nn.functional as F

from mixpass.patterns.graph import Refusal
from mixpass.patterns.tokenwise import prove_tokenwise
from tests.patterns.tracing import WIDTH, Traced
from tests.snapshots import assert_expected_inline

SEPARATE = {
    "norm": lambda x: F.layer_norm(x, [WIDTH]) * x.square().mean(-1, keepdim=True).rsqrt(),
    "heads and back": lambda x: x.view(1, -1, 2, 4).transpose(1, 2).reshape(-1, 4).exp().view(2, -1, 4).transpose(0, 1),
    "repeated": lambda x: x[0].repeat_interleave(3, dim=0).view(-1, 3, WIDTH).sum(1),
    "routing": lambda x: torch.zeros_like(x).scatter(2, x.topk(2).indices, 1.0) * x.softmax(-1).cumsum(-1),
    "small matrices": lambda x: x.view(-1, 2, 4) @ x.view(-1, 4, 2),
    "lookup": lambda x: torch.ones(WIDTH, 3)[x.argmax(-1)],
    "masked rows": lambda x: x.index_put((x[..., 0] > 0,), torch.zeros(())),
    "written plane": lambda x: x.repeat(3, 1, 1).select_scatter(x[0] * 2, 0, 1).transpose(0, 1),
    "padded columns": lambda x: F.pad(x, (1, 2)).roll(1, -1),
}
MIXED = {
    "mean": lambda x: x - x.mean(1, keepdim=True),
    "largest of all": lambda x: x / x.max(),
    "cumsum": lambda x: x.cumsum(1),
    "softmax": lambda x: x.softmax(1),
    "flat roll": lambda x: x.roll(1),
    "flip": lambda x: x.flip(1),
    "shift": lambda x: F.pad(x, (0, 0, 1, -1)),
    "previous token": lambda x: torch.cat([x[:, :1], x[:, :-1]], 1),
    "first token": lambda x: x + x[:, 0],
    "written token": lambda x: x.select_scatter(torch.ones(1, WIDTH), 1, 0),
    "convolution": lambda x: F.conv1d(x.mT, torch.ones(WIDTH, WIDTH, 3), padding=1),
    "gram matrix": lambda x: x @ (x.mT @ x),
    "pairs": lambda x: (x @ x.mT).sum(-1),
    "scrambling view": lambda x: x.mT.reshape(1, -1, WIDTH),
    "two orders": lambda x: x.flatten() + x.mT.flatten(),
    "stacked and interleaved": lambda x: x[0].repeat(2, 1) + x[0].repeat_interleave(2, dim=0),
    "gather": lambda x: x[0][x[0].argmax(-1)],
    "scatter": lambda x: torch.zeros_like(x).scatter(1, x.long(), x),
    "sort": lambda x: x.sort(1).values,
    "length": lambda x: x / x.shape[1],
    "length as a tensor": lambda x: x * torch.full((1,), x.shape[1]),
    "noise": lambda x: x + torch.rand(WIDTH),
    "group norm": lambda x: F.group_norm(x.mT.contiguous(), 2),
}


def prove(function):
    prove_tokenwise(Traced(function).graph, has_contract=lambda _: False)


@pytest.mark.parametrize("function", SEPARATE.values(), ids=SEPARATE)
def test_what_is_proved_can_be_cut_anywhere(function):
    prove(function)
    x = torch.randn(1, 11, WIDTH, generator=torch.Generator().manual_seed(0))
    parts = [function(part).flatten() for part in x.split(4, dim=1)]
    torch.testing.assert_close(torch.cat(parts), function(x).flatten())


@pytest.mark.parametrize("function", MIXED.values(), ids=MIXED)
def test_mixing_is_refused(function):
    with pytest.raises(Refusal):
        prove(function)


def test_collectives():
    between = torch.ops._c10d_functional
    prove(lambda x: between.wait_tensor(between.all_reduce(x[0], "sum", "group")))
    prove(lambda x: torch.cat(between.all_gather_into_tensor(x, 2, "group").chunk(2), -1))
    for mixing in (
        lambda x: between.all_gather_into_tensor(x[0], 2, "group"),  # another rank's rows follow this one's
        lambda x: between.all_reduce(x.flatten(), "sum", "group"),  # the ranks might flatten in different orders
        lambda x: between.reduce_scatter_tensor(x.expand(2, -1, -1).contiguous(), "sum", 2, "group"),
    ):
        with pytest.raises(Refusal):
            prove(mixing)


def test_reasons():
    reasons = []
    for name in ("cumsum", "scrambling view", "convolution", "length as a tensor", "noise"):
        with pytest.raises(Refusal) as caught:
            prove(MIXED[name])
        reasons.append(caught.value.reason)
    assert_expected_inline(
        "\n".join(reasons),
        """\
cumsum mixes tokens outside attention, so requests cannot share a step
reshape mixes tokens outside attention, so requests cannot share a step
convolution may mix tokens outside attention: mixpass has no rule for it
full depends on the number of tokens, which packing requests changes
rand draws random numbers even in eval mode""",
    )
