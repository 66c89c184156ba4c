"""`mixpass generate`"""

import argparse
import os
import shlex
import stat
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from tqdm import tqdm

from mixpass.cli.arguments import answer_settings, compile_options
from mixpass.cli.progress import waiting
from mixpass.cli.prompts import STANDARD_INPUT, Row, name_of, read_rows
from mixpass.cli.results import Results, open_results, result_line
from mixpass.cli.serve_flags import parsers
from mixpass.cli.tokenizer import load_tokenizer
from mixpass.errors import RequestError

CUT_SHORT = "the answer reached its limit, so its JSON may be cut short: raise --max-new-tokens or max_tokens"
NO_TEMPLATE = (
    "mixpass: there is no chat template, so prompts are continued as raw text. "
    "Give one with --chat-template FILE, or pass --raw if that is what you want."
)


def _read(arguments: argparse.Namespace) -> list[Row]:
    if not (arguments.prompts or arguments.file):
        if stat.S_ISCHR(os.fstat(0).st_mode):  # a terminal, or nothing
            raise RequestError("give a PROMPT, or --file")
        arguments.file = STANDARD_INPUT
    rows = [Row(f"prompt {number}", {"prompt": text}) for number, text in enumerate(arguments.prompts, start=1)]
    rows += read_rows(arguments.file) if arguments.file else []
    if not rows:
        raise RequestError(f"{name_of(arguments.file)} is empty: it holds no prompt")
    if all(row.fault for row in rows):
        raise RequestError(f"no row can be read. {rows[0].place}: {rows[0].fault}")
    return rows


def _answers(reader: Any, rows: list[Row], todo: deque[int]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row's index and result, as it finishes. A row is read only shortly before there is room to run it."""
    from mixpass.cli.rows import failure, result_of

    live: dict[Any, tuple[int, Any, list[Any]]] = {}
    while todo or live:
        while todo and len(live) < 2 * reader.engine.options.max_running_requests:
            row = rows[index := todo.popleft()]
            try:
                if row.fault:
                    raise RequestError(row.fault)
                choices = reader.start(row.record, index)
            except RequestError as error:
                yield index, failure(error)
            else:
                live |= {choice.request: (index, choice, choices) for choice in choices}
        for request in reader.engine.step().requests:
            index, choice, choices = live[request]
            choice.read()
            if choice.finish_reason:
                del live[request]
                if all(each.finish_reason for each in choices):
                    if choices[0].finish_reason == "length" and choice.params.response_format.type != "text":
                        tqdm.write(f"mixpass: {rows[index].place}: {CUT_SHORT}", file=sys.stderr)
                    yield index, result_of(choices)


def _write(arguments: argparse.Namespace, rows: list[Row], index: int, result: dict[str, Any]) -> None:
    if arguments.json or arguments.file:
        tqdm.write(result_line(index, rows[index], result))
    elif "text" in result:
        prompt = rows[index].record["prompt"]
        tqdm.write(result["text"] if len(rows) == 1 else f"[{index + 1}] {prompt}\n{result['text']}\n")
    sys.stdout.flush()


def _run_rows(arguments: argparse.Namespace, rows: list[Row], results: Results | None, failed: dict[int, bool]) -> None:
    """Runs the rows that are not in `failed` yet, and records there whether each one failed."""
    options, flags = compile_options(arguments), answer_settings(arguments)
    tokenizer = load_tokenizer(arguments)
    if not (arguments.raw or tokenizer.chat_template):
        print(NO_TEMPLATE, file=sys.stderr)
    from mixpass.cli.loading import start_rows  # slow, so after the checks above
    from mixpass.cli.rows import misspelled_settings

    for key, name in misspelled_settings(row.record for row in rows if not row.fault).items():
        print(f'mixpass: "{key}" is only copied to the results. The setting is named "{name}"', file=sys.stderr)
    reader = start_rows(arguments, options, flags, tokenizer, past_context=True, **parsers(arguments))
    todo = deque(index for index in range(len(rows)) if index not in failed)
    with waiting("Generating", len(rows), len(failed)) as bar:
        for index, result in _answers(reader, rows, todo):
            failed[index] = "error" in result
            if results:
                results.add(index, result)
            else:
                _write(arguments, rows, index, result)
            if failed[index]:
                tqdm.write(f"mixpass: {rows[index].place}: {result['error']}", file=sys.stderr)
            bar.update()


def _how_to_resume(arguments: argparse.Namespace) -> str:
    if arguments.output:
        return f"They are in {shlex.quote(str(arguments.output))}: run the same command with --resume for the rest."
    if arguments.json or arguments.file:
        return "If they went to a file, run the same command with --output FILE --resume for the rest."
    return "A job that has --output FILE can be resumed."


def run(arguments: argparse.Namespace) -> int:
    """A row that fails is reported, and costs the others nothing; the exit status is then 1."""
    if arguments.resume and not arguments.output:
        raise RequestError("--resume needs --output FILE, where the finished rows are")
    if arguments.raw and (arguments.tool_call_parser or arguments.reasoning_parser):
        raise RequestError("--tool-call-parser and --reasoning-parser read chats, which --raw turns off")
    rows = _read(arguments)
    with open_results(arguments.output, rows, arguments.resume) if arguments.output else nullcontext() as results:
        failed = results.failed if results else {}
        if failed:
            print(f"mixpass: {arguments.output} already has {len(failed)} of {len(rows)} rows", file=sys.stderr)

        def report_progress(cause: str) -> None:
            done = f"{len(failed)} of {len(rows)} rows are done"
            print(f"mixpass: {cause}, and {done}. {_how_to_resume(arguments)}", file=sys.stderr)

        if "watchdog" in arguments:
            arguments.watchdog.on_failure = report_progress
        try:
            if len(failed) < len(rows):
                _run_rows(arguments, rows, results, failed)
        except KeyboardInterrupt:
            report_progress("the job was interrupted")
            raise
    if (failures := sum(failed.values())) and len(rows) > 1:
        print(f"mixpass: {failures} of {len(rows)} rows failed", file=sys.stderr)
    return int(failures > 0)
