"""The file of `mixpass generate --output`: a line of JSON for each finished row, which `--resume` goes on from."""

import fcntl
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from mixpass.cli.prompts import Row
from mixpass.errors import RequestError

OPENING = b'{"index": '


def result_line(index: int, row: Row, result: dict[str, Any]) -> str:
    return json.dumps({"index": index, "input": row.record, **result})


def _canonical(record: Any) -> str:
    return json.dumps(record, sort_keys=True)


class Results:
    """The open output file. `failed` says of each row that it holds whether that row failed."""

    def __init__(self, file: BinaryIO, rows: list[Row]) -> None:
        self._file, self._rows = file, rows
        # Of the rows and not of the input's bytes, so that saving it again with other line ends changes nothing.
        self._job = hashlib.sha256(_canonical([row.record for row in rows]).encode()).hexdigest()[:16]
        self.failed: dict[int, bool] = {}

    def add(self, index: int, result: dict[str, Any]) -> None:
        self._file.write(f"{result_line(index, self._rows[index], result | {'job': self._job})}\n".encode())
        self._file.flush()

    def resume(self, path: Path) -> None:
        """Reads the finished rows, and drops a last line that was cut. A file of other rows is refused, unchanged."""
        end, last = 0, b"\n"
        with path.open("rb") as stored:
            for number, line in enumerate(stored, start=1):
                try:
                    if line.strip():
                        self._count(json.loads(line), f"{path}, line {number}")
                except RequestError:
                    raise
                except (ValueError, LookupError, TypeError) as error:
                    # A kill cuts the last line short, and a power cut may fill it with zeros.
                    cut = isinstance(error, ValueError) and not line.endswith(b"\n")
                    if cut and OPENING.startswith(line.rstrip(b"\0")[: len(OPENING)]):
                        break
                    raise RequestError(f"cannot resume: {path}, line {number} is not a result of generate") from None
                end, last = end + len(line), line
        self._file.truncate(end)
        if not last.endswith(b"\n"):
            self._file.write(b"\n")

    def _count(self, result: dict[str, Any], place: str) -> None:
        index, record = result["index"], result["input"]
        same = 0 <= index < len(self._rows) and _canonical(record) == _canonical(self._rows[index].record)
        if not same or result.get("job", self._job) != self._job:
            raise RequestError(f"cannot resume: {place} was made from another input. Give that, or another --output")
        if index in self.failed:
            raise RequestError(f"cannot resume: {place} repeats the result of index {index}")
        self.failed[index] = "error" in result


@contextmanager
def open_results(path: Path, rows: list[Row], resume: bool) -> Iterator[Results]:
    with path.open("ab") as file:
        results = Results(file, rows)
        if path.is_file():
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The system frees it if this process is killed.
            except BlockingIOError:
                raise RequestError(f"another job is still writing {path}") from None
            if resume:
                results.resume(path)
            elif path.stat().st_size:
                raise RequestError(f"{path} is not empty: add --resume to go on with it, or name another file")
        yield results
