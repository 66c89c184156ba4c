"""Changes to the model of a busy engine. `tests/test_one_truth.py` has the many kinds that a version must see."""

import copy
import warnings

import pytest
import torch

import mixpass
from mixpass.hf.version import Version
from tests import oracle
from tests.runtime.support import compile_exactly, drain, expected, prompt

pytestmark = pytest.mark.filterwarnings("ignore:.*has a forward hook")
IDS = prompt(14)


class ThroughData(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.neg_()


def stepped(make):
    def change(model):
        parameters = list(model.model.layers.parameters())
        for parameter in parameters:
            parameter.grad = parameter.detach().roll(1)
        make(parameters).step()

    return change


def assign_state(model):
    model.load_state_dict({name: each.roll(1, -1) for name, each in model.state_dict().items()}, assign=True)


def replace_layer(model):
    layer = copy.deepcopy(model.model.layers[0], {id(model.config): model.config})
    layer.load_state_dict(oracle.one_layer(seed=1).model.layers[0].state_dict())
    model.model.layers[0] = layer


def swap_data(model):
    weight = model.model.embed_tokens.weight
    weight.data = -weight.data


WEIGHT_CHANGES = {
    "fused optimizer": stepped(lambda parameters: torch.optim.AdamW(parameters, lr=0.1, fused=True)),
    "optimizer that writes through .data": stepped(lambda parameters: ThroughData(parameters, {})),
    "buffer written": lambda model: model.model.rotary_emb.inv_freq.mul_(9),
    "buffer replaced": lambda model: setattr(rope := model.model.rotary_emb, "inv_freq", rope.inv_freq * 9),
    "assign=True": assign_state,
    "layer replaced": replace_layer,
    "storage replaced": swap_data,
}


def busy_engine(model):
    engine = compile_exactly(model).engine
    running = engine.submit(IDS, max_new_tokens=7)
    engine.step(), engine.step()
    return engine, running


@pytest.mark.parametrize("change", WEIGHT_CHANGES)
def test_requests_go_on_under_new_weights(change):
    engine, running = busy_engine(model := oracle.one_layer())
    before = expected(IDS, model, max_new_tokens=6)
    WEIGHT_CHANGES[change](model)
    later = engine.submit(IDS, max_new_tokens=6)
    drain(engine)
    assert later.tokens == expected(IDS, model, max_new_tokens=6) != before
    assert running.tokens[2:] == expected(IDS + running.tokens[:2], model, max_new_tokens=5)


def test_what_changes_no_answer_drops_no_page():
    engine, running = busy_engine(model := oracle.one_layer())
    other = oracle.one_layer()
    WEIGHT_CHANGES["fused optimizer"](other)
    model.train().requires_grad_(True)(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss.backward()
    drain(engine)
    assert running.tokens == expected(IDS, model.eval(), max_new_tokens=7) and engine.stats.prefill_tokens == len(IDS)


@pytest.mark.parametrize("then", ["undo", "release_cache", "step"])
def test_no_answer_is_begun_by_one_adapter_and_ended_by_another(then):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=4, target_modules=["o_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    torch.manual_seed(0)
    model = peft.get_peft_model(oracle.one_layer(), lora).eval()
    engine, running = busy_engine(model)
    plain, with_adapter = model.get_base_model(), expected(IDS, model.get_base_model(), max_new_tokens=7)
    waiting = engine.submit(IDS, max_new_tokens=7)
    plain.model.layers[0].self_attn.o_proj.enable_adapters(False)
    with pytest.raises(mixpass.RequestError, match="changed while requests are unfinished"):
        engine.submit(IDS)
    if then == "undo":
        plain.model.layers[0].self_attn.o_proj.enable_adapters(True)
    elif then == "release_cache":
        engine.release_cache()
    drain(engine)
    assert waiting.tokens == expected(IDS, plain, max_new_tokens=7)
    assert (waiting.tokens == with_adapter) == (then == "undo")
    if then == "step":
        assert running.tokens == with_adapter[:2] and "in the middle of this answer" in str(running.error)
    else:
        assert running.tokens[2:] == expected(IDS + with_adapter[:2], plain, max_new_tokens=5)


def test_a_global_hook_is_refused_until_it_is_removed():
    fast, ids = compile_exactly(model := oracle.one_layer()), torch.tensor([IDS])
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        with pytest.raises(mixpass.UnsupportedModelError, match="global forward hook"):
            fast.generate(ids, max_new_tokens=2)
        assert "global forward hook" in str(mixpass.explain(model))
    with torch.utils.module_tracker.ModuleTracker():
        assert torch.equal(fast.generate(ids, max_new_tokens=2), model.generate(ids, max_new_tokens=2))


def test_mixed_precision_comes_off_through_the_compiled_model():
    utils = pytest.importorskip("accelerate.utils")
    model = oracle.one_layer()
    plain = copy.deepcopy(model)
    model._original_forward = model.forward  # as Accelerator.prepare does
    model.forward = utils.convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    with warnings.catch_warnings(action="error"):
        fast = utils.extract_model_from_parallel(compile_exactly(model), keep_fp32_wrapper=False)
        oracle.assert_same([oracle.greedy(fast, IDS, 2)] * 2, [oracle.greedy(each, IDS, 2) for each in (plain, model)])


def test_a_compiled_optimizer_step_is_seen():
    model = torch.nn.Linear(2, 2)
    before, optimizer = Version(model), torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(2)).sum().backward()
    torch.compile(lambda: optimizer.step(), backend="aot_eager")()
    assert not before.guards.hold() and Version(model) != before


def test_an_assistant_is_followed_while_it_drafts():
    model, assistant = oracle.one_layer(), oracle.one_layer(seed=1)
    engine = compile_exactly(model).engine
    drafting = {"num_assistant_tokens": 2, "assistant_confidence_threshold": 0.0}
    request = engine.submit(IDS, max_new_tokens=16, assistant_model=assistant, **drafting)
    engine.step(), engine.step()
    assistant.load_state_dict(model.state_dict(), assign=True)
    rejected = engine.stats.draft_tokens - engine.stats.accepted_draft_tokens
    drain(engine)
    assert request.tokens == expected(IDS, model, max_new_tokens=16)
    assert 0 < rejected == engine.stats.draft_tokens - engine.stats.accepted_draft_tokens


def test_a_module_that_changes_its_class_breaks_the_guards():
    model = oracle.one_layer()
    mlp, guards = model.model.layers[0].mlp, Version(model).guards
    assert guards.hold()
    mlp.__class__ = type("Other", (type(mlp),), {})
    assert not guards.hold()
