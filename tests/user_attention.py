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
        self.halves = nn.Parameter(torch.randn(2, HEADS // 2 * (NOPE + VALUE), RANK // 2) / 3)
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


def norm_on_values(m, *parts):
    q, k, v = expanded(m, *parts[:-1])
    return attend(q, k, F.layer_norm(v, [VALUE]))


def soft_capped_without_a_key_bias(m, nope, rope, latent, place, mask):
    keys = by_head(F.linear(latent, m.to_key.weight))
    return attend(*expanded(m, nope, rope, latent, place, lambda _: keys), lambda s: -2 * torch.tanh(s * -SCALE))


def sinks(m, *parts):
    def softmax(scores):
        return torch.cat([scores, m.slopes[:, None, None].expand(*scores.shape[:3], 1)], -1).softmax(-1)[..., :-1]

    return attend(*expanded(m, *parts[:-1]), softmax=softmax)


def scales_for_each_head_and_position(m, *parts):
    lengths = torch.arange(2, parts[0].shape[1] + 2).log()[:, None]
    return attend(*expanded(m, *parts[:-1]), lambda s: s * m.slopes.view(1, -1, 1, 1) * SCALE * lengths)


def gated_probabilities(m, nope, *parts):
    gate = nope.mean(-1, keepdim=True).sigmoid().transpose(1, 2)
    return attend(*expanded(m, nope, *parts[:-1]), softmax=lambda s: gate * s.softmax(-1))


def differential_heads(m, *parts):
    def softmax(scores):
        pairs = scores.softmax(-1).unflatten(1, (-1, 2))
        return pairs[:, :, 0] - m.temperature.sigmoid() * pairs[:, :, 1]

    q, k, v = expanded(m, *parts[:-1])
    return attend(q, k, torch.cat(v.chunk(2, 1), -1), softmax=softmax)


def two_softmaxes(m, *parts):
    q, k, v = expanded(m, *parts[:-1])
    scores = (a @ b.mT * SCALE for a, b in zip(q.chunk(2, -1), k.chunk(2, -1), strict=True))
    first, second = (s.masked_fill(future(s), -math.inf).softmax(-1) for s in scores)
    return ((first - 0.6 * second) @ v).transpose(1, 2)


def _attend_to(m, nope, rope, keys_and_values, place):
    k, v = keys_and_values.split([NOPE, VALUE], -1)
    q, k = torch.cat([nope, m.turn(rope)], -1), torch.cat([k, m.turn(place).expand(-1, -1, HEADS, -1)], -1)
    return attend(*(x.transpose(1, 2) for x in (q, k, v)))


def two_latents_in_one_matmul(m, nope, rope, latent, place, mask):
    projected = einsum("btgr,gdr->btgd", F.normalize(latent.unflatten(-1, (2, -1)), dim=-1) * 4, m.halves)
    return _attend_to(m, nope, rope, by_head(projected.flatten(2)), place)


def two_latents_apart(m, nope, rope, latent, place, mask):
    halves = (F.linear(half.tanh(), up, up[:, 0]) for half, up in zip(latent.chunk(2, -1), m.halves, strict=True))
    return _attend_to(m, nope, rope, torch.cat([half.unflatten(-1, (2, -1)) for half in halves], 2), place)


def a_latent_for_keys_and_one_for_values(m, nope, rope, latent, place, mask):
    keys, values = (
        F.linear(x.tanh(), up.weight[:, :16]) for x, up in zip(latent.chunk(2, -1), (m.to_key, m.to_value), strict=True)
    )
    return _attend_to(m, nope, rope, torch.cat([by_head(keys), by_head(values)], -1), place)


def kv_heads_on_an_axis_of_their_own(m, nope, rope, latent, place, mask):
    k, v = m.turn(by_head(m.to_key(latent))[:, :, :2, :ROPE]), by_head(m.to_value(latent))[:, :, 2:]
    scores = einsum("bqgrd,bkgd->bgrqk", m.turn(rope).unflatten(2, (2, -1)), k) * SCALE
    return einsum("bgrqk,bkgd->bqgrd", scores.masked_fill(future(scores), -math.inf).softmax(-1), v)


def keys_that_are_the_values(m, nope, rope, latent, place, mask):
    tied = latent.unflatten(-1, (2, -1)).repeat_interleave(2, dim=2).transpose(1, 2)
    return F.pad(attend(nope.transpose(1, 2), tied, tied), (0, VALUE - NOPE))


def an_adapter_on_the_keys_latent(m, nope, rope, latent, place, mask):
    adapted = latent + F.linear(latent, m.squeeze.weight[:, :RANK])
    return _attend_to(m, nope, rope, torch.cat([by_head(m.to_key(adapted)), by_head(m.to_value(latent))], -1), place)


def keys_mixed_with_the_last_tokens(m, *parts):
    return attend(*expanded(m, *parts[:-1], key=lambda k: k + F.pad(k, (0, 0, 0, 0, 1, -1))))


def capped_after_the_mask(m, *parts):
    return attend(*expanded(m, *parts[:-1]), softmax=lambda s: (5 * torch.tanh(s / 5)).softmax(-1))


def only_a_part_capped(m, *parts):
    q, k, v = expanded(m, *parts[:-1])
    return attend(q, k, v, lambda s: s.tanh() + q[..., :4] @ k[..., :4].mT)


def a_scale_for_each_key(m, nope, *parts):
    return attend(*expanded(m, nope, *parts[:-1]), lambda s: s * nope.mean(-1).transpose(1, 2)[:, :, None])


# Small changes to the layer, each with what `explain` must say of it.
UNABSORBED = (
    "cannot be absorbed, so it is cached as multi-head attention in 384 bytes a token "
    '(704 with kv_cache_dtype="auto"), where the latent would take 64 bytes a token (160 with'
)
VARIANTS = {
    soft_capped: "both soft-capped scores and a bias",
    soft_capped_without_a_key_bias: "latent 32, rope 8, nope 16, value 20; scores soft-capped at 2",
    norm_on_keys: UNABSORBED,
    norm_on_values: UNABSORBED,
    sinks: "both attention sinks and a bias",
    rope_differs_by_head: "4 latents of 32, rope 8",
    multi_query: "multi-query attention, dense causal; 4 heads, 1 KV head, key 16, value 20",
    scales_for_each_head_and_position: "MLA",
    gated_probabilities: "MLA",
    differential_heads: "latent 32, rope 8, nope 16, value 40",
    two_softmaxes: "latent 32, rope 0, nope 12",
    two_latents_in_one_matmul: "2 latents of 16, rope 8",
    two_latents_apart: "2 latents of 16, rope 8",
    a_latent_for_keys_and_one_for_values: "latent 32, rope 8",
    kv_heads_on_an_axis_of_their_own: "grouped-query attention, dense causal; 4 heads, 2 KV heads, key 8, value 20",
    an_adapter_on_the_keys_latent: "latent 32, rope 8",
    keys_that_are_the_values: "2 latents of 16, rope 0",
}
SPELLINGS = [
    *(rope_first_is_causal, einsum_tokens_first, absorbed_two_terms, expanded_two_terms, rope_after_broadcast),
    *(rope_on_the_joined_key, weights_for_each_head, softmax_by_hand, learned_temperature, keys_before_queries),
    *(heads_folded_into_the_batch, no_mask_for_one_token),
]
