"""The examples, on the trained model. For the real callers the oracle is the same script less its one added line."""

import copy
import functools
import runpy
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch

import mixpass
from tests import oracle
from tests.runtime.support import tokenizer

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


def test_grpo_trains_on_the_distribution_that_was_sampled(run, monkeypatch):
    trainer, gaps = pytest.importorskip("trl").GRPOTrainer, []
    compute_loss = trainer.compute_loss

    def watched(self, model, inputs, *args, **kwargs):
        ids, answers = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1), inputs["completion_ids"]
        logits = model.engine.model(ids, use_cache=False).logits[:, -answers.shape[1] - 1 : -1].detach()
        own = (logits / 0.8).log_softmax(-1).gather(2, answers[..., None])[..., 0]
        gaps.append(((own - inputs["old_per_token_logps"]) * inputs["completion_mask"]).abs().max())
        return compute_loss(self, model, inputs, *args, **kwargs)

    monkeypatch.setattr(trainer, "compute_loss", watched)
    example = run("grpo", **EXACT)
    assert len(gaps) == 2 and max(gaps) < 2e-3  # The second rollout had the weights of the first step.
    torch.testing.assert_close(example["reloaded"].state_dict(), example["model"].state_dict(), atol=0, rtol=0)
    assert type(example["reloaded"]) is type(example["model"].engine.runner.model)


def test_grpo_needs_only_the_one_added_line(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    model, first_logits, words = oracle.one_layer(), [], copy.deepcopy(tokenizer())
    fast, words.pad_token, words.eos_token = mixpass.compile(model, **EXACT), "a", "b"
    compilations = set()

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

    def reward(completion_ids, **_):
        return [float(ids[0]) for ids in completion_ids]

    fast.generate = rollout
    sizes = {"max_steps": 2, "per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 4}
    config = trl.GRPOConfig(tmp_path, learning_rate=0.01, bf16=False, use_cpu=True, save_strategy="no", **sizes)
    prompts = datasets.Dataset.from_dict({"prompt": ["cdef" * 5]})
    trl.GRPOTrainer(fast, reward, config, prompts, processing_class=words).train()
    before, after = first_logits  # of one prompt, whose pages the first rollout left in the cache
    assert (after - before).abs().max() > 0.1
    assert fast.engine.stats.steps == 2 * 4 and len(compilations) == 1
