"""Trains a network and its head, and writes the result."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from arctune.convert.export import CENTRES, drop_in_model, save_classifier, save_model
from arctune.convert.parity import check_drop_in, check_parity, is_quantised, parity_tolerance
from arctune.errors import ArctuneError
from arctune.report import class_means
from arctune.train.batches import Batches
from arctune.train.head import Head, starting_centres
from arctune.train.loop import Checkpoints, Loop, Progress
from arctune.train.network import Network, projected
from arctune.train.scoring import MOST_SCORES, Scorer
from arctune.train.settings import Settings
from arctune.train.step import StepOptions, StepRunner, build_step

_PARITY_ROWS = 32


@dataclass
class Fitting:
    """`settings` are resolved: nothing in them is automatic but the rates."""

    network: Network
    settings: Settings
    device: str
    checkpoints: Checkpoints
    show_progress: bool

    def fit(self, progress: Progress, saved: dict[str, np.ndarray]) -> Loop:
        """Goes on from `progress`, with the `saved` tensors of a checkpoint if there are any."""
        settings, data = self.settings, self.network.examples.inputs.data
        assert settings.validation is not None and settings.epochs is not None
        rows, held_out = data.split(settings.validation, settings.seed)
        if not progress.refitting:
            loop = self._run(rows, held_out, settings.epochs, progress, saved)
            if not (settings.refit and len(held_out)):
                return loop
            del loop
            progress.refitting, progress.step, saved = True, 0, {}
        return self._run(np.arange(len(data)), rows[:0], progress.best_epoch or 0, progress, saved)

    def export(self, loop: Loop, out: Path, embedding_out: Path | None) -> float:
        """Writes the models, and returns the difference that the parity check found."""
        try:
            return self._export(loop, out, embedding_out)
        except ArctuneError:
            with suppress(ArctuneError):
                loop.save()  # so that --resume only has to export
            raise

    def _run(
        self,
        rows: np.ndarray,
        held_out: np.ndarray,
        epochs: int,
        progress: Progress,
        saved: dict[str, np.ndarray],
    ) -> Loop:
        network, settings, data = self.network, self.settings, self.network.examples.inputs.data
        assert data.labels is not None and settings.batch_size is not None
        classes, rates = len(data.classes), network.rates(settings)
        means = class_means(network.starting_embeddings(rows), data.labels[rows], classes)[:]
        centres = starting_centres(means, settings.sub_centres, settings.seed)
        options = StepOptions(
            batch_size=settings.batch_size,
            accumulate=settings.accumulate > 1,
            clip=settings.clip,
            half=settings.precision == "float16",
            device=self.device,
            sample_rate=settings.sample_rate,
        )
        head = Head.of(settings, classes, data.has_soft_labels)
        runner = StepRunner(build_step(network.model, head, centres, rates, options), self.device)
        scorer = Scorer(network.model, list(rates), centres.shape, classes, self.device)
        del means, centres
        batches = Batches(network.examples, rows, settings.batch_size, settings)
        loop = Loop(runner, scorer, batches, held_out, list(rates), progress, self.checkpoints)
        if saved:
            loop.restore(saved)
        loop.run(epochs, self.show_progress)
        return loop

    def _export(self, loop: Loop, out: Path, embedding_out: Path | None) -> float:
        network, executor = self.network, loop.runner.executor
        inputs = network.examples.inputs
        weights = {name: executor.read(name) for name in loop.weights}
        centres = weights.pop(CENTRES)
        count = max(1, min(_PARITY_ROWS, len(inputs.data), MOST_SCORES // len(centres)))
        rows = np.linspace(0, len(inputs.data) - 1, count).astype(np.int64)
        if is_quantised(network.backbone.pooled):  # its ranges depend on the whole batch
            rows = network.examples.first_batch[:count]
        _, best_scores, embeddings = loop.scorer.score(executor, network.examples, rows)
        tolerance = parity_tolerance(network.backbone.pooled, self.device)

        backbone, projection = network.trained(weights)
        metadata = {entry.key: entry.value for entry in backbone.whole.metadata_props}
        for key in ("classes", "threshold"):
            metadata.pop(key, None)
        metadata.update(inputs.preprocessor.metadata())
        threshold = loop.progress.threshold
        feeds, differences = inputs.feeds(rows), []
        save_classifier(
            out,
            projected(backbone.pooled, projection)[0],
            centres,
            inputs.data.classes,
            metadata if threshold is None else {**metadata, "threshold": repr(float(threshold))},
            check=lambda draft: differences.append(
                check_parity(draft, feeds, embeddings, best_scores, tolerance)
            ),
        )
        if embedding_out:
            norms = np.linalg.norm(network.untrained[rows], axis=1)
            unit_length = np.allclose(norms, 1, atol=1e-2)
            model = drop_in_model(backbone, projection, metadata, unit_length)
            pooling = self.settings.pooling
            differences.append(
                check_drop_in(model, backbone, pooling, feeds, embeddings, tolerance)
            )
            save_model(embedding_out, model)
        return max(differences)
