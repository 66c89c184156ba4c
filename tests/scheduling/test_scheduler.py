import itertools
import random
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from mixpass.scheduling.job import Job
from mixpass.scheduling.scheduler import Limits, Scheduler

USUAL = Limits(batch_max_tokens=8, max_running_requests=64, num_pages=4096, page_size=4, prefill_interval=3, mixed=True)


def limits(**changes):
    return replace(USUAL, **changes)


def job(length, new=1000, **fields):
    return Job(ids=list(range(length)), max_length=length + new, **fields)


def next_token(ids):
    return hash(tuple(ids)) % 3


def step(scheduler, most_prefill=None):
    plan = scheduler.schedule(most_prefill)
    scheduler.advance(plan)
    for each in list(scheduler.running):
        while each.computed == len(each.ids):
            each.append(next_token(each.ids))
            if len(each.ids) == each.max_length:
                scheduler.remove(each)
    return plan


def decoding(count, **changes):
    scheduler = Scheduler(limits(**changes))
    for _ in range(count):
        scheduler.add(job(1))
    while scheduler.waiting:
        step(scheduler)
    return scheduler


def test_decodes_come_off_the_budget_first_and_are_counted_in_tokens():
    scheduler = decoding(2)
    next(iter(scheduler.running)).drafts = [7, 7, 7]
    scheduler.add(late := job(20))
    plan = step(scheduler)
    assert (plan.prefills, len(plan.decodes)) == ([(late, 3)], 2)


@pytest.mark.parametrize("mixed", [True, False])
@pytest.mark.parametrize("interval", [3, None])
def test_guard_under_a_full_batch(mixed, interval):
    scheduler = decoding(8, max_running_requests=9, mixed=mixed, prefill_interval=interval)
    forced = scheduler.forced_prefills
    scheduler.add(job(2))
    prefilled = [bool(step(scheduler).prefills) for _ in range(8)]
    assert prefilled == [interval == index for index in range(8)]
    assert scheduler.forced_prefills - forced == (interval is not None)


def test_a_failed_allocation_does_not_reset_the_guard():
    scheduler = decoding(8, num_pages=10, page_size=64)
    scheduler.add(late := job(129, new=2))
    assert not any(step(scheduler).prefills for _ in range(5))
    assert scheduler.forced_prefills == 0
    scheduler.remove(next(iter(scheduler.running)))
    next(iter(scheduler.running)).drafts = [0]  # the budget is still full
    assert step(scheduler).prefills == [(late, 4)]


def test_siblings_share_a_prompt_in_the_step_that_computes_it():
    scheduler = Scheduler(limits(batch_max_tokens=64))
    for salt in ("a", "a", "b", None):
        scheduler.add(job(10, prefix_salt=salt))
    assert [size for _, size in step(scheduler).prefills] == [10, 2, 10, 10]


def test_snapshots_are_taken_where_prompts_end_and_part_and_where_answers_end():
    scheduler = Scheduler(limits(batch_max_tokens=64, snapshot_pages=2))

    def skipped(ids, new=1):
        hits = scheduler.prefix_hit_tokens
        scheduler.add(Job(ids=ids, max_length=len(ids) + new, prefix_salt=0))
        while scheduler.waiting or scheduler.running:
            step(scheduler)
        return scheduler.prefix_hit_tokens - hits

    assert skipped(chat := list(range(18)), new=12) == 0
    assert (skipped([*chat, 7]), skipped(chat[:18])) == (28, 16)
    assert (skipped(chat[:9] + [7] * 9), skipped(chat[:9] + [8] * 9)) == (0, 8)


def test_siblings_wait_one_step_for_their_prompt_s_snapshot():
    scheduler = Scheduler(limits(batch_max_tokens=64, snapshot_pages=2))
    for _ in range(3):
        scheduler.add(job(10, prefix_salt=0))
    assert [[size for _, size in step(scheduler).prefills] for _ in range(2)] == [[10], [2, 2]]


def test_a_step_scores_only_so_many_tokens():
    scheduler = Scheduler(limits(batch_max_tokens=64, scored_tokens=12))
    for skips in (False, True, False):
        scheduler.add(job(10, skips_prefix=skips))
    assert [size for _, size in step(scheduler).prefills] == [10, 10, 2]


def first_token_steps(lengths, most_prefill=None, **changes):
    scheduler = decoding(1, **{"batch_max_tokens": 513, "page_size": 64} | changes)
    jobs, steps = [job(length) for length in lengths], {}
    for each in jobs:
        scheduler.add(each)
    for number in itertools.count(1):
        assert sum(size for _, size in step(scheduler, most_prefill).prefills) <= (most_prefill or 513)
        steps |= {each: number for each in scheduler.decoding if each in jobs and each not in steps}
        if len(steps) == len(jobs):
            return [steps[each] for each in jobs]


@pytest.mark.parametrize("mixed", [True, False])
def test_short_prompts_pass_long_ones(mixed):
    unguarded = {"mixed": mixed, "prefill_interval": None}
    assert first_token_steps([16000, 20], **unguarded) == [32, 1]
    assert first_token_steps([2000, 2000, 256, 257], **unguarded) == [5, 9, 1, 9]
    assert first_token_steps([*[500] * 9, 250], **unguarded)[-1] == 1


@pytest.mark.parametrize(
    "lengths", [[300, 250], [262, 250, 257, 244] * 9, [*[110] * 9, 100, 400, 100], [200, 190] * 8, [600, 550] * 4]
)
def test_like_prompts_stay_in_order(lengths):
    steps = first_token_steps(lengths)
    like = [at for at, length in zip(steps, lengths, strict=True) if length < 1.5 * min(lengths)]
    assert like == sorted(like)


def test_a_small_budget_lets_a_question_pass_in_chunks_and_a_shorter_one_pass_that():
    assert first_token_steps([4000, 200, 20], most_prefill=64) == [66, 7, 1]


def test_a_short_scored_prompt_passes_a_long_one():
    scheduler = Scheduler(limits(batch_max_tokens=64, scored_tokens=12))
    for length in 100, 5:
        scheduler.add(job(length, skips_prefix=False))
    assert [size for _, size in step(scheduler).prefills] == [7, 5]


def test_the_budget_holds_only_while_something_decodes():
    scheduler = Scheduler(limits(batch_max_tokens=64))
    scheduler.add(job(100))
    assert [size for _, size in step(scheduler, 8).prefills] == [64]


@pytest.mark.parametrize("snapshot_pages", [0, 2])
def test_a_prompt_that_is_cached_nearly_whole_is_short(snapshot_pages):
    scheduler = Scheduler(limits(batch_max_tokens=16, snapshot_pages=snapshot_pages))
    scheduler.add(job(101, new=1, prefix_salt=0))
    while step(scheduler).prefills:
        pass
    scheduler.add(long := job(200))
    scheduler.add(next_turn := job(106, prefix_salt=0))
    assert step(scheduler).prefills == [(long, 10), (next_turn, 6)]


def test_nothing_passes_a_prompt_that_waits_for_pages():
    scheduler = decoding(1, num_pages=8)
    scheduler.add(job(32, new=1))
    scheduler.add(job(1))
    assert not any(step(scheduler).prefills for _ in range(3))


def test_a_tainted_job_leaves_no_prefix():
    scheduler = Scheduler(limits(batch_max_tokens=64))
    scheduler.add(first := job(10, prefix_salt=0))
    step(scheduler)
    scheduler.remove(first, tainted=True)
    scheduler.add(job(10, prefix_salt=0))
    step(scheduler)
    assert scheduler.prefix_hit_tokens == 0


def test_a_huge_cache_is_used_from_its_start():
    scheduler = Scheduler(limits(num_pages=10**12))
    for _ in range(20):
        scheduler.add(job(5, new=3))
        while step(scheduler) and scheduler.running:
            pass
    assert scheduler.pool.touched == 2


def test_cached_prefixes_take_no_more_than_the_spare_pages_and_the_latest_stay():
    scheduler = Scheduler(limits(batch_max_tokens=64, spare_pages=6))
    for salt in (*range(20), 18, 19, 0):
        scheduler.add(job(9, new=1, prefix_salt=salt))
        step(scheduler)
    assert (scheduler.pool.touched, scheduler.prefix_hit_tokens) == (6 + 3, 2 * 8)


def test_scheduling_needs_only_the_standard_library():
    # The package's __init__ is bypassed: only what these modules import themselves is under test.
    code = (
        "import importlib.util, sys\n"
        "sys.modules['mixpass'] = importlib.util.module_from_spec(importlib.util.find_spec('mixpass'))\n"
        "import mixpass.scheduling.scheduler\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


class Simulation:
    """A cache slot holds the whole history that led to it, so any read of a wrong or stale page shows."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.limits = limits(
            batch_max_tokens=rng.choice([1, 2, 5, 16, 64]),
            max_running_requests=rng.choice([1, 3, 12, 40]),
            num_pages=rng.choice([12, 20, 60, 1000]),
            page_size=rng.choice([1, 3, 4]),
            prefill_interval=rng.choice([1, 2, 5, None]),
            mixed=rng.random() < 0.6,
            spare_pages=rng.choice([None, 0, 5]),
            snapshot_pages=[0, 0, 1, 3][seed % 4],
        )
        self.states, self.ended, self.restored = {}, [[]], 0
        self.scheduler = Scheduler(self.limits)
        self.slots, self.live, self.trace, self.unserved = {}, [], [], Counter()
        self.decode_only = self.prefill_only = self.passed = 0

    def run(self):
        for _ in range(100):
            while self.random.random() < 0.35:
                self.arrive()
            if self.live and self.random.random() < 0.05:
                self.end(self.random.choice(self.live))
            self.step()
        while self.live:
            self.step()
        assert not self.scheduler.pool.holders
        return self

    def arrive(self):
        rng = self.random
        start = rng.choice(self.ended) if rng.random() < 0.3 else [0] * rng.randrange(12)
        ids = start + [rng.randrange(3) for _ in range(rng.choice([1, 2, 5, 25]))]
        new = Job(ids=ids, max_length=len(ids) + rng.randint(1, 25), prefix_salt=rng.choice([None, 0, 0, 1]))
        if self.scheduler.fits([new]):
            self.scheduler.add(new)
            self.live.append(new)

    def end(self, done):
        self.scheduler.remove(done)
        self.live.remove(done)
        self.ended.append(done.ids)

    def step(self):
        scheduler, budget = self.scheduler, self.limits.batch_max_tokens
        for each in scheduler.decoding:
            if not each.drafts and self.random.random() < 0.2:
                for _ in range(min(3, budget - 1, each.max_length - len(each.ids) - 1)):
                    right = self.random.random() < 0.7
                    each.drafts += (next_token([*each.ids, *each.drafts]) if right else 9,)
        oldest = next(iter(scheduler.running), None)
        waited, most_prefill = list(scheduler.waiting), self.random.choice([None, None, 6])
        cached, plan = set(scheduler.pool.page_of), scheduler.schedule(most_prefill)
        assert oldest is None or oldest in scheduler.running, "the oldest is never preempted"
        for line in scheduler.running, scheduler.waiting:
            assert list(line) == [each for each in self.live if each in line]
        if most_prefill and plan.decodes:
            assert sum(size for _, size in plan.prefills) <= most_prefill
        self.check_passing(plan, waited, evicted=not cached.issubset(scheduler.pool.page_of))
        work = plan.prefills + [(each, 1 + len(each.drafts)) for each in plan.decodes]
        assert bool(work) == bool(self.live)
        assert sum(size for _, size in work) <= budget
        assert self.limits.mixed or not (plan.prefills and plan.decodes)
        self.trace.append([(each.state_slot, each.computed, size, list(each.pages)) for each, size in work])
        self.check_bounds(plan)
        self.check_pages()
        if self.limits.snapshot_pages:
            self.restore_and_save(plan, work)
        self.compute(work)
        scheduler.advance(plan)
        for each, _ in work:
            while each.computed == len(each.ids):
                each.append(next_token(each.ids))
                if len(each.ids) == each.max_length:
                    self.end(each)

    def restore_and_save(self, plan, work):
        """A state holds its whole history too."""
        for each, pages in plan.restores.items():
            state = each.prefix_salt, each.ids[: each.computed]
            assert [self.slots[page, 0] for page in pages] == [
                (part, state) for part in range(self.limits.snapshot_pages)
            ]
            self.states[each.state_slot], self.restored = (each, each.computed), self.restored + 1
        for each, count in work:
            owner, settled = self.states[each.state_slot] if each.computed else (each, 0)
            self.states[each.state_slot] = each, (end := each.computed + count - len(each.drafts))
            assert owner is each
            for position, pages in plan.saves.get(each, ()):
                assert settled < position <= end
                for (part, page), at in itertools.product(enumerate(pages), range(self.limits.page_size)):
                    self.slots[page, at] = part, (each.prefix_salt, each.ids[:position])

    def compute(self, work):
        size = self.limits.page_size
        for each, count in work:
            ids = [*each.ids, *each.drafts]
            for at in range(each.computed, each.computed + count):
                self.slots[each.pages[at // size], at % size] = each.prefix_salt, ids[: at + 1]
        for each, count in work:
            ids = [*each.ids, *each.drafts]
            for at in range(each.computed + count):
                assert self.slots[each.pages[at // size], at % size] == (each.prefix_salt, ids[: at + 1])

    def check_pages(self):
        scheduler, pool = self.scheduler, self.scheduler.pool
        assert pool.holders == Counter([*scheduler.pinned, *(page for each in self.live for page in each.pages)])
        assert sorted([*pool.holders, *pool.blank, *pool.reusable]) == list(range(pool.touched))
        assert pool.touched <= pool.size
        state_slots = [each.state_slot for each in scheduler.running] + scheduler.state_slots
        assert sorted(state_slots) == list(range(self.limits.max_running_requests))

    def check_passing(self, plan, waited, evicted):
        scheduler, chunks = self.scheduler, dict(plan.prefills)
        if not chunks:
            return
        room, left = sum(chunks.values()), {each: len(each.ids) - each.computed for each in self.live}
        prompts = [each for each in self.live if each not in scheduler.decoding]
        oldest = prompts[0]
        if evicted:  # A prompt that was short by its cached pages may have lost them.
            return
        for each in chunks.keys() & waited:
            if any(older in scheduler.waiting for older in prompts[: prompts.index(each)]):
                assert oldest in chunks and left[each] <= self.limits.batch_max_tokens // 2, "only short ones pass"
                self.passed += 1
        if oldest not in chunks:
            return
        assert chunks[oldest] >= min(left[oldest], room - room // 2), "the oldest keeps half"
        short = [each for each in prompts[1:] if left[each] <= room // 2]
        # It may wait a step for a snapshot that this one saves.
        unsure = any(each.prefix_salt is not None and each in scheduler.waiting for each in short)
        unlike = all(1.5 * left[each] <= left[oldest] for each in short)
        if unlike and sum(left[each] for each in short) <= room // 2 and not (unsure and self.limits.snapshot_pages):
            for each in short:
                fits = scheduler.state_slots and scheduler.pool.pages_for(len(each.ids)) <= scheduler.pool.available
                assert chunks.get(each) == left[each] or not fits, "a short one is served at once"

    def check_bounds(self, plan):
        scheduler, pool = self.scheduler, self.scheduler.pool
        first = next(iter(scheduler.waiting), None)
        admissible = scheduler.prefilling or (
            first and scheduler.state_slots and pool.pages_for(len(first.ids)) <= pool.available
        )
        self.decode_only = self.decode_only + 1 if admissible and not plan.prefills else 0
        self.prefill_only = self.prefill_only + 1 if scheduler.decoding and not plan.decodes else 0
        if (interval := self.limits.prefill_interval) is not None:
            assert self.decode_only <= interval and self.prefill_only <= interval
        self.unserved = Counter(
            {each: self.unserved[each] + bool(plan.decodes) for each in scheduler.decoding if each not in plan.decodes}
        )
        assert max(self.unserved.values(), default=0) < self.limits.max_running_requests


@pytest.mark.parametrize("block", range(4))
def test_simulation_holds_every_bound(block):
    runs = [Simulation(seed).run() for seed in range(25 * block, 25 * block + 25)]
    schedulers = [run.scheduler for run in runs]
    assert any(run.restored for run in runs) and any(run.passed for run in runs)
    for counter in ("preemptions", "forced_prefills", "prefix_hit_tokens"):
        assert any(getattr(scheduler, counter) for scheduler in schedulers), f"no run had {counter}"


def test_equal_calls_give_equal_plans():
    assert Simulation(7).run().trace == Simulation(7).run().trace
