"""The second phase of `finetune`: makes the candidates, and keeps the best on held-out rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from arctune.inference.scorer import Scored, score_embeddings
from arctune.model.backbone import Backbone
from arctune.model.export import CENTRES, Thresholds
from arctune.model.projection import Projection, linear_projection
from arctune.report import class_means
from arctune.report.similarity import unit_rows
from arctune.train import selection
from arctune.train.calibration import calibrate, class_sizes
from arctune.train.checkpoint import damaged
from arctune.train.head import Head, starting_centres
from arctune.train.network import Network
from arctune.train.preparation import Job
from arctune.train.program import build_program
from arctune.train.runners import EvaluationRunner, StepRunner
from arctune.train.selection import Outcome
from arctune.train.split import Split, make_split
from arctune.train.step import StepOptions
from arctune.train.trainer import SPLIT, Trainer
from arctune.train.untrained import UntrainedHead, means_of, resizing, whitened_heads

TRAINED, CLASS_MEANS, STARTING_MODEL = "trained", "class means", "starting model"


@dataclass(frozen=True)
class Fitted:
    """The model that was chosen. `centres` are this rank's, and `score` is as `Trainer.score`."""

    name: str
    backbone: Backbone
    projection: Projection | None
    centres: np.ndarray
    thresholds: Thresholds
    score: Callable[[np.ndarray], Scored]


class Fitting:
    """`trainer` is there once `fit` has trained, whether or not its model was chosen."""

    def __init__(self, job: Job, network: Network) -> None:
        assert job.inputs.data.labels is not None
        self._job, self._network, self._labels = job, network, job.inputs.data.labels
        self._split = self._open_split()
        self._baseline = STARTING_MODEL if job.start else CLASS_MEANS
        self.trainer: Trainer | None = None

    def fit(self) -> Fitted:
        recipe, state, split = self._job.recipe, self._job.state, self._split
        if recipe.epochs and (split.fold_count or recipe.insists or not recipe.validation):
            self.trainer = self._open_trainer()
        chosen = TRAINED
        if not state.refitting:
            self._train_folds()
            chosen = self._choose() if split.fold_count else self._choose_unchecked()
        if chosen != TRAINED:
            return self._untrained_model(chosen)
        assert self.trainer
        if split.fold_count and split.refit[0]:
            if not state.refitting:
                self.trainer.next_fold(self._starting_centres(split.fold_count))
            self.trainer.run(self._job.show_progress)
            if state.calibration and recipe.rules > 1:
                scores = self.trainer.score(split.rows).scores
                state.calibration = state.calibration.lowered_to(scores, split)
        weights = {n: self.trainer.runner.executor.read(n) for n in self.trainer.program.weights}
        backbone, projection = self._network.merged(weights)
        thresholds = self._thresholds()
        return Fitted(
            TRAINED, backbone, projection, weights[CENTRES], thresholds, self.trainer.score
        )

    def _open_split(self) -> Split:
        """A resumed run keeps its split, which another device's rounding might change."""
        job, network = self._job, self._network
        names = [name for name in job.saved if name.startswith(SPLIT)]
        if not names:
            return job.world.on_root(
                lambda: make_split(job.inputs.data, network.untrained, network.gain, job.recipe),
                "for the split",
            )
        try:
            tensors = {name.removeprefix(SPLIT): job.saved.pop(name) for name in names}
            return Split.restored(tensors, job.inputs.data)
        except (TypeError, ValueError) as error:
            raise damaged(job.checkpointer.path, error) from error

    def _open_trainer(self) -> Trainer:
        job, network, recipe = self._job, self._network, self._job.recipe
        options = StepOptions(
            batch_size=recipe.batch_size,
            accumulate=recipe.accumulate > 1,
            clip=recipe.clip,
            half=recipe.precision == "float16",
            device=job.device,
            sample_rate=recipe.sample_rate,
        )
        head = Head.of(recipe, job.shard, job.inputs.data.has_soft_labels)
        centres, groups = self._starting_centres(job.state.fold), network.parameter_groups(recipe)
        augmenter = network.examples.augmenter
        program = build_program(network.model, head, centres.shape, groups, options, augmenter)
        # A backbone may hold any op, and not all of ONNX Runtime's kernels survive a replay.
        capture = job.shard.ranks == 1 and not (network.backbone_weights or augmenter)
        runner = StepRunner(program.step, centres, job.device, capture)
        evaluation = EvaluationRunner(program, runner.executor, job.device)
        trainer = Trainer(
            program,
            runner,
            evaluation,
            network.examples,
            recipe,
            self._split,
            job.shard,
            job.state,
            job.checkpointer,
        )
        if job.saved:
            trainer.restore(job.saved)
        return trainer

    def _train_folds(self) -> None:
        state = self._job.state
        while self.trainer:
            self.trainer.run(self._job.show_progress)
            if state.fold + 1 >= self._split.fold_count:
                return
            self.trainer.next_fold(self._starting_centres(state.fold + 1))

    def _choose(self) -> str:
        job, split, labels = self._job, self._split, self._labels
        found: dict[str, list[Outcome]] = {}
        for fold in range(split.fold_count):
            for name, head in self._untrained_heads(fold):
                scored = self._score(head, split.rows[split.places(fold)])
                found.setdefault(name, []).append(Outcome(*scored[:2]))
        outcomes = {name: Outcome.joined(folds) for name, folds in found.items()}
        if self.trainer:
            outcomes[TRAINED] = self.trainer.held_out_outcome()
        chosen = selection.select(outcomes, split, labels, TRAINED if job.recipe.insists else None)

        on_all_rows = chosen != TRAINED or bool(split.refit[0])
        if job.start:
            calibration = job.start.calibration(
                outcomes[chosen], outcomes[self._baseline], split, labels
            )
        else:
            calibration = calibrate(outcomes[chosen], split, labels, on_all_rows)
        job.state.candidates = [
            (name, selection.accuracy(split, labels, outcome.classes))
            for name, outcome in outcomes.items()
        ]
        shares = ", ".join(f"{name} {share:.1%}" for name, share in job.state.candidates)
        folds = f" in {split.fold_count} folds" * (split.fold_count > 1)
        note = (
            f"On {len(np.unique(split.rows)):,} held-out rows{folds}, the mean accuracy over "
            f"classes was: {shares}. Kept: {chosen}."
        )
        note += " It was trained again with those rows." * (chosen == TRAINED and on_all_rows)
        job.state.calibration, job.state.notes = calibration, [note]
        return chosen

    def _choose_unchecked(self) -> str:
        job = self._job
        if job.recipe.validation:
            kept = (
                "The model is unchecked."
                if self.trainer
                else (f"Kept: {self._baseline}; --validation 0 trains regardless.")
            )
            job.state.notes = [f"No class has two different rows, so none was held out. {kept}"]
        return TRAINED if self.trainer else self._baseline

    def _thresholds(self) -> Thresholds:
        job, calibration = self._job, self._job.state.calibration
        if job.start:
            return job.start.thresholds_after(calibration, job.inputs.data, self._network.untrained)
        if calibration is None:
            job.state.notes.append("Too few rows were held out, so there is no threshold.")
            return Thresholds()
        sizes = class_sizes(self._labels, self._split)
        return calibration.thresholds(job.inputs.data.classes, sizes)

    def _untrained_model(self, chosen: str) -> Fitted:
        heads = self._untrained_heads(self._split.fold_count)
        head = next(head for name, head in heads if name == chosen)
        return Fitted(
            chosen,
            self._network.backbone,
            head.projection,
            head.centres,
            self._thresholds(),
            lambda rows: self._score(head, rows),
        )

    def _untrained_heads(self, fold: int) -> Iterator[tuple[str, UntrainedHead]]:
        """From a fold's training rows, with this rank's centres. The baseline comes first."""
        job, network, labels, seed = self._job, self._network, self._labels, self._job.recipe.seed
        rows, own = self._split.training_rows(fold, len(labels)), job.shard.classes
        if job.start:
            yield STARTING_MODEL, UntrainedHead(None, self._starting_centres(fold))
            return
        centres, projection = means_of(network.untrained, labels, rows, own, seed), None
        if network.width != centres.shape[1]:
            everyones = (
                job.world.gather_rows(centres) if network.width < centres.shape[1] else centres
            )
            matrix = job.world.on_root(
                lambda: resizing(everyones, network.width, seed), "for the head"
            )
            centres, projection = centres @ matrix, linear_projection(matrix)
        yield CLASS_MEANS, UntrainedHead(projection, centres)

        if network.projection:
            sizes = class_sizes(labels[rows], self._split)
            given = (network.untrained, labels, rows, sizes, network.gain, network.width, seed)
            for name, head in job.world.on_root(
                lambda: list(whitened_heads(*given)), "for the head"
            ):
                yield name, UntrainedHead(head.projection, head.centres[own.start : own.stop])

    def _score(self, head: UntrainedHead, rows: np.ndarray) -> Scored:
        job, embeddings = self._job, self._network.embed(head.projection, rows)[:]
        centres = head.centres.reshape(len(job.shard.classes), -1, head.centres.shape[1])
        classes, scores = score_embeddings(embeddings, centres, device=job.session_device)
        best = job.world.best_classes(job.shard, classes[:, 0], scores[:, 0])
        return Scored(*best, unit_rows(embeddings))

    def _starting_centres(self, fold: int) -> np.ndarray:
        """Those of the classifier that the run starts from, then the other classes' means."""
        job, network, labels, classes = (
            self._job,
            self._network,
            self._labels,
            self._job.shard.classes,
        )
        rows = self._split.training_rows(fold, len(labels))
        given = job.start.centres[classes.start : classes.stop] if job.start else None
        new = classes if given is None else classes[len(given) :]
        own = rows[(labels[rows] >= new.start) & (labels[rows] < new.stop)]
        means = class_means(
            network.embed(network.projection, own), labels[own] - new.start, len(new)
        )[:]
        centres = starting_centres(means, job.recipe.sub_centres, job.recipe.seed + new.start)
        if given is None:
            return centres
        return np.concatenate([given.reshape(-1, network.width), centres])
