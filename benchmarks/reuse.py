"""The gain from prefix caching, on the trained model in bf16: python benchmarks/reuse.py

It is mixpass against itself with the feature off. The times are those of whole `generate` calls, so they include
the checksum of the weights that a call takes before it reuses a page.
"""

from functools import partial
from statistics import median
from typing import Any

from generate import greedy, machine, timed
from workloads import left_padded, trained

import mixpass

SYSTEM_TOKENS, QUESTION_TOKENS, QUESTIONS = 1000, 32, 3


def first_token_seconds(fast: Any, prompts: list[list[int]]) -> float:
    """The median time to the first token. The first prompt is not counted: it fills the prefix cache."""
    calls = [partial(fast.generate, **left_padded([prompt]), generation_config=greedy(1)) for prompt in prompts]
    return median([timed(call) for call in calls][1:])


def prefix_caching(cached: Any, plain: Any, prose: list[int]) -> str:
    starts = [SYSTEM_TOKENS + index * QUESTION_TOKENS for index in range(1 + QUESTIONS)]
    prompts = [prose[:SYSTEM_TOKENS] + prose[start : start + QUESTION_TOKENS] for start in starts]
    on, off = first_token_seconds(cached, prompts), first_token_seconds(plain, prompts)
    return (
        f"prefix caching, {SYSTEM_TOKENS} shared tokens and {QUESTION_TOKENS} own "
        f"({cached.engine.stats.prefix_hit_tokens // QUESTIONS} found): "
        f"first token after {on:.3f} s on, {off:.3f} s off; {off / on:.1f}x"
    )


def main() -> None:
    print(machine())
    model, prose = trained()
    cached, plain = mixpass.compile(model), mixpass.compile(model, enable_prefix_caching=False)
    print(prefix_caching(cached, plain, prose))


if __name__ == "__main__":
    main()
