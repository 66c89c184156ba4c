"""Who holds which page of the cache, and which pages can be found again by their content."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence

from mixpass.scheduling.job import Job


class PagePool:
    """Each page below `touched` is in exactly one of `holders`, `blank` and `reusable`."""

    def __init__(self, size: int, page_size: int, spare: int | None = None) -> None:
        self.size = size
        self.page_size = page_size
        self.spare = size if spare is None else spare  # no new page is touched while more than these are reusable
        self.touched = 0
        self.holders: dict[int, int] = {}
        self.blank: list[int] = []
        self.reusable: OrderedDict[int, None] = OrderedDict()  # keyed but not held, least recently used first
        self.page_of: dict[Hashable, int] = {}
        self.key_of: dict[int, Hashable] = {}
        self.recent: set[int] = set()  # published since `start_call`
        self.reused_older = False  # whether any other page has been shared since then

    def start_call(self) -> None:
        self.recent, self.reused_older = set(), False

    @property
    def available(self) -> int:
        return self.size - len(self.holders)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def take(self) -> int:
        if self.blank:
            page = self.blank.pop()
        elif self.touched < self.size and len(self.reusable) <= self.spare:
            page = self.touched
            self.touched += 1
        else:
            page, _ = self.reusable.popitem(last=False)
            self.unpublish([page])
        self.holders[page] = 1
        return page

    def share(self, pages: Sequence[int]) -> None:
        """Holds cached pages in order to read them."""
        self.reused_older |= not self.recent.issuperset(pages)
        self.hold(pages)

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.reusable.pop(page, None)
            self.holders[page] = self.holders.get(page, 0) + 1

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix is then evicted from its end
            self.holders[page] -= 1
            if not self.holders[page]:
                del self.holders[page]
                if page in self.key_of:
                    self.reusable[page] = None
                else:
                    self.blank.append(page)

    def refresh(self, pages: Iterable[int]) -> None:
        """Marks cached pages as the most recently used, so that they are evicted last."""
        for page in pages:
            if page in self.reusable:
                self.reusable.move_to_end(page)

    def discard(self, pages: Sequence[int]) -> None:
        self.unpublish(pages)
        for page in pages:
            if page in self.reusable:
                del self.reusable[page]
                self.blank.append(page)

    def cached_prefix(self, job: Job) -> list[int]:
        """Whole pages that hold the start of the job."""
        pages = []
        for index in range(job.skippable() // self.page_size):
            if (page := self.page_of.get(self.key(job, index))) is None:
                break
            pages.append(page)
        return pages

    def may_hold(self, job: Job, pages: int) -> bool:
        """A quick test that the job's first `pages` pages are cached. It starts from the last one that was hashed."""
        unsure = range(max(0, min(len(job.digests), pages) - 1), pages)
        return pages * self.page_size <= job.skippable() and all(self.key(job, at) in self.page_of for at in unsure)

    def publish(self, job: Job, tokens: int) -> None:
        """Let later jobs find the whole pages among the job's first `tokens` tokens."""
        if job.prefix_salt is None:
            return
        for index in range(job.published, tokens // self.page_size):
            key = self.key(job, index)
            if key in self.page_of:
                self.refresh([self.page_of[key]])
            else:
                self.label(job.pages[index], key)
            job.published = index + 1

    def label(self, page: int, key: Hashable) -> None:
        self.page_of[key], self.key_of[page] = page, key
        self.recent.add(page)

    def unpublish(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page in self.key_of:
                del self.page_of[self.key_of.pop(page)]

    def key(self, job: Job, index: int) -> Hashable:
        # Each digest covers the one before it. A collision would serve another prompt's cache, hence SHA-256.
        while (known := len(job.digests)) <= index:
            tokens = array("q", job.ids[known * self.page_size : (known + 1) * self.page_size])
            job.digests.append(hashlib.sha256(b"".join([*job.digests[-1:], tokens.tobytes()])).digest())
        return job.prefix_salt, job.digests[index]
