"""`mixpass demo`"""

import argparse
import copy
import time
from typing import Any

import torch
from transformers import AutoTokenizer, logging

from mixpass.cli.arguments import compile_options
from mixpass.cli.loading import compile_model, load_model
from mixpass.cli.progress import shows_bars, waiting
from mixpass.cli.terminal import show
from mixpass.hf.demo_model import SOURCE, demo_model_folder

QUESTIONS = (
    "What is the capital of France?",
    "Explain in one sentence what gravity is.",
    "Write a Python function that adds two numbers.",
    "Give me three tips for sleeping better.",
    "Why do leaves change colour in autumn?",
    "Write a short poem about the sea.",
    "What is a compiler?",
    "How do I make a cup of tea?",
)
NEW_TOKENS = 96


def fastest_dtype(device: torch.device) -> torch.dtype:
    """The dtype in which torch's matmul is faster here. On many CPUs bf16 is far slower than fp32."""

    def seconds(dtype: torch.dtype) -> float:
        square = torch.ones(1024, 1024, dtype=dtype, device=device)
        start = time.perf_counter()
        torch.nn.functional.linear(square, square)[0, 0].item()
        return time.perf_counter() - start

    return min((torch.bfloat16, torch.float32), key=lambda dtype: min(seconds(dtype) for _ in range(3)))


def _answer(name: str, model: Any, tokenizer: Any, inputs: Any) -> tuple[list[str], float]:
    """The answers, and tokens a second."""
    with waiting(f"Generating with {name}"):
        model.generate(inputs.input_ids[:1, -4:], attention_mask=inputs.attention_mask[:1, -4:], max_new_tokens=2)
        start = time.perf_counter()
        new = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[:, inputs.input_ids.shape[1] :].cpu()
        seconds = time.perf_counter() - start
    return tokenizer.batch_decode(new, skip_special_tokens=True), int((new != tokenizer.pad_token_id).sum()) / seconds


def run(arguments: argparse.Namespace) -> int:
    options = compile_options(arguments)
    if not shows_bars():  # The conversion loads a model too.
        logging.disable_progress_bar()
    print(
        f"The demo model is {SOURCE}, converted to DeepSeek's latent attention. It is not a DeepSeek model.", flush=True
    )
    with waiting("Downloading and converting it (270 MB, the first time only)"):
        folder = arguments.model = demo_model_folder()
    device = (model := load_model(arguments)).device
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

    answers, ours = _answer("mixpass", compile_model(model, options), tokenizer, inputs.to(device))
    for question, answer in zip(QUESTIONS, answers, strict=True):
        show(f"\n> {question}\n{answer.strip()}")
    print()
    dtype = fastest_dtype(device)
    _, theirs = _answer("transformers", copy.deepcopy(model).to(dtype), tokenizer, inputs.to(device))
    print(f"\n{len(QUESTIONS)} prompts at once on {device.type}, up to {NEW_TOKENS} new tokens each:")
    print(f"  transformers {theirs:8.1f} tokens/s  (in {str(dtype).removeprefix('torch.')}, its faster type here)")
    print(f"  mixpass      {ours:8.1f} tokens/s  ({ours / theirs:.1f} times as fast)")
    print(f'\nAsk your own question: mixpass generate "{folder}" --dtype bfloat16 "Who wrote Hamlet?"')
    return 0
