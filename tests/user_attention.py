"""One MLA layer as different people would write it, and near-misses. `build(spelling)` puts it in a tiny model."""

import math

import torch
import torch.nn.functional as F
from torch import einsum, nn

from tests import zoo

HIDDEN, HEADS, RANK, NOPE, ROPE, VALUE, CONTEXT = 64, 4, 32, 16, 8, 20, 512
SCALE = 0.17


class Mixer(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.spelling = spelling
        self.to_query = nn.Linear(HIDDEN, HEADS * (NOPE + ROPE))
        self.squeeze, self.norm = nn.Linear(HIDDEN, RANK), nn.LayerNorm(RANK)
        self.to_place = nn.Linear(HIDDEN, ROPE)
        self.to_key, self.to_value = nn.Linear(RANK, HEADS * NOPE), nn.Linear(RANK, HEADS * VALUE)
        self.merge = nn.Linear(HEADS * VALUE, HIDDEN)
        self.temperature = nn.Parameter(torch.tensor(4.0))
        self.slopes = nn.Parameter(torch.randn(HEADS))
        angles = torch.arange(CONTEXT)[:, None] * 100.0 ** -torch.linspace(0, 1, ROPE // 2)
        self.cosines, self.sines = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())
        self.turns = nn.Buffer(torch.polar(torch.ones_like(angles), angles))
        self.triangle = nn.Buffer(torch.ones(CONTEXT, CONTEXT).tril().view(1, 1, CONTEXT, CONTEXT))

    def turn(self, x, dim=1):
        """Rope from the cached tables, for tokens along `dim`."""
        extents = (x.shape[dim], *[1] * (x.ndim - dim - 2), -1)
        cos, sin = (table[: x.shape[dim]].view(extents) for table in (self.cosines, self.sines))
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    def turn_complex(self, x):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * self.turns[: x.shape[1], None]).flatten(3).type_as(x)

    def forward(self, hidden_states, attention_mask=None, **_):
        nope, rope = by_head(self.to_query(hidden_states)).split([NOPE, ROPE], dim=-1)
        latent, place = self.norm(self.squeeze(hidden_states)), self.to_place(hidden_states)[:, :, None]
        out = self.spelling(self, nope, rope, latent, place, attention_mask)  # all [batch, tokens, heads, width]
        return self.merge(out.flatten(2)), None


def build(spelling):
    model = zoo.build("deepseek_v3", num_hidden_layers=1)
    model.set_attn_implementation("eager")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        mixer = model.model.layers[0].self_attn = Mixer(spelling)
        for layer in (mixer.to_query, mixer.to_key, mixer.to_value, mixer.to_place, mixer.merge):
            nn.init.normal_(layer.weight, std=1.5 * layer.in_features**-0.5)
    return model.eval()


def by_head(x):
    return x.unflatten(-1, (HEADS, -1))


def future(scores):
    return torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)


def expanded(m, nope, rope, latent, place, key=lambda k: k):
    """Queries, keys and values as [batch, heads, tokens, width]."""
    q = torch.cat([nope, m.turn(rope)], -1)
    k = torch.cat([key(by_head(m.to_key(latent))), m.turn(place).expand(-1, -1, HEADS, -1)], -1)
    return q.transpose(1, 2), k.transpose(1, 2), by_head(m.to_value(latent)).transpose(1, 2)


def attend(q, k, v, scores=lambda s: s * SCALE, softmax=lambda s: s.softmax(-1)):
    s = scores(q @ k.mT)
    return (softmax(s.masked_fill(future(s), -math.inf)) @ v).transpose(1, 2)


def rope_first_is_causal(m, nope, rope, latent, place, mask):
    q = torch.cat([m.turn(rope), nope], -1)
    k = torch.cat([m.turn(place).repeat(1, 1, HEADS, 1), by_head(m.to_key(latent))], -1)
    q, k, v = (x.transpose(1, 2) for x in (q, k, by_head(m.to_value(latent))))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def einsum_tokens_first(m, nope, rope, latent, place, mask):
    q = torch.cat([nope, m.turn_complex(rope)], -1)
    k = torch.cat([by_head(m.to_key(latent)), m.turn_complex(place).expand(-1, -1, HEADS, -1)], -1)
    scores = einsum("bshd,bthd->bsht", q, k) * SCALE
    scores += torch.full((q.shape[1], q.shape[1]), -math.inf).triu_(1).unsqueeze(1)
    return einsum("bsht,bthd->bshd", scores.softmax(-1, dtype=torch.float32).type_as(q), by_head(m.to_value(latent)))


def absorbed_two_terms(m, nope, rope, latent, place, mask):
    nope = einsum("bshd,hdc->bshc", nope, m.to_key.weight.view(HEADS, NOPE, RANK))
    scores = einsum("bshc,btc->bsht", nope, latent) + einsum("bshr,btr->bsht", m.turn(rope), m.turn(place)[:, :, 0])
    weights = (scores * SCALE + mask.transpose(1, 2)).softmax(-1)
    return einsum("bshc,hdc->bshd", einsum("bsht,btc->bshc", weights, latent), m.to_value.weight.view(HEADS, -1, RANK))


def expanded_two_terms(m, nope, rope, latent, place, mask):
    scores = einsum("bqhd,bkhd->bhqk", nope * SCALE, by_head(m.to_key(latent)))
    scores = scores + 0.3 * (m.turn(rope).transpose(1, 2) @ m.turn(place).permute(0, 2, 3, 1))
    scores = scores.masked_fill(m.triangle[:, :, : nope.shape[1], : nope.shape[1]] == 0, -1e9)
    return einsum("bhqk,bkhd->bqhd", F.softmax(scores, dim=3), by_head(m.to_value(latent)))


def rope_after_broadcast(m, nope, rope, latent, place, mask):
    q = torch.cat([nope, m.turn(rope)], -1).transpose(1, 2)
    place = m.turn(place.transpose(1, 2).repeat_interleave(HEADS, dim=1), dim=2)
    k = torch.cat([by_head(m.to_key(latent)).transpose(1, 2) * 0.5, place], -1)
    v = by_head(m.to_value(latent)).transpose(1, 2)
    return F.scaled_dot_product_attention(q, k * SCALE, v, attn_mask=mask, scale=1.0).transpose(1, 2)


def rope_on_the_joined_key(m, nope, rope, latent, place, mask):
    def turned(x):
        return torch.cat([x[..., :NOPE], m.turn_complex(x[..., NOPE:])], -1).transpose(1, 2)

    k = torch.cat([by_head(m.to_key(latent)), place.expand(-1, -1, HEADS, -1)], -1)
    return attend(turned(torch.cat([nope, rope], -1)), turned(k), by_head(m.to_value(latent)).transpose(1, 2))


def weights_for_each_head(m, nope, rope, latent, place, mask):
    keys = latent[:, None] @ m.to_key.weight.view(HEADS, NOPE, RANK).mT
    k = torch.cat([keys, m.turn(place).transpose(1, 2).expand(-1, HEADS, -1, -1)], -1)
    v = einsum("hdc,btc->bhtd", m.to_value.weight.view(HEADS, VALUE, RANK), latent)
    return attend(torch.cat([nope, m.turn(rope)], -1).transpose(1, 2), k, v)


def softmax_by_hand(m, nope, rope, latent, place, mask):
    def softmax(scores):
        powers = torch.exp(scores - scores.max(dim=-1, keepdim=True).values)
        return powers / powers.sum(-1).unsqueeze(-1)

    return attend(*expanded(m, nope, rope, latent, place), lambda s: s / torch.sqrt(torch.tensor(24.0)), softmax)


def learned_temperature(m, nope, rope, latent, place, mask):
    def softmax(scores):
        return (scores - scores.logsumexp(-1, keepdim=True)).exp()

    return attend(*expanded(m, nope, rope, latent, place), lambda s: s / m.temperature, softmax)


def keys_before_queries(m, nope, rope, latent, place, mask):
    q, k, v = expanded(m, nope, rope, latent, place)
    at = torch.arange(q.shape[2])
    scores = torch.where(at[:, None] <= at, k @ q.mT * SCALE, torch.finfo(q.dtype).min)
    return (v.mT @ scores.softmax(dim=-2)).permute(0, 3, 1, 2)


def heads_folded_into_the_batch(m, nope, rope, latent, place, mask):
    q, k, v = (x.flatten(0, 1) for x in expanded(m, nope, rope, latent, place))
    hidden = torch.ones(q.shape[1], q.shape[1]).triu(1) * -1e9
    weights = torch.baddbmm(hidden, q, k.mT, alpha=SCALE).softmax(-1)
    return torch.bmm(weights, v).unflatten(0, (-1, HEADS)).transpose(1, 2)


def no_mask_for_one_token(m, nope, rope, latent, place, mask):
    q, k, v = expanded(m, nope, rope, latent, place)
    return F.scaled_dot_product_attention(q, k, v, is_causal=bool(q.shape[2] > 1)).transpose(1, 2)


def soft_capped(m, *parts):
    return attend(*expanded(m, *parts[:-1]), lambda s: 5 * torch.tanh(s / 5))


def alibi(m, *parts):
    at = torch.arange(parts[0].shape[1])
    return attend(*expanded(m, *parts[:-1]), lambda s: s + m.slopes[:, None, None] * (at - at[:, None]))


def activation_on_keys(m, *parts):
    return attend(*expanded(m, *parts[:-1], key=F.silu))


def norm_on_keys(m, *parts):
    return attend(*expanded(m, *parts[:-1], key=lambda k: k * k.pow(2).mean(-1, keepdim=True).rsqrt()))


def softmax_over_queries(m, *parts):
    return attend(*expanded(m, *parts[:-1]), softmax=lambda s: s.softmax(-2))


def rope_differs_by_head(m, nope, rope, latent, place, mask):
    place = m.turn(place.expand(-1, -1, HEADS, -1)) * m.slopes[:, None]
    q, k = torch.cat([nope, rope], -1), torch.cat([by_head(m.to_key(latent)), place], -1)
    return attend(*(x.transpose(1, 2) for x in (q, k, by_head(m.to_value(latent)))))


def multi_query(m, nope, rope, latent, place, mask):
    return attend(nope.transpose(1, 2), m.to_key(latent)[:, None, :, :NOPE], m.to_value(latent)[:, None, :, :VALUE])


SPELLINGS = [
    *(rope_first_is_causal, einsum_tokens_first, absorbed_two_terms, expanded_two_terms, rope_after_broadcast),
    *(rope_on_the_joined_key, weights_for_each_head, softmax_by_hand, learned_temperature, keys_before_queries),
    *(heads_folded_into_the_batch, no_mask_for_one_token),
]
