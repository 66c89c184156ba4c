import copy
import gc
import linecache
import math
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from mixpass.config import Options
from mixpass.errors import MixpassError, RequestError
from mixpass.hf.version import Version
from mixpass.runtime import engine as engine_module
from mixpass.runtime import queue
from mixpass.runtime.execution.batch import Chunk
from mixpass.runtime.execution.workspace import batch_of
from tests import zoo
from tests.oracle import exact
from tests.runtime.support import (
    PAGE,
    Recorder,
    compile_exactly,
    drain,
    expected,
    new_engine,
    oracle,
    prompt,
    tokenizer,
)

PROMPTS = [prompt(length) for length in (3, 37, 1, 18, 9)]


@pytest.fixture(scope="module")
def answers():
    return [expected(each, max_new_tokens=10) for each in PROMPTS]


def submit_all(engine, **settings):
    return [engine.submit(each, max_new_tokens=10, **settings) for each in PROMPTS]


@pytest.mark.parametrize(
    ("options", "counter"),
    [
        ({}, "mixed_steps"),
        ({"batch_max_tokens": 2, "prefill_interval": 2}, "forced_prefills"),
        ({"enable_prefill_decode_mixed": False}, "steps"),
        ({"max_running_requests": 2}, "mixed_steps"),
        ({"max_cache_tokens": 48}, "preemptions"),
        ({"max_cache_tokens": 48, "enable_prefix_caching": False}, "preemptions"),
    ],
)
def test_any_schedule_gives_transformers_tokens(options, counter, answers):
    engine = new_engine(**options)
    requests = submit_all(engine)
    steps = drain(engine)
    assert [request.tokens for request in requests] == answers
    assert {request.finish_reason for request in requests} == {"length"}
    assert getattr(engine.stats, counter) > 0
    assert max(step.prefill_tokens + step.decode_tokens for step in steps) <= engine.options.batch_max_tokens
    assert engine.stats.mixed_steps == sum(bool(step.prefill_tokens and step.decode_tokens) for step in steps)
    assert sum(len(step.requests) for step in steps) == 10 * len(PROMPTS)


def test_each_request_has_its_own_settings(answers):
    engine, ids = new_engine(), PROMPTS[3]
    answer = answers[3]
    settings = [
        {"eos_token_id": [answer[4], 0]},
        {"eos_token_id": answer[1], "min_new_tokens": 5},
        {"repetition_penalty": 0.3},
        {"bad_words_ids": [answer[:2]]},
        {"stop_strings": tokenizer().decode(answer[2:4]), "tokenizer": tokenizer()},
        {"prefix_allowed_tokens_fn": lambda _, ids: [len(ids), 200]},
        {"do_sample": True, "top_k": 1},
    ]
    requests = [engine.submit(ids, max_new_tokens=10, **each) for each in settings]
    drain(engine)
    for request, each in zip(requests, settings, strict=True):
        assert request.tokens == expected(ids, max_new_tokens=10, **each), each
    assert requests[0].finish_reason == requests[4].finish_reason == "stop"


def test_defaults_come_from_the_model(monkeypatch, answers):
    engine = new_engine()
    monkeypatch.setattr(engine.runner.model, "generation_config", hf.GenerationConfig(max_new_tokens=3))
    requests = [engine.submit(PROMPTS[0]), engine.submit(PROMPTS[0], hf.GenerationConfig(max_new_tokens=5))]
    drain(engine)
    assert [request.tokens for request in requests] == [answers[0][:3], answers[0][:5]]


def test_a_seed_ignores_neighbours_and_leaves_the_global_generator_alone():
    def run(engine, seed, neighbours, **settings):
        if neighbours:
            submit_all(engine, do_sample=True, top_p=0.9)
        request = engine.submit(prompt(6) * 2, max_new_tokens=12, do_sample=True, seed=seed, **settings)
        drain(engine)
        return request.tokens

    state = torch.get_rng_state()
    alone = run(new_engine(), 1, False)
    assert torch.equal(torch.get_rng_state(), state)
    assert run(new_engine(max_cache_tokens=48), 1, True) == alone
    assert run(new_engine(), 1, False, prompt_lookup_num_tokens=3) == alone
    assert run(new_engine(), 2, False) != alone


def test_requests_with_equal_filters_are_sampled_together(monkeypatch):
    batches, call = [], hf.TopKLogitsWarper.__call__

    def counted(self, ids, scores):
        batches.append((self.top_k, len(scores)))
        return call(self, ids, scores)

    monkeypatch.setattr(hf.TopKLogitsWarper, "__call__", counted)
    engine = new_engine()
    for length, top_k in enumerate([5, 9, 5, 5], start=1):
        engine.submit(prompt(length), max_new_tokens=1, do_sample=True, top_k=top_k)
    engine.step()
    assert batches == [(5, 3), (9, 1)]


def test_a_seed_gives_each_position_its_own_draw():
    flat = [lambda ids, scores: torch.zeros_like(scores)]
    request = new_engine().submit([1], max_new_tokens=8, do_sample=True, top_k=0, seed=0, logits_processor=flat)
    assert len(set(request.stream())) > 5


@pytest.mark.parametrize("seeded", [True, False])
def test_draws_follow_the_distribution(seeded):
    torch.manual_seed(0)
    engine, count = new_engine(batch_max_tokens=256), 400
    settings = {"max_new_tokens": 1, "do_sample": True, "top_k": 4, "temperature": 0.4}
    requests = [engine.submit([5], seed=seed if seeded else None, **settings) for seed in range(count)]
    drain(engine)
    top = oracle()(torch.tensor([[5]])).logits[0, -1].topk(4)
    for token, chance in zip(top.indices.tolist(), (top.values / 0.4).softmax(0).tolist(), strict=True):
        drawn = sum(request.tokens == [token] for request in requests)
        assert abs(drawn - count * chance) < 4 * math.sqrt(count * chance * (1 - chance))


def test_log_probabilities_survive_chunks_prefix_hits_and_preemption():
    engine, ids = new_engine(batch_max_tokens=7, max_cache_tokens=52), prompt(21)
    engine.submit(ids, max_new_tokens=20)
    request = engine.submit(ids, max_new_tokens=12, do_sample=True, temperature=2.0, logprobs=2, prompt_logprobs=1)
    drain(engine)
    assert engine.stats.preemptions
    whole = torch.tensor(ids + request.tokens)
    logprobs = oracle()(whole[None]).logits[0, :-1].log_softmax(-1).detach()
    assert request.prompt_logprobs[0] is None
    reported = request.prompt_logprobs[1:] + request.logprobs
    assert reported == pytest.approx(logprobs.gather(1, whole[1:, None])[:, 0].tolist(), abs=1e-4)
    assert [list(top) for top in request.top_logprobs] == logprobs[20:].topk(2).indices.tolist()
    assert [list(top) for top in request.top_prompt_logprobs[1:]] == logprobs[:20].topk(1).indices.tolist()


def test_streaming_and_times(answers):
    engine, streamer = new_engine(), Recorder()
    request = engine.submit(PROMPTS[0], max_new_tokens=10, streamer=streamer)
    assert request.time_to_first_token is None
    assert [(token, request.new_tokens) for token in request.stream()] == list(
        zip(answers[0], range(1, 11), strict=True)
    )
    assert streamer.calls == [[PROMPTS[0]], *([token] for token in answers[0]), "end"]
    assert request.time_to_first_token > 0
    assert len(request.token_times) == 10 and sorted(request.token_times) == request.token_times


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_cancelling_frees_pages_at_once(steps, answers):
    engine, streamer = new_engine(), Recorder()
    request = engine.submit(PROMPTS[1], max_new_tokens=10, streamer=streamer)
    for _ in range(steps):
        engine.step()
    request.cancel()
    request.cancel()
    assert (request.finish_reason, engine.busy, engine.stats.used_pages) == ("cancelled", False, 0)
    assert request.tokens == answers[1][: max(0, steps - 2)]
    assert streamer.calls.count("end") == 1


def test_a_request_cancelled_during_the_forward_pass_harms_no_other(monkeypatch, answers):
    engine = new_engine(batch_max_tokens=64)
    doomed = engine.submit(PROMPTS[1], max_new_tokens=10)
    sibling = engine.submit(PROMPTS[1], max_new_tokens=10)  # reads the pages that the other is about to write
    run = engine.runner.run

    def run_and_cancel(batch):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(doomed.cancel).result(timeout=30)
        return run(batch)

    monkeypatch.setattr(engine.runner, "run", run_and_cancel)
    drain(engine)
    assert (doomed.tokens, sibling.tokens) == ([], answers[1]) and engine.stats.prefix_hit_tokens


def test_threads_submit_stream_and_cancel(answers):
    engine = new_engine(max_cache_tokens=64)

    def client(index):
        doomed = engine.submit(prompt(11), max_new_tokens=40)
        request = engine.submit(PROMPTS[index], max_new_tokens=10)
        return [doomed.cancel() or token for token in request.stream()]

    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(client, range(5))) == answers
    assert not engine.busy and engine.stats.used_pages == 0


@pytest.mark.parametrize(
    ("ids", "settings", "message"),
    [
        ([], {}, "empty"),
        ([1, 256], {}, "256, outside the vocabulary"),
        ([-1], {}, "-1, outside the vocabulary"),
        ([1.5], {}, "whole token ids"),
        ([[1, 2]], {}, "flat"),
        ("text", {}, "tokenize"),
        ([1], {"max_new_tokens": 0}, "max_new_tokens"),
        ([1], {"max_new_tokens": 2.5}, "max_new_tokens"),
        ([1], {"max_new_tokens": 65}, "never fit"),
        ([1, 2], {"max_new_tokens": None, "max_length": 2}, "max_length"),
        ([1], {"do_sample": True, "temperature": 0.0}, "temperature"),
        ([1], {"do_sample": True, "top_p": -0.1}, "top_p"),
        ([1], {"temprature": 0.5}, "temprature"),
        ([1], {"num_beams": 2}, "beam search"),
        ([1], {"do_sample": True, "num_return_sequences": 2}, "num_return_sequences"),
        ([1], {"bad_words_ids": [[300]]}, "bad_words_ids"),
        ([1], {"stop_strings": "a"}, "tokenizer"),
        ([1], {"seed": "x"}, "seed"),
        ([1], {"logprobs": -1}, "logprobs"),
        ([1], {"prompt_lookup_num_tokens": 16}, "batch_max_tokens"),
        (None, {"inputs_embeds": torch.zeros(3, 5)}, "inputs_embeds"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(ids, settings, message):
    engine = new_engine(max_cache_tokens=64)
    with pytest.raises(RequestError, match=message):
        engine.submit(ids, **{"max_new_tokens": 4} | settings)
    assert not engine.busy


def test_a_request_may_fill_the_cache_exactly():
    engine = new_engine(max_cache_tokens=2 * PAGE)
    assert list(engine.submit([1], max_new_tokens=2 * PAGE).stream()) == expected([1], max_new_tokens=2 * PAGE)


def test_a_length_beyond_the_context_warns():
    with pytest.warns(UserWarning, match="maximum length of 512"):
        new_engine().submit([1], max_new_tokens=600)


def fail_late(ids, scores):
    if ids.shape[1] > 8:
        raise KeyError("from the callback")
    return scores


class FailingStreamer(Recorder):
    def put(self, value):
        raise KeyError("from the callback")


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"logits_processor": [fail_late]}, KeyError),
        ({"stopping_criteria": [lambda ids, scores: fail_late(ids, False)]}, KeyError),
        ({"streamer": FailingStreamer()}, KeyError),
        ({"logits_processor": [lambda ids, scores: scores * math.nan]}, MixpassError),
        ({"logits_processor": [lambda ids, scores: scores - math.inf], "do_sample": True}, MixpassError),
        ({"inputs_embeds": torch.full((6, 64), math.nan)}, MixpassError),
    ],
)
def test_a_failing_request_harms_no_other(settings, error, answers):
    engine = new_engine()
    faulty = engine.submit(None if "inputs_embeds" in settings else prompt(6), max_new_tokens=10, **settings)
    requests = submit_all(engine)
    drain(engine)
    assert faulty.finish_reason == "error" and isinstance(faulty.error, error)
    assert [request.tokens for request in requests] == answers
    with pytest.raises(error):
        list(faulty.stream())


def test_a_callback_cannot_step_its_own_engine():
    engine = new_engine()
    request = engine.submit([1], max_new_tokens=2, logits_processor=[lambda ids, scores: engine.step()])
    drain(engine)
    assert "callback" in str(request.error)


def test_ctrl_c_on_any_line_of_a_step_loses_nothing():
    ids = [prompt(9), prompt(9), prompt(2) * 2]
    answers = [expected(each, max_new_tokens=3) for each in ids]
    package = engine_module.__file__.removesuffix("runtime/engine.py")
    parts = "engine", "queue", "step", "watcher", "outcome", "request"
    watched = (f"{package}scheduling", *(f"{package}runtime/{name}" for name in parts))
    seen = set()

    def interrupt_at_a_new_line(frame, event, _):
        if not frame.f_code.co_filename.startswith(watched) or frame.f_code.co_name in ("step", "busy"):
            return None
        # An interrupt cannot arrive on the way out of a `with`, which is where its line is traced a second time.
        leaving = "with " in linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if event == "line" and not leaving and (place := (frame.f_code.co_filename, frame.f_lineno)) not in seen:
            seen.add(place)
            raise KeyboardInterrupt
        return interrupt_at_a_new_line

    interrupts = None
    while interrupts != 0:
        engine, interrupts = new_engine(max_cache_tokens=16), 0
        requests = [engine.submit(each, max_new_tokens=3, logprobs=0) for each in ids]
        while engine.busy:
            try:
                sys.settrace(interrupt_at_a_new_line)
                engine.step()
            except KeyboardInterrupt:
                interrupts += 1
            finally:
                sys.settrace(None)
        assert [request.tokens for request in requests] == answers
        assert [len(request.logprobs) for request in requests] == [3, 3, 3]
        assert engine.stats.used_pages == 0
    assert len(seen) > 150


def test_an_interrupted_forward_leaves_no_page_held_and_no_unwritten_prefix(monkeypatch, answers):
    engine = new_engine()
    requests = submit_all(engine)
    engine.step()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.runner, "run", lambda batch: (_ for _ in ()).throw(KeyboardInterrupt))
        engine.step()
    assert engine.stats.used_pages == 0
    drain(engine)
    assert [request.tokens for request in requests] == answers


@pytest.mark.parametrize(("enabled", "hits"), [(True, 5 * PAGE), (False, 0)])
def test_a_later_turn_reuses_prompt_and_answer(enabled, hits):
    engine = new_engine(enable_prefix_caching=enabled)
    first = engine.submit(prompt(13), max_new_tokens=10)
    drain(engine)
    turn = prompt(13) + first.tokens + prompt(3)
    assert list(engine.submit(turn, max_new_tokens=5).stream()) == expected(turn, max_new_tokens=5)
    assert engine.stats.prefix_hit_tokens == hits


def test_prompts_in_different_rope_regimes_share_nothing(monkeypatch):
    engine, ids = new_engine(), prompt(30)
    monkeypatch.setattr(engine.runner, "rope_regime", lambda length: length > 20)
    for length in (10, 30):
        list(engine.submit(ids[:length], max_new_tokens=1).stream())
    assert engine.stats.prefix_hit_tokens == 0


def test_changed_weights_never_meet_old_pages():
    engine, ids = new_engine(), prompt(30)
    model = engine.runner.model
    saved = copy.deepcopy(model.state_dict())
    before = list(engine.submit(ids, max_new_tokens=6).stream())
    try:
        model.model.layers[0].self_attn.kv_a_proj_with_mqa.weight.data.neg_()
        assert list(engine.submit(ids, max_new_tokens=6).stream()) == expected(ids, model, max_new_tokens=6) != before
    finally:
        model.load_state_dict(saved)
    assert list(engine.submit(ids, max_new_tokens=6).stream()) == before
    assert engine.stats.prefix_hit_tokens == 0


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("enable_prefix_caching", [True, False])
def test_weights_changed_while_busy(through_data, enable_prefix_caching):
    engine, ids = new_engine(enable_prefix_caching=enable_prefix_caching), prompt(14)
    model = engine.runner.model
    weight = model.model.layers[0].self_attn.kv_a_proj_with_mqa.weight
    running = engine.submit(ids, max_new_tokens=7)
    engine.step()
    (weight.data if through_data else weight.detach()).neg_()
    try:
        if through_data:
            engine.release_cache()
        later = engine.submit(ids, max_new_tokens=6)
        drain(engine)
        assert later.tokens == expected(ids, model, max_new_tokens=6)
        assert running.tokens[1:] == expected(ids + running.tokens[:1], model, max_new_tokens=6)
    finally:
        weight.data.neg_()


@pytest.fixture
def events(monkeypatch):
    """Each checksum adds itself."""
    seen, real = [], Version.checksum
    monkeypatch.setattr(Version, "checksum", lambda *given: seen.append("checksum") or real(*given))
    return seen


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("through", ["submit", "generate", "sampling"])
def test_a_call_takes_one_checksum_before_it_reuses_a_page_or_else_last(events, frozen, through):
    fast = compile_exactly(zoo.build("deepseek_v3", num_hidden_layers=1), assume_frozen_weights=frozen)
    streamer = SimpleNamespace(put=lambda ids: events.append("token" if ids.ndim == 1 else "prompt"), end=lambda: None)

    def call(ids):
        events.clear()
        if through == "submit":
            list(fast.engine.submit(ids, max_new_tokens=2, streamer=streamer).stream())
        else:
            fast.generate(torch.tensor([ids]), max_new_tokens=2, streamer=streamer, do_sample=through == "sampling")
        return [event for event in events if event != "prompt"]

    checksum = [] if frozen else ["checksum"]
    assert call([1]) == ["token", "token"]  # which leaves no page
    assert call(prompt(9)) == ["token", "token", *checksum]
    assert call(prompt(9)[::-1]) == ["token", "token", *checksum]
    assert call(prompt(9)) == [*checksum, "token", "token"]
    assert fast.engine.stats.prefix_hit_tokens == 8


@pytest.mark.parametrize("seed", range(4))
def test_no_order_of_calls_and_writes_gives_a_stale_answer(events, seed):
    """A write is its own inverse, so the weights also come back to values that were summed before."""
    rng, model = random.Random(seed), zoo.build("deepseek_v3", num_hidden_layers=1)
    engine, prompts = compile_exactly(model).engine, [prompt(9), prompt(9)[::-1], [1, 2]]
    for _ in range(40):
        if rng.random() < 0.3:
            model.model.layers[0].self_attn.kv_a_proj_with_mqa.weight.data.neg_()
        events.clear()
        request = engine.submit(ids := rng.choice(prompts), max_new_tokens=4, output_logits=True)
        if rng.random() < 0.3:
            engine.step(), request.cancel()
        drain(engine)
        with torch.no_grad():
            exact = model(torch.tensor([ids + request.tokens])).logits[0, len(ids) - 1 : -1]
        for logits, row in zip(request.logits, exact, strict=True):
            torch.testing.assert_close(logits, row, atol=1e-4, rtol=0)
        assert len(events) <= 1
    assert engine.stats.prefix_hit_tokens


def test_leaving_idle_looks_at_the_model_once_and_misses_no_change(monkeypatch):
    model, ids, looks = zoo.build("deepseek_v3", num_hidden_layers=1), prompt(9), []
    engine = compile_exactly(model).engine
    refresh = engine.runner.refresh
    monkeypatch.setattr(engine.runner, "refresh", lambda: looks.append(1) or refresh())
    before = list(engine.submit(ids, max_new_tokens=4).stream())
    request = engine.submit(ids, max_new_tokens=4)
    model.model.norm.weight = torch.nn.Parameter(-model.model.norm.weight)
    assert list(request.stream()) == expected(ids, model, max_new_tokens=4) != before
    assert len(looks) == 2
    model.resize_token_embeddings(100)
    with pytest.raises(RequestError, match="vocabulary of 100"):
        engine.submit([100], max_new_tokens=1)


@pytest.mark.parametrize("enabled", [True, False])
def test_a_large_batch_sets_off_no_collection_and_leaves_the_collector_as_it_was(enabled):
    engine, collections = new_engine(batch_max_tokens=256), []
    for _ in range(256):
        engine.submit([1], max_new_tokens=3)
    engine.step()
    gc.collect(0)
    (gc.enable if enabled else gc.disable)()
    gc.callbacks.append(lambda phase, info: collections.append(info))
    try:
        assert (engine.step().decode_tokens, collections, gc.isenabled()) == (256, [], enabled)
    finally:
        gc.callbacks.pop()
        gc.enable()


@pytest.mark.parametrize(("max_cache_tokens", "hits"), [(None, 0), (8192, 2 * PAGE)])
def test_old_prefixes_make_way_on_a_cpu_unless_the_size_of_the_cache_is_given(monkeypatch, max_cache_tokens, hits):
    monkeypatch.setattr(queue, "CPU_SPARE_BYTES", 4 * PAGE * new_engine().stats.cache_bytes_per_token)
    engine = new_engine(max_cache_tokens=max_cache_tokens)
    for seed in (0, 1, 2, 3, 4, 4, 0):
        list(engine.submit(prompt(2 * PAGE + 1, seed), max_new_tokens=1).stream())
    assert engine.stats.prefix_hit_tokens == 2 * PAGE + hits


def test_the_cache_can_be_released_at_any_time(answers):
    engine = new_engine()
    requests = submit_all(engine)
    for _ in range(4):
        engine.step()
    engine.release_cache()
    assert engine.stats.used_pages == 0
    drain(engine)
    assert [request.tokens for request in requests] == answers


def test_nan_spares_the_requests_that_share_its_filters():
    engine, settings = new_engine(), {"max_new_tokens": 3, "do_sample": True, "eta_cutoff": 0.01, "seed": 1}
    alone = list(engine.submit(prompt(5), **settings).stream())
    sound = engine.submit(prompt(5), **settings)
    broken = engine.submit(inputs_embeds=torch.full((3, 64), math.nan), **settings)
    drain(engine)
    assert (sound.tokens, broken.finish_reason) == (alone, "error")


@pytest.mark.skipif("deepseek_v4" not in hf.CONFIG_MAPPING, reason="needs a newer transformers")
def test_embeddings_that_the_model_cannot_take_are_refused_at_submission():
    engine = new_engine("deepseek_v4")
    with pytest.raises(RequestError, match="cannot take inputs_embeds"):
        engine.submit(inputs_embeds=torch.ones(3, 64), max_new_tokens=2)
    assert not engine.busy


def test_no_tensor_of_a_step_waits_for_the_cycle_collector():
    """Else several steps' scores would be in memory at once."""
    engine = new_engine()
    sampling = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 1}
    for settings in {"min_new_tokens": 8}, sampling, {"prompt_lookup_num_tokens": 2}:
        engine.submit(prompt(9), max_new_tokens=8, **settings)
    engine.step()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        engine.step()
        gc.collect()
        assert not [each for each in gc.garbage if isinstance(each, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize("split", [True, False])
def test_the_workspace_holds_a_shared_prefix_once(split):
    engine = exact(oracle(), split_decode_attn=split, enable_prefix_caching=True, page_size=4).engine
    prompts = [[*prompt(64), number, number] for number in range(12)]
    requests = [engine.submit(each, max_new_tokens=3) for each in prompts]
    drain(engine)
    assert engine.stats.dequantized_tokens == 66
    assert [request.tokens for request in requests[-2:]] == [expected(each, max_new_tokens=3) for each in prompts[-2:]]


def test_the_workspace_is_no_larger_than_the_cache_allows():
    chunks = {number: Chunk([0] * 200, 1000, range(300), number, 1200, 1) for number in range(8)}
    assert batch_of(chunks, 0, Options(page_size=4), num_pages=600)[1].in_place == 5
