"""Prompt lookup: guesses that a request goes on as it did after the longest earlier match of its last tokens."""

import sys
from bisect import bisect_right
from collections.abc import Iterator
from itertools import count, cycle, islice

from mixpass.runtime.drafting.lengths import AcceptanceRate

LONGEST_SEARCH = 8  # tokens, unless `max_matching_ngram_size` is set
# How often the token after a match is right, by the least length of the match.
PRIORS = {1: 0.15, 2: 0.3, 3: 0.4, 4: 0.6, 6: 0.75, 10: 0.88, 20: 0.97}
_LENGTHS = list(PRIORS)


def _as_text(ids: list[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in ids])


class PromptLookup:
    """It guesses every token and scores each guess, so it learns what is accepted even while it sends no drafts.

    The ids are kept as a string, one character each. `str.rfind` then searches them in one pass, with no index.
    """

    def __init__(self, prompt: list[int], longest_search: int = LONGEST_SEARCH) -> None:
        self._text, self._longest_search = _as_text(prompt), longest_search
        self._rates = [AcceptanceRate(prior) for prior in PRIORS.values()]
        self._source, self._matched = self._search(len(prompt))  # the guess's position, and the tokens that match

    def rates(self, ids: list[int]) -> Iterator[float]:
        """Each draft's chance of being accepted, if those before it are. Each of those makes the match longer."""
        self._follow(ids)
        return (self._rate(length).value for length in count(self._matched)) if self._matched else iter(())

    def drafts(self, ids: list[int], most: int) -> list[int]:
        """A match near the end is a loop, and is guessed to repeat."""
        return list(islice(cycle(ids[self._source : self._source + most]), most))

    def _rate(self, matched: int) -> AcceptanceRate:
        return self._rates[bisect_right(_LENGTHS, matched) - 1]

    def _follow(self, ids: list[int]) -> None:
        start = len(self._text)
        self._text += _as_text(ids[start:])
        for position in range(start, len(ids)):
            hit = self._matched > 0 and ids[self._source] == ids[position]
            if self._matched:
                self._rate(self._matched).record(hit)
            if hit:  # No other match can have become longer than this one.
                self._source, self._matched = self._source + 1, self._matched + 1
            else:
                self._source, self._matched = self._search(position + 1)

    def _search(self, end: int) -> tuple[int, int]:
        """Where the longest earlier match of the tokens before `end` ends, and its length. The latest wins a tie."""
        text, source, matched, before = self._text, 0, 0, end - 1
        while matched < min(self._longest_search, end):
            if (start := text.rfind(text[end - matched - 1 : end], 0, before)) < 0:
                break
            matched += 1
            source = before = start + matched
        return source, matched
