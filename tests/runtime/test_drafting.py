import json
import shutil
import warnings
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import transformers as hf

import mixpass
from mixpass.errors import RequestError
from mixpass.hf.loading.prediction_layer import load_prediction_layer
from mixpass.hf.loading.pretrained import load_model
from mixpass.runtime.drafting.draft_model import DraftModel
from mixpass.runtime.engine import Engine
from tests import zoo
from tests.runtime.support import compile_exactly, drain, expected, generate_on, new_engine, oracle, padded, prompt

# Few tokens are allowed, so that the text repeats itself and some guesses are right.
NARROW = {"suppress_tokens": list(range(4, zoo.VOCAB))}
PROMPTS = [[1, 2, 3, 1, 2, 2, 3, 3, 1], prompt(20), [3]]


def assistant(noise):
    model = zoo.build("deepseek_v3")
    model.generation_config.update(
        num_assistant_tokens=3, assistant_confidence_threshold=0.0, num_assistant_tokens_schedule="heuristic"
    )
    generator = torch.Generator().manual_seed(0)
    model.lm_head.weight.data += noise * torch.randn(model.lm_head.weight.shape, generator=generator)
    return model


@pytest.mark.parametrize("options", [{}, {"batch_max_tokens": 5}, {"max_cache_tokens": 40}])
@pytest.mark.parametrize("kind", ["lookup", "assistant"])
def test_drafts_change_the_steps_and_not_the_output(kind, options):
    engine = new_engine(**options)
    plain = NARROW if kind == "lookup" else {}
    drafting = {"prompt_lookup_num_tokens": 3} if kind == "lookup" else {"assistant_model": assistant(0.05)}
    requests = [engine.submit(each, max_new_tokens=16, **plain, **drafting) for each in PROMPTS]
    steps = drain(engine)
    assert [request.error for request in requests] == [None] * 3
    assert [request.tokens for request in requests] == [expected(each, max_new_tokens=16, **plain) for each in PROMPTS]
    assert 0 < engine.stats.accepted_draft_tokens < engine.stats.draft_tokens
    assert max(step.prefill_tokens + step.decode_tokens for step in steps) <= engine.options.batch_max_tokens

    # Rejected drafts must have left nothing in the pages that a later prompt finds.
    hits, turn = engine.stats.prefix_hit_tokens, requests[2].ids
    assert list(engine.submit(turn, max_new_tokens=4).stream()) == expected(turn, max_new_tokens=4)
    assert engine.stats.prefix_hit_tokens > hits


def test_a_perfect_assistant_is_always_accepted_and_stops_at_the_end_token():
    engine, answer = new_engine(), expected(prompt(5), max_new_tokens=12)
    request = engine.submit(prompt(5), max_new_tokens=12, assistant_model=assistant(0), eos_token_id=answer[7])
    steps = drain(engine)
    assert request.tokens == answer[: answer.index(answer[7]) + 1]
    assert len(steps) <= 3 and not any(step.prefill_tokens for step in steps[1:])


def test_processors_see_the_accepted_drafts():
    engine, settings = new_engine(), {"max_new_tokens": 16, "repetition_penalty": 0.4}
    request = engine.submit(prompt(5), assistant_model=assistant(0), output_scores=True, **settings)
    drain(engine)
    theirs = oracle().generate(torch.tensor([prompt(5)]), output_scores=True, return_dict_in_generate=True, **settings)
    torch.testing.assert_close(torch.stack(request.scores), torch.cat(theirs.scores), atol=3e-4, rtol=0)
    assert engine.stats.accepted_draft_tokens > 8


def test_speculative_sampling_draws_the_tokens_of_plain_sampling():
    engine, settings = new_engine(), {"max_new_tokens": 16, "do_sample": True, **padded(PROMPTS), **NARROW}
    torch.manual_seed(3)
    theirs = oracle().generate(**settings)
    torch.manual_seed(3)
    assert torch.equal(generate_on(engine, prompt_lookup_num_tokens=3, **settings), theirs)
    assert engine.stats.accepted_draft_tokens


def test_a_second_source_of_drafts_is_not_passed_over_in_silence():
    with pytest.warns(UserWarning, match="uses prompt_lookup_num_tokens, and not use_mtp or assistant_model"):
        new_engine().make_request([1], prompt_lookup_num_tokens=2, use_mtp=True, assistant_model=oracle(), max_length=4)


def test_multi_token_prediction_needs_its_weights(monkeypatch, tmp_path):
    engine = new_engine()
    monkeypatch.setattr(engine.runner.model.config, "_name_or_path", str(tmp_path))
    with pytest.raises(RequestError, match="use_mtp"):
        engine.submit([1], max_new_tokens=4, use_mtp=True)


def save_with_mtp_layer(folder, name="deepseek_v3", **overrides):
    model = zoo.build(name, vocab_size=6, **overrides)
    model.save_pretrained(folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    layer = {name.replace("layers.1.", "layers.2."): w.clone() for name, w in weights.items() if "layers.1." in name}
    generator = torch.Generator().manual_seed(0)
    for name in ("enorm", "hnorm", "shared_head.norm"):
        layer[f"model.layers.2.{name}.weight"] = 0.5 + torch.rand(64, generator=generator)
    layer["model.layers.2.eh_proj.weight"] = torch.randn(64, 128, generator=generator) / 11
    safetensors.torch.save_file(weights | layer, folder / "model.safetensors", metadata={"format": "pt"})
    return weights | layer


@pytest.fixture
def drafted(monkeypatch, free_drafts):
    """The logits of each run of a draft model that drafts."""
    runs, choose = [], DraftModel._choose

    def recorded(self, logits, rows):
        runs.extend([logits.clone()] if rows else [])
        return choose(self, logits, rows)

    monkeypatch.setattr(DraftModel, "_choose", recorded)
    return runs


def test_multi_token_prediction_makes_transformers_guesses(tmp_path, monkeypatch, drafted):
    monkeypatch.setattr(hf.DeepseekV3ForCausalLM, "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.2.*"])
    save_with_mtp_layer(tmp_path, num_mtp_layers=1)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    guesses = []
    generator = hf.generation.candidate_generator.MTPCandidateGenerator
    get_candidates = generator.get_candidates

    def recorded(self, ids, **kwargs):
        guessed, logits = get_candidates(self, ids, **kwargs)
        if logits is not None:
            guesses.append(logits)
        return guessed, logits

    monkeypatch.setattr(generator, "get_candidates", recorded)
    ids = torch.tensor([[1, 2, 3, 4, 5, 1, 1, 2, 0, 3, 2]])
    theirs = model.generate(ids, max_new_tokens=24, use_mtp=True)
    fast = compile_exactly(model)
    for hits in 0, 8:  # The second call skips the pages that the prediction layer has too.
        drafted.clear()
        assert torch.equal(fast.generate(ids, max_new_tokens=24, use_mtp=True), theirs)
        assert fast.engine.stats.prefix_hit_tokens == hits and len(drafted) >= len(guesses) - 1
        torch.testing.assert_close(torch.cat(drafted), torch.cat(guesses)[: len(drafted), 0], atol=1e-4, rtol=0)
    assert 0 < fast.engine.stats.accepted_draft_tokens < fast.engine.stats.draft_tokens

    # Requests draft together, in chunks and after a preemption, what each would draft alone.
    engine = Engine(fast.engine.runner, replace(fast.engine.options, batch_max_tokens=9, max_cache_tokens=48))
    alone, prompts = torch.cat(guesses)[:, 0], [ids[0].tolist(), [4, 1, 0], [2, 2, 5, 3]]
    requests = [engine.submit(each, max_new_tokens=24, use_mtp=2 if len(each) < 5 else True) for each in prompts[::-1]]
    drafted.clear()
    drain(engine)
    assert [request.tokens for request in requests[::-1]] == [
        expected(each, model, max_new_tokens=24) for each in prompts
    ]
    assert engine.stats.preemptions and max(map(len, drafted)) == 3
    assert (torch.cdist(alone, torch.cat(drafted), p=1).min(dim=1).values < 1e-3).float().mean() > 0.7


@pytest.mark.parametrize("name", [name for name in ("deepseek_v32", "glm4_moe_lite") if name in zoo.NAMES])
def test_the_prediction_layer_loads_from_fp8_where_the_config_does_not_name_it(name, tmp_path, drafted):
    plain, packed = tmp_path / "plain", tmp_path / "packed"
    weights = save_with_mtp_layer(plain, name)
    shutil.copytree(plain, packed)
    stored = dict(weights)
    for key in [key for key in weights if "layers.2." in key and key.endswith("_proj.weight")]:
        scale = weights[key].abs().amax().reshape(1, 1) / 448
        stored[key], stored[f"{key}_scale_inv"] = (weights[key] / scale).to(torch.float8_e4m3fn), scale
        weights[key] = stored[key].float() * scale
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (packed / "config.json").write_text(json.dumps(config))
    runs = []
    for folder, tensors in (plain, weights), (packed, stored):
        safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        fast = mixpass.load(folder, kv_cache_dtype="auto", compiler="eager", cpu_graphs=False)
        fast.generate(torch.tensor([[1, 2, 3, 4, 5, 0] * 3]), max_new_tokens=6, use_mtp=True)
        runs.append(torch.cat(drafted))
        drafted.clear()
    assert any(
        "eh_proj.weight_packed" in path for path, _ in fast.engine._steps.drafters.mtp.runner.model.named_parameters()
    )
    torch.testing.assert_close(*runs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["bailing_hybrid"])
def test_the_prediction_layer_is_read_from_where_the_model_was(name, tmp_path):
    save_with_mtp_layer(tmp_path / "inner", name)
    (tmp_path / "inner/model.safetensors").rename(tmp_path / "inner/model.other.safetensors")
    layer = load_prediction_layer(load_model(tmp_path, subfolder="inner", variant="other"))
    assert layer(torch.tensor([[1, 2, 3]])).logits.shape == (1, 3, 6)


@pytest.mark.usefixtures("free_drafts")
def test_switching_adapters_does_not_load_the_prediction_layer_again(tmp_path):
    peft = pytest.importorskip("peft")
    save_with_mtp_layer(tmp_path)
    lora = peft.LoraConfig(target_modules=["o_proj", "lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(tmp_path), lora).eval()
    fast, settings = compile_exactly(model), {"input_ids": torch.tensor([[1, 2, 3, 4, 5] * 2]), "max_new_tokens": 6}
    assert torch.equal(fast.generate(use_mtp=True, **settings), model.generate(**settings))
    (tmp_path / "model.safetensors").unlink()
    drafts = fast.engine.stats.draft_tokens
    with model.disable_adapter():
        assert torch.equal(fast.generate(use_mtp=True, **settings), model.generate(**settings))
    assert fast.engine.stats.draft_tokens > drafts


@pytest.mark.parametrize("compiles", [True, False])
def test_an_ordinary_assistant_drafts_on_transformers_only_if_it_is_refused(compiles):
    llama, engine = zoo.build("llama", is_causal=compiles), new_engine()
    llama.generation_config.num_assistant_tokens = 2
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        request = engine.submit(prompt(5), max_new_tokens=5, assistant_model=llama)
    assert any("drafts uncompiled" in str(each.message) for each in caught) != compiles
    drain(engine)
    assert request.tokens == expected(prompt(5), max_new_tokens=5) and engine.stats.draft_tokens


def test_a_prediction_layer_that_is_rejected_all_but_stops_and_still_keeps_up(tmp_path, monkeypatch):
    save_with_mtp_layer(tmp_path, num_mtp_layers=1)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    engine, runs, run = compile_exactly(model).engine, [], DraftModel._run
    monkeypatch.setattr(DraftModel, "_run", lambda self, chunks: runs.append(1) or run(self, chunks))
    settings = {"max_new_tokens": 240, "do_sample": True, "temperature": 100.0, "seed": 0, "eos_token_id": None}
    plain = list(engine.submit([1, 2, 3], **settings).stream())
    request = engine.submit([1, 2, 3], use_mtp=True, **settings)
    engine.run_until(lambda: request.new_tokens >= 20)
    early = engine.stats.draft_tokens
    assert list(request.stream()) == plain
    assert 0 < early < engine.stats.draft_tokens < 24 and len(runs) < 32
