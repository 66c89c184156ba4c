"""Text as it is generated, from another thread: python examples/streaming.py"""

from threading import Thread

from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

import mixpass
from mixpass.hf.demo_model import demo_model_folder

folder = demo_model_folder()
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder)
model = mixpass.compile(model)  # the one added line

chat = [{"role": "user", "content": "Explain why the sky is blue."}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True, timeout=120)
thread = Thread(target=model.generate, kwargs={**inputs, "streamer": streamer, "max_new_tokens": 20})
thread.start()

pieces = []
for piece in streamer:
    pieces.append(piece)
    print(piece, end="", flush=True)
print()
thread.join()
