"""When a step sees a sample of the classes without being asked to."""

from dataclasses import replace

from arctune.data import Dataset
from arctune.train.plan import Plan
from arctune.train.recipe import Recipe

USUAL_RATE = 0.1  # at which Partial FC's authors found no loss of accuracy
_LONGEST_SECONDS = 2 * 3600
_FEWEST_CLASSES = 20_000
# Rows * classes * width of a full head in a second, by whether it is on a GPU. Fixed, so that the
# same command makes the same model: two cores, and a GPU a fraction as fast as an H100.
_HEAD_SPEED = {False: 1.4e10, True: 5e12}


def automatic_rate(recipe: Recipe, data: Dataset, width: int, for_gpu: bool) -> float | None:
    """None where the steps see all classes."""
    classes = len(data.classes)
    if classes < _FEWEST_CLASSES or data.has_soft_labels or not _can_sample(recipe):
        return None
    seconds = recipe.epochs * len(data) * classes * width / _HEAD_SPEED[for_gpu]
    return USUAL_RATE if seconds > _LONGEST_SECONDS else None


def sampling(plan: Plan, rate: float) -> Plan:
    trials = [
        replace(t, recipe=replace(t.recipe, sample_rate=rate)) if _can_sample(t.recipe) else t
        for t in plan.trials
    ]
    return replace(plan, trials=trials)


def sampling_note(rate: float) -> str:
    return (
        f"Each step saw its batch's classes and {rate:.0%} of the others, as all would take hours. "
        "--sample-rate 1 uses all."
    )


def _can_sample(recipe: Recipe) -> bool:
    return recipe.sub_centres == recipe.accumulate == 1
