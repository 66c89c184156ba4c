"""What one heavy call costs another client: python benchmarks/isolation.py [NAME...]

On the soak's tiny model, a stream runs beside each call. The exit status is 1 if that stream's longest gap grows by
over 0.5 s, or the server's memory by over 500 MB.
"""

import argparse
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any

import httpx
import psutil
from soak import serving, tiny_model

MOST_GAP, MOST_GROWTH = 0.5, 500e6
TEMPLATE = "{{ tools | length if tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
ASK = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4}


def typed(schema: dict[str, Any]) -> dict[str, Any]:
    return ASK | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def wide_schema(keys: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"key{key}": {"type": "string", "maxLength": 99} for key in range(keys)}}


def calls() -> Iterator[tuple[str, dict[str, Any]]]:
    """Named request bodies, each far beyond one of the server's limits or just within it."""
    scored = {"echo": True, "logprobs": 100, "max_tokens": 1}
    yield "seed", {"prompt": "x", "n": 2, "seed": int("9" * 4300)}
    yield "echo-beyond", {"prompt": [1] * 999, "n": 128} | scored
    yield "echo", {"prompt": [1] * 999, "n": 20} | scored
    yield (
        "chat-logprobs",
        ASK | {"n": 128, "max_tokens": 160, "logprobs": True, "top_logprobs": 100, "ignore_eos": True},
    )
    yield "messages-beyond", {"messages": [{}] * 500_000}
    yield "messages", ASK | {"messages": [{"role": "user", "content": ""}] * 32_000}
    yield "lists", {"prompt": "a", "metadata": {"a": [[]] * 260_000, "b": [1.5] * 1_800_000}}
    yield "digits", {"prompt": [int("9" * 4000)] * 8000}
    yield "keys", {"prompt": "a", "logit_bias": {f"k{key}": 1 for key in range(500_000)}}
    yield "text", {"prompt": 'a\\"' * 6_000_000}
    yield "prompts", {"prompt": [[1] * 60] * 2048, "max_tokens": 1}
    yield "biases", {"prompt": "a", "n": 128, "logit_bias": dict.fromkeys(range(256), 1), "stop_token_ids": [1] * 4000}
    yield "stops", {"prompt": "a", "n": 128, "max_tokens": 30, "stop": [f"{at}".rjust(1024, "a") for at in range(64)]}
    yield "schema-beyond", typed(wide_schema(5000))
    yield "schema", typed(wide_schema(1000)) | {"n": 96, "max_tokens": 30}
    yield "pattern", typed({"type": "string", "pattern": "^([ab]*a[ab]{200}|(.{1,99}c){99})$"}) | {"n": 128}
    tools = [{"type": "function", "function": {"name": f"f{at}", "parameters": wide_schema(2)}} for at in range(1024)]
    yield "tools", ASK | {"tools": tools, "tool_choice": "required", "max_tokens": 40}


def beside_a_stream(url: str, server: psutil.Process, action: Callable[[], Any]) -> tuple[Any, float, float]:
    """The action's result, the longest gap between two chunks of one stream, and the growth of memory."""
    before, peak, gap, begun = server.memory_info().rss, 0, 0.0, threading.Event()
    body = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "stream": True}
    with ThreadPoolExecutor(1) as pool, httpx.stream("POST", f"{url}/completions", json=body, timeout=60) as stream:
        result = pool.submit(lambda: begun.wait() and action())
        for earlier, later in pairwise(time.perf_counter() for line in stream.iter_lines() if line):
            begun.set()
            gap, peak = max(gap, later - earlier), max(peak, server.memory_info().rss)
            if result.done():
                return result.result(), gap, peak - before
    raise SystemExit("the stream ended before the call did")


def post(url: str, raw: bytes) -> int:
    with httpx.stream("POST", url, content=raw, timeout=600) as response:
        sum(map(len, response.iter_raw()))
    return response.status_code


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of the calls to send; default: all")
    names, (model, tokenizer), failed = parser.parse_args().names, tiny_model(), False
    model.config.max_position_embeddings, tokenizer.chat_template = 2**15, TEMPLATE
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(255)
    with serving(model, tokenizer, ["--max-cache-tokens", str(2**17), "--batch-max-tokens", "512"]) as (server, url):
        process = psutil.Process(server.pid)
        _, alone, _ = beside_a_stream(url, process, lambda: time.sleep(2))
        print(f"alone, the longest gap is {alone:.2f} s")
        for name, body in (call for call in calls() if call[0] in names or not names):
            route, raw = f"{url}/{'chat/' * ('messages' in body)}completions", json.dumps(body).encode()
            start = time.perf_counter()
            status, gap, growth = beside_a_stream(url, process, partial(post, route, raw))
            failed |= (bad := gap - alone > MOST_GAP or growth > MOST_GROWTH or status >= 500)
            figures = (
                f"{status} in {time.perf_counter() - start:5.1f} s, gap {gap - alone:+.2f} s, {growth / 1e6:+.0f} MB"
            )
            print(f"{'FAILED' if bad else 'ok':6} {name:16} {figures}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
