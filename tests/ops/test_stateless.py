import pytest
import torch

from mixpass import ops
from mixpass.ops import stateless

HEADS, RANK, NOPE, ROPE, VALUE = 3, 32, 8, 4, 14


def by_definition(query, latent, rope, key_up, value_up, sinks, scale, bias):
    query, latent, rope, key_up, value_up = (x.double() for x in (query, latent, rope, key_up, value_up))
    keys = torch.cat([torch.einsum("bkr,hnr->bkhn", latent, key_up), rope[:, :, None].expand(-1, -1, HEADS, -1)], -1)
    powers = (torch.einsum("bqhd,bkhd->bhqk", query, keys) * scale + bias).exp()
    weights = powers / (powers.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None]))
    return torch.einsum("bhqk,bkr,hvr->bqhv", weights.nan_to_num(0), latent, value_up)


def operands(queries, keys, sinks, dtype=torch.float32):
    """A sliding window, and a second sequence whose first queries see no key."""
    torch.manual_seed(0)
    shapes = (
        (2, queries, HEADS, NOPE + ROPE),
        (2, keys, RANK),
        (2, keys, ROPE),
        (HEADS, NOPE, RANK),
        (HEADS, VALUE, RANK),
    )
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    seen = (distance >= 0) & (distance < 9) & (torch.arange(keys) >= torch.tensor([0, 3]).view(2, 1, 1, 1))
    bias = torch.randn(seen.shape).where(seen, -torch.inf)
    return (
        *(torch.randn(shape).mul(0.5).to(dtype) for shape in shapes),
        torch.randn(HEADS) if sinks else None,
        0.3,
        bias,
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize(
    ("queries", "keys", "sinks", "unused"),
    [
        (23, 23, False, "_absorbed"),
        (1, 40, False, "_expanded"),
        (6, 90, False, "_expanded"),
        (23, 23, True, "_expanded"),
    ],
)
def test_each_form_where_it_is_cheaper(monkeypatch, queries, keys, sinks, unused, dtype, tolerance):
    monkeypatch.setattr(stateless, "CPU_QUERIES", 5)
    monkeypatch.delattr(stateless, unused)
    given = operands(queries, keys, sinks, dtype)
    out = ops.latent_attention(*given)
    assert out.dtype == dtype
    torch.testing.assert_close(out.double(), by_definition(*given), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("queries", [1, 12])
def test_the_fake_matches(queries):
    torch.library.opcheck(
        ops.latent_attention, operands(queries, 12, False), test_utils=["test_schema", "test_faketensor"]
    )


def test_ordinary_attention_with_a_soft_cap():
    query, keys, values = torch.randn(2, 5, 6, 8), torch.randn(2, 7, 3, 8), torch.randn(2, 7, 3, 4)
    bias = torch.randn(1, 6, 5, 7)
    scores = torch.einsum("bqhd,bkhd->bhqk", query, keys.repeat_interleave(2, 2)) * 0.4
    weights = (2 * (scores / 2).tanh() + bias).softmax(-1)
    expected = torch.einsum("bhqk,bkhd->bqhd", weights, values.repeat_interleave(2, 2))
    torch.testing.assert_close(ops.latent_attention(query, values, keys, None, None, None, 0.4, bias, 2.0), expected)
