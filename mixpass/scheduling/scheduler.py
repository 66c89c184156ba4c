"""The policy: which tokens run in the next step. `docs/scheduling.md` states its bounds.

Invariants:
- `running` and `waiting` are each in order of arrival, and the youngest running job is preempted first.
- A running job holds pages for all the ids that it had on admission, so only a decode can run out of pages.
- Only a short prompt is admitted before an older one, and only in a step that serves the oldest prompt too.
- Nothing depends on the clock or on a hash order, so ranks that get the same calls make the same plans.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, islice, takewhile
from operator import attrgetter
from typing import Generic, TypeVar

from mixpass.scheduling.job import Job
from mixpass.scheduling.pages import PagePool
from mixpass.scheduling.snapshots import Snapshot, Snapshots

J = TypeVar("J", bound=Job)

ARRIVAL = attrgetter("arrival")
LOOKAHEAD = 4096  # waiting jobs that a step searches for short prompts
UNLIKE = 1.5  # A short prompt passes only if one before it is so many times as long.


@dataclass(frozen=True, kw_only=True)
class Limits:
    batch_max_tokens: int
    max_running_requests: int
    num_pages: int
    page_size: int
    prefill_interval: int | None
    mixed: bool
    spare_pages: int | None = None  # how far past the peak of held pages the prefix cache may grow
    snapshot_pages: int = 0  # that the state outside the pages would fill
    scored_tokens: int | None = None  # in a step, of the jobs that want every position's logits


@dataclass(frozen=True)
class Plan(Generic[J]):
    prefills: list[tuple[J, int]]  # each with the size of its chunk, which starts at `computed`
    decodes: list[J]  # each runs its last id and its drafts
    restores: dict[J, list[int]] = field(default_factory=dict)  # the pages of the snapshot at `computed`
    saves: dict[J, list[Snapshot]] = field(default_factory=dict)


class Scheduler(Generic[J]):
    """Call `schedule`, run the plan, call `advance`, then `append` to each job that has caught up, or `remove` it."""

    def __init__(self, limits: Limits) -> None:
        self.preemptions = self.forced_prefills = self.prefix_hit_tokens = 0
        self._arrivals = 0
        self.restart(limits, [])

    def restart(self, limits: Limits, jobs: Iterable[J]) -> None:
        """Forget all that is cached, whatever state it was left in, and queue `jobs` afresh."""
        self.limits = limits
        self.pool = PagePool(limits.num_pages, limits.page_size, limits.spare_pages)
        self.snapshots = Snapshots(self.pool, limits.snapshot_pages)
        self.pinned: list[int] = []  # a snapshot that is held for the job that was preempted last
        self._restores: dict[J, list[int]] = {}
        self.state_slots = list(reversed(range(limits.max_running_requests)))
        self.waiting: OrderedDict[J, None] = OrderedDict()
        self.running: dict[J, None] = {}
        self.decoding: dict[J, None] = {}  # the running jobs past their prefill, next to be served first
        self.prefilling: dict[J, None] = {}
        self.decode_only_steps = self.prefill_only_steps = 0
        for job in jobs:
            job.forget_cache()
            self.add(job)

    def fits(self, jobs: list[J]) -> bool:
        """Whether these jobs can all hold their cache at once, at their longest."""
        pages = sum(self.pool.pages_for(job.max_length - 1) for job in jobs)
        return len(jobs) <= self.limits.max_running_requests and pages <= self.pool.size

    def add(self, job: J) -> None:
        job.arrival, self._arrivals = self._arrivals, self._arrivals + 1
        self.waiting[job] = None

    def remove(self, job: J, *, tainted: bool = False) -> None:
        """End a job. No later job will reuse the pages of a tainted one."""
        if job in self.waiting:
            del self.waiting[job]
            return self._unpin()
        if tainted:
            self.pool.unpublish(job.pages)
        else:
            self.pool.publish(job, job.computed)
        self.snapshots.release(job, tainted)
        self.state_slots.append(job.state_slot)
        del self.running[job]
        self.decoding.pop(job, None)
        self.prefilling.pop(job, None)
        job.forget_cache()

    @property
    def next_prompts(self) -> list[J]:
        """Those that are part way through their prefill, and the first that waits. The oldest comes first."""
        return sorted([*self.prefilling, *islice(self.waiting, 1)], key=ARRIVAL)

    def schedule(self, most_prefill: int | None = None) -> Plan[J]:
        """While any job can decode, the plan has at most `most_prefill` tokens of prefill."""
        self._restores = {}
        plan = self._choose(most_prefill)
        if not self.snapshots.size:
            return plan
        # While a preempted job waits, an answer's snapshot would evict the pages that it resumes from.
        youngest = None if self.pinned else next(reversed(self.running), None)
        saves = self.snapshots.plan(plan.prefills, plan.decodes, youngest)
        return Plan(plan.prefills, plan.decodes, self._restores, saves)

    def _choose(self, most_prefill: int | None) -> Plan[J]:
        if not self.running:
            self._unpin()
        ready, demand = self._ready_decodes()
        budget, interval = self.limits.batch_max_tokens, self.limits.prefill_interval
        decodes, room = (ready, budget - demand) if demand <= budget else _fitting(ready, budget)
        if not (self.prefilling or (self.waiting and self._admissible_prefix(next(iter(self.waiting))))):
            return Plan([], decodes)

        most = most_prefill if ready and most_prefill else budget
        prefill_due = interval is not None and self.decode_only_steps >= interval
        decode_due = interval is not None and self.prefill_only_steps >= interval
        if self.limits.mixed:
            if prefill_due and not room:
                self.forced_prefills += 1
                reserved = self._backlog(min(most, max(1, budget // 2)))
                decodes, room = _fitting(ready, budget - reserved)
                room += reserved
            return Plan(self._prefills(min(room, most)), decodes)

        # A well filled batch keeps decoding until a whole step of prompts has gathered.
        prefers_decode = 2 * len(self.running) >= self.limits.max_running_requests and self._backlog(budget) < budget
        if ready and (decode_due or prefers_decode):
            if not prefill_due:
                return Plan([], decodes)
            self.forced_prefills += 1
        return Plan(self._prefills(min(budget, most)), [])

    def advance(self, plan: Plan[J]) -> None:
        """Record that the plan ran. Jobs may have been removed since it was made."""
        decoding = self.decoding
        rotate = len(plan.decodes) < len(decoding)
        for job in plan.decodes:
            if job.computed:  # or it was removed
                job.computed += 1
                if job.drafts:
                    job.ahead, job.drafts = job.drafts, ()
                if rotate:
                    decoding[job] = decoding.pop(job)
        for job, size in plan.prefills:
            if job in self.running:
                job.computed += size
                if job not in self.prefilling:
                    decoding[job] = None
        if plan.prefills or plan.decodes:
            self.decode_only_steps = 0 if plan.prefills else self.decode_only_steps + 1
            self.prefill_only_steps = 0 if plan.decodes else self.prefill_only_steps + 1

    def _ready_decodes(self) -> tuple[list[J], int]:
        """The jobs with a token to decode, each given the pages for it, and their tokens in all."""
        page_size, preemptions = self.limits.page_size, self.preemptions
        ready = [job for job in self.decoding if job.computed < len(job.ids)]
        growing = [job for job in ready if job.drafts or not job.computed % page_size]
        for job in growing:
            while job in self.running and job.computed + len(job.drafts) >= len(job.pages) * page_size:
                self._grow(job)
        if self.preemptions > preemptions:
            ready = [job for job in ready if job in self.running]
        return ready, len(ready) + sum(len(job.drafts) for job in growing)

    def _grow(self, job: J) -> None:
        """Gives the job a page, or preempts. The snapshot that the next victim would resume from is not evicted."""
        youngest = next(reversed(self.running))
        kept = self.snapshots.worth_keeping(youngest) if len(self.running) > 1 and not self.pinned else []
        self.pool.hold(kept)
        if self.pool.available:
            job.pages.append(self.pool.take())
            self.pool.release(kept)
        elif self.pinned:
            self._unpin()
        else:
            self._preempt(youngest)
            self.pinned = kept

    def _unpin(self) -> None:
        self.pool.release(self.pinned)
        self.pinned = []

    def _preempt(self, job: J) -> None:
        self.preemptions += 1
        self.remove(job)
        older = list(takewhile(lambda each: each.arrival < job.arrival, self.waiting))
        self.waiting[job] = None
        for each in (job, *reversed(older)):
            self.waiting.move_to_end(each, last=False)

    def _backlog(self, most: int) -> int:
        """Tokens that wait for a prefill, counted up to `most`."""
        tokens = sum(len(job.ids) - job.computed for job in self.prefilling)
        for job in self.waiting:
            if tokens >= most:
                break
            tokens += len(job.ids)
        return min(tokens, most)

    def _prefills(self, room: int) -> list[tuple[J, int]]:
        """The oldest prompt gets half of the room, short prompts the rest, and all in order what those leave."""
        chunks, scored = dict[J, int](), self.limits.scored_tokens or room

        def serve(job: J, most: int) -> bool:
            """Adds up to `most` tokens to the job's chunk. False if it can have none in this step."""
            nonlocal room, scored
            most = min(most, room) if job.skips_prefix else min(most, room, scored)
            if not most or not (job in self.running or self._admit(job, chunks)):
                return False
            size = min(most, len(job.ids) - job.computed - chunks.get(job, 0))
            chunks[job], room, scored = chunks.get(job, 0) + size, room - size, scored - size * (not job.skips_prefix)
            self.prefilling[job] = None
            if job.computed + chunks[job] == len(job.ids):
                del self.prefilling[job]
            # A step writes all its latents before it reads any, so the very next chunk may share these pages.
            self.pool.publish(job, job.computed + chunks[job])
            return True

        if not room:
            return []
        oldest = self.next_prompts[0]
        passing = self._short_prompts(oldest, room)
        share = room if oldest.skips_prefix else min(room, scored)
        if serve(oldest, share - share // 2):  # If it waits for pages, no later prompt may take them.
            for job in passing:
                serve(job, room)
        for job in sorted(self.prefilling, key=ARRIVAL):
            serve(job, room)
        while self.waiting and not self.prefilling and serve(next(iter(self.waiting)), room):
            pass
        return list(chunks.items())

    def _short_prompts(self, oldest: J, room: int) -> list[J]:
        """The prompts that pass the oldest: those that fit half of the room, in order, and then one more.

        That one fits half of a full step, so that a room which is cut small does not shut it out.
        """
        fitting, further, free, longest = list[J](), list[J](), float(room), len(oldest.ids) - oldest.computed
        for job in chain(sorted(self.prefilling, key=ARRIVAL), islice(self.waiting, LOOKAHEAD)):
            if job is oldest:
                continue
            tokens = self._tokens_if_short(job, (room if further else self.limits.batch_max_tokens) // 2)
            unlike = tokens * UNLIKE <= longest
            if tokens <= room // 2:
                if not unlike or free <= 0:  # Nor may a later short one pass this.
                    break
                fitting.append(job)
                free -= tokens
            elif unlike:
                further.append(job)
            else:
                longest = max(longest, len(job.ids) - job.computed)
        return fitting + further

    def _tokens_if_short(self, job: J, most: int) -> float:
        """Its uncached tokens, if they are at most `most` and it can run now. Otherwise infinity."""
        tokens: float = len(job.ids) - job.computed
        if job in self.waiting:
            likely = job.may_pass and self.pool.may_hold(job, self.pool.pages_for(len(job.ids) - most))
            found = self._admissible_prefix(job) if likely else None
            tokens = tokens - found[1] * self.limits.page_size if found else math.inf
        return tokens if tokens <= most else math.inf

    def _admissible_prefix(self, job: J) -> tuple[list[int], int] | None:
        """The waiting job's cached pages and how many it can resume after, if there are a state slot and pages."""
        if not self.state_slots:
            return None
        cached = self.pool.cached_prefix(job)
        depth = self.snapshots.deepest(job, len(cached)) if self.snapshots.size else len(cached)
        needed = self.pool.pages_for(len(job.ids)) - sum(page in self.pool.holders for page in cached[:depth])
        return (cached, depth) if needed <= self.pool.available else None

    def _admit(self, job: J, chunks: dict[J, int]) -> bool:
        if (found := self._admissible_prefix(job)) is None:
            return False
        cached, depth = found
        if self.snapshots.size and self.snapshots.expected(job, depth, chunks.items()):
            return False  # A snapshot can be read only in a later step than the one that saves it.
        del self.waiting[job]
        self._unpin()
        self.pool.share(cached[:depth])
        if self.snapshots.size and depth:
            self._restores[job] = self.snapshots.resume(job, depth)
        job.pages.extend(cached[:depth] + [self.pool.take() for _ in range(self.pool.pages_for(len(job.ids)) - depth)])
        job.published, job.computed, job.branch = depth, depth * self.limits.page_size, len(cached)
        job.state_slot = self.state_slots.pop()
        younger = list(takewhile(lambda each: each.arrival > job.arrival, reversed(self.running)))
        for each in (job, *reversed(younger)):
            self.running[each] = self.running.pop(each, None)
        self.prefix_hit_tokens += job.computed
        return True


def _fitting(ready: list[J], room: int) -> tuple[list[J], int]:
    """The first decodes that fit in `room` tokens, and the room that they leave."""
    for count, job in enumerate(ready):
        width = 1 + len(job.drafts)
        if width > room:
            return ready[:count], room
        room -= width
    return ready, room
