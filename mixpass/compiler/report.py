"""What the compiler found in a model."""

from dataclasses import dataclass, field

from torch import Tensor
from torch.fx import Graph, Node

from mixpass.errors import UnsupportedModelError
from mixpass.ops.plan import AttentionKind
from mixpass.patterns.graph import op_name

SHOWN_REFUSALS = 3


@dataclass(frozen=True)
class Finding:
    """A module, by its path, that was rewritten (`kind`), refused (`reason`), or kept as a recurrent layer."""

    path: str
    kind: AttentionKind | None = None
    reason: str | None = None

    def __str__(self) -> str:
        if self.reason:
            return f"{self.path}: refused: {self.reason}"
        if (kind := self.kind) is None:
            return f"{self.path}: kept: a recurrent layer, with a state for each request"
        reads = f"sliding window of {kind.window}" if kind.window else "dense causal"
        if kind.ratio:
            reads += f" with {f'the top {kind.top_k} of its' if kind.top_k else 'all'} entries of {kind.ratio} tokens"
        elif kind.top_k:
            reads = f"sparse top-{kind.top_k}"
        sizes = f"{kind.heads} heads, latent {kind.rank}, rope {kind.rope}, nope {kind.nope}, value {kind.value}"
        return f"{self.path}: rewritten: MLA, {reads}; {sizes}"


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

    @property
    def supported(self) -> bool:
        return all(finding.reason is None for finding in self.findings)

    def refuse(self, path: str, reason: str) -> None:
        self.findings.append(Finding(path, reason=reason))

    def raise_if_refused(self) -> None:
        refused = [f"{finding.path}: {finding.reason}" for finding in self.findings if finding.reason]
        if refused:
            more = len(refused) - SHOWN_REFUSALS
            rest = [f"and {more} more, which mixpass.explain(model) lists"] if more > 0 else []
            raise UnsupportedModelError(
                "\n  ".join(["mixpass cannot rewrite this model:", *refused[:SHOWN_REFUSALS], *rest])
            )

    def __str__(self) -> str:
        rewritten = sum(finding.kind is not None for finding in self.findings)
        verdict = (
            f"{rewritten} attention layers run through the split op." if self.supported else "The model is refused."
        )
        experts = (f"{path}: {outcome}" for path, outcome in self.experts.items())
        slow = (f"{path}: slow: {why}" for path, why in self.slow.items())
        passes = [f"{'pass':26}{'matches':>9}{'nodes':>9}{'ms':>10}", *self.passes, ""] if self.passes else []
        return "\n".join(map(str, [*passes, *self.findings, *experts, *slow, verdict]))

    __repr__ = __str__
