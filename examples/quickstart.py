"""Plain `generate` on a padded batch: python examples/quickstart.py

The model is a small trained one with latent attention, downloaded (270 MB) and converted on first use.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mixpass
from mixpass.hf.demo_model import demo_model_folder

folder = demo_model_folder()
tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
model = mixpass.compile(model)

questions = ["What is the capital of France?", "Explain in a sentence why the sky is blue."]
chats = [[{"role": "user", "content": question}] for question in questions]
inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=24)

answers = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
for question, answer in zip(questions, answers, strict=True):
    print(f"{question}\n  {answer}")
