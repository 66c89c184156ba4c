"""Prefix caching and speculation on the families that keep state outside their pages."""

import random
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch

from mixpass.errors import RequestError
from mixpass.runtime.drafting.draft_model import DraftModel
from mixpass.runtime.engine import Engine
from mixpass.runtime.execution import memory
from mixpass.runtime.execution.states import RecurrentStates
from mixpass.scheduling.windows import WindowPages
from tests import oracle, zoo
from tests.oracle import assert_right
from tests.runtime.support import drain

STATEFUL = ["deepseek_v4", "dots3_note", "kimi_linear", "bailing_hybrid", "glm5_next"]
PAGE = 8
# Few tokens are allowed, so that answers repeat themselves and some guesses are right.
NARROW = {"suppress_tokens": list(range(3, zoo.VOCAB)), "output_logits": True}


def stateful_engine(name, **options):
    defaults = {"enable_prefix_caching": True, "page_size": PAGE, "max_cache_tokens": 8192, "backend": "cpu"}
    return oracle.exact(oracle.shared_model(name), **defaults | options).engine


def assert_accounted_for(engine):
    scheduler = engine._queue.scheduler
    pool = scheduler.pool
    assert pool.holders == Counter([*scheduler.pinned, *(page for job in scheduler.running for page in job.pages)])
    assert sorted([*pool.holders, *pool.blank, *pool.reusable]) == list(range(pool.touched))
    assert set(pool.reusable) <= set(pool.key_of)


def simulate(engine, rng, count):
    """Prompts share a start, or continue an earlier request."""

    def text(most):
        return [rng.randrange(zoo.VOCAB) for _ in range(rng.randint(1, most))]

    shared, requests = text(1) + [rng.randrange(zoo.VOCAB) for _ in range(2 * PAGE)], []
    assistant = {"assistant_model": engine.model, "num_assistant_tokens": 3, "assistant_confidence_threshold": 0.0}
    # These two cannot both finish in a tiny cache.
    requests += [engine.submit(text(1) * 3 + shared, max_new_tokens=20, **NARROW) for _ in range(2)]
    while len(requests) < count or engine.busy:
        if len(requests) < count and rng.random() < 0.3:
            ended = [each.ids for each in requests if each.finish_reason and len(each.ids) < 50]
            start = rng.choice(ended) if ended and len(requests) % 2 else shared
            drafting = [{"prompt_lookup_num_tokens": 4}, {}, assistant][len(requests) % 3]
            settings = {"max_new_tokens": rng.randint(6, 20), "do_sample": True, "seed": len(requests)}
            requests.append(engine.submit(start + text(10), **settings, **NARROW, **drafting))
        if requests[2:] and rng.random() < 0.04:
            rng.choice(requests[2:]).cancel()
        engine.step()
        assert_accounted_for(engine)
    assert engine.stats.used_pages == 0
    return requests


@pytest.mark.parametrize("name", [name for name in STATEFUL if name in zoo.NAMES])
def test_simulation(name):
    roomy = stateful_engine(name, batch_max_tokens=13, max_running_requests=4)
    snapshot = roomy.stats.pages_per_snapshot
    engines = [
        Engine(roomy.runner, replace(roomy.options, max_cache_tokens=pages * PAGE)) for pages in (3 * snapshot + 16, 9)
    ]
    for seed, engine in enumerate(engines):
        for request in simulate(engine, random.Random(seed), 8):
            assert_right(roomy.model, request)
        assert 0 < engine.stats.accepted_draft_tokens < engine.stats.draft_tokens
    assert engines[0].stats.prefix_hit_tokens and engines[1].stats.preemptions


@pytest.mark.parametrize("name", [name for name in ("deepseek_v4", "kimi_linear") if name in zoo.NAMES])
def test_a_next_turn_resumes_at_the_last_page_of_the_answer_with_the_fp8_cache(name):
    answers = []
    for caching in True, False:
        engine = stateful_engine(name, kv_cache_dtype="fp8", enable_prefix_caching=caching)
        first = engine.submit(oracle.prompts(21)[0], max_new_tokens=14, **NARROW)
        drain(engine)
        answers.append(engine.submit([*first.ids, 7, 8], max_new_tokens=4, **NARROW))
        drain(engine)
        assert engine.stats.prefix_hit_tokens == 32 * caching
    cached, fresh = (torch.stack(answer.logits) for answer in answers)
    assert torch.cosine_similarity(cached, fresh, dim=-1).min() > 0.99


def test_a_preempted_request_resumes_from_its_snapshot():
    engine = stateful_engine("kimi_linear", max_cache_tokens=26 * PAGE)
    requests = [engine.submit(prompt, max_new_tokens=76, **NARROW) for prompt in oracle.prompts(6, 42)]
    drain(engine)
    assert engine.stats.preemptions and engine.stats.prefix_hit_tokens >= 40
    for request in requests:
        assert_right(engine.model, request)


@pytest.mark.parametrize("name", [name for name in ("deepseek_v4", "kimi_linear") if name in zoo.NAMES])
def test_ctrl_c_while_states_move_leaves_each_slot_its_own(name):
    model = oracle.smallest(name)
    engine = oracle.exact(model, max_cache_tokens=512, max_running_requests=3).engine
    movers, seen = {WindowPages._drop.__code__, RecurrentStates._bring_to_front.__code__}, set()

    def interrupt_at_a_new_line(frame, event, _):
        if frame.f_code not in movers:
            return None
        if event == "line" and frame.f_locals.get("pages", 1) and (place := (frame.f_code, frame.f_lineno)) not in seen:
            seen.add(place)
            raise KeyboardInterrupt
        return interrupt_at_a_new_line

    interrupts = None
    while interrupts != 0:
        engine.reset_prefix_cache()
        prompts, interrupts = zip(oracle.prompts(40, 30, 35), [2, 3, 3], strict=True), 0
        requests = [engine.submit(prompt, max_new_tokens=new, **NARROW) for prompt, new in prompts]
        while engine.busy:
            try:
                sys.settrace(interrupt_at_a_new_line)
                engine.step()
            except KeyboardInterrupt:
                interrupts += 1
            finally:
                sys.settrace(None)
        for request in requests:
            assert_right(model, request)
        for pool in engine.runner.memory.windows.values():
            pages = [*pool._free, *(page for held in pool._state_slots.values() for page in held.pages)]
            assert len(set(pages)) == len(pages)
    assert len(seen) > 2


def test_states_come_out_of_the_default_share_of_memory(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**20)
    with pytest.warns(UserWarning, match="max_running_requests=200 will not be reached"):
        engine = stateful_engine("kimi_linear", max_cache_tokens=None, max_running_requests=200)
    held, stats = engine.runner.memory, engine.stats
    caches = sum(cache.nbytes for cache in held.caches)
    assert stats.state_bytes == sum(pool.nbytes for pools in held.states.pools.values() for pool in pools)
    assert 0.49 * 2**20 < caches + stats.state_bytes <= 0.5 * 2**20 and 32 < stats.state_slots < 200
    assert DraftModel(engine.model, engine.runner).runner.state_bytes == stats.state_bytes


def test_snapshots_leave_the_whole_cache_to_a_request_that_needs_it():
    engine = stateful_engine("kimi_linear", max_cache_tokens=6 * PAGE)
    request = engine.submit(oracle.prompts(30)[0], max_new_tokens=6 * PAGE - 30, **NARROW)
    drain(engine)
    assert request.finish_reason == "length" and not engine.stats.preemptions
    with pytest.raises(RequestError, match="at most 32 drafts"):
        engine.submit([1], max_new_tokens=2, prompt_lookup_num_tokens=33)


def test_generate_speculates_on_a_hybrid():
    model, ids = oracle.shared_model("kimi_linear"), torch.tensor([[1, 2, 0, 1, 2, 2, 1]])
    fast, settings = oracle.exact(model), {"max_new_tokens": 12, "suppress_tokens": NARROW["suppress_tokens"]}
    assert torch.equal(fast.generate(ids, prompt_lookup_num_tokens=3, **settings), model.generate(ids, **settings))
    assert fast.engine.stats.accepted_draft_tokens
