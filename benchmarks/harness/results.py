"""Measurements, and their table and chart."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Result:
    op: str
    dtype: str
    shape: tuple[int, ...] | str  # or the name of a list of tensors
    floor: float  # microseconds, as are the times
    times: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def best_peer(self) -> str | None:
        peers = [name for name in self.times if name != "arctune"]
        return min(peers, key=self.times.__getitem__, default=None)


def table_head(contenders: list[str]) -> str:
    names = ["Op", "Type", "Shape", "Floor", *contenders, "Over floor", "Over best peer"]
    return f"| {' | '.join(names)} |\n|{'---|' * len(names)}"


def table_row(result: Result, contenders: list[str]) -> str:
    ours, peer = result.times["arctune"], result.best_peer
    times = [
        f"{result.times[name]:.0f}" if name in result.times else "fails" * (name in result.failures)
        for name in contenders
    ]
    shape = result.shape if isinstance(result.shape, str) else " x ".join(map(str, result.shape))
    cells = [result.op, result.dtype, shape, f"{result.floor:.0f}"]
    ratios = [f"{ours / result.floor:.2f}", f"{ours / result.times[peer]:.2f}" if peer else ""]
    return f"| {' | '.join(cells + times + ratios)} |"


def draw_chart(results: list[Result], title: str, path: Path) -> None:
    """Time over the floor against the row width: arctune, and the best peer at each width."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter

    rows = [r for r in results if len(r.shape) == 2 and "Adagrad" not in r.op]
    names = list(dict.fromkeys(r.op for r in rows))
    if not names:
        return
    columns = min(len(names), 4)
    lines = -(-len(names) // columns)
    figure = Figure(figsize=(3.4 * columns, 2.8 * lines + 0.5), layout="constrained")
    panels = figure.subplots(lines, columns, squeeze=False, sharey=True).ravel()
    for panel, name in zip(panels, names, strict=False):
        for colour, dtype in enumerate(dict.fromkeys(r.dtype for r in rows)):
            own = sorted(
                (r for r in rows if (r.op, r.dtype) == (name, dtype)), key=lambda r: r.shape[1]
            )
            ours = [(r.shape[1], r.times["arctune"] / r.floor) for r in own]
            peers = [(r.shape[1], r.times[r.best_peer] / r.floor) for r in own if r.best_peer]
            for points, style, label in ((ours, "-o", "arctune"), (peers, ":", "best peer")):
                if points:
                    widths, ratios = zip(*points, strict=True)
                    panel.loglog(
                        widths, ratios, f"C{colour}{style}", ms=3, label=f"{label}, {dtype}"
                    )
        panel.set(title=name, xlabel="row width", ylim=(0.8, 16))
        panel.set_yticks([1, 2, 4, 8, 16], ["1", "2", "4", "8", "16"])
        panel.yaxis.set_minor_formatter(NullFormatter())
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("time / floor")
    panels[0].legend(fontsize=8)
    figure.suptitle(title)
    figure.savefig(path, dpi=80)
