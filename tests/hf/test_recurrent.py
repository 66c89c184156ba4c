import functools
import warnings

import torch
import transformers as hf

from mixpass.hf import recurrent
from tests import oracle, zoo
from tests.oracle import assert_right
from tests.runtime.support import drain


def hybrid():
    return zoo.build("kimi_linear", mlp_layer_types=["dense"] * 2)


def test_recurrent_layers_see_no_dropout_in_train_mode():
    model = hybrid()
    attention = model.model.layers[0].self_attn
    attention.o_proj = torch.nn.Sequential(torch.nn.Dropout(0.5), attention.o_proj).eval()
    batch = oracle.prompts(12)
    expected = [oracle.greedy(model, batch[0], 3)]
    fast = oracle.exact(model.train())
    oracle.assert_same(oracle.staggered(fast.engine, batch, 3), expected)
    oracle.assert_same([oracle.greedy(fast, batch[0], 3)], expected)
    assert all(module.training for module in model.modules())


def watch(monkeypatch, model):
    """The shape of each call of the recurrent module, and where its state lay."""
    kind, calls = type(model.model.layers[0].self_attn), []
    forward = kind.forward

    @functools.wraps(forward)
    def watched(self, hidden_states, *args, **kwargs):
        cache = kwargs.get("cache", kwargs.get("cache_params"))
        state = None if cache is None else cache.layers[0].recurrent_states[0]
        calls.append((tuple(hidden_states.shape[:2]), None if state is None else state.data_ptr()))
        return forward(self, hidden_states, *args, **kwargs)

    monkeypatch.setattr(kind, "forward", watched)
    return calls


def test_decodes_update_the_pool_in_place_as_one_batch(monkeypatch):
    calls = watch(monkeypatch, model := hybrid())
    engine, batch = oracle.exact(model).engine, oracle.prompts(4, 4, 4)
    requests = [engine.submit(prompt, max_new_tokens=2 + 2 * number) for number, prompt in enumerate(batch)]
    engine.step()
    calls.clear()
    drain(engine)
    pool = engine.runner.memory.states.pools[0][-1]
    assert calls == [((rows, 1), pool.data_ptr()) for rows in (3, 2, 2, 1, 1)]
    assert requests[2].tokens == oracle.greedy(model, batch[2], 6)[0]


def test_a_long_sequence_reaches_a_recurrent_layer_in_segments(monkeypatch):
    calls = watch(monkeypatch, model := hybrid())
    monkeypatch.setattr(recurrent, "SEGMENT", 8)
    fast, ids = oracle.exact(model), torch.tensor(oracle.prompts(30, 30))
    mask = (torch.arange(30) >= torch.tensor([[0], [11]])).long()
    beams = {"num_beams": 2, "max_new_tokens": 3, "attention_mask": mask}
    for call in (
        lambda each: each(ids).logits,
        lambda each: each(ids, attention_mask=mask, output_hidden_states=True).hidden_states[-1][:, 11:],
        lambda each: each.generate(ids, **beams),
    ):
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected = call(model)
            fast.engine.refresh()
            calls.clear()
            torch.testing.assert_close(call(fast), expected, atol=1e-4, rtol=0)
        assert max(length for (_, length), _ in calls) == 8


def test_drafts_leave_no_trace_in_a_module_that_does_not_record_its_past(monkeypatch):
    monkeypatch.setattr(hf.Cache, "get_recurrent_states_to_keep", lambda *_: 0, raising=False)
    model, prompt = hybrid(), [1, 2, 0, 1, 2, 2, 1]
    engine, settings = oracle.exact(model).engine, {"max_new_tokens": 12, "suppress_tokens": list(range(3, zoo.VOCAB))}
    request = engine.submit(prompt, prompt_lookup_num_tokens=3, output_logits=True, **settings)
    drain(engine)
    assert_right(model, request)
    assert 0 < engine.stats.accepted_draft_tokens < engine.stats.draft_tokens
