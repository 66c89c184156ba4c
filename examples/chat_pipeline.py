"""Two turns of a chat through transformers' pipeline: python examples/chat_pipeline.py"""

from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import mixpass
from mixpass.hf.demo_model import demo_model_folder

folder = demo_model_folder()
model = AutoModelForCausalLM.from_pretrained(folder)
model = mixpass.compile(model)  # the one added line

reply = pipeline("text-generation", model=model, tokenizer=AutoTokenizer.from_pretrained(folder))
chat = []
for question in ["What is the capital of France?", "What is the capital of Italy?"]:
    chat.append({"role": "user", "content": question})
    chat = reply(chat, max_new_tokens=12, do_sample=False)[0]["generated_text"]
    print(f"{question}\n  {chat[-1]['content']}")
