"""Decoding speed with prompt lookup over that without, in int4: python benchmarks/prompt_lookup.py [FOLDER]

The model is by default `trained_experts.py`'s. One greedy request runs at a time, with the commands' default number of
drafts. The two sides take turns, and each is timed from its first token to its last.
"""

import argparse
import colorsys
import inspect
import shlex
import textwrap
from statistics import median
from typing import Any

from generate import machine
from trained_experts import trained_experts_folder
from transformers import AutoTokenizer

import mixpass
from mixpass.cli.flags import LOOKUP_TOKENS

NEW_TOKENS = 192


def edit(instruction: str, function: Any) -> str:
    return f"{instruction} Give the whole function, and nothing else.\n\n```python\n{inspect.getsource(function)}```"


PROMPTS = {
    "prose": [
        "Explain why the seasons change, in a few paragraphs.",
        "Write a short story about a lighthouse keeper.",
        "What were the causes of the French Revolution?",
    ],
    "an edit of code": [
        edit("Add type annotations to this function.", colorsys.rgb_to_hsv),
        edit("Add type annotations to this function.", textwrap.indent),
        edit("Change this function so that it returns None for an empty string.", shlex.quote),
    ],
}


def chat_ids(tokenizer: Any, prompt: str) -> list[int]:
    chat = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))


def answer(engine: Any, ids: list[int], drafts: int | None, new_tokens: int = NEW_TOKENS) -> Any:
    request = engine.submit(ids, max_new_tokens=new_tokens, do_sample=False, prompt_lookup_num_tokens=drafts)
    list(request.stream())
    return request


def speed(requests: list[Any]) -> float:
    seconds = sum(each.token_times[-1] - each.token_times[0] for each in requests)
    return float(sum(each.new_tokens - 1 for each in requests) / seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    folder = arguments.folder or trained_experts_folder()
    # A cached prompt rounds differently from a fresh one, which would part the two sides' answers.
    engine = mixpass.load(folder, weights="int4", enable_prefix_caching=False).engine
    tokenizer = AutoTokenizer.from_pretrained(folder)
    print(machine())
    answer(engine, chat_ids(tokenizer, PROMPTS["prose"][0]), None, new_tokens=8)
    for name, prompts in PROMPTS.items():
        turns, sent, kept = [], engine.stats.draft_tokens, engine.stats.accepted_draft_tokens
        for _ in range(arguments.turns):
            ids = [chat_ids(tokenizer, prompt) for prompt in prompts]
            pairs = [(answer(engine, each, LOOKUP_TOKENS), answer(engine, each, None)) for each in ids]
            on, off = (speed(list(side)) for side in zip(*pairs, strict=True))
            turns.append((on, off, on / off))
        on, off, ratio = map(median, zip(*turns, strict=True))
        sent, kept = engine.stats.draft_tokens - sent, engine.stats.accepted_draft_tokens - kept
        equal = sum(ours.tokens == plain.tokens for ours, plain in pairs)
        print(f"{name}: {on:.1f} tokens/s on, {off:.1f} off: {ratio:.2f}x", end="; ")
        print(f"{kept} of {sent} drafts kept; {equal} of {len(pairs)} answers equal", flush=True)


if __name__ == "__main__":
    main()
