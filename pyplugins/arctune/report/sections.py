"""The report's words and tables, which the terminal and the page share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from arctune.report.accuracy import Gain
from arctune.report.examples import Example
from arctune.report.pairs import Verification
from arctune.report.preprocessing import described
from arctune.report.results import Results


@dataclass(frozen=True)
class Section:
    """A table whose first `text_columns` columns are words, and the rest numbers."""

    title: str
    caption: str
    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()
    text_columns: int = 1


@dataclass(frozen=True)
class Listing:
    """The first of `count` rows of the user's data. `verb` stands before the other class."""

    title: str
    caption: str
    examples: Sequence[Example]
    count: int
    verb: str


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.2%}"


def rate(share: float) -> str:
    return f"{100 * share:.4f}".rstrip("0").rstrip(".") + "%"


def accuracies(report: Results) -> list[tuple[str, float]]:
    rows = [] if report.accuracy is None else [("This model", report.accuracy)]
    if report.baselines is not None:
        rows.append(("Nearest neighbour, untrained", report.baselines.nearest_neighbour))
        rows.append(("Nearest class mean, untrained", report.baselines.nearest_class_mean))
    return rows


def _verdict(gain: Gain) -> str:
    evidence = f"it alone is right on {gain.won:,} rows, and the baseline alone on {gain.lost:,}"
    if not gain.won + gain.lost:
        return "The model and the better baseline are right on the same rows."
    if not gain.is_clear:
        return f"The model is within the noise of the better baseline: {evidence}."
    side = "above" if gain.difference > 0 else "below"
    points = f"{100 * abs(gain.difference):.2f} points"
    return f"The model is {points} {side} the better baseline: {evidence}."


def accuracy_section(report: Results) -> Section | None:
    scored, base = report.classification, report.baselines
    if scored is None or scored.accuracy is None or scored.interval is None:
        return None
    low, high = scored.interval
    where = f" of {report.measured_on}" if report.measured_on else ""
    words = [f"On {scored.rows:,} rows{where}; 95% interval {low:.1%} to {high:.1%}."]
    if abs((scored.balanced_accuracy or 0) - scored.accuracy) >= 0.01:
        words.append(f"The mean over classes is {percent(scored.balanced_accuracy)}.")
    if scored.unseen_rows:
        words.append(f"{scored.unseen_rows:,} rows of unseen classes are not counted here.")
    if base is not None and base.gain is not None:
        words.append(_verdict(base.gain))
    if base is not None and base.sampled:
        words.append(f"The baselines used a sample of {base.rows:,} rows.")
    rows = [(name, percent(share)) for name, share in accuracies(report)]
    return Section("Accuracy", " ".join(words), rows)


def confusion_section(report: Results) -> Section | None:
    if report.classification is None or not report.classification.confusions:
        return None
    rows = [
        (pair.actual, pair.predicted, f"{pair.count:,} of {pair.rows:,}")
        for pair in report.classification.confusions
    ]
    return Section("Most confused classes", "", rows, ("Actual", "Taken for", "Rows"), 2)


def class_section(report: Results, most: int) -> Section | None:
    if (scored := report.classification) is None or not scored.classes:
        return None
    rows = [
        (found.name, percent(found.precision), percent(found.recall), f"{found.rows:,}")
        for found in scored.classes[:most]
    ]
    caption = "The worst come first."
    if len(rows) < scored.class_count:
        caption = f"The worst {len(rows):,} of {scored.class_count:,} classes."
    return Section("Classes", caption, rows, ("Class", "Precision", "Recall", "Rows"))


def mistake_listing(report: Results) -> Listing | None:
    if not report.mistakes or (scored := report.classification) is None:
        return None
    count = round(scored.rows * (1 - (scored.accuracy or 0)))
    caption = "The wrong answers with the highest scores. Some may be wrong labels."
    return Listing("Worst mistakes", caption, report.mistakes, count, "taken for")


def suspect_listing(report: Results) -> Listing | None:
    if (found := report.suspects) is None or not found.count:
        return None
    caption = "Each lies among rows of another class, as the untrained backbone sees them."
    if found.checked < found.rows:
        caption += f" {found.checked:,} of the {found.rows:,} rows were checked."
    title = "Training rows that look mislabelled"
    return Listing(title, caption, found.examples, found.count, "looks like")


def recipe_section(report: Results) -> Section | None:
    if (found := report.recipes) is None:
        return None
    rows = [(each.name, "kept" * each.kept, percent(each.accuracy)) for each in found.tried]
    folds = f" in {found.folds} folds" * (found.folds > 1)
    caption = f"The mean accuracy over classes, on {found.rows:,} held-out rows{folds}."
    if any(each.kept and each.accuracy < b.accuracy for each in found.tried for b in found.tried):
        caption += " A higher score that may be chance is passed over."
    caption += " The one kept was then fitted to all rows." * found.refitted
    return Section("Recipes tried", caption, rows, text_columns=2)


def preprocessing_section(report: Results) -> Section | None:
    if report.preprocessing is None:
        return None
    return Section("Preprocessing", "", described(report.preprocessing), text_columns=2)


def verifications(report: Results) -> list[tuple[str, Verification]]:
    named = (("This model", report.verification), ("Untrained", report.verification_before))
    return [(name, result) for name, result in named if result is not None]


def verification_section(report: Results) -> Section | None:
    if report.verification is None:
        return None
    main, results = report.verification, [result for _, result in verifications(report)]
    rows = [("Equal error rate", *(percent(result.equal_error_rate) for result in results))]
    accepts = [
        {point.false_accept_rate: point.true_accept_rate for point in result.operating_points}
        for result in results
    ]
    for false_accepts in accepts[0]:
        shares = (percent(found.get(false_accepts)) for found in accepts)
        rows.append((f"True accepts at {rate(false_accepts)} false accepts", *shares))
    rows.append(("Area under the ROC", *(f"{result.auc:.4f}" for result in results)))
    caption = (
        f"Are two examples of one class? {main.genuine_pairs:,} matching and "
        f"{main.impostor_pairs:,} other pairs from {'a sample of ' * main.sampled}"
        f"{main.classes:,} classes that were not trained on."
    )
    return Section("Unseen classes", caption, rows, ("", *(n for n, _ in verifications(report))))


def rejection_section(report: Results) -> Section | None:
    if (found := report.rejection) is None:
        return None
    shares = (
        ("Known rows accepted", found.known_accepted),
        ("Accuracy on those", found.accuracy_when_accepted),
        ("Unknown rows rejected", found.unknown_rejected),
    )
    caption = f"An input is unknown if its best score is below {found.threshold:.4f}."
    if not found.unknown_rows:
        caption += " The data has no unknown inputs to test this on."
    rows = [(name, percent(share)) for name, share in shares if share is not None]
    return Section("Rejection", caption, rows)


def _fact(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def facts_section(report: Results) -> Section | None:
    rows = [
        (name.replace("_", " "), _fact(value))
        for name, value in report.facts.items()
        if value is not None
    ]
    return Section("Run", "", rows, text_columns=2) if rows else None
