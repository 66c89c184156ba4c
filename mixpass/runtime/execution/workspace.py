"""Which of a step's chunks go through the prefill workspace, so that its size follows the work and not the context."""

import itertools
from typing import TypeVar

from mixpass.config import Options
from mixpass.runtime.execution.batch import Batch, Chunk

IN_PLACE_TOKENS = 128  # the longest chunk that reads a shared prefix in place, as a decode does
MOST_CACHED_TOKENS = 2**18  # that the workspace holds besides the first chunk's, if the cache itself holds so many

K = TypeVar("K")


def decodes_in_place(chunks: int, decodes: int, options: Options) -> int:
    """With the split off, a step that prefills sends all its rows that way; one that only decodes is never mixed."""
    return decodes if options.split_decode_attn or decodes == chunks else 0


def batch_of(chunks: dict[K, Chunk], decodes: int, options: Options, num_pages: int) -> tuple[dict[K, Chunk], Batch]:
    """The chunks in the batch's order, and the batch. The last `decodes` of those given decode.

    A prefill chunk reads the cache in place if it is short and its prefix is in the workspace already, or if the
    workspace is full.
    """
    wanted = len(chunks) - decodes_in_place(len(chunks), decodes, options)
    room = min(MOST_CACHED_TOKENS, num_pages * options.page_size)
    chosen, copied = dict[K, Chunk](), set[int]()
    for key, chunk in itertools.islice(chunks.items(), wanted):
        size, cached = len(chunk.tokens), chunk.start if chosen else 0
        # Two requests that share a page share all those before it.
        repeats = size <= min(IN_PLACE_TOKENS, chunk.start) and chunk.pages[size // options.page_size] in copied
        if not repeats and cached <= room:
            chosen[key], room = chunk, room - cached
            copied.update(chunk.pages[: IN_PLACE_TOKENS // options.page_size + 1])
    ordered = chosen | chunks
    return ordered, Batch(list(ordered.values()), decodes, in_place=len(chunks) - len(chosen))
