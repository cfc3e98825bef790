"""What a validation found, and how it is shown."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from arctune.report import printable

Status = Literal["agrees", "differs", "failed", "unsupported", "absent", "skipped"]

_NO_BACK_ENDS = ("original", "expected")


@dataclass(frozen=True)
class Difference:
    """One tensor against the reference."""

    name: str
    type: str
    shape: list[int]
    size: int
    compared: int  # elements that are finite on both sides
    wrong: int = 0  # elements outside their limits
    error: float | None = None  # the largest; None where there is no number for it
    limit: float | None = None  # of the element with that error
    largest: float | None = None  # of the reference's values
    resolution: float = 0  # the norm of the limits over that of the values, at most 1
    detail: str = ""

    def but(self, **changes: Any) -> "Difference":
        return replace(self, **changes)


@dataclass(frozen=True)
class Divergence:
    """The first node whose result is wrong."""

    node: str
    op: str
    index: int  # in the graph
    tensor: str
    detail: str

    def __str__(self) -> str:
        name = f" {self.node!r}" if self.node else ""
        return f"node {self.index}{name} ({self.op}), output {self.tensor!r}: {self.detail}"


@dataclass
class Outcome:
    """What became of one back end."""

    status: Status
    reason: str = ""
    outputs: list[Difference] = field(default_factory=list)
    nodes_checked: int = 0
    first_divergence: Divergence | None = None


@dataclass
class Validation:
    """The result of `validate`. `str()` gives the table that the command prints."""

    model: str
    inputs: dict[str, str]
    backends: dict[str, Outcome]
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # why agreement would prove nothing

    @property
    def verdict(self) -> str:
        """ "agree", "mismatch" or "inconclusive"."""
        statuses = {outcome.status for outcome in self.backends.values()}
        ran = {each.status for name, each in self.backends.items() if name not in _NO_BACK_ENDS}
        if "differs" in statuses or {"failed", "agrees"} <= ran:
            return "mismatch"
        return "agree" if "agrees" in ran and not self.doubts else "inconclusive"

    @property
    def ok(self) -> bool:
        return self.verdict == "agree"

    @property
    def first_divergence(self) -> str | None:
        """The earliest node that is wrong on any back end."""
        found = [(o.first_divergence, name) for name, o in self.backends.items()]
        named = [(node.index, f"{name}: {node}") for node, name in found if node]
        return min(named)[1] if named else None

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        head = {"verdict": self.verdict, "ok": self.ok, "first_divergence": self.first_divergence}
        return head | asdict(self)

    def __str__(self) -> str:
        lines = [f"Inputs of {self.model}", *table(list(map(list, self.inputs.items()))), ""]
        rows = [
            [each.name, name, *map(_number, (each.error, each.limit, each.largest)), _mark(each)]
            for name, outcome in self.backends.items()
            for each in outcome.outputs
        ]
        if rows:
            order = {name: place for place, name in enumerate(dict.fromkeys(r[0] for r in rows))}
            rows.sort(key=lambda row: order[row[0]])
            header = ["output", "back end", "largest error", "limit", "largest value", ""]
            lines += ["Against the NumPy reference", *table([header, *rows]), ""]
        states = [[name, each.status, _account(each)] for name, each in self.backends.items()]
        lines += ["Back ends", *table(states), ""]
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join(map(printable, [*lines, *self._conclusion()]))

    def _conclusion(self) -> list[str]:
        if self.ok:
            names = [name for name, each in self.backends.items() if each.status == "agrees"]
            verb = "agree" if len(names) > 1 else "agrees"
            left = [
                n for n, each in self.backends.items() if each.status in ("absent", "unsupported")
            ]
            not_run = f" Not run: {', '.join(left)}." if left else ""
            return [f"OK: {', '.join(names)} {verb} with the reference.{not_run}"]
        if self.verdict == "inconclusive":
            return [f"INCONCLUSIVE: {doubt}" for doubt in self.doubts]
        lines = []
        for name, outcome in self.backends.items():
            if outcome.status == "failed":
                lines.append(f"MISMATCH: {name} fails where others run: {outcome.reason}")
            elif outcome.status == "differs":
                wrong = [f"output {d.name!r}: {d.detail}" for d in outcome.outputs if d.wrong]
                hidden = "an inner node is wrong, though the outputs do not show it"
                lines.append(f"MISMATCH: {name}: {wrong[0] if wrong else hidden}")
                if outcome.first_divergence:
                    lines.append(f"  First to diverge: {outcome.first_divergence}")
        return lines


def table(rows: list[list[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2g}" if value < 10 else f"{value:.3g}"


def _mark(difference: Difference) -> str:
    if difference.wrong:
        return f"{difference.wrong:,} of {difference.size:,} DIFFER"
    return "ok" if difference.compared else "not compared"


def _account(outcome: Outcome) -> str:
    count = outcome.nodes_checked
    nodes = f"{count:,} node{'s' * (count > 1)} also checked alone" if count else ""
    return "; ".join(filter(None, [outcome.reason, nodes]))
