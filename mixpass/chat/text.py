"""From tokens to text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from collections.abc import Sequence

MARKERS = range(0xD800, 0xE000)  # Halves of surrogate pairs, which no decoded text holds.
WITHOUT_MARKERS = dict.fromkeys(MARKERS)


def with_markers(stops: list[str], skipped: dict[int, str]) -> tuple[list[str], dict[int, str]]:
    """A special token is left out of the text, yet a stop string may name it. So a marker stands in for it in both."""
    markers = dict(zip(sorted(skipped, key=lambda token: -len(skipped[token])), map(chr, MARKERS), strict=False))
    marked = stops
    for token, marker in markers.items():
        marked = [stop.replace(skipped[token], marker) for stop in marked]
    return list(dict.fromkeys(stops + marked)), markers


class Transcript:
    """One sequence's text, up to its first stop string."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self.stop: str | None = None  # the stop string that ended it
        self.length = 0  # characters decoded so far
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # it may yet turn out to begin a stop string

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    def add(self, spelling: bytes, *, may_stop: bool = True, last: bool = False) -> str:
        """Takes a token's bytes, and returns the text that is now final. Stop strings count only if `may_stop`."""
        new = self._decoder.decode(spelling, last)
        self.length += len(new)
        return self._release(new, may_stop, last).translate(WITHOUT_MARKERS)

    def add_marker(self, marker: str, *, may_stop: bool = True) -> str:
        return self._release(marker, may_stop, False).translate(WITHOUT_MARKERS)

    def _release(self, new: str, may_stop: bool, last: bool) -> str:
        text, stops, seen = self._held + new, self._stops, len(self._held)
        # A stop string that lies wholly in the held text came while it could not stop.
        starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in stops)
        if may_stop and (found := [each for each in starts if each[0] >= 0]):
            at, self.stop = min(found)
            return text[:at]
        doubts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
        certain = next(doubts, len(text)) if stops and not last else len(text)
        self._held = text[certain:]
        return text[:certain]
