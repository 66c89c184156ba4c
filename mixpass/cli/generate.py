"""`mixpass generate`"""

import argparse
import os
import shlex
import stat
import sys
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from mixpass.cli.arguments import answer_settings, compile_options
from mixpass.cli.progress import waiting
from mixpass.cli.prompts import STANDARD_INPUT, Row, name_of, read_rows, row_of
from mixpass.cli.results import Outcome, Results, open_results, outcome_of, result_line
from mixpass.cli.serve_flags import parsers
from mixpass.cli.terminal import note, show
from mixpass.cli.tokenizer import load_tokenizer
from mixpass.errors import RequestError

CUT_SHORT = "the answer reached its limit, so its JSON may be cut short: raise --max-new-tokens or max_tokens"
NO_TEMPLATE = (
    "there is no chat template, so prompts are continued as raw text. "
    "Give one with --chat-template FILE, or pass --raw if that is what you want."
)


def _read(arguments: argparse.Namespace) -> list[Row]:
    if not (arguments.prompts or arguments.file):
        if stat.S_ISCHR(os.fstat(0).st_mode):  # a terminal, or nothing
            raise RequestError("give a PROMPT, or --file")
        arguments.file = STANDARD_INPUT
    file, output = arguments.file, arguments.output
    if not file and (arguments.encoding or arguments.prompt_column):
        raise RequestError("--encoding and --prompt-column say how to read --file, which is not given")
    if file and output and file.is_file() and output.is_file() and file.samefile(output):
        raise RequestError(f"--output {output} is the input file: name another")
    rows = [row_of(text, f"prompt {number}") for number, text in enumerate(arguments.prompts, start=1)]
    rows += read_rows(file, arguments.encoding, arguments.prompt_column) if file else []
    if not rows:
        raise RequestError(f"{name_of(file)} is empty: it holds no prompt")
    if all(row.fault for row in rows):
        raise RequestError(f"no row can be read. {rows[0].place}: {rows[0].fault}")
    from mixpass.cli.columns import with_settings_named  # slow, so after the checks above

    return with_settings_named(rows)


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
                choices = reader.start(row.call, index)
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
                    result = result_of(choices)
                    if outcome_of(result) == "cut" and choice.params.response_format.type != "text":
                        note(f"{rows[index].place}: {CUT_SHORT}")
                    yield index, result


def _stamp(
    arguments: argparse.Namespace, tokenizer: Any, flags: dict[str, Any], parsing: dict[str, Any]
) -> dict[str, Any]:
    """The keys that tie a result to its job."""
    from mixpass.cli import job

    contents = {name: each for name, each in parsing.items() if isinstance(each, dict)}  # a response template's file
    if "response_format" in flags:
        contents["json_schema"] = flags["response_format"].definition
    with waiting("Hashing the model's files"):
        identity = job.identity(arguments, tokenizer, contents)
    return {"job": job.digest(sorted(identity.items())), "made_with": identity}


def _run_rows(
    arguments: argparse.Namespace, rows: list[Row], results: Results | None, outcomes: dict[int, Outcome]
) -> None:
    """Runs the rows that are not in `outcomes` yet, and records them there."""
    options, flags = compile_options(arguments), answer_settings(arguments)
    tokenizer, parsing, as_json = load_tokenizer(arguments), parsers(arguments), arguments.json or arguments.file
    resumable = results or (as_json and len(rows) > 1 and not sys.stdout.isatty())  # It may be redirected to a file.
    stamp = _stamp(arguments, tokenizer, flags, parsing) if resumable else {}
    if results:
        results.require(stamp["made_with"])
    if not (todo := deque(index for index in range(len(rows)) if index not in outcomes)):
        return results.tidy() if results else None
    if not (arguments.raw or tokenizer.chat_template):
        note(NO_TEMPLATE)
    from mixpass.cli.loading import start_rows  # slow, so after the checks above

    reader = start_rows(arguments, options, flags, tokenizer, **parsing)
    if results:
        results.tidy()
    with waiting("Generating", len(rows), len(outcomes)) as bar:
        for index, result in _answers(reader, rows, todo):
            if results or as_json:
                (results.add if results else show)(result_line(index, rows[index], result | stamp))
            elif "text" in result:
                prompt = rows[index].record["prompt"]
                show(result["text"] if len(rows) == 1 else f"[{index + 1}] {prompt}\n{result['text']}\n")
            outcomes[index] = outcome_of(result)
            if "error" in result:
                note(f"{rows[index].place}: {result['error']}")
            bar.update()


def _summary(outcomes: dict[int, Outcome], total: int) -> str:
    counts = Counter(outcomes.values())
    done = f"{counts['whole'] + counts['cut']} of {total} rows done"
    return f"{done}, {counts['failed']} failed, {counts['cut']} cut by the length limit"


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
        outcomes = dict(results.finished) if results else {}
        if outcomes:
            note(f"{arguments.output} already has {len(outcomes)} of {len(rows)} rows")

        def report_progress(cause: str) -> None:
            done = sum(outcome != "failed" for outcome in outcomes.values())
            note(f"{cause}, and {done} of {len(rows)} rows are done. {_how_to_resume(arguments)}")

        if "watchdog" in arguments:
            arguments.watchdog.on_failure = report_progress
        try:
            _run_rows(arguments, rows, results, outcomes)
        except KeyboardInterrupt:
            report_progress("the job was interrupted")
            raise
    if len(rows) > 1 or arguments.file or results or outcomes[0] == "cut":
        note(_summary(outcomes, len(rows)))
    return int("failed" in outcomes.values())
