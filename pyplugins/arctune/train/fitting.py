"""The second phase of `finetune`: makes the candidates, and keeps the best on held-out rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from arctune.errors import ArctuneError
from arctune.inference.scorer import Scored
from arctune.model.backbone import Backbone
from arctune.model.export import CENTRES, Thresholds
from arctune.model.projection import Projection
from arctune.report.results import Candidate, Recipes
from arctune.runtime.executor import explaining_exhaustion
from arctune.train import selection
from arctune.train.calibration import Calibration, calibrate
from arctune.train.candidates import (
    CLASS_MEANS,
    STARTING_MODEL,
    score_untrained,
    untrained_heads,
    untrained_outcomes,
)
from arctune.train.corpus import Corpus
from arctune.train.holding import levelled_centres
from arctune.train.plan import Trial
from arctune.train.recipe import Recipe
from arctune.train.selection import Outcome
from arctune.train.split import Split
from arctune.train.training import Training
from arctune.train.untrained import UntrainedHead

_NOTHING_TO_GAIN = 0.995


@dataclass(frozen=True)
class Fitted:
    """The model that was chosen. `centres` are this rank's, and `score` is as `Trainer.score`."""

    name: str
    recipe: Recipe
    backbone: Backbone
    projection: Projection | None
    centres: np.ndarray
    thresholds: Thresholds
    score: Callable[[np.ndarray], Scored]


class Fitting:
    """Goes on from the job's state. `training` is the trial that ran last, if one has."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus, self._job, self._run = corpus, corpus.job, corpus.job.state
        self._trials = corpus.job.plan.trials
        self._untrained_error: float | None = None
        self.training: Training | None = None

    def fit(self) -> Fitted:
        """A trial whose refit fails is struck off, and the others are compared again."""
        run, names = self._run, [trial.name for trial in self._trials]
        if run.trials[run.current].refitting and not run.trials[run.current].failed:
            return self._trained_model(run.current) or self.fit()
        chosen = self._compare() if self._corpus.split.fold_count else self._choose_unchecked()
        if chosen in names:
            return self._trained_model(names.index(chosen)) or self.fit()
        heads = untrained_heads(self._corpus, self._corpus.split.fold_count)
        return self._closed_form(chosen, next(head for name, head in heads if name == chosen))

    def _closed_form(self, name: str, head: UntrainedHead) -> Fitted:
        job, score = self._job, partial(score_untrained, self._corpus, head)
        thresholds = self._thresholds(name)
        return Fitted(
            name, job.recipe, job.backbone, head.projection, head.centres, thresholds, score
        )

    def split_of(self, number: int) -> Split:
        """Only the last trial's weights are at hand when all have run, and only until another's
        refit is tried. The others are refitted."""
        trial, split = self._trials[number], self._corpus.split
        own = split.first(trial.most_folds)
        must = trial.is_speculative or number + 1 < len(self._trials) or own is not split
        must |= any(state.failed for state in self._run.trials[:number])
        return own.refitted() if must and own.fold_count else own

    def recipes(self, kept: str) -> Recipes | None:
        split, names = self._corpus.split, [trial.name for trial in self._trials]
        tried = [Candidate(name, share, name == kept) for name, share in self._run.candidates]
        refitted = (
            self.split_of(names.index(kept)).refit[0] if kept in names else kept != STARTING_MODEL
        )
        rows = len(np.unique(split.rows))
        return Recipes(tried, rows, split.fold_count, bool(refitted)) if tried else None

    def _compare(self) -> str:
        split, labels, run = self._corpus.split, self._corpus.labels, self._run
        outcomes = untrained_outcomes(self._corpus)
        shares = {
            name: selection.accuracy(split, labels, o.classes) for name, o in outcomes.items()
        }
        baseline = next(iter(outcomes))
        self._untrained_error = 1 - shares[baseline]
        chosen, splits = selection.select(outcomes, split, labels), dict.fromkeys(outcomes, split)
        for number, trial in enumerate(self._trials):
            solved = trial.is_speculative and shares[chosen] >= _NOTHING_TO_GAIN
            if solved or not trial.recipe.epochs or (found := self._outcome(number)) is None:
                continue
            own = splits[trial.name] = self.split_of(number)
            rivals = [outcomes[name].first(own) for name in (baseline, chosen)]
            outcomes[trial.name] = found
            # On fewer folds, it is set beside the others by its lead on those.
            lead = selection.accuracy(own, labels, found.classes)
            lead -= selection.accuracy(own, labels, rivals[1].classes)
            shares[trial.name] = min(max(shares[chosen] + lead, 0.0), 1.0)
            held, contested = self._holds(trial), len(self._trials) > 1
            if not (trial.asked_for or trial.weights or held):
                chosen = selection.select(outcomes, split, labels)
            elif selection.holds_up(
                found, rivals[0], rivals[1], own, labels, trial.asked_for, contested, held
            ):
                chosen = trial.name
        run.candidates = list(shares.items())
        run.calibration = self._calibration(chosen, outcomes, splits[chosen], baseline)
        return chosen

    def _choose_unchecked(self) -> str:
        job, last = self._job, len(self._trials) - 1
        baseline = STARTING_MODEL if job.start else CLASS_MEANS
        number = last if self._trials[last].asked_for else 0
        trial, with_rows = self._trials[number], self._corpus.classes_with_rows
        safe = trial.asked_for and not (job.start and with_rows < len(job.inputs.data.classes))
        trains = bool(trial.recipe.epochs) and (
            safe or self._holds(trial) or not job.recipe.validation
        )
        if job.recipe.validation:
            kept = f"Kept: {baseline}; --validation 0 trains regardless."
            kept = "The model is unchecked." if trains else kept
            self._run.notes = [f"No class has two different rows, so none was held out. {kept}"]
        if not trains:
            return baseline
        self._open(number).run_folds()
        return trial.name

    def _holds(self, trial: Trial) -> bool:
        """Whether the trial leaves the scores of the classes without rows as they are."""
        recipe = trial.recipe
        only_centres = recipe.tune == "head" and not trial.weights and recipe.rules > 1
        return only_centres and self._job.lacks_rows

    def _is_held(self, chosen: str) -> bool:
        """The same of any candidate."""
        if chosen == STARTING_MODEL:
            return self._job.lacks_rows
        return any(trial.name == chosen and self._holds(trial) for trial in self._trials)

    def _outcome(self, number: int) -> Outcome | None:
        """A trial that nobody asked for may fail, and cost nothing but its time."""
        trial, state = self._trials[number], self._run.trials[number]
        if state.result or state.failed:
            return None if state.failed else state.result
        try:
            with explaining_exhaustion():
                training = self._open(number)
                state.result = training.run_folds()
        except Exception as error:
            alone = self._job.world.size == 1 and not self._job.saved
            if not (trial.is_speculative and alone and _is_the_devices(error)):
                raise
            state.failed, self.training = True, None
            self._run.notes.append(f"Training the backbone was given up: {error!s:.300}")
            return None
        if number + 1 < len(self._trials):  # which may take long to get to its first step
            training.trainer.save()
        return state.result

    def _open(self, number: int) -> Training:
        run, saved = self._run, self._job.saved
        if self.training and run.current == number:
            return self.training
        if run.current != number:
            saved.clear()
        self.training, run.current = None, number
        self.training = Training(
            self._corpus,
            self._trials[number],
            self.split_of(number),
            run.trials[number],
            saved,
            self._untrained_error,
        )
        saved.clear()
        return self.training

    def _refit(self, number: int) -> bool:
        """Whether it stands. Two trainings differ by chance, so it may lose half of its lead."""
        run, name, notes = self._run, self._trials[number].name, self._job.notes
        shares = dict(run.candidates)
        lead = shares.pop(name, 0.0) - max(shares.values(), default=0.0)
        found, loss = self._open(number).refit(bearable := max(lead / 2, 0))
        if loss > bearable:
            run.trials[number].failed, self.training = True, None
            run.notes.append(f"Training on all rows diverged, so {name} was given up.")
            return False
        if run.trials[number].slowed:
            notes.append("Training on all rows diverged, and ran again more slowly.")
        if loss:
            notes.append(
                f"Trained on all rows, the model is {100 * loss:.1f} points below its held-out "
                "accuracy on the same rows. Another --seed may do better."
            )
        if run.calibration and self._job.recipe.rules > 1:
            run.calibration = run.calibration.lowered_to(found.scores, self.split_of(number))
        return True

    def _trained_model(self, number: int) -> Fitted | None:
        training, split, run = self._open(number), self.split_of(number), self._run
        name = self._trials[number].name
        if split.fold_count and split.refit[0] and not self._refit(number):
            return None
        weights = training.trainer.final_weights()
        if self._holds(self._trials[number]):
            centres = levelled_centres(self._corpus, weights[CENTRES])
            if centres is not None:  # so the held-out rows' scores no longer hold
                run.calibration = None
                return self._closed_form(name, UntrainedHead(None, centres))
        backbone, projection = training.network.merged(weights)
        thresholds = self._thresholds(name)
        return Fitted(
            name,
            self._trials[number].recipe,
            backbone,
            projection,
            weights[CENTRES],
            thresholds,
            training.score,
        )

    def _calibration(
        self, chosen: str, outcomes: dict[str, Outcome], split: Split, baseline: str
    ) -> Calibration | None:
        start, labels = self._job.start, self._corpus.labels
        if start and chosen != CLASS_MEANS:
            before, held = outcomes[baseline].first(split), self._is_held(chosen)
            return start.calibration(outcomes[chosen], before, split, labels, held)
        trained = any(trial.name == chosen for trial in self._trials)
        return calibrate(outcomes[chosen], split, labels, bool(split.refit[0]) or not trained)

    def _thresholds(self, chosen: str) -> Thresholds:
        job, corpus, calibration = self._job, self._corpus, self._run.calibration
        sizes = corpus.split.class_sizes(corpus.labels)
        if job.start and chosen != CLASS_MEANS:
            data, moved = job.inputs.data, chosen != STARTING_MODEL
            thresholds = job.start.calibrated(calibration, sizes, moved, self._is_held(chosen))
            return job.start.with_few_rows(thresholds, data, corpus.untrained, moved)
        if calibration is None:
            job.notes.append("Too few rows were held out, so there is no threshold.")
            return Thresholds()
        return calibration.thresholds(job.inputs.data.classes, sizes)


def _is_the_devices(error: Exception) -> bool:
    """Rather than a slip of ours. ONNX Runtime's errors have no common base."""
    known = isinstance(error, ArctuneError | MemoryError | RuntimeError)
    return known or type(error).__module__.startswith("onnxruntime")
