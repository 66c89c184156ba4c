"""Splits a file of prompts over processes that each hold the whole model, and prints the answers in the file's order.

    accelerate launch --multi_gpu --num_processes 2 examples/data_parallel.py prompts.txt > answers.jsonl

With no GPU the same command runs two processes on the CPU. The file is read as `mixpass generate --file` reads it.
"""

import argparse
import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import AutoModelForCausalLM, AutoTokenizer

import mixpass
from mixpass.cli.prompts import read_prompts, token_ids
from mixpass.hf.demo_model import demo_model_folder

parser = argparse.ArgumentParser()
parser.add_argument("file", type=Path)
parser.add_argument("--model", help="default: a small trained one")
parser.add_argument("--max-new-tokens", type=int, default=32)
arguments = parser.parse_args()
try:
    prompts = read_prompts(arguments.file)
except (mixpass.RequestError, OSError) as error:
    parser.error(str(error))
if not prompts:
    parser.error(f"{arguments.file} holds no prompt")

# A rank that is done waits for the slowest, which may take longer than torch allows by default.
state = PartialState(cpu=not torch.cuda.is_available(), timeout=timedelta(days=1))
with state.local_main_process_first():  # one download for each machine
    folder = arguments.model or demo_model_folder()
tokenizer = AutoTokenizer.from_pretrained(folder)
engine = mixpass.compile(AutoModelForCausalLM.from_pretrained(folder).to(state.device)).engine

requests, outcomes = {}, {}
for index in range(state.process_index, len(prompts), state.num_processes):
    try:
        ids = token_ids(tokenizer, prompts[index].record)
        requests[index] = engine.submit(ids, max_new_tokens=arguments.max_new_tokens, do_sample=False)
    except mixpass.RequestError as error:  # one bad prompt must not cost every rank its answers
        outcomes[index] = {"error": str(error)}
while engine.busy:
    engine.step()
for index, request in requests.items():
    text = tokenizer.decode(request.tokens, skip_special_tokens=True)
    outcomes[index] = {"error": str(request.error)} if request.error else {"text": text}

outcomes = dict(gather_object(list(outcomes.items())))
if state.is_main_process:
    for index, prompt in enumerate(prompts):
        print(json.dumps({"index": index, "input": prompt.record, **outcomes[index]}), flush=True)
    if errors := [f"{prompts[index].place}: {each['error']}" for index, each in outcomes.items() if "error" in each]:
        sys.exit("\n".join(errors))
