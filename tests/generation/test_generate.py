import copy
import math
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

from mixpass.errors import MixpassError, RequestError
from tests import zoo
from tests.runtime.support import (
    Recorder,
    compile_exactly,
    compiled,
    drain,
    expected,
    generate_on,
    new_engine,
    oracle,
    padded,
    prompt,
    tokenizer,
)

pytestmark = pytest.mark.filterwarnings("error:mixpass cannot serve")
PROMPTS = [prompt(length) for length in (5, 23, 2, 12)]
OUTPUTS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


class BatchBias(hf.LogitsProcessor):
    """Keeps state, and couples the rows."""

    def __init__(self):
        self.calls = 0

    def __call__(self, ids, scores):
        self.calls += 1
        return scores + 0.3 * scores.roll(1, 0).nan_to_num(neginf=0) + (torch.arange(256) % 7 == self.calls % 7)


class Staggered(hf.StoppingCriteria):
    """Keeps state, and ends each row at another step."""

    def __init__(self):
        self.seen = []

    def __call__(self, ids, scores, **kwargs):
        self.seen.append((ids.tolist(), None if scores is None else len(scores)))
        return torch.arange(len(ids)) * 2 + 2 <= len(self.seen)


def agree(engine, make_settings, seed=0):
    """Each side gets fresh callbacks, and everything that comes back or reaches a callback must be equal."""
    their_settings, our_settings = make_settings(), make_settings()
    torch.manual_seed(seed)
    theirs = oracle().generate(**their_settings)
    their_next = torch.rand(1)
    torch.manual_seed(seed)
    ours = generate_on(engine, **our_settings)
    assert torch.rand(1) == their_next
    assert type(ours) is type(theirs)
    if torch.is_tensor(theirs):
        assert ours.tolist() == theirs.tolist()
    else:
        assert ours.sequences.tolist() == theirs.sequences.tolist()
        torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=0)
        torch.testing.assert_close(ours.scores, theirs.scores, atol=2e-4, rtol=1e-4)
    if "streamer" in our_settings:
        assert our_settings["streamer"].calls == their_settings["streamer"].calls
    for mine, other in zip(
        *(each.get("stopping_criteria", []) for each in (our_settings, their_settings)), strict=True
    ):
        assert vars(mine) == vars(other)
    assert not engine.busy and engine.stats.used_pages == 0
    return ours


@pytest.fixture(scope="module")
def answers():
    return [expected(each, max_new_tokens=10) for each in PROMPTS]


def menu(answers):
    ends = [answers[0][2], answers[1][5], answers[3][3]]
    return [
        {"eos_token_id": ends},
        {"eos_token_id": ends, "pad_token_id": 0},
        {"eos_token_id": ends, "min_new_tokens": 5},
        {"eos_token_id": ends, "min_length": 28},
        {"eos_token_id": ends, "min_new_tokens": 4, "repetition_penalty": 1.2},
        {"max_new_tokens": None, "max_length": 30},
        {"repetition_penalty": 0.6},
        {"encoder_repetition_penalty": 2.0},
        {"no_repeat_ngram_size": 1},
        {"encoder_no_repeat_ngram_size": 1},
        {"bad_words_ids": [answers[0][:2], answers[1][:1]]},
        {"sequence_bias": [[[7], 2.5], [[answers[2][0], 9], 9.0]]},
        {"suppress_tokens": answers[1][:3]},
        {"begin_suppress_tokens": [each[0] for each in answers]},
        {"forced_eos_token_id": 11},
        {"renormalize_logits": True, "remove_invalid_values": True},
        {"prefix_allowed_tokens_fn": lambda row, ids: list(range(row + len(ids) % 3, 256, 3))},
        {"stop_strings": [tokenizer().decode(answers[1][2:4])], "tokenizer": tokenizer(), "eos_token_id": 0},
        {"watermarking_config": hf.WatermarkingConfig(bias=2.5)},
        {"logits_processor": hf.LogitsProcessorList([BatchBias()])},
        {"stopping_criteria": hf.StoppingCriteriaList([Staggered()])},
        {"stopping_criteria": hf.StoppingCriteriaList([Staggered()]), "eos_token_id": 0},
        {"stopping_criteria": hf.StoppingCriteriaList([hf.MaxLengthCriteria(36)])},
        {"streamer": Recorder()},
        {"use_cache": False},
    ]


SAMPLING = [
    {"temperature": 0.7},
    {"top_k": 0, "min_p": 0.05},
    {"top_p": 0.8},
    {"typical_p": 0.7},
    {"epsilon_cutoff": 0.01},
    {"eta_cutoff": 0.01},
    {"top_h": 0.5},
    {"num_return_sequences": 2},
]


@pytest.mark.parametrize("seed", range(75))
def test_a_seeded_matrix_of_settings_agrees_with_transformers(seed, answers):
    """Each entry of the menu leads three times: greedy, sampled, and greedy in a cache too small for the batch."""
    count = len(menu(answers))
    sampled, cramped = seed // count == 1, seed // count == 2

    def settings():
        rng, choices = random.Random(seed), menu(answers)
        chosen = {"max_new_tokens": 10} | padded(PROMPTS if seed % 6 else PROMPTS[1:2])
        for choice in [*rng.sample(choices, 2), choices[seed % count]]:
            chosen |= choice
        if sampled:
            chosen |= {"do_sample": True} | SAMPLING[seed % 8] | rng.choice(SAMPLING)
            if "num_return_sequences" in chosen:  # transformers' own processors fail on these together
                chosen.pop("encoder_repetition_penalty", None)
        if cramped:
            chosen.pop("logits_processor", None)
            chosen.pop("watermarking_config", None)
        return chosen | (OUTPUTS if rng.random() < 0.6 else {})

    rng = random.Random(seed)
    options = rng.choice([{"max_cache_tokens": 40}, {"max_running_requests": 2}]) if cramped else {}
    agree(new_engine(batch_max_tokens=rng.choice([3, 7, 64]), **options), settings, seed)


@pytest.mark.parametrize("name", ["deepseek_v2", "deepseek_v3"])
def test_the_compiled_model_generates(name):
    fast, settings = compiled(name), {"max_new_tokens": 6, **padded(PROMPTS), **OUTPUTS}
    fast.engine.release_cache()  # other tests' engines have written to its pages
    steps = fast.engine.stats.steps
    ours, theirs = fast.generate(**settings), oracle(name).generate(**settings)
    assert torch.equal(ours.sequences, theirs.sequences) and fast.engine.stats.steps > steps
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=0)


def test_greedy_rows_run_freely_even_under_a_streamer_and_criteria():
    engine = new_engine(batch_max_tokens=8)
    callbacks = {"streamer": Recorder(), "stopping_criteria": [Staggered()], "repetition_penalty": 1.3}
    agree(engine, lambda: {"max_new_tokens": 10, **padded(PROMPTS), **copy.deepcopy(callbacks)})
    assert engine.stats.mixed_steps


def test_return_sequences_share_their_prompt():
    engine = new_engine()
    agree(engine, lambda: {"max_new_tokens": 3, "do_sample": True, "num_return_sequences": 4, **padded([prompt(21)])})
    assert engine.stats.prefix_hit_tokens == 3 * 20


def test_a_config_object_and_keywords_have_transformers_precedence(monkeypatch):
    engine = new_engine()
    for model in (engine.runner.model, oracle()):
        monkeypatch.setattr(model, "generation_config", hf.GenerationConfig(repetition_penalty=0.5, max_new_tokens=2))
    config = hf.GenerationConfig(max_new_tokens=7, do_sample=True, top_k=9)
    agree(engine, lambda: {"generation_config": config, "top_k": 3, **padded(PROMPTS)})


@pytest.mark.parametrize("extra", [{}, {"do_sample": True}, {"repetition_penalty": 0.5}, {"eos_token_id": range(60)}])
@pytest.mark.parametrize("with_ids", [True, False])
def test_inputs_embeds(extra, with_ids):
    inputs = padded(PROMPTS)
    inputs["inputs_embeds"] = oracle().get_input_embeddings()(inputs["input_ids"]).detach().flip(-1)
    if not with_ids:
        del inputs["input_ids"]
    extra = {name: list(value) if isinstance(value, range) else value for name, value in extra.items()}
    agree(new_engine(batch_max_tokens=7), lambda: {"max_new_tokens": 5, **inputs, **OUTPUTS, **extra})


def test_settings_that_do_not_mix_with_the_matrix():
    decay = {"eos_token_id": 9, "exponential_decay_length_penalty": (2, 1.6)}
    agree(new_engine(), lambda: {"max_new_tokens": 12, **decay, **padded(PROMPTS), **OUTPUTS})
    agree(new_engine(), lambda: {"max_new_tokens": 5, "max_time": 1e-9, **padded(PROMPTS)})
    agree(new_engine(), lambda: {"max_new_tokens": 5, "forced_bos_token_id": 4, **padded([[7]])})
    agree(new_engine(), lambda: {"max_new_tokens": 5, "guidance_scale": 1.5, **padded(PROMPTS[:1]), **OUTPUTS})
    agree(new_engine(), lambda: {"max_new_tokens": 5, "bos_token_id": 3})


def test_asking_for_a_paged_cache_gets_ours(answers):
    engine = new_engine()
    output = generate_on(engine, torch.tensor(PROMPTS[:1]), max_new_tokens=10, cache_implementation="paged")
    assert output.flatten().tolist() == PROMPTS[0] + answers[0] and engine.stats.steps
    output = generate_on(engine, **padded(PROMPTS), max_new_tokens=10, cache_implementation="paged")
    assert output[0].tolist() == [a + b for a, b in zip(padded(PROMPTS)["input_ids"].tolist(), answers, strict=True)]


def test_a_right_padded_row_continues_from_its_last_real_token(answers):
    inputs = padded(PROMPTS, "right")
    output = generate_on(new_engine(), **inputs, max_new_tokens=10)
    assert torch.equal(output[:, :23], inputs["input_ids"]) and output[:, 23:].tolist() == answers


@pytest.mark.parametrize("options", [{"max_running_requests": 2}, {"max_cache_tokens": 64}])
def test_sampling_a_batch_beyond_the_limits_stays_linear(options):
    engine = new_engine(enable_prefix_caching=False, **options)
    output = generate_on(engine, **padded(PROMPTS * 2), max_new_tokens=10, do_sample=True, top_k=1, streamer=Recorder())
    assert output[:, 23:].tolist() == [expected(each, max_new_tokens=10) for each in PROMPTS] * 2
    assert engine.stats.prefill_tokens < 2 * sum(map(len, PROMPTS * 2))


@pytest.mark.parametrize(
    ("make_settings", "reason"),
    [
        (lambda: {"num_beams": 2}, "beam search"),
        (lambda: {"output_hidden_states": True, **OUTPUTS}, "output_hidden_states"),
        (lambda: {"past_key_values": hf.DynamicCache()}, "cache object"),
        (lambda: {"position_ids": torch.arange(23).expand(4, -1) * 2}, "position_ids"),
        (lambda: {"custom_generate": hf.GenerationMixin._sample}, "custom_generate"),
        (lambda: {"logits_processor": [BatchBias()]}, "whole-batch logits processors"),
    ],
)
def test_what_the_loop_cannot_serve_runs_on_transformers_and_says_so_once(make_settings, reason):
    engine = new_engine(max_running_requests=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            agree(engine, lambda: {"max_new_tokens": 3, **padded(PROMPTS), **make_settings()})
    assert sum("mixpass cannot serve" in str(each.message) and reason in str(each.message) for each in caught) == 1
    assert engine.stats.steps == 0


@pytest.mark.parametrize("do_sample", [False, True])
def test_generate_shares_a_cramped_engine_with_other_requests(do_sample):
    engine = new_engine(max_cache_tokens=88, max_running_requests=5)
    others = [engine.submit(prompt(9, seed), max_new_tokens=30) for seed in range(2)]
    engine.step()
    settings = {"max_new_tokens": 10, "do_sample": do_sample, **padded(PROMPTS)}
    torch.manual_seed(0)
    ours = generate_on(engine, **settings)
    torch.manual_seed(0)
    assert torch.equal(ours, oracle().generate(**settings))
    drain(engine)
    assert [other.tokens for other in others] == [expected(other.prompt, max_new_tokens=30) for other in others]


def test_threads_generate_at_once(answers):
    engine = new_engine(max_cache_tokens=96)

    def call(do_sample):
        return generate_on(engine, **padded(PROMPTS), max_new_tokens=10, do_sample=do_sample, top_k=1)[:, 23:].tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(call, [True, False, True])) == [answers] * 3
    assert engine.stats.used_pages == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input_ids": torch.zeros(2, 0, dtype=torch.long)}, "empty"),
        ({"attention_mask": torch.tensor([[0, 0]])}, "empty"),
        ({"attention_mask": torch.tensor([[1]])}, "attention_mask"),
        ({"input_ids": torch.tensor([[1, 256]])}, "vocabulary"),
        ({"input_ids": torch.tensor([1, 2])}, "shape"),
        ({"input_ids": torch.tensor([[1.0]])}, "whole numbers"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": 2.5}, "max_new_tokens"),
        ({"max_new_tokens": 100}, "never fit"),
        ({"do_sample": True, "temperature": -1.0}, "temperature"),
        ({"temprature": 0.5}, "temprature"),
        ({"sequence_bias": {(300,): 1.0}}, "sequence_bias"),
        ({"prompt_lookup_num_tokens": 16}, "batch_max_tokens"),
    ],
)
def test_a_bad_call_is_refused_before_any_work(settings, message):
    engine = new_engine(max_cache_tokens=64)
    with pytest.raises(RequestError, match=message):
        generate_on(engine, **{"input_ids": torch.tensor([[1, 2]]), "max_new_tokens": 3} | settings)
    assert engine.stats.steps == 0 and not engine.busy


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("callback", ["logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"])
def test_a_callbacks_exception_comes_out_as_it_is_and_frees_everything(callback, error, answers):
    def fail(*_):
        raise error("from the callback")

    engine = new_engine()
    with pytest.raises(error, match="from the callback") as caught:
        generate_on(engine, **padded(PROMPTS), max_new_tokens=10, **{callback: fail if "fn" in callback else [fail]})
    assert caught.type is error and not engine.busy and engine.stats.used_pages == 0
    assert generate_on(engine, **padded(PROMPTS), max_new_tokens=10)[:, 23:].tolist() == answers


@pytest.mark.parametrize("do_sample", [False, True])
def test_nan_logits_raise(do_sample):
    engine, embeddings = new_engine(), torch.ones(2, 3, 64)
    embeddings[1, 0, 0] = math.nan
    with pytest.raises(MixpassError, match="NaN"):
        generate_on(engine, inputs_embeds=embeddings, max_new_tokens=3, do_sample=do_sample)
    assert not engine.busy and engine.stats.used_pages == 0


def test_a_change_of_dtype_drops_the_cached_prefix():
    fast, ids = compile_exactly(zoo.build("deepseek_v3", num_hidden_layers=1)), torch.tensor([prompt(23)])
    exact = fast.generate(ids, max_new_tokens=1, **OUTPUTS).logits[0]
    rounded = fast.to(torch.bfloat16).generate(ids, max_new_tokens=1, **OUTPUTS).logits[0]
    assert fast.engine.stats.prefix_hit_tokens == 0 and rounded.dtype == torch.float32
    assert 0 < (rounded - exact).abs().max() < 0.2
    requests = [fast.engine.submit(ids[0], max_new_tokens=1, do_sample=each, logprobs=0) for each in (True, False)]
    drain(fast.engine)
    assert requests[1].tokens == [rounded.argmax()]
    assert requests[0].logprobs == pytest.approx(rounded[0].log_softmax(0)[requests[0].tokens].tolist(), abs=0.05)


def test_training_goes_on_between_rollouts():
    engine, inputs = new_engine(), padded(PROMPTS)
    model = engine.runner.model
    saved, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), lr=0.3)
    rollouts = []
    try:
        for _ in range(2):
            model.train()
            rollouts.append(generate_on(engine, **inputs, max_new_tokens=5))
            assert all(module.training for module in model.modules())
            assert torch.equal(rollouts[-1], model.eval().generate(**inputs, max_new_tokens=5))
            model.train()(rollouts[-1], labels=rollouts[-1]).loss.backward()
            optimizer.step()
    finally:
        model.eval().load_state_dict(saved)
        optimizer.zero_grad()
    assert not torch.equal(*rollouts)


def test_a_new_generation_config_reaches_every_way_in():
    fast, ids = compile_exactly(zoo.build("deepseek_v3", num_hidden_layers=1)), prompt(5)
    fast.generation_config = hf.GenerationConfig(max_new_tokens=3, sequence_bias=[[[7], 100.0]])
    assert expected(ids, fast) == [7, 7, 7]
    assert fast.generate_batch([ids])["req_0"].generated_tokens == [7, 7, 7]
    assert list(fast.engine.submit(ids).stream()) == [7, 7, 7]


def test_a_trainers_switches_cost_no_compilation():
    model = zoo.build("deepseek_v3", num_hidden_layers=1)
    fast = compile_exactly(model)
    compilations = fast.engine.stats.compilations
    for each in (fast, model):
        each.train().enable_input_require_grads()
        assert expected(PROMPTS[0], fast, max_new_tokens=2) == expected(PROMPTS[0], model.eval(), max_new_tokens=2)
    assert fast.engine.stats.compilations == compilations
