"""`latent_attention` against transformers' attention, on the CPU at DeepSeek-V2-Lite's sizes, for one sequence."""

import itertools
import timeit

import torch
import torch.nn.functional as F
from torch import Tensor

from mixpass.ops import latent_attention

HEADS, RANK, NOPE, ROPE, VALUE = 16, 512, 128, 64, 128
SCALE = (NOPE + ROPE) ** -0.5


def as_transformers(query: Tensor, latent: Tensor, rope: Tensor, up: Tensor, bias: Tensor | None) -> Tensor:
    keys, values = F.linear(latent, up.flatten(0, 1)).unflatten(2, (HEADS, -1)).split([NOPE, VALUE], -1)
    keys = torch.cat([keys, rope[:, :, None].expand(-1, -1, HEADS, -1)], -1)
    operands = (x.transpose(1, 2) for x in (query, keys, values))
    return F.scaled_dot_product_attention(*operands, is_causal=bias is not None, scale=SCALE).transpose(1, 2)


def as_mixpass(query: Tensor, latent: Tensor, rope: Tensor, up: Tensor, bias: Tensor | None) -> Tensor:
    return latent_attention(query, latent, rope, *up.split([NOPE, VALUE], 1), None, SCALE, bias)


def main() -> None:
    print(f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    for dtype, (queries, keys) in itertools.product((torch.float32, torch.bfloat16), [(1, 4096), (1024, 1024)]):
        shapes = (1, queries, HEADS, NOPE + ROPE), (1, keys, RANK), (1, keys, ROPE), (HEADS, NOPE + VALUE, RANK)
        bias = torch.full((1, 1, keys, keys), -torch.inf, dtype=dtype).triu(1) if queries > 1 else None
        given = [*(0.1 * torch.randn(shape, dtype=dtype) for shape in shapes), bias]
        torch.testing.assert_close(as_mixpass(*given), as_transformers(*given), atol=0.01, rtol=0.02)
        theirs, ours = (
            1e3 * min(timeit.repeat(lambda run=run, given=given: run(*given), number=1, repeat=3))
            for run in (as_transformers, as_mixpass)
        )
        print(f"{dtype}, {queries} queries, {keys} keys: {theirs:.1f} ms against {ours:.1f}, {theirs / ours:.1f}x")


if __name__ == "__main__":
    main()
