"""The policy: which tokens run in the next step. `docs/scheduling.md` states its bounds.

Invariants:
- Every running job arrived before every waiting job: admission is in order, and the youngest is preempted first.
- A running job holds pages for all the ids that it had on admission, so only a decode can run out of pages.
- At most one running job, the youngest, is part way through its prefill.
- Nothing depends on the clock or on a hash order, so ranks that get the same calls make the same plans.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from mixpass.scheduling.job import Job
from mixpass.scheduling.pages import PagePool
from mixpass.scheduling.snapshots import Snapshot, Snapshots

J = TypeVar("J", bound=Job)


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
        self.restart(limits, [])

    def restart(self, limits: Limits, jobs: Iterable[J]) -> None:
        """Forget all that is cached, whatever state it was left in, and queue `jobs` afresh."""
        self.limits = limits
        self.pool = PagePool(limits.num_pages, limits.page_size, limits.spare_pages)
        self.snapshots = Snapshots(self.pool, limits.snapshot_pages)
        self.pinned: list[int] = []  # a snapshot that is held for the job that was preempted last
        self._restores: dict[J, list[int]] = {}
        self.state_slots = list(reversed(range(limits.max_running_requests)))
        self.waiting: OrderedDict[J, None] = OrderedDict.fromkeys(jobs)
        self.running: dict[J, None] = {}  # oldest first
        self.decoding: dict[J, None] = {}  # the running jobs past their prefill, next to be served first
        self.prefilling: J | None = None
        self.decode_only_steps = self.prefill_only_steps = 0
        for job in self.waiting:
            job.forget_cache()

    def fits(self, jobs: list[J]) -> bool:
        """Whether these jobs can all hold their cache at once, at their longest."""
        pages = sum(self.pool.pages_for(job.max_length - 1) for job in jobs)
        return len(jobs) <= self.limits.max_running_requests and pages <= self.pool.size

    def add(self, job: J) -> None:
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
        if job is self.prefilling:
            self.prefilling = None
        job.forget_cache()

    def schedule(self) -> Plan[J]:
        self._restores = {}
        plan = self._choose()
        if not self.snapshots.size:
            return plan
        # While a preempted job waits, an answer's snapshot would evict the pages that it resumes from.
        youngest = None if self.pinned else next(reversed(self.running), None)
        saves = self.snapshots.plan(plan.prefills, plan.decodes, youngest)
        return Plan(plan.prefills, plan.decodes, self._restores, saves)

    def _choose(self) -> Plan[J]:
        if not self.running:
            self._unpin()
        ready, demand = self._ready_decodes()
        budget, interval = self.limits.batch_max_tokens, self.limits.prefill_interval
        decodes, room = (ready, budget - demand) if demand <= budget else _fitting(ready, budget)
        if self.prefilling is None and self._admissible_prefix() is None:
            return Plan([], decodes)

        prefill_due = interval is not None and self.decode_only_steps >= interval
        decode_due = interval is not None and self.prefill_only_steps >= interval
        if self.limits.mixed:
            if prefill_due and not room:
                self.forced_prefills += 1
                reserved = self._backlog(max(1, budget // 2))
                decodes, room = _fitting(ready, budget - reserved)
                room += reserved
            return Plan(self._prefills(room), decodes)

        # A well filled batch keeps decoding until a whole step of prompts has gathered.
        prefers_decode = 2 * len(self.running) >= self.limits.max_running_requests and self._backlog(budget) < budget
        if ready and (decode_due or prefers_decode):
            if not prefill_due:
                return Plan([], decodes)
            self.forced_prefills += 1
        return Plan(self._prefills(budget), [])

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
                if job is not self.prefilling:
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
        self.add(job)
        self.waiting.move_to_end(job, last=False)

    def _backlog(self, most: int) -> int:
        """Tokens that wait for a prefill, counted up to `most`."""
        tokens = len(self.prefilling.ids) - self.prefilling.computed if self.prefilling else 0
        for job in self.waiting:
            if tokens >= most:
                break
            tokens += len(job.ids)
        return min(tokens, most)

    def _prefills(self, room: int) -> list[tuple[J, int]]:
        chunks, scored = list[tuple[J, int]](), self.limits.scored_tokens or room
        while room and scored and (job := self.prefilling or self._admit(chunks)):
            size = min(room, len(job.ids) - job.computed)
            if not job.skips_prefix:
                size = min(size, scored)
                scored -= size
            self.prefilling = job if job.computed + size < len(job.ids) else None
            # A step writes all its latents before it reads any, so the very next chunk may share these pages.
            self.pool.publish(job, job.computed + size)
            chunks.append((job, size))
            room -= size
        return chunks

    def _admissible_prefix(self) -> tuple[list[int], int] | None:
        """The first waiting job's cached pages and how many it can resume after, if it has a state slot and pages."""
        if not self.waiting or not self.state_slots:
            return None
        job = next(iter(self.waiting))
        cached = self.pool.cached_prefix(job)
        depth = self.snapshots.deepest(job, len(cached)) if self.snapshots.size else len(cached)
        needed = self.pool.pages_for(len(job.ids)) - sum(page in self.pool.holders for page in cached[:depth])
        return (cached, depth) if needed <= self.pool.available else None

    def _admit(self, chunks: list[tuple[J, int]]) -> J | None:
        if (found := self._admissible_prefix()) is None:
            return None
        job, (cached, depth) = next(iter(self.waiting)), found
        if self.snapshots.size and self.snapshots.expected(job, depth, chunks):
            return None  # A snapshot can be read only in a later step than the one that saves it.
        del self.waiting[job]
        self._unpin()
        self.pool.share(cached[:depth])
        if self.snapshots.size and depth:
            self._restores[job] = self.snapshots.resume(job, depth)
        job.pages.extend(cached[:depth] + [self.pool.take() for _ in range(self.pool.pages_for(len(job.ids)) - depth)])
        job.published, job.computed, job.branch = depth, depth * self.limits.page_size, len(cached)
        job.state_slot = self.state_slots.pop()
        self.running[job] = None
        self.prefix_hit_tokens += job.computed
        return job


def _fitting(ready: list[J], room: int) -> tuple[list[J], int]:
    """The first decodes that fit in `room` tokens, and the room that they leave."""
    for count, job in enumerate(ready):
        width = 1 + len(job.drafts)
        if width > room:
            return ready[:count], room
        room -= width
    return ready, room
