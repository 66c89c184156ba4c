"""The whole engine at once: arrivals, cancellations, drafts, preemption, prefix hits, replays and a changing model.

Every feature is on as by default, the fp8 cache included. Only the sizes are small, so that the features meet. Each
stretch of an answer is held to the same request run alone, on a fresh compilation of the model as it then was.
"""

import copy
import random
from collections import Counter

import pytest
import torch

import mixpass
from mixpass.kernels.cpu.recording import Recording
from mixpass.runtime.execution import runner
from tests import oracle, zoo

pytestmark = pytest.mark.filterwarnings("ignore:a request may run past")
PAGE = 8
SIZES = {"page_size": PAGE, "batch_max_tokens": 24, "max_running_requests": 4}
# Few tokens are allowed, so that answers repeat themselves and some drafts are right.
NARROW = {"suppress_tokens": list(range(3, zoo.VOCAB)), "output_logits": True}
MODELS = {
    "deepseek_v3": lambda: oracle.one_layer(first_k_dense_replace=0),
    **{name: lambda name=name: copy.deepcopy(oracle.smallest(name)) for name in ("deepseek_v32", "deepseek_v4")},
    "kimi_linear": lambda: copy.deepcopy(oracle.smallest("kimi_linear")),
}


def weights(module):
    return [weight for weight in module.parameters() if weight.ndim == 2]


def replace_module(layer):
    config = getattr(layer.self_attn, "config", None)
    layer.self_attn = copy.deepcopy(layer.self_attn, {id(config): config})
    for weight in weights(layer.self_attn):
        weight.data = weight.data.roll(1, 1)


def write_in_place(layer):
    for weight in weights(layer.self_attn):
        weight.detach().copy_(weight.roll(1, 1))


def step_fused_optimizer(layer):
    for weight in weights(layer.self_attn):
        weight.grad = (weight - weight.roll(1, 1)).detach()
    torch.optim.SGD(weights(layer.self_attn), lr=1, fused=True).step()


def write_through_data(layer):
    for weight in weights(layer.self_attn):
        weight.data.copy_(weight.roll(1, 1))


class Simulation:
    def __init__(self, name):
        self.model, self.random = MODELS[name](), random.Random(0)
        self.fast = mixpass.compile(self.model, max_cache_tokens=12 * PAGE, **SIZES)
        if snapshot := self.fast.engine.stats.pages_per_snapshot:
            self.fast = mixpass.compile(self.model, max_cache_tokens=(12 + snapshot) * PAGE, **SIZES)
        self.engine, self.shared = self.fast.engine, self.text(2 * PAGE + 1)
        self.unchecked, self.ended, self.counts = {}, [self.shared], Counter()

    def text(self, length):
        return [self.random.randrange(zoo.VOCAB) for _ in range(length)]

    def arrive(self):
        rng = self.random
        start = rng.choice([self.shared, self.shared, rng.choice(self.ended)[:40], []])
        settings = NARROW | ({"do_sample": True, "seed": rng.randrange(99)} if rng.random() < 0.5 else {})
        drafts = rng.choice([{}, {"prompt_lookup_num_tokens": 3}])
        prompt = start + self.text(rng.randint(1, 20))
        request = self.engine.submit(prompt, max_new_tokens=rng.randint(6, 20), **settings, **drafts)
        self.unchecked[request] = 0, settings

    def traffic(self, steps):
        for number in range(steps):
            live = [request for request in self.unchecked if not request.finish_reason]
            if len(live) < 5 and (number < 2 or self.random.random() < 0.25):
                self.arrive()
            elif live and self.random.random() < 0.05:
                self.random.choice(live).cancel()
            self.engine.step()

    def check(self, with_generate=False):
        alone = oracle.exact(self.model, kv_cache_dtype="fp8", backend="cpu", page_size=PAGE, max_cache_tokens=1024)
        if with_generate:  # Its rows go in lockstep, among the other requests.
            ids, outputs = torch.tensor([[*self.shared, last] for last in (1, 2)]), []
            for each in self.fast, alone:
                torch.manual_seed(0)
                outputs.append(each.generate(ids, do_sample=True, max_new_tokens=4).tolist())
            assert outputs[0] == outputs[1]
        for request, (start, settings) in list(self.unchecked.items()):
            if new := request.new_tokens - start:
                again = alone.engine.submit(request.ids[:-new], max_new_tokens=new, **settings)
                assert list(again.stream()) == request.tokens[start:]
                # A sum in another order can round a cached value the other way. A stale one is off by about 1.
                ours, theirs = torch.stack(request.logits[start:]), torch.stack(again.logits)
                assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max() < 0.03
            self.unchecked[request] = request.new_tokens, settings
            if request.finish_reason:
                del self.unchecked[request]
                self.ended.append(request.ids)
                self.counts[request.finish_reason] += 1

    def drain(self):
        self.engine.run_until(lambda: not self.engine.busy)
        assert self.engine.stats.used_pages == 0

    def change_weights(self, change):
        self.traffic(16)
        if change is write_through_data:
            self.drain()
        self.check(with_generate=change in (write_in_place, write_through_data))
        change(self.model.model.layers[0])
        if change is write_through_data:  # Just now, the shared prefix is sure to be cached.
            self.check(with_generate=True)

    def change_structure(self):
        self.check()
        begun = [request for request in self.unchecked if request.new_tokens]
        self.model.model.norm.variance_epsilon = 10.0
        self.engine.step()
        assert begun and all("changed" in str(request.error) for request in begun)
        self.counts["error"] -= len(begun)

    def overfill(self):
        """Two prompts fill the cache, so one of their answers must be preempted."""
        self.drain()
        for _ in range(2):
            prompt = self.text(self.engine.stats.total_pages // 2 * PAGE - 2)
            self.unchecked[self.engine.submit(prompt, max_new_tokens=12, **NARROW)] = 0, NARROW
        self.drain()

    def run(self, retrace):
        # The second replacement leaves every count of writes as it was.
        for change in replace_module, replace_module, write_in_place, step_fused_optimizer, write_through_data:
            self.change_weights(change)
        self.traffic(16)
        if retrace:
            self.change_structure()
        self.overfill()
        self.check()
        assert not self.counts["error"]


@pytest.fixture
def replays(monkeypatch):
    """Grows with each replay. Steps are recorded at once, since the model changes every few steps."""
    seen, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda recording: seen.append(1) or replay(recording))
    return seen


def without_inductor(monkeypatch):
    """Its subgraphs are recorded all the same, and compiling each family's would take minutes."""
    lower = runner.lower
    monkeypatch.setattr(runner, "lower", lambda subgraphs, _, tokens: lower(subgraphs, "eager", tokens))


@pytest.mark.parametrize("name", MODELS)
def test_each_answer_is_that_of_the_request_alone(name, replays, monkeypatch):
    if name != "deepseek_v3":
        without_inductor(monkeypatch)
    simulation = Simulation(name)
    replays.clear()
    simulation.run(retrace=name == "deepseek_v3")
    stats = simulation.engine.stats
    assert stats.mixed_steps and stats.preemptions and stats.prefix_hit_tokens and simulation.counts["cancelled"]
    assert 0 < stats.accepted_draft_tokens < stats.draft_tokens and len(replays) > 10


@pytest.mark.parametrize("part", ["structure", "objects", "writes", "optimizer steps", "checksum", "guards"])
def test_it_fails_without_any_one_part_of_the_version(part, replays, monkeypatch):
    without_inductor(monkeypatch)
    simulation = Simulation("deepseek_v3")
    first, read = simulation.engine.runner.version, simulation.engine.runner.read_version

    def read_without_part():
        now = read()
        if part == "writes":
            now.writes = first.writes[0], now.writes[1]
        elif part == "optimizer steps":
            now.writes = now.writes[0], 0
        elif part == "checksum":
            now.checksum = lambda backend: []
        elif part == "guards":
            now.guards.hold = lambda: True
        else:
            setattr(now, part, getattr(first, part))
        return now

    simulation.engine.runner.read_version = read_without_part
    with pytest.raises(AssertionError):
        simulation.run(retrace=True)
