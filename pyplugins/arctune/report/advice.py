"""What to try next. Each piece of advice needs evidence from the run."""

from __future__ import annotations

import numpy as np

from arctune.data.dataset import Dataset
from arctune.data.inputs import Inputs
from arctune.data.labels import listed
from arctune.report.results import Results

_FEW_ROWS, _RARE_SHARE = 10, 0.1  # of the mean class
_LITTLE_TO_GAIN = 0.99
_LEAST_CONFUSED, _CONFUSED_SHARE = 5, 0.25


def next_steps(results: Results, train: Inputs | None = None) -> list[str]:
    """`train` is the training data, where it is at hand."""
    steps = [_suspects(results), _confused(results)]
    if not _nearly_perfect(results):
        if train:
            steps += [_rare_classes(results, train.data), train.preprocessor.advice(train.data)]
        steps.append(_untried(results))
    return [step for step in steps if step]


def _nearly_perfect(results: Results) -> bool:
    if results.classification and results.classification.balanced_accuracy is not None:
        return results.classification.balanced_accuracy >= _LITTLE_TO_GAIN
    recipes = results.recipes.tried if results.recipes else ()
    return any(recipe.kept and recipe.accuracy >= _LITTLE_TO_GAIN for recipe in recipes)


def _suspects(results: Results) -> str | None:
    if not (found := results.suspects) or not found.count:
        return None
    rows = f"{found.count:,} training rows that look"
    rows = "training row that looks" if found.count == 1 else rows
    return f"Check the {rows} mislabelled. Correct any wrong label, and train again."


def _confused(results: Results) -> str | None:
    for pair in results.classification.confusions if results.classification else ():
        if pair.count >= max(_LEAST_CONFUSED, _CONFUSED_SHARE * pair.rows):
            return (
                f"{pair.count:,} of the {pair.rows:,} rows of {listed([pair.actual])} were taken "
                f"for {listed([pair.predicted])}. Add training rows that tell the two apart, or "
                "merge them if they mean the same."
            )
    return None


def _rare_classes(results: Results, data: Dataset) -> str | None:
    assert data.labels is not None
    sizes = np.bincount(data.labels)
    few = max(_FEW_ROWS, int(_RARE_SHARE * sizes[sizes > 0].mean()))
    rare = np.flatnonzero((sizes > 0) & (sizes < few))
    if len(rare) == np.count_nonzero(sizes):
        return f"Add training rows: every class has fewer than {few:,}."
    scored = results.classification.classes if results.classification else ()
    faultless = {found.name for found in scored if found.recall == 1}
    names = [data.classes[number] for number in rare[np.argsort(sizes[rare], kind="stable")]]
    if not (names := [name for name in names if name not in faultless]):
        return None
    return f"Add training rows to the classes with fewer than {few:,}: {listed(names, 5)}."


def _untried(results: Results) -> str | None:
    if not (untried := results.facts.get("untried")):
        return None
    gpu = " or a GPU (--device cuda)" * (results.facts.get("device") == "cpu")
    return f"Try a larger --effort{gpu}. The budget left out: {str(untried).rstrip('.')}."
