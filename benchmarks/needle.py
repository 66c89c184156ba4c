"""Finding a fact in a long prompt, with the split on and off: python benchmarks/needle.py

Each request hides its own six-digit code at its own depth in the same prose, and asks the trained model for it. All
arrive at once, so most answers are decoded in mixed steps. A code is found if greedy decoding gives exactly its digits.
"""

import argparse
import random
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer, DynamicCache
from workloads import trained

import mixpass
from mixpass.hf.demo_model import demo_model_folder

FACT = "\n\nThe secret code of the vault is {}. Remember it.\n\n"
QUESTION = "\n\nWhat is the secret code of the vault?"
OPENING = "The secret code of the vault is "  # the answer begins with this


class Task(NamedTuple):
    prompt: list[int]
    answer: list[int]
    common: int  # leading tokens that come before the fact


def make_tasks(prose: list[int], requests: int, length: int) -> list[Task]:
    """Prompts that each hide a code in prose, ordered from the deepest place to the shallowest."""
    tokenizer, rng = AutoTokenizer.from_pretrained(demo_model_folder()), random.Random(0)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "\0"}], add_generation_prompt=True, tokenize=False
    )
    before, after = chat.split("\0")
    head, tail = tokenizer.encode(before), tokenizer.encode(QUESTION + after + OPENING)
    tasks = []
    for number in reversed(range(requests)):
        code, depth = str(rng.randrange(10**5, 10**6)), length * number // requests
        prompt = head + prose[:depth] + tokenizer.encode(FACT.format(code)) + prose[depth:length] + tail
        tasks.append(Task(prompt, tokenizer.encode(code), len(head) + depth))
    return tasks


def with_mixpass(model: Any, tasks: list[Task], split: bool) -> tuple[list[list[int]], list[float], float]:
    """The answers, the log-probability of each, and the share of decodes that ran in mixed steps."""
    engine = mixpass.compile(model, split_decode_attn=split).engine
    requests = [
        engine.submit(task.prompt, max_new_tokens=len(task.answer), do_sample=False, logprobs=0) for task in tasks
    ]
    mixed = 0
    while engine.busy:
        step = engine.step()
        mixed += step.decode_tokens * bool(step.prefill_tokens)
    logprobs = [sum(request.logprobs) for request in requests]
    return [request.tokens for request in requests], logprobs, mixed / engine.stats.decode_tokens


@torch.no_grad()
def with_transformers(model: Any, tasks: list[Task]) -> list[float | None]:
    """Each right answer's log-probability, or None if greedy decoding would miss it, from one forward."""
    cache, found = DynamicCache(config=model.config), []
    for prompt, answer, common in tasks:
        if cache.get_seq_length():
            cache.crop(common - cache.get_seq_length())
        ids = torch.tensor([(prompt + answer)[cache.get_seq_length() : -1]])
        best = model(ids, past_key_values=cache, logits_to_keep=len(answer)).logits[0].log_softmax(-1).max(-1)
        found.append(float(best.values.sum()) if best.indices.tolist() == answer else None)
    return found


def summary(name: str, found: list[float | None]) -> str:
    right = torch.tensor([logprob for logprob in found if logprob is not None])
    return f"{name}: found {len(right)} of {len(found)}, with a mean probability of {right.exp().mean():.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=1024, help="of prose in each prompt")
    arguments = parser.parse_args()
    model, prose = trained()
    tasks, answers = make_tasks(prose, arguments.requests, arguments.tokens), []
    for split in (True, False):
        given, logprobs, mixed = with_mixpass(model, tasks, split)
        answers.append(given)
        found = [p if each == task.answer else None for task, each, p in zip(tasks, given, logprobs, strict=True)]
        print(f"{summary(f'split_decode_attn={split}', found)}; {mixed:.0%} of decodes in mixed steps", flush=True)
    print(f"the same answer with the split on and off: {sum(map(list.__eq__, *answers))} of {len(tasks)}", flush=True)
    print(summary("transformers in fp32", with_transformers(trained(torch.float32)[0], tasks)))


if __name__ == "__main__":
    main()
