"""Splits a file of prompts over processes that each hold the whole model, and prints the answers in the file's order.

    accelerate launch --multi_gpu --num_processes 2 examples/data_parallel.py prompts.txt > answers.jsonl

With no GPU the same command runs two processes on the CPU. The file is read as `mixpass generate --file` reads it.
"""

import argparse
import json
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import AutoModelForCausalLM, AutoTokenizer

import mixpass
from mixpass.cli.prompts import read_prompts
from mixpass.demo_model import demo_model_folder

parser = argparse.ArgumentParser()
parser.add_argument("file", type=Path)
parser.add_argument("--model", help="default: a small trained one")
parser.add_argument("--max-new-tokens", type=int, default=32)
arguments = parser.parse_args()
records = [prompt.record for prompt in read_prompts(arguments.file)]

state = PartialState(cpu=not torch.cuda.is_available())
with state.local_main_process_first():  # one download for each machine
    folder = arguments.model or demo_model_folder()
tokenizer = AutoTokenizer.from_pretrained(folder)
model = mixpass.compile(AutoModelForCausalLM.from_pretrained(folder).to(state.device))

own = range(state.process_index, len(records), state.num_processes)
chats = [records[index].get("messages") or [{"role": "user", "content": records[index]["prompt"]}] for index in own]
prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
outputs = model.generate_batch(prompts, max_new_tokens=arguments.max_new_tokens, do_sample=False)

results = []
for index, output in zip(own, outputs.values(), strict=True):
    text = tokenizer.decode(output.generated_tokens, skip_special_tokens=True)
    outcome = {"error": output.error} if output.error else {"text": text}
    results.append({"index": index, "input": records[index], **outcome})

results = gather_object(results)
if state.is_main_process:
    for result in sorted(results, key=lambda result: result["index"]):
        print(json.dumps(result))
