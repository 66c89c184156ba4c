"""The file of `mixpass generate --output`: a line of JSON for each row, which `--resume` goes on from."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Literal

from mixpass.cli.prompts import Row
from mixpass.cli.terminal import note
from mixpass.errors import RequestError

OPENING = b'{"index": '
Outcome = Literal["whole", "cut", "failed"]


def outcome_of(result: dict[str, Any]) -> Outcome:
    if "error" in result:
        return "failed"
    return "cut" if any(each["finish_reason"] == "length" for each in result.get("choices", [result])) else "whole"


def result_line(index: int, row: Row, result: dict[str, Any]) -> str:
    return json.dumps({"index": index, "input": row.record, **result})


def _canonical(record: Any) -> str:
    return json.dumps(record, sort_keys=True)


def _difference(name: str, then: dict[str, Any], now: dict[str, Any]) -> str:
    if not name.startswith("--"):
        return name
    was, is_now = (json.dumps(each[name]) if name in each else "the default" for each in (then, now))
    return f"{name} (then {was}, now {is_now})"


def _lock(file: BinaryIO, path: Path) -> None:
    """The system frees the lock if this process is killed."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        held = os.path.samestat(os.fstat(file.fileno()), path.stat())  # The other job may have just replaced the file.
    except BlockingIOError:
        held = False
    if not held:
        raise RequestError(f"another job is still writing {path}")


class Results:
    """The open output file. Nothing in it changes before `tidy`, so a job that is refused leaves it as it was."""

    def __init__(self, path: Path, rows: list[Row]) -> None:
        self._path, self._rows, self._file = path, rows, path.open("ab")
        self.finished: dict[int, Outcome] = {}  # The stored rows that failed are not among them, and run again.
        self._identities: dict[str, int] = {}  # of the finished rows, each with the first line that has it
        self._failed_lines: set[int] = set()
        self._end: int | None = None  # of the last line that was not cut short

    def close(self) -> None:
        self._file.close()

    def add(self, line: str) -> None:
        self._file.write(f"{line}\n".encode())
        self._file.flush()

    def claim(self, resume: bool) -> None:
        if self._path.is_file():
            _lock(self._file, self._path)
            if resume:
                self._read()
            elif self._path.stat().st_size:
                raise RequestError(f"{self._path} is not empty: add --resume to go on with it, or name another file")

    def _read(self) -> None:
        self._end = 0
        with self._path.open("rb") as stored:
            for number, line in enumerate(stored, start=1):
                try:
                    if line.strip():
                        self._count(json.loads(line), number)
                except RequestError:
                    raise
                except (ValueError, LookupError, TypeError) as error:
                    # A kill cuts the last line short, and a power cut may fill it with zeros.
                    cut = isinstance(error, ValueError) and not line.endswith(b"\n")
                    if cut and OPENING.startswith(line.rstrip(b"\0")[: len(OPENING)]):
                        break
                    raise self._refusal(number, "is not a result of generate") from None
                self._end += len(line)

    def _refusal(self, number: int, cause: str) -> RequestError:
        return RequestError(f"cannot resume: {self._path}, line {number} {cause}")

    def _count(self, result: dict[str, Any], number: int) -> None:
        index, record = result["index"], result["input"]
        if (outcome := outcome_of(result)) == "failed":
            self._failed_lines.add(number)
            return
        row = self._rows[index] if 0 <= index < len(self._rows) else None
        if row is None or _canonical(record) != _canonical(row.record):
            raise self._refusal(
                number,
                f"was made from another input than {row.place if row else 'this one, which has fewer rows'}. A "
                "finished row must keep its content and its place: undo the change, or name another --output",
            )
        if index in self.finished:
            raise self._refusal(number, f"repeats the result of index {index}")
        self.finished[index] = outcome
        self._identities.setdefault(_canonical(dict(result.get("made_with", {}))), number)

    def require(self, now: dict[str, Any]) -> None:
        """Refuses finished rows of a job with another identity."""
        for stored, number in self._identities.items():
            if not (then := json.loads(stored)):
                note(f"{self._path} has rows that do not record their model and flags, so those cannot be compared")
            elif names := [
                name for name in now | then if (name in then, then.get(name)) != (name in now, now.get(name))
            ]:
                differences = ", ".join(_difference(name, then, now) for name in names)
                advice = "Give what that job had, or name another --output"
                raise self._refusal(number, f"is from another job, which differs in: {differences}. {advice}")

    def tidy(self) -> None:
        """Drops the failed rows and a last line that was cut short. A kill leaves the old file or the new one."""
        if self._end is None:
            return
        self._file.truncate(self._end)
        if self._failed_lines:
            self._rewrite()
        with self._path.open("rb") as stored:
            stored.seek(max(0, self._path.stat().st_size - 1))
            if stored.read() not in (b"", b"\n"):
                self.add("")

    def _rewrite(self) -> None:
        target = self._path.resolve()
        draft = target.with_name(f".{target.name}.tmp")  # One name will do, since the lock is held.
        draft.unlink(missing_ok=True)
        file = draft.open("xb")
        try:
            shutil.copymode(target, draft)
            _lock(file, draft)
            with target.open("rb") as stored:
                file.writelines(line for number, line in enumerate(stored, 1) if number not in self._failed_lines)
            file.flush()
            os.fsync(file.fileno())
            draft.replace(target)
            file, self._file = self._file, file
        finally:
            draft.unlink(missing_ok=True)
            file.close()


@contextmanager
def open_results(path: Path, rows: list[Row], resume: bool) -> Iterator[Results]:
    with closing(Results(path, rows)) as results:
        results.claim(resume)
        yield results
