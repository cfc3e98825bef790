"""What the optimiser tells its user."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    """A piece of the graph: `what` it is, `where` its result is named, and the `detail`.

    The detail says what a fused piece became, or why a piece was left.
    """

    what: str
    where: str
    detail: str


@dataclass
class Findings:
    fused: list[Finding] = field(default_factory=list)
    left: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    settled: set[str] = field(default_factory=set)  # outputs of nodes that are accounted for

    def fuse(self, what: str, where: str, detail: str) -> None:
        self.fused.append(Finding(what, where, detail))

    def leave(self, what: str, where: str, reason: str) -> None:
        self.left.append(Finding(what, where, reason))
