"""A tiny model in the manner of the code that comes with DeepSeek's and Kimi's checkpoints.

Each layer has rope tables that grow with `seq_len`, its cache calls are those of transformers 4, its mask comes from
the older helper, and its config is its own.
"""

import torch
from torch import nn
from transformers import DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_attn_mask_utils import _prepare_4d_causal_attention_mask
from transformers.modeling_outputs import CausalLMOutputWithPast

from tests import user_blocks, zoo

HIDDEN, HEADS, RANK, NOPE, ROPE, VALUE = 64, 4, 32, 16, 8, 20


class Config(PreTrainedConfig):
    model_type = "release_model"
    attribute_map = {"num_hidden_layers": "depth"}  # noqa: RUF012

    def __init__(self, depth=2, max_position_embeddings=512, **kwargs):
        self.depth, self.max_position_embeddings, self.vocab_size = depth, max_position_embeddings, zoo.VOCAB
        super().__init__(**kwargs)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", 100.0 ** -(torch.arange(0, ROPE, 2) / ROPE), persistent=False)
        self.rebuild(32)
        self.cached = None

    def angles(self, seq_len):
        return torch.outer(
            torch.arange(seq_len, device=self.inv_freq.device, dtype=torch.float32), self.inv_freq.float()
        )

    def rebuild(self, seq_len):
        self.cached, angles = seq_len, torch.cat([self.angles(seq_len)] * 2, dim=-1)
        self.register_buffer("cos_cached", angles.cos(), persistent=False)
        self.register_buffer("sin_cached", angles.sin(), persistent=False)

    def forward(self, x, seq_len=None):
        if self.cached is None or seq_len > self.cached:
            self.rebuild(seq_len)
        return self.cos_cached[:seq_len].to(x.dtype), self.sin_cached[:seq_len].to(x.dtype)


class Doubling(Rotary):
    def rebuild(self, seq_len):
        super().rebuild(2 * seq_len)


class Stretching(Rotary):
    """A longer table has other rows, as with dynamic NTK."""

    def angles(self, seq_len):
        return super().angles(seq_len) * (0.5 if seq_len > 100 else 1)


def rotated(x, cos, sin, position_ids):
    batch, heads, tokens, width = x.shape
    x = x.view(batch, heads, tokens, width // 2, 2).transpose(4, 3).reshape(batch, heads, tokens, width)
    turned = torch.cat([-x[..., width // 2 :], x[..., : width // 2]], dim=-1)
    return x * cos[position_ids].unsqueeze(1) + turned * sin[position_ids].unsqueeze(1)


def joined(nope, rope):
    whole = rope.new_empty(*nope.shape[:-1], NOPE + ROPE)
    whole[:, :, :, :NOPE], whole[:, :, :, NOPE:] = nope, rope
    return whole


class Attention(nn.Module):
    def __init__(self, layer_idx, rotary):
        super().__init__()
        self.layer_idx, self.rotary_emb = layer_idx, rotary()
        self.q_proj, self.o_proj = nn.Linear(HIDDEN, HEADS * (NOPE + ROPE)), nn.Linear(HEADS * VALUE, HIDDEN)
        self.kv_a_proj_with_mqa, self.kv_a_layernorm = nn.Linear(HIDDEN, RANK + ROPE), nn.RMSNorm(RANK)
        self.kv_b_proj = nn.Linear(RANK, HEADS * (NOPE + VALUE), bias=False)

    def forward(self, hidden_states, attention_mask, position_ids, past_key_value):
        batch, q_len, _ = hidden_states.size()
        q_nope, q_pe = self.q_proj(hidden_states).view(batch, q_len, HEADS, -1).transpose(1, 2).split([NOPE, ROPE], -1)
        latent, k_pe = self.kv_a_proj_with_mqa(hidden_states).split([RANK, ROPE], dim=-1)
        expanded = self.kv_b_proj(self.kv_a_layernorm(latent)).view(batch, q_len, HEADS, -1).transpose(1, 2)
        k_nope, values = expanded.split([NOPE, VALUE], dim=-1)
        kv_seq_len = values.shape[-2]
        if past_key_value is not None:
            kv_seq_len += past_key_value.get_usable_length(kv_seq_len, self.layer_idx)
        rope = *self.rotary_emb(values, seq_len=kv_seq_len), position_ids
        keys = joined(k_nope, rotated(k_pe.view(batch, q_len, 1, ROPE).transpose(1, 2), *rope))
        if past_key_value is not None:
            keys, values = past_key_value.update(keys, values, self.layer_idx, {"cos": rope[0], "sin": rope[1]})
        scores = joined(q_nope, rotated(q_pe, *rope)) @ keys.transpose(2, 3) * 0.9
        assert attention_mask is not None
        if scores.size() != (batch, HEADS, q_len, kv_seq_len) or attention_mask.size() != (batch, 1, q_len, kv_seq_len):
            raise ValueError("the scores or the mask have the wrong size")
        out = (scores + attention_mask).softmax(-1, dtype=torch.float32).to(values.dtype) @ values
        return self.o_proj(out.transpose(1, 2).contiguous().reshape(batch, q_len, -1)), None, past_key_value


class Layer(nn.Module):
    def __init__(self, number, rotary):
        super().__init__()
        self.self_attn, self.norms = Attention(number, rotary), nn.ModuleList(nn.RMSNorm(HIDDEN) for _ in range(2))
        self.mlp = user_blocks.ByNumpy() if number else nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x, **context):
        x = x + self.self_attn(self.norms[0](x), **context)[0]
        return (x + self.mlp(self.norms[1](x)),)


class Model(PreTrainedModel, GenerationMixin):
    config_class = Config

    def __init__(self, config, rotary=Rotary):
        super().__init__(config)
        self.embed_tokens, self.lm_head = nn.Embedding(zoo.VOCAB, HIDDEN), nn.Linear(HIDDEN, zoo.VOCAB)
        self.layers = nn.ModuleList(Layer(number, rotary) for number in range(config.depth))

    def forward(self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, use_cache=None, **_):
        (batch, length), past = input_ids.shape, 0
        if use_cache:
            past_key_values = past_key_values or DynamicCache.from_legacy_cache(None)
            past = past_key_values.get_usable_length(length)
        if position_ids is None:
            position_ids = torch.arange(past, length + past, dtype=torch.long, device=input_ids.device).unsqueeze(0)
        x = self.embed_tokens(input_ids)
        attention_mask = _prepare_4d_causal_attention_mask(attention_mask, (batch, length), x, past)
        for layer in self.layers:
            (x,) = layer(x, attention_mask=attention_mask, position_ids=position_ids, past_key_value=past_key_values)
        return CausalLMOutputWithPast(logits=self.lm_head(x).float())


def build(rotary=Rotary, **settings):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Model(Config(**settings), rotary).eval()
