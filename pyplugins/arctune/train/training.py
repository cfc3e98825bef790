"""One trial from its first fold to its refit."""

import numpy as np

from arctune.inference.scorer import Scored
from arctune.model.projection import Projection
from arctune.train import selection
from arctune.train.capture import length_buckets
from arctune.train.corpus import Corpus
from arctune.train.examples import Examples
from arctune.train.for_tensorrt import batch_shapes
from arctune.train.head import Head, starting_centres
from arctune.train.holding import hold_centres
from arctune.train.network import build_network
from arctune.train.plan import Trial
from arctune.train.program import build_program
from arctune.train.rate_probe import BACKBONE_RATE, highest_rate, probe_rate, wanted_drift
from arctune.train.runners import EvaluationRunner, StepRunner
from arctune.train.selection import Outcome
from arctune.train.split import Split
from arctune.train.step import StepOptions
from arctune.train.trainer import Trainer
from arctune.train.trainer_state import TrainerState

_PROBED_ROWS = 32
_SLOWER = 3


class Training:
    """Opening it builds the program, and puts it where `state` and the `saved` tensors say."""

    def __init__(
        self,
        corpus: Corpus,
        trial: Trial,
        split: Split,
        state: TrainerState,
        saved: dict[str, np.ndarray],
        untrained_error: float | None,
    ) -> None:
        job, recipe = corpus.job, trial.recipe
        self._corpus, self._split, self._state = corpus, split, state
        self.network = network = build_network(corpus, trial)
        options = StepOptions(
            batch_size=recipe.batch_size,
            accumulate=recipe.accumulate > 1,
            clip=recipe.clip,
            half=recipe.precision == "float16",
            device=job.device,
            sample_rate=recipe.sample_rate,
            adversarial=recipe.adversarial,
            row_wise=job.row_wise,
        )
        head = Head.of(recipe, job.shard, job.inputs.data.has_soft_labels)
        centres, augmenter = self._centres(state.fold), network.examples.augmenter
        groups = network.parameter_groups()
        program = build_program(
            network.model, head, centres.shape, groups, options, augmenter, network.in_training
        )
        hold_centres(program.step, corpus, recipe, groups[-1])
        probes = BACKBONE_RATE in program.step.buffers
        on_tensorrt = job.device.startswith("tensorrt")
        has_backbone = bool(network.backbone_weights or augmenter)
        capture = job.shard.ranks == 1 and not (on_tensorrt and has_backbone)
        shapes = batch_shapes(program.step, network.examples) if on_tensorrt else None
        runner = StepRunner(
            program.step, centres.copy() if probes else centres, job.device, capture, shapes
        )
        if capture and job.device.startswith("cuda") and not program.step.is_static:
            _capture_buckets(runner, network.examples, recipe.batch_size, centres)
        evaluation = EvaluationRunner(program, runner.executor, job.device)
        self.trainer = Trainer(
            program,
            runner,
            evaluation,
            network.examples,
            corpus.trusted,
            recipe,
            split,
            job.shard,
            state,
            job.checkpointer,
        )
        if probes and state.backbone_rate is None:
            drift = wanted_drift(job, trial, untrained_error)
            state.backbone_rate = min(self._probe(centres, drift), highest_rate(job, trial))
        if probes:
            self._write_rate()
        if saved:
            self.trainer.restore(saved)

    def run_folds(self) -> Outcome | None:
        """What the best epoch made of the held-out rows, if there are any."""
        state, split = self._state, self._split
        self.trainer.run(self._corpus.job.show_progress)
        while state.fold + 1 < split.fold_count:
            self.trainer.next_fold(self._centres(state.fold + 1))
            self.trainer.run(self._corpus.job.show_progress)
        if split.fold_count < 2:
            return self.trainer.best_outcome() if split.fold_count else None
        state.best_epoch = selection.best_epoch([a or 0 for _, a in state.history(split)], split)
        return Outcome.joined(epochs[state.best_epoch - 1] for epochs in state.outcomes)

    def refit(self, bearable: float) -> tuple[Outcome, float]:
        """Trains on all rows, up to the best epoch. Returns what that makes of the held-out ones,
        and its clear loss there.

        A refit may diverge where its folds did not. It gets a slower try if its rate was probed.
        If that is worse still, and the first one's loss was `bearable`, the first is repeated.
        """
        state, split, corpus = self._state, self._split, self._corpus
        if not state.refitting:
            self.trainer.next_fold(self._centres(split.fold_count))
        self.trainer.run(corpus.job.show_progress)
        found, folds = Outcome(*self.score(split.rows)[:2]), state.result
        loss = selection.clear_loss(found, folds, split, corpus.labels) if folds else 0.0
        if not loss or state.backbone_rate is None:
            return found, loss
        if not (state.slowed or state.first_loss):
            state.backbone_rate, state.first_loss = state.backbone_rate / _SLOWER, loss
        elif state.slowed and 0 < state.first_loss < loss and state.first_loss <= bearable:
            state.backbone_rate *= _SLOWER
        else:
            return found, loss
        state.slowed, state.step = not state.slowed, 0
        self.trainer.runner.restart(self._centres(split.fold_count))
        self._write_rate()
        return self.refit(bearable)

    def score(self, rows: np.ndarray) -> Scored:
        return self.trainer.score(rows)

    def weights(self) -> dict[str, np.ndarray]:
        """Not copies, as training is over."""
        trainer = self.trainer
        return {name: trainer.runner.executor.view(name) for name in trainer.program.weights}

    def _write_rate(self) -> None:
        rate = np.full(1, self._state.backbone_rate, np.float32)
        self.trainer.runner.executor.write(BACKBONE_RATE, rate)

    def _centres(self, fold: int) -> np.ndarray:
        fold = self._corpus.split.fold_count if fold == self._split.fold_count else fold
        return first_centres(self._corpus, self.network.projection, fold)

    def _probe(self, centres: np.ndarray, drift: float) -> float:
        trainer, world = self.trainer, self._corpus.job.world
        rows = np.unique(
            np.linspace(0, len(self._corpus.labels) - 1, _PROBED_ROWS).astype(np.int64)
        )

        def embed() -> np.ndarray:
            return world.all_gather(trainer.score(rows).embeddings, "for the learning rate")[0]

        return probe_rate(trainer.runner, trainer.first_window(), centres, embed, drift)


def _capture_buckets(
    runner: StepRunner, examples: Examples, batch_size: int, centres: np.ndarray
) -> None:
    """Captures the step at a few lengths, and has texts padded to those."""
    if examples.lengths is None or examples.inputs.sees_padding:
        return
    buckets, rows = length_buckets(examples.lengths), np.full(batch_size, examples.lengths.argmin())
    count = runner.capture((examples.feeds(rows, tokens) for tokens in buckets), centres)
    examples.buckets = buckets[:count]


def first_centres(corpus: Corpus, projection: Projection | None, fold: int) -> np.ndarray:
    """Those of the classifier that the run starts from, then the other classes' means."""
    job = corpus.job
    classes, recipe = job.shard.classes, job.recipe
    given = job.start.centres[classes.start : classes.stop] if job.start else None
    new = classes if given is None else classes[len(given) :]
    means = corpus.means(projection, corpus.trusted_rows(fold), new)
    if job.start and len(new):
        geometry = job.start.geometry(corpus.untrained)
        means = geometry.levelled(means, geometry.height(job.start.centres))
    centres = starting_centres(means, recipe.sub_centres, recipe.seed + new.start)
    return centres if given is None else np.concatenate([given.reshape(-1, job.width), centres])
