"""A real server on loopback, in this process, and the unmodified model as its oracle."""

import functools
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import anthropic
import httpx
import openai
import torch
import transformers

from benchmarks.soak import metrics
from mixpass.chat.inputs import InputProcessor
from mixpass.cli.serve import listen
from mixpass.runtime.engine import Engine
from mixpass.runtime.intake import make_request
from mixpass.serving.http_server import HttpServer
from mixpass.serving.server import Server
from tests import oracle
from tests.cli.support import byte_tokenizer

END, CONTEXT, ORIGIN = 256, 512, "http://localhost:3000"
TEMPLATE = (
    "{% for m in messages %}{% if m.content == 'bad' %}{{ raise_exception('not that') }}{% endif %}"
    "<{{ m.role }}>{{ m.content }}{% endfor %}{% if add_generation_prompt %}<assistant>{{ opening }}{% endif %}"
)
TOOLS_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.reasoning_content }}{{ m.tool_call_id is defined or '' }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
    "<assistant>{{ '<think>' if thinking }}{# <tool_call> </think> #}"
)


@functools.cache
def tokenizer():
    made = byte_tokenizer()
    made.add_special_tokens({"eos_token": "<end>"})
    made.chat_template = TEMPLATE
    return made


@functools.cache
def model():
    """Its vocabulary is padded beyond the tokenizer's, as real ones are."""
    return oracle.one_layer(vocab_size=260)


def ids_of(text):
    return tokenizer()(text).input_ids


def text_of(ids):
    return tokenizer().decode(ids, skip_special_tokens=True)


def expected(prompt, new, processor=None, **settings):
    settings = {
        "eos_token_id": END,
        "logits_processor": transformers.LogitsProcessorList(filter(None, [processor])),
    } | settings
    return (
        model().generate(torch.tensor([ids := ids_of(prompt)]), max_new_tokens=new, **settings)[0, len(ids) :].tolist()
    )


def script(monkeypatch, text):
    """Makes the model want to say this, and then to end. The prompts that it is given are added to the result."""

    def scripted(engine, ids, **settings):
        def favour(seen, scores):
            return scores + 100 * (
                torch.arange(scores.shape[1]) == [*wanted, END][min(seen.shape[1] - len(ids), len(wanted))]
            )

        prompts.append(tokenizer().decode(ids))
        return make_request(engine, ids, **settings | {"logits_processor": [favour]})

    wanted, prompts = ids_of(text), []
    monkeypatch.setattr(Engine, "make_request", scripted)
    return prompts


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(api_key=None, splits_reasoning=False, **options):
    engine = oracle.exact(
        model(), **{"page_size": 4, "max_cache_tokens": 4096, "batch_max_tokens": 32} | options
    ).engine
    limits = {"max_body_bytes": 100_000, "max_queued_requests": 8, "allowed_origins": [ORIGIN]}
    inputs = InputProcessor(engine, tokenizer(), splits_reasoning=splits_reasoning)
    with listen("127.0.0.1", 0) as listener, HttpServer(listener) as front:
        server = Server(inputs, front, name="org/tiny", api_key=api_key, **limits)
        address = listener.getsockname()
        url = "http://{}:{}".format(*address)
        front.open(server.app)
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        claude = anthropic.Anthropic(base_url=url, api_key=api_key or "none", max_retries=0, timeout=60)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key or "none", max_retries=0, timeout=60)
        with client, claude, httpx.Client(base_url=url, timeout=60) as http:
            yield SimpleNamespace(
                client=client,
                complete=functools.partial(client.completions.create, model="org/tiny", temperature=0),
                chat=functools.partial(client.chat.completions.create, model="org/tiny", temperature=0),
                anthropic=claude,
                http=http,
                address=address,
                engine=engine,
                count=lambda name: metrics(url).get(f"mixpass_{name}", 0),
            )
        front.drain()
        thread.join(60)
        assert not thread.is_alive() and not engine.busy
