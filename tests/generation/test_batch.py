from types import SimpleNamespace

import pytest
import transformers as hf

from mixpass.errors import RequestError
from mixpass.generation.batch import generate_batch
from tests.oracle import exact
from tests.runtime.support import compiled, expected, new_engine, prompt

PROMPTS = [prompt(length) for length in (5, 23, 2)]


def run(engine, *args, **kwargs):
    return generate_batch(engine, *args, **kwargs)


def test_ragged_prompts_come_back_in_order_with_a_progress_bar(capsys):
    config = hf.GenerationConfig(max_new_tokens=6, repetition_penalty=0.5)
    outputs = run(new_engine(max_running_requests=2), PROMPTS, config, progress_bar=True, record_timestamps=True)
    assert list(outputs) == ["req_0", "req_1", "req_2"]
    for (name, output), ids in zip(outputs.items(), PROMPTS, strict=True):
        assert (output.request_id, output.prompt_ids, output.error) == (name, ids, None)
        assert output.generated_tokens == expected(ids, generation_config=config)
        assert output.is_finished() and len(output.timestamps) == 6
    assert "3/3" in capsys.readouterr().err


def test_return_sequences_differ_and_a_seed_repeats_them():
    config = hf.GenerationConfig(max_new_tokens=6, do_sample=True, num_return_sequences=2)
    batching = hf.ContinuousBatchingConfig(seed=4, return_logprobs=True)
    first, second = (run(new_engine(), PROMPTS[:1], config, batching) for _ in range(2))
    assert list(first) == ["req_0__child#0", "req_0"]
    tokens = [output.generated_tokens for output in first.values()]
    assert tokens[0] != tokens[1] and tokens == [output.generated_tokens for output in second.values()]
    assert len(first["req_0"].logprobs) == 6


def test_one_failure_is_reported_and_the_rest_finish():
    outputs = run(
        new_engine(), PROMPTS, max_new_tokens=3, prefix_allowed_tokens_fn=lambda _, ids: [1] * (len(ids) < 20)
    )
    assert [output.generated_tokens for output in outputs.values()] == [[1, 1, 1], [], [1, 1, 1]]
    assert "empty list" in outputs["req_1"].error


def test_bad_input_is_refused_before_any_work():
    engine = new_engine()
    assert run(engine, []) == {}
    with pytest.raises(RequestError, match="empty"):
        run(engine, [[1], []], max_new_tokens=2)
    with pytest.raises(RequestError, match="max_batch_tokens"):
        run(engine, [[1]], None, hf.ContinuousBatchingConfig(max_batch_tokens=64), max_new_tokens=2)
    assert not engine.busy and engine.stats.steps == 0


def test_max_memory_percent_caps_the_cache(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**7))
    engine = exact(compiled()).engine
    for share in 0.1, 0.5:
        outputs = run(engine, PROMPTS, None, hf.ContinuousBatchingConfig(max_memory_percent=share), max_new_tokens=3)
        assert [each.generated_tokens for each in outputs.values()] == [
            expected(ids, max_new_tokens=3) for ids in PROMPTS
        ]
        assert engine.stats.total_pages == int(share * 10**7) // (64 * engine.stats.cache_bytes_per_token)
    with pytest.raises(RequestError, match="at most 1, not 50"):
        run(engine, PROMPTS, None, hf.ContinuousBatchingConfig(max_memory_percent=50))
