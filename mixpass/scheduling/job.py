"""A request as the scheduler sees it: computed tokens catching up with known tokens."""

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

MOST_DRAFTS = 32  # that a window or a recurrent state can take back


@dataclass(eq=False, repr=False, kw_only=True, slots=True)
class Job:
    ids: list[int]  # the prompt, then the output
    max_length: int  # of `ids`; the last token is never cached
    prefix_salt: Hashable | None = None  # jobs share pages only if their salts are equal; None shares nothing
    skips_prefix: bool = True  # False while every position's outputs are wanted
    may_pass: bool = True  # whether it can be prefilled before an older job, if it is short

    arrival: int = 0  # its place among all jobs
    computed: int = 0  # leading ids whose latents are cached
    # Each step reads these two in every job. Sharing one empty tuple avoids a cache miss for each.
    drafts: Sequence[int] = ()  # draft tokens for the next decode
    ahead: Sequence[int] = ()  # draft tokens already cached, just after `computed`
    pages: "array[int]" = field(default_factory=lambda: array("q"))  # copied whole into each step's page table
    state_slot: int = -1
    digests: list[bytes] = field(default_factory=list)  # of the ids up to the end of each page
    published: int = 0  # leading pages already offered to the prefix cache
    # These are for a model with state outside its pages.
    settled: int = 0  # leading ids that the state has taken in for good
    branch: int = 0  # how many cached pages it shares with an earlier prompt
    snapshots: Sequence[int] = ()  # the page counts at which it resumed, or left a snapshot for other prompts
    latest_snapshot: int = 0  # the one that follows its answer, and that the next replaces

    def skippable(self) -> int:
        """How many leading ids may come from the prefix cache. The last never does, since it gives the logits."""
        return len(self.ids) - 1 if self.skips_prefix and self.prefix_salt is not None else 0

    def append(self, token: int) -> bool:
        """Takes the next token, and returns whether it was drafted. If so it is computed already."""
        self.ids.append(token)
        if not self.ahead:
            return False
        guessed = self.ahead[0] == token
        self.computed += guessed
        self.ahead = self.ahead[1:] if guessed else ()
        return guessed

    def forget_cache(self) -> None:
        self.computed, self.published, self.state_slot = 0, 0, -1
        self.pages, self.drafts, self.ahead = array("q"), (), ()
        self.settled, self.branch, self.snapshots, self.latest_snapshot = 0, 0, (), 0
