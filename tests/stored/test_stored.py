"""What users stored with earlier releases opens whole. `write.py` made the files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import mixpass
from mixpass.cli import main
from tests.stored.write import FLAGS, OPTIONS

HERE = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in HERE.glob("*/plain.pt"))
PICKLES = sorted(str(path.relative_to(HERE)) for path in HERE.glob("*/*.pt"))

pytestmark = pytest.mark.skipif(
    not transformers.__version__.startswith("5.27."), reason="a pickle holds the modules of transformers 5.27"
)


def unpickled(name):
    return torch.load(HERE / name, weights_only=False)


def assert_answers_as_it_did(fast, stored):
    ids, steps = stored["ids"], fast.engine.stats.steps
    out = fast.generate(ids[:, :3], max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    assert torch.equal(out.sequences, ids) and fast.engine.stats.steps > steps
    torch.testing.assert_close(torch.cat(out.logits), stored["logits"], atol=1e-4, rtol=0)


@pytest.fixture
def source(tmp_path, monkeypatch):
    """The model that the commands were run on, in the working directory."""
    monkeypatch.chdir(tmp_path)
    unpickled("288baff/plain.pt")["model"].save_pretrained("source")
    transformers.AutoTokenizer.from_pretrained(HERE / "3e3dbe4/packed").save_pretrained("source")
    return "source"


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickled_model_answers_and_saves(name, tmp_path):
    stored = unpickled(name)
    fast = stored["model"]
    assert {option: getattr(fast.engine.options, option) for option in OPTIONS} == OPTIONS
    assert_answers_as_it_did(fast, stored)
    fast.save_pretrained(tmp_path)
    saved = mixpass.load(tmp_path, **OPTIONS)
    assert any(key.endswith("_packed") for key in saved.state_dict()) != name.endswith("plain.pt")
    assert_answers_as_it_did(saved, stored)


def test_a_saved_packed_model():
    assert_answers_as_it_did(mixpass.load(HERE / "3e3dbe4/packed", **OPTIONS), unpickled("3e3dbe4/packed.pt"))


@pytest.mark.parametrize("release", RELEASES)
def test_a_job_resumes_from_its_results(release, source):
    first, second = (HERE / release / "results.jsonl").read_text().splitlines(keepends=True)
    shutil.copy(HERE / release / "prompts.jsonl", ".")
    Path("results.jsonl").write_text(first)
    job = ["generate", source, "--raw", "--file", "prompts.jsonl", "--max-new-tokens", "3", *FLAGS]
    assert main([*job, "--output", "results.jsonl", "--resume"]) == 0
    kept, added = Path("results.jsonl").read_text().splitlines(keepends=True)
    assert kept == first
    assert all(json.loads(added)[key] == json.loads(second)[key] for key in ("index", "input", "text"))


def fields(item, path=""):
    members = item.items() if isinstance(item, dict) else enumerate(item) if isinstance(item, list) else ()
    return {path}.union(*(fields(member, f"{path}/{key}") for key, member in members))


@pytest.mark.parametrize("release", RELEASES)
def test_a_trace_replays_and_its_report_keeps_its_fields(release, source):
    assert main(["bench", source, "--trace", str(HERE / release / "trace.jsonl"), "--json", "bench.json", *FLAGS]) == 0
    then, now = (json.loads((folder / "bench.json").read_text())["results"] for folder in (HERE / release, Path()))
    assert fields(then) <= fields(now)
    assert [each["prompt_tokens"] for each in now["mixpass"]["runs"][0]["requests"]] == [5, 6]
