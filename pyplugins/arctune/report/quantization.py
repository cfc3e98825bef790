"""What `quantize` changed."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from arctune.report.escaping import printable


@dataclass(frozen=True)
class Measures:
    """One model's figures. None is what there was nothing to measure on.

    Attributes:
        size: In bytes, with any external data.
        milliseconds: The graph's time for one row.
        rows_per_second: Over all the data, with reading and preprocessing.
        accuracy: On the rows of the model's classes.
        accepted: The share of the rows that reach the threshold.
    """

    size: int
    milliseconds: float
    rows_per_second: float | None
    accuracy: float | None
    threshold: float | None
    accepted: float | None


@dataclass(frozen=True)
class Quantization:
    """A model before and after `quantize`.

    Attributes:
        method: What was done, in words.
        rows: The rows of data that were compared; 0 if made-up inputs stood in.
        agreement: The share of those that keep their best class.
        cosine: The mean cosine between an input's two embeddings.
    """

    method: str
    before: Measures
    after: Measures
    rows: int
    agreement: float | None
    cosine: float
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_text(self) -> str:
        lines = [self.method, "", f"{'':20}{'before':>12}{'after':>12}"]
        for title, name, shown in _ROWS:
            pair = getattr(self.before, name), getattr(self.after, name)
            if None not in pair:
                lines.append(f"{title:20}{shown(pair[0]):>12}{shown(pair[1]):>12}")
        lines[3] += f"  ({self.after.size / self.before.size:.1%})"
        if self.agreement is None:
            lines += ["", f"On made-up inputs, the embeddings' mean cosine is {self.cosine:.4f}."]
        else:
            same = f"{self.agreement:.2%} of {self.rows:,} rows keep their class"
            lines += ["", f"{same}, and their embeddings' mean cosine is {self.cosine:.4f}."]
        return "\n".join([*lines, *map(printable, self.notes)])


_ROWS = (
    (
        "size",
        "size",
        lambda size: f"{size / 1e6:,.1f} MB" if size > 1e6 else f"{size / 1e3:.1f} kB",
    ),
    ("one row", "milliseconds", "{:,.2f} ms".format),
    ("rows a second", "rows_per_second", "{:,.0f}".format),
    ("accuracy", "accuracy", "{:.2%}".format),
    ("threshold", "threshold", "{:.4f}".format),
    ("rows accepted", "accepted", "{:.2%}".format),
)
