"""What the compiler found in a model."""

import textwrap
from contextlib import suppress
from dataclasses import dataclass, field, replace
from traceback import FrameSummary
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from mixpass.compiler.trace.source import forward_line
from mixpass.errors import UnsupportedModelError
from mixpass.ops.plan import AttentionKind
from mixpass.patterns.graph import ROOT, line_of, op_name

SHOWN_REFUSALS = 3
REMOTE_CODE = (
    "This class comes from remote code. Without trust_remote_code=True, you get transformers' own, if it has one."
)


def _details(line: FrameSummary | None, advice: str) -> str:
    """Indented lines, the place as a traceback writes it, which editors can follow."""
    place = [f'File "{line.filename}", line {line.lineno}, in {line.name}', f"  {line.line}"] if line else []
    return "".join(f"\n    {text}" for text in (*place, advice) if text.strip())


@dataclass(frozen=True)
class Finding:
    """A module, by its path, that was rewritten (`kind`), refused (`reason`), or kept as a recurrent layer."""

    path: str
    kind: AttentionKind | None = None
    reason: str | None = None
    advice: str = ""
    line: FrameSummary | None = field(default=None, compare=False)

    def __str__(self) -> str:
        if self.reason:
            return f"{self.path}: refused: {self.reason}{_details(self.line, self.advice)}"
        if self.kind is None:
            return f"{self.path}: kept: a recurrent layer, with a state for each request"
        return f"{self.path}: rewritten: {self.kind}"


@dataclass(frozen=True)
class PassRecord:
    name: str
    matches: int
    seconds: float
    nodes: int  # afterwards
    graph: str = field(repr=False)

    def __str__(self) -> str:
        return f"{self.name:26}{self.matches:9}{self.nodes:9}{1000 * self.seconds:10.1f}"


def graph_text(graph: Graph) -> str:
    """A line for each node, with its result's type and its module."""

    def line(node: Node) -> str:
        fake, arguments = node.meta.get("val"), [*map(str, node.args), *(f"{k}={v}" for k, v in node.kwargs.items())]
        kind = f": {str(fake.dtype).removeprefix('torch.')}{list(fake.shape)}" if isinstance(fake, Tensor) else ""
        name = op_name(node) if node.op == "call_function" else node.op
        return f"{node}{kind} = {name}({', '.join(arguments)})  # {node.meta.get('scope') or ''}".removesuffix("  # ")

    return "\n".join(map(line, graph.nodes))


@dataclass
class Report:
    """`mixpass.explain` returns it; print it."""

    findings: list[Finding] = field(default_factory=list)
    slow: dict[str, str] = field(default_factory=dict)  # by module, what runs as it was traced and should not
    passes: list[PassRecord] = field(default_factory=list)  # if they were asked for
    experts: dict[str, str] = field(default_factory=dict)  # by module, how its experts were fused, or why not
    untraced: dict[str, str] = field(default_factory=dict)  # by module, why it runs in Python

    @property
    def supported(self) -> bool:
        return all(finding.reason is None for finding in self.findings)

    def refuse(self, path: str, reason: str, advice: str = "") -> None:
        """A `Scope` as the path brings its line of source."""
        self.findings.append(Finding(str(path) or ROOT, reason=reason, advice=advice, line=line_of(path)))

    def leave_untraced(self, path: str, scope: str, reason: str, advice: str) -> None:
        """Only the first of the modules that share a reason gets the details."""
        is_new = not any(why.startswith(reason) for why in self.untraced.values())
        self.untraced[path] = reason + _details(line_of(scope), advice) * is_new

    def complete_refusals(self, model: Any, advice: str) -> None:
        """A refusal with no line gets that of its module's forward, and one with no advice gets this."""
        is_remote = type(model).__module__.startswith("transformers_modules")
        for at, finding in enumerate(self.findings):
            if finding.reason:
                line, path, own = finding.line, "" if finding.path == ROOT else finding.path, finding.advice or advice
                with suppress(AttributeError):  # It names no module.
                    line = line or forward_line(model.get_submodule(path)) or forward_line(model)
                own += f" {REMOTE_CODE}" if is_remote and REMOTE_CODE not in own else ""
                self.findings[at] = replace(finding, line=line, advice=own)

    def error(self) -> UnsupportedModelError:
        refused = [str(finding).replace("refused: ", "", 1) for finding in self.findings if finding.reason]
        more = len(refused) - SHOWN_REFUSALS
        rest = [f"and {more} more, which mixpass.explain(model) lists"] if more > 0 else []
        listed = textwrap.indent("\n".join([*refused[:SHOWN_REFUSALS], *rest]), "  ")
        return UnsupportedModelError(f"mixpass cannot rewrite this model:\n{listed}")

    def raise_if_refused(self) -> None:
        if not self.supported:
            raise self.error()

    def __str__(self) -> str:
        rewritten = sum(finding.kind is not None for finding in self.findings)
        verdict = (
            f"{rewritten} attention layers run through the split op." if self.supported else "The model is refused."
        )
        experts = (f"{path}: {outcome}" for path, outcome in self.experts.items())
        untraced = (f"{path}: untraced: {why}" for path, why in self.untraced.items())
        slow = (f"{path}: slow: {why}" for path, why in self.slow.items())
        passes = [f"{'pass':26}{'matches':>9}{'nodes':>9}{'ms':>10}", *self.passes, ""] if self.passes else []
        return "\n".join(map(str, [*passes, *self.findings, *experts, *untraced, *slow, verdict]))

    __repr__ = __str__


def refusal(model: Any, path: str, reason: str, advice: str) -> UnsupportedModelError:
    """The error for what is refused after the passes."""
    report = Report()
    report.refuse(path, reason)
    report.complete_refusals(model, advice)
    return report.error()
