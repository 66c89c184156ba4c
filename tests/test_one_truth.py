"""A compiled model follows every change to the model, and nothing that mixpass sets is seen by anyone else."""

import functools
import gc
import sys
import threading
import warnings
import weakref
from types import MethodType, SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import mixpass
from mixpass.generation.replaced_forward import replaced_forward
from mixpass.hf.model import borrowed
from mixpass.hf.version import Version
from mixpass.runtime.execution import runner
from tests import oracle

pytestmark = pytest.mark.filterwarnings("ignore:.*has a forward hook")
(PROMPT,) = oracle.prompts(12)
IDS = torch.tensor([PROMPT])


def structure(model):
    return Version(model).structure


def assert_alike(fast, model):
    oracle.assert_same([oracle.greedy(fast, PROMPT, 3)], [oracle.greedy(model, PROMPT, 3)])


class Settings:
    def __init__(self):
        self.gains = {"mlp": [1.0]}


class Slotted:
    __slots__ = ("gain",)


STRENGTH, KNOBS = 1.0, {"by": 1.0}


def gain():
    return STRENGTH * KNOBS["by"]


class Gained(torch.nn.Module):
    shared = 1.0

    def __init__(self, inner):
        super().__init__()
        self.inner, self.space, self.settings, self.slotted = inner, SimpleNamespace(gain=1.0), Settings(), Slotted()
        self.scalar, self.array, self.opaque, self.slotted.gain = np.float32(1), np.ones(2), threading.Lock(), 1.0
        self.function = functools.partial(max, 1.0)

    def forward(self, x):
        gains = self.space.gain, self.settings.gains["mlp"][0], self.scalar, self.array[0], self.shared, gain()
        return self.inner(x) * float(np.prod(gains))


def with_gains():
    model = oracle.one_layer()
    model.model.layers[0].mlp = Gained(model.model.layers[0].mlp)
    return model, model.model.layers[0].mlp


def replace_twice(mlp, _):
    """The second takes the address of the one that was there at first."""
    mlp.scalar = None
    mlp.scalar = np.float32(2)


CHANGES = {
    "namespace": lambda mlp, _: setattr(mlp.space, "gain", 2.0),
    "user's object": lambda mlp, _: mlp.settings.gains["mlp"].__setitem__(0, 2.0),
    "slots": lambda mlp, _: setattr(mlp.slotted, "gain", 2.0),
    "numpy scalar": replace_twice,
    "numpy array": lambda mlp, _: mlp.array.fill(2),
    "opaque object": lambda mlp, _: setattr(mlp, "opaque", threading.Lock()),
    "partial": lambda mlp, _: setattr(mlp, "function", functools.partial(max, 2.0)),
    "class attribute": lambda _, patch: patch.setattr(Gained, "shared", 2.0),
    "user's function": lambda _, patch: patch.setattr(sys.modules[__name__], "gain", lambda: 2.0),
    "global": lambda _, patch: patch.setattr(sys.modules[__name__], "STRENGTH", 2.0),
    "global's member": lambda _, patch: patch.setitem(KNOBS, "by", 2.0),
    "library's forward": lambda mlp, patch: patch.setattr(type(mlp.inner), "forward", lambda self, x: x),
    "torch's forward": lambda _, patch: patch.setattr(torch.nn.Linear, "forward", lambda self, x: x @ self.weight.T),
    "library's function": lambda mlp, patch: patch.setattr(
        sys.modules[type(mlp.inner).__module__], "rotate_half", lambda x: x
    ),
    "config": lambda mlp, _: mlp.inner.config.rope_parameters.update(factor=2.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_kind_of_change_is_seen(change, monkeypatch):
    model, mlp = with_gains()
    before = Version(model)
    assert Version(model) == before and before.guards.hold()
    CHANGES[change](mlp, monkeypatch)
    assert structure(model) != before.structure and not before.guards.hold()


def test_a_hook_is_watched_for_what_it_reads_and_not_for_what_it_records():
    model, strength, recorded = oracle.one_layer(), 1.0, []
    model.model.norm.register_forward_hook(lambda _, __, out: recorded.append(out) or out * strength)
    before = structure(model)
    model(IDS)
    assert recorded and structure(model) == before
    strength = 2.0
    assert structure(model) != before


def test_what_is_seen_is_taken_up(monkeypatch):
    model, mlp = with_gains()
    fast = oracle.exact(model, enable_prefix_caching=True, page_size=4)
    assert_alike(fast, model)
    monkeypatch.setattr(type(mlp.inner), "forward", lambda self, x: self.down_proj(self.up_proj(x)))
    assert_alike(fast, model)


def test_rope_that_depends_on_length_is_watched_but_for_what_it_caches():
    rope = {"rope_type": "dynamic", "rope_theta": 1e2, "factor": 8.0}
    model = oracle.one_layer(rope_parameters=rope, max_position_embeddings=16)
    fast, before = oracle.exact(model, enable_prefix_caching=True, page_size=4), structure(model)
    model(torch.tensor(oracle.prompts(40)))
    assert structure(model) == before
    assert_alike(fast, model)
    model.model.rotary_emb.attention_scaling = 1.5
    assert_alike(fast, model)


def test_what_changes_no_forward_causes_no_trace():
    model = oracle.one_layer(num_hidden_layers=3, first_k_dense_replace=3)
    before = structure(model)
    model(IDS, output_hidden_states=True)
    model.generate(IDS, max_new_tokens=2, cache_implementation="static")
    model.gradient_checkpointing_enable()
    model.train().note_of_a_trainer = {"steps": 1}
    assert structure(model) == before
    assert mixpass.explain(model, passes=True).passes[0].matches == 2  # The layers are still identical.


def test_compiling_again_cures_what_is_not_watched(monkeypatch, one_trace_for_each_model):
    monkeypatch.setattr(runner, "program_for", one_trace_for_each_model)
    model, factors = oracle.one_layer(), [[1.0]]
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out * factors[0][0])
    fast = oracle.exact(model)
    factors[0][0] = 1.001  # too little for the probe
    assert_alike(oracle.exact(fast), model)


def test_a_hook_that_counts_its_calls_is_traced_once():
    class Counter:
        calls = 0

        def __call__(self, *_):
            self.calls += 1

    model = oracle.one_layer()
    model.model.norm.register_forward_hook(Counter())
    engine = oracle.exact(model).engine
    compilations = engine.stats.compilations
    # Guidance runs the model's own forward in each step, and that is no change to the model.
    assert len(list(engine.submit(PROMPT, max_new_tokens=3, guidance_scale=2.0).stream())) == 3
    assert engine.stats.compilations == compilations


@pytest.fixture
def pair():
    model = oracle.shared_model("deepseek_v3")
    return model, oracle.exact(model)


@torch.no_grad()
def test_a_hook_on_the_root_runs_once(pair):
    (model, fast), calls = pair, []
    plain = model(IDS).logits

    def doubled(_, __, output):
        calls.append(1)
        output.logits = 2 * output.logits

    with fast.register_forward_hook(doubled), pytest.warns(UserWarning, match="a hook on the model's root"):
        torch.testing.assert_close(fast(IDS).logits, 2 * plain)
        assert len(calls) == 1
        assert_alike(fast, model)


def test_attributes_live_on_the_model(pair):
    model, fast = pair
    fast.note, model.other = 1, 2
    assert (model.note, fast.other) == (1, 2)
    del fast.note, fast.other
    assert not any(hasattr(each, name) for each in pair for name in ("note", "other"))
    fast.greet = MethodType(lambda self: self, fast)
    assert fast.greet() is fast and not hasattr(model, "greet")


def test_a_replaced_forward_is_never_ignored(pair):
    model, fast = pair
    compiled = fast.forward

    @functools.wraps(compiled)
    def negated(*args, **kwargs):
        output = compiled(*args, **kwargs)
        output.logits = -output.logits
        return output

    fast.forward = negated
    with pytest.warns(UserWarning, match="a forward that was replaced"):
        torch.testing.assert_close(oracle.greedy(fast, PROMPT, 1)[1], -oracle.greedy(model, PROMPT, 1)[1])
    with pytest.raises(mixpass.RequestError, match="a forward that was replaced"):
        fast.generate_batch([PROMPT], max_new_tokens=1)
    del fast.forward
    assert_alike(fast, model)
    assert "forward" not in vars(model) and fast.engine.stats.steps == 3


def with_a_mode_of_its_own(inner, model):
    return lambda *args, fused=False, **kwargs: model.model(*args, **kwargs) if fused else inner(*args, **kwargs)


def with_other_positions(inner, _):
    return lambda position_ids=None, **kwargs: inner(**kwargs)


def for_long_inputs(inner, _):
    return lambda **kwargs: inner(**kwargs, **{"is_causal": False} if kwargs["input_ids"].shape[1] > 99 else {})


def with_another_setting(inner, model):
    def forward(**kwargs):
        with mock.patch.object(model.model.norm, "variance_epsilon", 1.0):
            return inner(**kwargs)

    return forward


@pytest.mark.parametrize("wrap", [with_a_mode_of_its_own, with_other_positions, for_long_inputs, with_another_setting])
def test_only_a_wrapper_that_hands_everything_on_stays_on_the_engine(pair, wrap):
    model, fast = pair
    fast.forward = wrap(fast.forward, model)
    assert (replaced_forward(fast) is None) == (wrap is with_a_mode_of_its_own)


def test_accelerates_wrappers_come_and_go_in_any_order():
    hooks, utils = pytest.importorskip("accelerate.hooks"), pytest.importorskip("accelerate.utils")
    model = oracle.one_layer()
    hooks.add_hook_to_module(model, hooks.AlignDevicesHook(execution_device="cpu"))
    fast = oracle.exact(model)

    def autocast():  # as Accelerator.prepare does
        fast._original_forward = fast.forward
        cast = torch.autocast("cpu", enabled=False)(fast.forward.__func__)
        fast.forward = MethodType(utils.convert_outputs_to_fp32(cast), fast)

    for change in [
        lambda: hooks.remove_hook_from_module(fast),
        lambda: setattr(
            fast, "forward", MethodType(lambda _, *a, f=fast.forward, **k: f(*a, **k), fast)
        ),  # as TRL does
        autocast,
        lambda: utils.extract_model_from_parallel(fast, keep_fp32_wrapper=False),
        lambda: hooks.add_hook_to_module(fast, hooks.AlignDevicesHook(execution_device="cpu")),
        lambda: hooks.remove_hook_from_module(model),
    ]:
        change()
        with warnings.catch_warnings(action="error"):
            assert_alike(fast, model)
    assert fast.engine.stats.steps == 18


def test_a_copys_wrappers_and_hooks_call_the_copy():
    model = oracle.one_layer().train()
    mlp, names = model.model.layers[0].mlp, {module: name for name, module in model.named_modules()}
    inner, seen = mlp.forward, []
    mlp.forward = functools.partial(lambda gain, x: gain * inner(x), 2)
    mlp.up_proj.register_forward_hook(lambda module, *_: seen.append((names[module], mlp.training, module.training)))
    with borrowed(model) as twin:
        twin(IDS)
    assert seen == [("model.layers.0.mlp.up_proj", False, False)] and mlp.training


def test_no_other_thread_sees_what_is_set_for_a_while():
    """Whenever mixpass runs the model's code, another thread looks at the model, and runs it."""
    model, seen = oracle.one_layer().train(), []
    embeddings, expected = model.get_input_embeddings()(IDS).detach(), model(IDS).logits

    def state():
        return [dict(vars(holder)) for holder in (*model.modules(), model.config)]

    def look():
        seen[-1] = state() == before and torch.allclose(model(IDS).logits, expected, atol=1e-5)

    # A copy of the hook does not look into a namespace, so `look` keeps the model itself.
    watcher, owner = SimpleNamespace(look=look), threading.get_ident()

    def hook(*_):
        if threading.get_ident() == owner:
            seen.append(False)  # until the other thread says otherwise
            (thread := threading.Thread(target=watcher.look)).start()
            thread.join()

    model.model.norm.register_forward_hook(hook)
    before = state()
    fast = oracle.exact(model)
    output = fast.generate(inputs_embeds=embeddings, max_new_tokens=2, return_dict_in_generate=True)
    assert next(output[name] for name in ("cache", "past_key_values") if name in output).get_seq_length() == 13
    with pytest.warns(UserWarning, match="transformers' own loop"):
        fast.generate(IDS, max_new_tokens=2, num_beams=2)
    assert len(seen) > 10 and all(seen)


@pytest.mark.parametrize("name", ["deepseek_v3", "kimi_linear"])
def test_deleting_the_models_frees_the_weights_and_the_cache(name, monkeypatch, one_trace_for_each_model):
    monkeypatch.setattr(runner, "program_for", one_trace_for_each_model)
    model = oracle.one_layer(name, num_hidden_layers=2)
    gc.disable()
    try:
        fast = oracle.exact(model, backend="cpu", enable_prefix_caching=True, page_size=4)
        fast.generate(IDS, max_new_tokens=12, return_dict_in_generate=True)
        fast.train().generate(IDS, max_new_tokens=2, do_sample=True)
        fast.generate_batch([PROMPT], max_new_tokens=2)
        with torch.no_grad():
            fast.eval()(IDS)
        tensors = [*model.parameters(), *fast.engine.runner.memory.caches]
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
        del model, fast, tensors
        assert [storage() is None for storage in storages] == [True] * len(storages)
    finally:
        gc.enable()
