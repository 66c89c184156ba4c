"""Where a model's windows and recurrent states are saved, so that a cached prefix can be resumed.

A snapshot is the state at the end of a page. It fills `size` pages of the cache, which no job holds, so it is found,
evicted and invalidated as they are. It counts only while all of them, and all the pages before it, are cached.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple, TypeVar

from mixpass.scheduling.job import Job
from mixpass.scheduling.pages import PagePool

J = TypeVar("J", bound=Job)


class Snapshot(NamedTuple):
    position: int  # how many tokens the state has taken in
    pages: list[int]


class Snapshots:
    """A snapshot's `depth` is the number of pages before it."""

    def __init__(self, pool: PagePool, size: int) -> None:
        self.pool, self.size = pool, size

    def _keys(self, job: Job, depth: int) -> Iterable[Hashable]:
        last_page = self.pool.key(job, depth - 1)
        return ((last_page, part) for part in range(self.size))

    def pages(self, job: Job, depth: int) -> list[int]:
        """The pages of the job's snapshot at `depth` that are still cached."""
        return [page for key in self._keys(job, depth) if (page := self.pool.page_of.get(key)) is not None]

    def exists(self, job: Job, depth: int) -> bool:
        return all(key in self.pool.page_of for key in self._keys(job, depth))

    def deepest(self, job: Job, most: int) -> int:
        return next((depth for depth in range(most, 0, -1) if self.exists(job, depth)), 0)

    def resume(self, job: Job, depth: int) -> list[int]:
        """The snapshot to restore. The step reads it before it writes any page, so it need not stay held."""
        job.settled, job.snapshots, pages = depth * self.pool.page_size, (depth,), self.pages(job, depth)
        self.pool.share(pages)
        self.pool.release(pages)
        return pages

    def _in_prompt(self, job: Job, end: int) -> list[int]:
        """Where a prefill up to `end` passes the point at which two prompts part, or the prompt's last whole page."""
        page_size = self.pool.page_size
        depths = {job.branch, (len(job.ids) - 1) // page_size} if job.prefix_salt is not None else set()
        return sorted(depth for depth in depths if job.computed < depth * page_size <= end)

    def expected(self, job: Job, resumable: int, prefills: Iterable[tuple[Job, int]]) -> bool:
        """Whether these chunks are about to leave a better snapshot for the job than the one at `resumable`."""
        return any(
            resumable < depth <= job.skippable() // self.pool.page_size
            and self.pool.key(job, depth - 1) == self.pool.key(other, depth - 1)
            for other, size in prefills
            for depth in self._in_prompt(other, other.computed + size)
        )

    def plan(self, prefills: list[tuple[J, int]], decodes: list[J], youngest: Job | None) -> dict[J, list[Snapshot]]:
        """What the step saves. A snapshot is left out if the running jobs hold too many pages.

        A snapshot of an answer never evicts the one that `youngest` would resume from, and needs a `youngest`.
        """
        saves, page_size = dict[J, list[Snapshot]](), self.pool.page_size
        for job, size in prefills:
            for depth in self._in_prompt(job, job.computed + size):
                job.snapshots = (*job.snapshots, depth)
                self._take(job, depth, saves)
        # Nobody knows where an answer will end, so each page's end replaces the one before it.
        for job, size in (*prefills, *((job, 1) for job in decodes)):
            settled, job.settled = job.settled, job.computed + size
            depth = job.settled // page_size
            answering = job.settled == len(job.ids) and job.prefix_salt is not None
            if youngest and answering and depth * page_size > settled and depth not in job.snapshots:
                if job.latest_snapshot:
                    self.pool.discard(self.pages(job, job.latest_snapshot))
                self.pool.hold(kept := self.worth_keeping(youngest))
                job.latest_snapshot = depth if self._take(job, depth, saves) else 0
                self.pool.release(kept)
        # They were held until now, or one could have been given another's pages.
        self.pool.release([page for own in saves.values() for snapshot in own for page in snapshot.pages])
        return saves

    def _take(self, job: J, depth: int, saves: dict[J, list[Snapshot]]) -> bool:
        if self.exists(job, depth) or self.pool.available < self.size:
            return False
        self.pool.discard(self.pages(job, depth))
        pages = [self.pool.take() for _ in range(self.size)]
        for page, key in zip(pages, self._keys(job, depth), strict=True):
            self.pool.label(page, key)
        saves.setdefault(job, []).append(Snapshot(depth * self.pool.page_size, pages))
        return True

    def release(self, job: Job, tainted: bool) -> None:
        """Frees the job's pages. A snapshot is then evicted after the pages that follow it, and before the others."""
        end = len(job.pages)
        for depth in sorted({*job.snapshots, job.latest_snapshot} - {0}, reverse=True):
            self.pool.release(job.pages[depth:end])
            (self.pool.discard if tainted else self.pool.refresh)(self.pages(job, depth))
            end = depth
        self.pool.release(job.pages[:end])

    def worth_keeping(self, job: Job) -> list[int]:
        """The snapshot to resume from if the job is preempted: the deepest that frees more pages than it takes."""
        depths = [depth for depth in job.snapshots if depth + self.size <= len(job.pages) and self.exists(job, depth)]
        return self.pages(job, max(depths)) if depths else []
