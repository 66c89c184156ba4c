"""The cache that `generate` returns, used in each way that transformers' can be."""

import copy

import pytest
import torch
from torch.nn.functional import pad

from mixpass.generation.forward import DeferredCache
from tests.runtime.support import generate_on, new_engine, oracle, padded, prompt

pytestmark = pytest.mark.filterwarnings("ignore:mixpass cannot serve")
INPUTS = padded([prompt(5), prompt(13)])
SETTINGS = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
NAME = next(name for name in ("cache", "past_key_values") if name in oracle().generate(**INPUTS, **SETTINGS))


def next_turn(sequences):
    ids = torch.cat([sequences, torch.tensor([[7, 8], [9, 10]])], 1)
    mask = INPUTS["attention_mask"]
    return ids, pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)


def whole(generate, first, **settings):
    ids, mask = next_turn(first.sequences)
    return generate(ids, attention_mask=mask, **{NAME: first[NAME]}, **SETTINGS | settings)


def only_new(generate, first):
    ids, mask = next_turn(first.sequences)
    return generate(ids[:, -3:], attention_mask=mask, **{NAME: first[NAME]}, **SETTINGS)


def other_history(generate, first):
    """transformers believes the cache, not the ids in front of it."""
    first.sequences[:, 10] = 3
    return whole(generate, first)


def copied(generate, first):
    first[NAME] = copy.deepcopy(first[NAME])
    return whole(generate, first)


def extended_in_place(generate, first, **settings):
    first.sequences = whole(generate, first, return_dict_in_generate=False, output_logits=False, **settings)
    return only_new(generate, first)


def extended_by_transformers_loop(generate, first):
    return extended_in_place(generate, first, output_hidden_states=True)


def both(use, inputs=INPUTS):
    engine = new_engine()
    loops = oracle().generate, lambda *args, **kwargs: generate_on(engine, *args, **kwargs)
    theirs, ours = (use(generate, generate(**inputs, **SETTINGS)) for generate in loops)
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=0)
    return engine, ours


@pytest.mark.parametrize("use", [only_new, other_history, copied, extended_in_place, extended_by_transformers_loop])
def test_a_second_turn_agrees_with_transformers(use):
    both(use)


def test_the_usual_second_turn_stays_on_the_engine():
    engine, output = both(whole)
    assert engine.stats.decode_tokens == 2 * 2 * 3 and engine.stats.prefix_hit_tokens == 8 + 16
    assert isinstance(output[NAME], DeferredCache)
    assert output[NAME].get_seq_length() == output.sequences.shape[1] - 1


def test_a_prompt_of_embeddings():
    embeddings = oracle().get_input_embeddings()(INPUTS["input_ids"]).detach().flip(-1)
    both(only_new, INPUTS | {"inputs_embeds": embeddings})


def test_it_is_filled_without_dropout(monkeypatch):
    engine = new_engine()
    attention = engine.runner.model.model.layers[0].self_attn

    def while_training(generate, first):
        monkeypatch.setattr(attention, "training", True)
        monkeypatch.setattr(attention, "attention_dropout", 0.9)
        return copied(lambda *args, **kwargs: monkeypatch.undo() or generate(*args, **kwargs), first)

    both(while_training)


def test_no_cache_is_returned_where_none_is_used():
    assert NAME not in generate_on(new_engine(), **INPUTS, **SETTINGS, use_cache=False)
