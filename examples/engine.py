"""Requests that arrive while others decode: python examples/engine.py"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mixpass
from mixpass.hf.demo_model import demo_model_folder

folder = demo_model_folder()
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
engine = mixpass.compile(model).engine

arrivals = {  # by the step before which they arrive
    0: "Explain why the sky is blue.",
    3: "What is the capital of France?",
    5: "What is the capital of Japan?",
}
questions, answers = {}, {}
while arrivals or engine.busy:
    if question := arrivals.pop(engine.stats.steps if engine.busy else min(arrivals), None):
        ids = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        questions[engine.submit(ids["input_ids"], max_new_tokens=24)] = question

    step = engine.step()
    if step.prefill_tokens:
        print(f"step {engine.stats.steps}: {step.prefill_tokens} prompt tokens beside {step.decode_tokens} decodes")
    for request in step.requests:
        if request.finish_reason:
            question = questions.pop(request)
            answers[question] = tokenizer.decode(request.tokens, skip_special_tokens=True)
            print(f"step {engine.stats.steps}: {question} -> {answers[question]} [{request.finish_reason}]")
