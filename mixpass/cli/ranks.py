"""A command under torchrun. The first rank runs it, the others follow, and when one ends they all do."""

import argparse
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn, cast

import torch
import torch.distributed as dist

from mixpass.cli.arguments import compile_options
from mixpass.cli.loading import start_engine
from mixpass.cli.tokenizer import load_tokenizer
from mixpass.errors import ConfigError
from mixpass.runtime.sharded import ShardedEngine

HEARTBEAT_SECONDS = 1
SILENCE = timedelta(seconds=60)  # A process that dies closes its sockets, and is missed at once.
LOADING = timedelta(hours=2)  # One rank's disk may be far slower than another's.
RUNNING = -1


class Watchdog:
    """The ranks swap their exit statuses in a thread, since the main one may be stuck in a collective."""

    def __init__(self) -> None:
        self.on_failure: Callable[[str], None] = lambda cause: None
        self._group: Any = dist.new_group(backend="gloo", timeout=SILENCE)
        self._status, self._hurry = RUNNING, threading.Event()
        self._broken = False
        self._thread = threading.Thread(target=self._watch, name="mixpass-watchdog", daemon=True)
        self._thread.start()

    def exit(self, status: int) -> NoReturn:
        self._status = status
        self._hurry.set()
        self._thread.join()
        raise SystemExit(status)

    def give_up(self, error: Exception) -> NoReturn:
        # If another rank has ended, that is the cause, and the next heartbeat ends this one with no traceback.
        self._hurry.set()
        self._thread.join(2 * HEARTBEAT_SECONDS)
        traceback.print_exception(error)
        self._broken = True
        self.exit(1)

    def _first_to_end(self) -> tuple[int, int]:
        """Waits for a rank to end, and returns its number and its exit status."""
        while True:
            statuses = torch.empty(dist.get_world_size(), 1, dtype=torch.int64)
            dist.all_gather(list(statuses), torch.tensor([self._status]), self._group)
            for rank, status in enumerate(statuses.flatten().tolist()):
                if status != RUNNING:
                    return rank, status
            self._hurry.wait(HEARTBEAT_SECONDS)

    def _watch(self) -> None:
        status = 1
        try:
            try:
                rank, status = self._first_to_end()
                cause = f"rank {rank} ended with status {status}"
            except RuntimeError as error:
                rank, cause = None, f"a rank died, or was silent for {SILENCE.seconds} seconds"
                detail = str(error).partition(". ")[0]  # It has the peer's address, and the rest is general advice.
                print(f"mixpass: rank {dist.get_rank()}: {cause}: {detail}", file=sys.stderr)
            if status:
                if rank not in (None, dist.get_rank()) and os.environ.get("LOCAL_RANK") == "0":  # once a machine
                    print(f"mixpass: rank {dist.get_rank()}: {cause}", file=sys.stderr)
                if rank != dist.get_rank() or self._broken:
                    self.on_failure(cause)
            sys.stdout.flush()
        finally:
            os._exit(status)  # Python's own exit would wait for the collectives.


def join() -> Watchdog:
    try:
        device = None
        if torch.cuda.is_available():
            torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device else "gloo", timeout=LOADING, device_id=device)
    except (KeyError, ValueError, RuntimeError) as error:
        cause = f"WORLD_SIZE is set, but the ranks cannot meet: {error}"
        raise ConfigError(f"{cause}. Start this with torchrun, or unset it") from error
    return Watchdog()


def follow(arguments: argparse.Namespace) -> NoReturn:
    engine: Any = start_engine(arguments, compile_options(arguments), load_tokenizer(arguments)).engine
    for number in signal.SIGINT, signal.SIGTERM:  # torchrun signals every rank, and the first decides when to stop.
        signal.signal(number, signal.SIG_IGN)
    try:
        cast(ShardedEngine, engine).follow()
    except Exception as error:
        cast(Watchdog, arguments.watchdog).give_up(error)
