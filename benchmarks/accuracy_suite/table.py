"""The results as one Markdown table."""

from collections import defaultdict
from statistics import mean, stdev
from typing import Any

from accuracy_suite.tasks import TASKS

Result = dict[str, Any]


def cell(results: list[Result]) -> str:
    finished = [result for result in results if "error" not in result]
    parts = []
    if finished:
        accuracies = [result["accuracy"] for result in finished]
        spread = f" ± {stdev(accuracies):.1f}" if len(finished) > 1 else ""
        seconds = mean(result["seconds"] for result in finished)
        parts.append(f"{mean(accuracies):.1f}{spread} ({seconds:.0f} s, n = {len(finished)})")
    if len(finished) < len(results):
        parts.append(f"{len(results) - len(finished)} failed")
    return ", ".join(parts)


def markdown(results: list[Result]) -> str:
    """A row for each task, device and kind of scored rows; a column for each method."""
    rows: dict[tuple[str, str, str], dict[str, list[Result]]] = {}
    for result in sorted(results, key=lambda result: list(TASKS).index(result["task"])):
        key = TASKS[result["task"]].title, result["device"], result["scored"]
        rows.setdefault(key, defaultdict(list))[result["method"]].append(result)
    methods = sorted({r["method"] for r in results}, key=lambda m: ("arctune" not in m, m))
    lines = [["Task", "Device", "Scored on", *methods], ["---"] * (3 + len(methods))]
    lines += [[*key, *(cell(cells[method]) for method in methods)] for key, cells in rows.items()]
    note = (
        "Accuracy in percent: the mean and standard deviation of n draws. arctune's time is its "
        "whole command; a peer's starts once its libraries and backbone are loaded."
    )
    if any(result["jobs"] > 1 for result in results):
        note += " Runs shared the machine, so their times are not comparable."
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", note])
