"""What decode and prefill share: which rows and keys a program takes, and the online softmax over them.

A tile's rows are (token, head) pairs that read the same keys. Dense rows run through a request's tokens, so a tile
is full at any head count; with top-k indices they are the heads of one token. The grid is (tiles of rows, splits of
their keys, latents or expanded heads).
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from mixpass.kernels.gpu.launch import Strided
from mixpass.kernels.gpu.numerics import cast, dot, operand, triton_dtype
from mixpass.kernels.gpu.settings import AttentionShape, LaunchSettings
from mixpass.kernels.gpu.tiles import load_rows, row_starts
from mixpass.kernels.interface import Rows

# These change from step to step, so Triton must not compile for their values or addresses.
ROW_ARGUMENTS = ["query_starts", "lengths", "indices", "reach", "tiles"]
NO_WINDOW = 2**30
LOG2_E = tl.constexpr(1.4426950408889634)


def operand_dtype(query: torch.dtype, keys: torch.dtype) -> torch.dtype:
    """The dtype of the dots: the query's, unless that would round the keys."""
    return query if torch.finfo(query).eps <= torch.finfo(keys).eps else torch.float32


def grouping(query: torch.Tensor, latents: int, rows: Rows) -> tuple[int, int]:
    """How many heads read each latent, and how many lists of keys a row has."""
    lists = rows.indices.shape[1] if rows.indices is not None and rows.indices.ndim == 3 else 1
    if query.shape[1] % latents or lists not in (1, latents):
        raise ValueError(f"{query.shape[1]} heads and {lists} lists of keys do not fit {latents} latents")
    return query.shape[1] // latents, lists


def plan(rows: Rows, shape: AttentionShape, tile: LaunchSettings) -> tuple[int, int, tuple[Any, ...]]:
    """The number of programs, the most keys that a row reads, and the values of ROW_ARGUMENTS.

    `reach` is the window, or the length of a top-k list. `tiles` is the number that each owner of rows may need.
    """
    if rows.indices is None:
        owners, reach = len(rows.lengths), min(rows.window or NO_WINDOW, NO_WINDOW)
        tiles, keys = triton.cdiv(rows.max_queries * shape.group, tile.rows), min(reach, rows.max_length)
    else:
        owners, reach = len(rows.indices), rows.indices.shape[-1]
        tiles, keys = triton.cdiv(shape.group, tile.rows), reach
    lists = (None if part is None else part.contiguous() for part in (rows.query_starts, rows.lengths, rows.indices))
    return owners * tiles, keys, (*lists, reach, tiles)


class Work(NamedTuple):
    """One program's share. With top-k indices the owner is a token, and positions count along its list."""

    owner: Any  # the request
    tokens: Any  # [rows]
    heads: Any  # [rows]
    outputs: Any  # [rows], token * heads + head
    valid: Any  # [rows]
    positions: Any  # [rows], each one's last key
    reach: Any
    first: Any  # this split of the keys that any row reads
    end: Any
    common_first: Any  # the keys that all rows read
    common_end: Any


@triton.jit
def find_work(
    query_starts: tl.tensor,
    lengths: tl.tensor,
    reach: tl.tensor,
    tiles: tl.tensor,
    least_share: tl.tensor,
    shape: tl.constexpr,
    tile: tl.constexpr,
) -> Work:
    owner = tl.program_id(0) // tiles
    top = (tiles - 1 - tl.program_id(0) % tiles) * tile.rows  # later tokens have more keys, so they start first
    if shape.sparse:
        start, count, length = owner, 1, reach
    else:
        start = tl.load(query_starts + owner)
        count = tl.load(query_starts + owner + 1) - start
        length = tl.load(lengths + owner)
    pairs = top + tl.arange(0, tile.rows)
    tokens, past = pairs // shape.group, length - count
    lowest = past + top // shape.group
    highest = tl.minimum(past + (top + tile.rows - 1) // shape.group, length - 1)
    first = tl.maximum(lowest + 1 - reach, 0)
    end = tl.where(top < count * shape.group, highest + 1, 0)
    share = tl.maximum(tl.cdiv(tl.maximum(end - first, 0), tl.num_programs(1)), least_share)
    share = tl.cdiv(share, tile.step) * tile.step
    first += tl.program_id(1) * share
    if shape.latents > 1:
        heads = pairs % shape.group + tl.program_id(2) * shape.group
        outputs = (start + tokens) * (shape.latents * shape.group) + heads
    else:
        heads = pairs % shape.group + tl.program_id(2)
        # With no division in it, it need not be kept in registers through the loop.
        outputs = (start * shape.group + pairs) * (tl.num_programs(2) if shape.expanded else 1) + tl.program_id(2)
    return Work(
        owner=owner,
        tokens=start + tokens,
        heads=heads,
        outputs=outputs,
        valid=pairs < count * shape.group,
        positions=past + tokens,
        reach=reach,
        first=first,
        end=tl.minimum(first + share, end),
        common_first=highest + 1 - reach,
        common_end=lowest + 1,
    )


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0, where the difference of exponentials would lose its digits, it takes the series."""
    power, square = tl.exp2(tl.abs(x) * (-2 * LOG2_E)), x * x
    series = (((square * (62 / 2835) - 17 / 315) * square + 2 / 15) * square - 1 / 3) * square + 1
    return tl.where(square < 0.0625, series * x, tl.where(x < 0, power - 1, 1 - power) / (1 + power))


@triton.jit
def attend(
    query: Strided,
    query_rope: Strided,
    scale: tl.tensor,
    work: Work,
    indices: tl.tensor,
    source: tl.tuple,
    locate: tl.constexpr,
    fetch: tl.constexpr,
    shape: tl.constexpr,
    tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The output and log-sum-exp of a program's work.

    `locate` turns positions into places in `source`, and `fetch` gives the keys, rope keys and values there.
    """
    dtype: tl.constexpr = triton_dtype(shape.dtype)
    queries = cast(load_rows(row_starts(query, work.tokens, work.heads), work.valid, shape.key_width), dtype)
    ropes = cast(load_rows(row_starts(query_rope, work.tokens, work.heads), work.valid, shape.rope_width), dtype)
    scale *= 1 / shape.softcap if shape.softcap > 0 else LOG2_E
    listed = work.owner * shape.lists + tl.program_id(2) if shape.lists > 1 else work.owner
    peak = tl.full((tile.rows,), -3e38, tl.float32)  # finite, so that a row with no key yet meets no inf - inf
    total = tl.full((tile.rows,), 0, tl.float32)
    out = tl.full((tile.rows, tile.columns), 0, tl.float32)
    for start in tl.range(work.first, work.end, tile.step):
        positions = start + tl.arange(0, tile.step)
        present = positions < work.end
        if shape.sparse:
            places = tl.load(indices + listed.to(tl.int64) * work.reach + positions, present, other=-1)
            present = places >= 0
        else:
            places = locate(source, positions, present)
        keys, rope_keys, values = fetch(source, places, present, shape, tile)
        if shape.expanded:  # its larger tiles would spill with a split fp32 operand
            keys, rope_keys, values = cast(keys, dtype), cast(rope_keys, dtype), cast(values, dtype)
        # Triton lays a dot that feeds another along the rows alone, so at 64 rows both warpgroups would compute all
        # the scores. Scaling the two dots apart, and masking under a branch, hides the chain from it.
        if shape.key_width == 0:
            scores = dot(ropes, operand(rope_keys, dtype).T) * scale
        else:
            scores = dot(queries, operand(keys, dtype).T)
            if shape.rope_width == 0:
                scores *= scale
            elif shape.expanded:
                scores = dot(ropes, operand(rope_keys, dtype).T, scores) * scale
            else:
                scores = scores * scale + dot(ropes, operand(rope_keys, dtype).T) * scale
        if shape.softcap > 0:
            scores = _tanh(scores) * (shape.softcap * LOG2_E)
        if shape.sparse:
            if not tile.unchained or work.reach > 0:  # always, but known only at run time
                scores = tl.where(present[None, :], scores, -float("inf"))
        elif not tile.unchained or (start < work.common_first) | (start + tile.step > work.common_end):
            distance = work.positions[:, None] - positions[None, :]
            scores = tl.where((distance >= 0) & (distance < work.reach), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        out = dot(cast(weights, dtype), operand(values, dtype), out * decay[:, None])
        peak = new_peak
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    return out * (1 / total)[:, None], tl.where(empty, -float("inf"), (peak + tl.log2(total)) / LOG2_E)
