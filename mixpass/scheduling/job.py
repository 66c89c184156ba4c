"""A request as the scheduler sees it: computed tokens catching up with known tokens."""

from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass(eq=False, repr=False, kw_only=True, slots=True)
class Job:
    ids: list[int]  # the prompt, then the output
    max_length: int  # of `ids`; the last token is never cached
    prefix_salt: Hashable | None = None  # jobs share pages only if their salts are equal; None shares nothing
    skips_prefix: bool = True  # False while every position's outputs are wanted

    computed: int = 0  # leading ids whose latents are cached
    drafts: list[int] = field(default_factory=list)  # guesses that ride on the next decode
    ahead: list[int] = field(default_factory=list)  # guesses already cached, just after `computed`
    pages: list[int] = field(default_factory=list)
    seat: int = -1
    digests: list[bytes] = field(default_factory=list)  # of the ids up to the end of each page
    published: int = 0  # leading pages already offered to the prefix cache

    @property
    def parked(self) -> bool:
        """Everything known is computed, so the job waits for `append`."""
        return self.computed == len(self.ids)

    def append(self, token: int) -> None:
        """Take the next token. If it was guessed, it is computed already, and the job stays parked."""
        self.ids.append(token)
        if self.ahead:
            if self.ahead.pop(0) == token:
                self.computed += 1
            else:
                self.ahead = []

    def forget_cache(self) -> None:
        self.computed, self.published, self.seat = 0, 0, -1
        self.pages, self.drafts, self.ahead = [], [], []
