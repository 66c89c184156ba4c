"""The examples, on the trained model. For the real callers the oracle is the same script less its one added line."""

import functools
import runpy
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch

import mixpass

EXAMPLES = Path(__file__).parents[1] / "examples"
EXACT = {"compiler": "eager", "kv_cache_dtype": "auto", "page_size": 16}

pytestmark = pytest.mark.filterwarnings("error:mixpass cannot serve")


@pytest.fixture
def run(monkeypatch):
    """Runs an example with `compile` in place of mixpass.compile, and returns its globals."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)

    def run_example(name, compile=mixpass.compile, **options):
        monkeypatch.setattr(mixpass, "compile", functools.partial(compile, **options))
        return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")

    return run_example


def unmodified(model):
    return model


def test_quickstart(run):
    example = run("quickstart")
    assert "Paris" in example["answers"][0] and "sky" in example["answers"][1]
    assert example["model"].engine.stats.steps == example["output"].shape[1] - example["inputs"]["input_ids"].shape[1]


def test_engine(run):
    example = run("engine", compiler="eager")
    france, japan, sky = example["answers"].values()  # in the order in which they ended
    assert "Paris" in france and "Tokyo" in japan and "sky" in sky
    assert example["engine"].stats.mixed_steps == 2 and example["engine"].stats.used_pages == 0


def test_chat_pipeline(run):
    ours, theirs = run("chat_pipeline", **EXACT), run("chat_pipeline", unmodified)
    assert ours["chat"] == theirs["chat"]
    assert "Paris" in ours["chat"][1]["content"] and "Rome" in ours["chat"][3]["content"]
    assert ours["model"].engine.stats.prefix_hit_tokens >= 32  # the second turn found the first


def test_streaming(run):
    ours, theirs = run("streaming", **EXACT), run("streaming", unmodified)
    assert ours["pieces"] == theirs["pieces"] and "Rayleigh" in "".join(ours["pieces"])
    assert ours["model"].engine.stats.steps == len(ours["pieces"]) - 1  # the streamer's `end` adds one


def test_evaluation(run):
    pytest.importorskip("lm_eval")

    def responses(example, task):
        return [sample["filtered_resps"] for sample in example["report"]["samples"][task]]

    ours, theirs = run("evaluation", **EXACT), run("evaluation", unmodified)
    assert (
        responses(ours, "write") == responses(theirs, "write") == [[f" {city}"] for city in ours["CAPITALS"].values()]
    )
    torch.testing.assert_close(responses(ours, "choose"), responses(theirs, "choose"), atol=1e-3, rtol=0)
    assert responses(ours, "choose") != responses(theirs, "choose")  # the model's own forward would agree to the bit
    assert ours["report"]["results"]["choose"]["acc,none"] == 1 and ours["model"].engine.stats.steps


def test_grpo(run):
    pytest.importorskip("trl")
    compile, first_logits, compilations = mixpass.compile, [], set()

    def watched(model):
        fast = compile(model, **EXACT)
        compilations.add(fast.engine.stats.compilations)

        def rollout(**inputs):
            inputs |= {"return_dict_in_generate": True, "output_logits": True}
            with torch.random.fork_rng():
                theirs = model.generate(**inputs)
            ours = type(fast).generate(fast, **inputs)
            assert torch.equal(ours.sequences, theirs.sequences)
            torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-3, rtol=0)
            first_logits.append(ours.logits[0])
            compilations.add(fast.engine.stats.compilations)
            return ours.sequences

        fast.generate = rollout
        return fast

    example = run("grpo", watched)
    before, after = first_logits  # of one prompt, whose pages the first rollout left in the cache
    assert (after - before).abs().max() > 0.1
    assert example["model"].engine.stats.steps == 2 * 8 and len(compilations) == 1
    torch.testing.assert_close(example["reloaded"].state_dict(), example["model"].state_dict(), atol=0, rtol=0)
    assert type(example["reloaded"]) is type(example["model"].engine.runner.model)
