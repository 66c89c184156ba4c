"""`mixpass serve`"""

import argparse
import gc
import logging
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from mixpass.cli.arguments import compile_options
from mixpass.cli.serve_flags import KEY_VARIABLE, parsers
from mixpass.cli.tokenizer import checked_variables, load_tokenizer, read_template
from mixpass.errors import ConfigError

EXTRA = ("fastapi", "uvicorn", "prometheus_client")
SPARE_FILES = 4096  # for idle connections, those being refused, and the process itself
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
log = logging.getLogger(__name__)


def _check_environment() -> None:
    if missing := [name for name in EXTRA if find_spec(name) is None]:
        raise ConfigError(
            f'serving needs {", ".join(missing)}: run pip install "mixpass[serve]", or ".[serve]" in a clone'
        )


def _api_key(arguments: argparse.Namespace) -> str | None:
    key = os.environ.get(KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    if key is not None and not key.strip():
        raise ConfigError(f"the API key is empty: give one, or neither --api-key nor {KEY_VARIABLE}")
    return key and key.strip()


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    # Connections inherit it. asyncio leaves it off on a socket made this way, and small writes would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def _allow_connections(calls: int) -> None:
    """Raises the limit on open files. At the usual 1,024, the server would stop accepting with its queue unfilled."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, calls + SPARE_FILES)), hard))
    if hard < calls:
        print(f"mixpass: the limit of {hard} open files (ulimit -Hn) is below --max-queued-requests", file=sys.stderr)


def _on_first_signal(action: Callable[[], None]) -> None:
    """Runs `action` on the first SIGINT or SIGTERM. A second one ends the process at once."""

    def handle(*_: object) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        action()

    for number in STOP_SIGNALS:
        signal.signal(number, handle)


@contextmanager
def _logging(level: str) -> Iterator[None]:
    """The log goes to standard error, so that standard output holds only the address."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    own, uvicorn = logging.getLogger("mixpass"), logging.getLogger("uvicorn")
    own.setLevel(level.upper())
    uvicorn.setLevel(max(own.level, logging.WARNING))
    for logger in own, uvicorn:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in own, uvicorn:
            logger.removeHandler(handler)
            logger.setLevel(logging.NOTSET)


def _load(arguments: argparse.Namespace, options: dict[str, Any], template: str | None) -> Any:
    """The chat layer, on its engine."""
    from mixpass.cli.loading import start_engine  # slow

    parsing = parsers(arguments)
    log.info("Loading the tokenizer")
    checked_variables(tokenizer := load_tokenizer(arguments, template))
    log.info("Loading and compiling %s", arguments.model)
    inputs = start_engine(arguments, options, tokenizer, **parsing)
    stats = inputs.engine.stats
    tokens = stats.total_pages * inputs.engine.options.page_size
    size = f"{(tokens * stats.cache_bytes_per_token + stats.state_bytes) / 2**20:,.1f} MiB"
    log.info(
        "The cache holds %d tokens in %d pages (%s); the context is %d", tokens, stats.total_pages, size, inputs.context
    )
    return inputs


def run(arguments: argparse.Namespace) -> int:
    _check_environment()
    options, api_key = compile_options(arguments), _api_key(arguments)
    template = read_template(arguments)
    _allow_connections(arguments.max_queued_requests)
    name, start = arguments.served_model_name or arguments.model, time.perf_counter()
    from mixpass.serving.http_server import HttpServer  # It needs the extra, and no torch.

    with _logging(arguments.log_level), listen(arguments.host, arguments.port) as listener:
        host, port = listener.getsockname()[:2]
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        with HttpServer(listener) as http:
            if api_key is None and not http.is_loopback:
                print(f"mixpass: with no --api-key, anyone who reaches port {port} can use the model", file=sys.stderr)
            log.info("Listening at %s; calls wait until the model has loaded", address)
            if "watchdog" in arguments:
                arguments.watchdog.on_failure = lambda cause: http.close()
            inputs = _load(arguments, options, template)
            from mixpass.serving.server import Server

            log.info("Running a trial request")
            server = Server(
                inputs,
                http,
                name=name,
                api_key=api_key,
                max_body_bytes=arguments.max_body_bytes,
                max_queued_requests=arguments.max_queued_requests,
                allowed_origins=arguments.allowed_origins,
            )
            if "watchdog" in arguments:
                arguments.watchdog.on_failure = server.fail
            gc.collect()
            gc.freeze()  # or each full collection would stall every stream while it goes through all of torch
            _on_first_signal(http.drain)
            http.open(server.app)
            print(f"Serving {name} at {address}/v1", flush=True)
            log.info("Ready after %.1f s", time.perf_counter() - start)
            server.run()
    return 0
