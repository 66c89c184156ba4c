"""A request as the scheduler sees it: computed tokens catching up with known tokens."""

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field


@dataclass(eq=False, repr=False, kw_only=True, slots=True)
class Job:
    ids: list[int]  # the prompt, then the output
    max_length: int  # of `ids`; the last token is never cached
    prefix_salt: Hashable | None = None  # jobs share pages only if their salts are equal; None shares nothing
    skips_prefix: bool = True  # False while every position's outputs are wanted

    computed: int = 0  # leading ids whose latents are cached
    # Each step reads these two in every job. Sharing one empty tuple avoids a cache miss for each.
    drafts: Sequence[int] = ()  # draft tokens for the next decode
    ahead: Sequence[int] = ()  # draft tokens already cached, just after `computed`
    pages: "array[int]" = field(default_factory=lambda: array("q"))  # copied whole into each step's page table
    state_slot: int = -1
    digests: list[bytes] = field(default_factory=list)  # of the ids up to the end of each page
    published: int = 0  # leading pages already offered to the prefix cache

    @property
    def parked(self) -> bool:
        """Everything known is computed, so the job waits for `append`."""
        return self.computed == len(self.ids)

    def append(self, token: int) -> bool:
        """Take the next token, and return whether it was drafted. If so it is cached, and the job stays parked."""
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
