"""A request that makes a step raise fails alone, and an interrupt at any place loses nothing."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import mixpass
from mixpass.hf.recurrent import RecurrentLayer
from tests import oracle, zoo
from tests.runtime.support import Recorder, compile_exactly, drain, expected, generate_on, new_engine, padded, prompt
from tests.runtime.support import oracle as plain_model


class RopeTable(torch.nn.Module):
    def __init__(self, rope, length):
        super().__init__()
        self.cos, self.sin = (torch.nn.Buffer(each[0]) for each in rope(torch.zeros(1), torch.arange(length)[None]))

    def forward(self, x, position_ids):
        return self.cos[position_ids], self.sin[position_ids]


@pytest.mark.filterwarnings("ignore:a request may run past")
def test_a_request_that_runs_past_a_table_of_positions_fails_alone():
    model = oracle.one_layer(max_position_embeddings=64)
    model.model.rotary_emb = RopeTable(model.model.rotary_emb, 64).eval()
    engine = compile_exactly(model, batch_max_tokens=24).engine
    requests = [engine.submit(prompt(length), max_new_tokens=12) for length in (3, 60, 70, 9)]
    steps = drain(engine)
    assert [(each.finish_reason, each.new_tokens) for each in requests[1:3]] == [("error", 5), ("error", 0)]
    assert all(isinstance(each.error, IndexError) for each in requests[1:3])
    assert set(requests) == {request for step in steps for request in step.requests}
    for request in requests[0], requests[3]:
        assert request.tokens == expected(request.prompt, model, max_new_tokens=12)


def test_a_fault_in_a_recurrent_layer_is_traced_to_its_request(monkeypatch):
    model = oracle.smallest("kimi_linear")
    engine, run = compile_exactly(model).engine, RecurrentLayer._forward

    def checked(layer, module, hidden_states, cache):
        if hidden_states.isnan().any():
            raise FloatingPointError
        return run(layer, module, hidden_states, cache)

    monkeypatch.setattr(RecurrentLayer, "_forward", checked)
    sound = engine.submit(prompt(9), max_new_tokens=6)
    engine.step(), engine.step()
    broken = engine.submit(inputs_embeds=torch.full((3, 64), torch.nan), max_new_tokens=6)
    drain(engine)
    assert isinstance(broken.error, FloatingPointError) and sound.tokens == expected(prompt(9), model, max_new_tokens=6)


@pytest.mark.parametrize("failures", [1, 100])
def test_a_fault_that_no_request_causes_comes_out_and_ends_none(monkeypatch, failures):
    engine, left = new_engine(), iter(range(failures))
    request, run = engine.submit(prompt(5), max_new_tokens=4), engine.runner.run
    engine.step()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine.runner, "run", lambda batch: run(batch) if next(left, None) is None else 1 / 0)
        engine.step()
    assert list(request.stream()) == expected(prompt(5), max_new_tokens=4)


def test_a_sampling_call_streams_on_its_own_thread_while_another_steps():
    engine, threads, over = new_engine(), [], threading.Event()
    streamer = SimpleNamespace(put=lambda _: threads.append(threading.get_ident()), end=over.set)
    settings = {"max_new_tokens": 8, "do_sample": True, "top_k": 1, **padded([prompt(3), prompt(20)])}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(engine.run_until, over.is_set)
        try:
            output = generate_on(engine, streamer=streamer, **settings)
        finally:
            over.set()
    assert torch.equal(output, plain_model().generate(**settings)) and threads == [threading.get_ident()] * 9


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a generator that is being closed
def test_ctrl_c_at_any_call_or_return_loses_nothing():
    """Every lock is free afterwards, too. The kernels' and the tracer's own calls are left out."""
    engine, seen = compile_exactly(oracle.smallest("kimi_linear"), max_running_requests=2).engine, set()
    package = Path(mixpass.__file__).parent
    callers = str(package / "runtime"), str(package / "scheduling")
    narrow = {"max_new_tokens": 6, "suppress_tokens": list(range(3, zoo.VOCAB)), "logprobs": 0}
    settings = [
        {"do_sample": True, "seed": 1},
        {"prompt_lookup_num_tokens": 2},
        {"stopping_criteria": [lambda ids, scores: ids.shape[1] == 12]},
    ]

    def interrupt_at_a_new_place(frame, event, function):
        caller = frame if event.startswith("c_") else frame.f_back
        place = event, frame.f_code, caller.f_code, caller.f_lineno
        # Nobody can know whether a streamer that is interrupted as it is called has taken its token.
        if event == "c_call" or frame.f_code in (Recorder.put.__code__, Recorder.end.__code__):
            return
        if caller.f_code.co_filename.startswith(callers) and place not in seen:
            seen.add(place)
            raise KeyboardInterrupt

    def answers(profile):
        interrupts = 0
        requests = [engine.submit([1, 2, 0] * 3, streamer=Recorder(), **narrow, **each) for each in settings]
        streamers = [request.streamer for request in requests]
        while engine.busy:
            try:
                sys.setprofile(profile)
                engine.run_until(lambda: not engine.busy)
            except KeyboardInterrupt:
                interrupts += 1
            finally:
                sys.setprofile(None)
        assert torch.is_grad_enabled() and engine.stats.used_pages == 0
        ends = [(each.tokens, each.finish_reason, len(each.logprobs)) for each in requests]
        return (ends, [each.calls for each in streamers]), interrupts

    right, interrupts = answers(None)[0], None
    while interrupts != 0:
        resumed, interrupts = answers(interrupt_at_a_new_place)
        assert resumed == right
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(answers, None).result(timeout=60)[0] == right
    assert len(seen) > 300


def test_a_table_inside_a_compiled_layer_ends_only_the_request_that_overruns_it():
    model = oracle.one_layer("youtu")
    attention = model.model.layers[0].self_attn
    tables = model.model.rotary_emb(torch.zeros(1), torch.arange(16)[None])

    class WithTables(type(attention)):
        def forward(self, hidden_states, position_embeddings, *args, position_ids, **kwargs):
            return super().forward(hidden_states, (self.cos[position_ids], self.sin[position_ids]), *args, **kwargs)

    attention.__class__ = WithTables
    attention.cos, attention.sin = (torch.nn.Buffer(table[0]) for table in tables)
    engine = oracle.exact(model, backend="cpu", compiler="inductor").engine
    short, *long = (engine.submit([5] * length, max_new_tokens=8) for length in (3, 12, 40))
    engine.run_until(lambda: not engine.busy)
    assert short.tokens == oracle.greedy(model, [5] * 3, 8)[0]
    assert [type(request.error) for request in long] == [IndexError] * 2
