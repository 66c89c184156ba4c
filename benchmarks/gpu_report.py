"""The report of `gpu.py`: Markdown that reaches the disk and the terminal line by line."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


def cause(error: object) -> str:
    kind = f"{type(error).__name__}: " if isinstance(error, Exception) else ""
    return kind + " ".join(str(error).split())[:200]


def verdict(reached: float, target: float, unit: str) -> str:
    return f"{target:g}{unit}: {'met' if reached >= target else 'MISSED'}"


@dataclass
class Report:
    path: Path
    log: Path
    shown: bool = True  # on the terminal
    failures: int = 0  # in this process

    @classmethod
    def new(cls, folder: Path, shown: bool = True) -> "Report":
        folder.mkdir(parents=True, exist_ok=True)
        report = cls(folder / "report.md", folder / "log.txt", shown)
        for path in report.path, report.log:
            path.write_text("")
        return report

    def say(self, line: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            print(line, file=file)
        if self.shown:
            print(line, file=sys.__stdout__, flush=True)

    def row(self, *cells: object) -> None:
        self.say("| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |")

    def table(self, *headings: str) -> None:
        self.row(*headings)
        self.row(*["---"] * len(headings))

    def fail(self, what: str, error: object) -> None:
        self.failures += 1
        self.row(what, f"FAILED: {cause(error)}")

    @contextmanager
    def attempt(self, what: str, peer: bool = False) -> Iterator[None]:
        """Reports an error in the block and goes on. A peer's error does not fail the stage."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            if peer:
                self.row(what, f"cannot run: {cause(error)}")
            else:
                self.fail(what, error)
