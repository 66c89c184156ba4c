"""What trainers and tenants ask of the engine: processed log-probabilities, routed experts and cache salts."""

import pytest
import torch
from transformers import ContinuousBatchingConfig

import mixpass
from tests import oracle as oracles
from tests.runtime.support import PAGE, compiled, drain, new_engine, oracle, prompt


def test_processed_logprobs_are_those_of_the_distribution_that_was_drawn_from():
    engine, settings = new_engine(), {"do_sample": True, "temperature": 0.5, "top_k": 9, "repetition_penalty": 1.3}
    settings |= {"max_new_tokens": 6, "seed": 1, "logprobs": 2, "prompt_logprobs": 0, "output_scores": True}
    raw, processed = (engine.submit(prompt(9), logprobs_mode=mode, **settings) for mode in ("raw", "processed"))
    drain(engine)
    logits = oracle()(torch.tensor([raw.ids])).logits[0, 8:-1].detach()
    assert raw.tokens == processed.tokens and raw.prompt_logprobs[1:] == pytest.approx(processed.prompt_logprobs[1:])
    for request, scores in (raw, logits), (processed, torch.stack(processed.scores)):
        expected = scores.log_softmax(-1)
        assert request.logprobs == pytest.approx(expected[range(6), request.tokens].tolist(), abs=1e-4)
        tops = [list(top.values()) for top in request.top_logprobs]
        torch.testing.assert_close(torch.tensor(tops), expected.topk(2).values, atol=1e-4, rtol=0)


def test_generate_batch_reports_logprobs_after_temperature():
    config = ContinuousBatchingConfig(return_logprobs=True, seed=0)
    settings = {"do_sample": True, "temperature": 0.5, "top_k": 0, "max_new_tokens": 4}
    output = compiled().generate_batch([[1, 2, 3]], None, config, **settings)["req_0"]
    logits = oracle()(torch.tensor([[1, 2, 3, *output.generated_tokens]])).logits[0, 2:-1].detach()
    expected = (logits / 0.5).log_softmax(-1)[range(4), output.generated_tokens]
    assert output.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v4"])
def test_routed_experts_cover_prefix_hits_preemption_and_drafts(name, free_drafts):
    pages = 14 + 2 * compiled(name).engine.stats.pages_per_snapshot
    engine, shared = new_engine(name, max_cache_tokens=pages * PAGE), prompt(13)
    settings = {"max_new_tokens": 14, "suppress_tokens": list(range(2, 256)), "prompt_lookup_num_tokens": 3}
    engine.submit([*shared, 1], max_new_tokens=1)  # Its pages have no routing.
    requests = [engine.submit([*shared, 1], return_routed_experts=True, max_new_tokens=1)]
    drain(engine)
    plain = engine.submit(prompt(7), **settings)
    for length in 1, (pages - 4) * PAGE - 22:
        requests.append(engine.submit(shared + prompt(length), return_routed_experts=True, **settings))
    drain(engine)
    stats = engine.stats
    assert requests[1].cached_tokens and stats.preemptions and 0 < stats.accepted_draft_tokens < stats.draft_tokens
    assert plain.routed_experts is None
    for request in requests:
        assert torch.equal(request.routed_experts.sort().values, oracles.routing_of(oracle(name), request.ids[:-1]))


def test_routed_experts_need_experts():
    engine = oracles.exact(oracles.one_layer(first_k_dense_replace=1)).engine
    with pytest.raises(mixpass.RequestError, match="a model with routed experts"):
        engine.submit([1], return_routed_experts=True)


@pytest.mark.filterwarnings("error:mixpass cannot serve")
@pytest.mark.parametrize("by_config", [False, True])
def test_output_router_logits(by_config):
    model, ids = oracles.one_layer(first_k_dense_replace=0), torch.tensor([prompt(5)])
    model.config.output_router_logits, asked = by_config, {} if by_config else {"output_router_logits": True}
    fast = oracles.exact(model)
    with torch.no_grad():
        ours, theirs = (each(ids, **asked) for each in (fast, model))
        torch.testing.assert_close(dict(ours, cache=0, past_key_values=0), dict(theirs, cache=0, past_key_values=0))
        assert torch.equal(*(each.generate(ids, max_new_tokens=3, **asked) for each in (fast, model)))


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v4"])
def test_requests_share_pages_only_under_one_cache_salt(name):
    engine, hits = new_engine(name), []
    for salt in None, "a", "", "b", "a", None:
        request = engine.submit(prompt(9), max_new_tokens=1, cache_salt=salt)
        drain(engine)
        hits.append(request.cached_tokens)
    assert hits == [0, 0, 0, 0, 8, 8]


@pytest.mark.parametrize("setting", [{"cache_salt": 1}, {"logprobs_mode": "final"}, {"return_routed_experts": "no"}])
def test_invalid_settings_are_refused(setting):
    with pytest.raises(mixpass.RequestError, match=next(iter(setting))):
        new_engine().submit([1], **setting)


def test_routed_experts_follow_weights_that_change_during_the_prefill():
    model = oracles.one_layer(first_k_dense_replace=0)
    engine = oracles.exact(model, batch_max_tokens=8).engine
    request = engine.submit(prompt(20), max_new_tokens=1, return_routed_experts=True)
    engine.step()
    model.model.layers[0].mlp.gate.weight.detach().neg_()
    drain(engine)
    assert torch.equal(request.routed_experts.sort().values, oracles.routing_of(model, request.prompt))


class BySlot(torch.nn.Module):
    def __init__(self, pick):
        super().__init__()
        self.pick, self.weight = pick, torch.nn.Parameter(torch.randn(4, 64, 64) / 8)

    def forward(self, x):
        ids = x[0, :, :4].topk(2).indices
        return sum(torch.bmm(self.weight[self.pick(ids, slot)], x[0, :, :, None])[None, :, :, 0] for slot in range(2))


def test_routed_experts_of_a_loop_over_slots_are_right_or_refused():
    model, seen = oracles.one_layer(), []
    model.model.layers[0].mlp = BySlot(lambda ids, slot: ids[:, slot])
    request = oracles.exact(model).generate_batch([prompt(6)], max_new_tokens=1, return_routed_experts=True)["req_0"]
    hook = model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, :, :4]))
    model(torch.tensor([prompt(6)])), hook.remove()
    assert torch.equal(request.routed_experts[:, 0], seen[0].topk(2).indices)
    model.model.layers[0].mlp = BySlot(lambda ids, slot: ids[:, slot : slot + 1].flatten())
    with pytest.raises(mixpass.RequestError, match="no one tensor of expert ids"):
        oracles.exact(model).engine.submit([1], return_routed_experts=True)
