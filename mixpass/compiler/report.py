"""What the compiler found in a model."""

from dataclasses import dataclass, field

from mixpass.errors import UnsupportedModelError
from mixpass.ops.plan import AttentionKind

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


@dataclass
class Report:
    """`mixpass.explain` returns it; print it."""

    findings: list[Finding] = field(default_factory=list)
    slow: dict[str, str] = field(default_factory=dict)  # by module, what runs as it was traced and should not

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
        return "\n".join(
            [*map(str, self.findings), *(f"{path}: slow: {why}" for path, why in self.slow.items()), verdict]
        )

    __repr__ = __str__
