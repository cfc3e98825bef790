"""Trains a network and its head, and writes the result."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from arctune.errors import ArctuneError
from arctune.model.drop_in import drop_in_model
from arctune.model.export import CENTRES, save_classifier
from arctune.model.model_file import inherited_metadata, loss_metadata
from arctune.model.parity import check_drop_in, check_parity, is_quantised, parity_tolerance
from arctune.report import class_means
from arctune.train.batches import Batches
from arctune.train.distributed.team import Team
from arctune.train.head import Head, starting_centres
from arctune.train.loop import Checkpoints, Loop, Progress
from arctune.train.network import Network, projected
from arctune.train.scoring import MOST_SCORES, Scorer
from arctune.train.settings import Settings
from arctune.train.start import Start
from arctune.train.step import StepOptions, StepRunner, build_step
from arctune.utils.files import replacing

_PARITY_ROWS = 32


@dataclass
class Fitting:
    """`settings` are resolved: nothing in them is automatic but the rates."""

    network: Network
    settings: Settings
    device: str
    checkpoints: Checkpoints
    show_progress: bool
    team: Team
    start: Start | None = None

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
        executor, examples = loop.runner.executor, self.network.examples
        count = len(examples.inputs.data)
        centres = len(examples.inputs.data.classes) * self.settings.sub_centres
        sample = max(1, min(_PARITY_ROWS, count, MOST_SCORES // centres))
        rows = np.linspace(0, count - 1, sample).astype(np.int64)
        # Quantisation's ranges, and padding, depend on the whole batch.
        if is_quantised(self.network.backbone.pooled) or examples.inputs.sees_padding:
            rows = examples.first_batch[:sample]
        expected = loop.scorer.score(executor, examples, rows)[1:]
        weights = {name: executor.read(name) for name in loop.weights}
        weights[CENTRES] = self.team.stack_on_first(weights[CENTRES])
        threshold = loop.progress.threshold
        try:
            return self.team.on_first(
                lambda: self._write(weights, threshold, rows, expected, out, embedding_out),
                "for the export",
            )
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
        shard, rates = self.team.shard(len(data.classes)), network.rates(settings)
        classes, centres = len(shard.classes), self._starting_centres(rows, shard.classes)
        options = StepOptions(
            batch_size=settings.batch_size,
            accumulate=settings.accumulate > 1,
            clip=settings.clip,
            half=settings.precision == "float16",
            device=self.device,
            sample_rate=settings.sample_rate,
        )
        head = Head.of(settings, shard, data.has_soft_labels)
        step = build_step(network.model, head, centres, rates, options)
        # A backbone may hold any op, and not all of ONNX Runtime's kernels survive a replay.
        capture = shard.ranks == 1 and not network.backbone_weights
        runner = StepRunner(step, self.device, capture)
        scorer = Scorer(network.model, list(rates), centres.shape, classes, self.device, self.team)
        del centres, step
        batches = Batches(network.examples, rows, settings.batch_size, settings, shard)
        loop = Loop(runner, scorer, batches, held_out, list(rates), progress, self.checkpoints)
        if saved:
            loop.restore(saved, epochs)
        loop.run(epochs, self.show_progress)
        return loop

    def _starting_centres(self, rows: np.ndarray, classes: range) -> np.ndarray:
        """Those of the classifier that the run starts from, then the other classes' means."""
        network, settings = self.network, self.settings
        labels = network.examples.inputs.data.labels
        assert labels is not None
        given = self.start.centres[classes.start : classes.stop] if self.start else None
        new = classes if given is None else classes[len(given) :]
        own = rows[(labels[rows] >= new.start) & (labels[rows] < new.stop)]
        means = class_means(network.starting_embeddings(own), labels[own] - new.start, len(new))[:]
        centres = starting_centres(means, settings.sub_centres, settings.seed + new.start)
        if given is None:
            return centres
        return np.concatenate([given.reshape(-1, network.width), centres])

    def _write(
        self,
        weights: dict[str, np.ndarray],
        threshold: float | None,
        rows: np.ndarray,
        expected: list[np.ndarray],
        out: Path,
        embedding_out: Path | None,
    ) -> float:
        """`expected` holds the best scores and the embeddings of `rows`."""
        network, inputs = self.network, self.network.examples.inputs
        centres, (best_scores, embeddings) = weights.pop(CENTRES), expected
        tolerance = parity_tolerance(network.backbone.pooled, self.device)

        backbone, projection = network.trained(weights)
        metadata = inherited_metadata(backbone.whole) | inputs.preprocessor.metadata()
        feeds, differences = inputs.feeds(rows), []
        with ExitStack() as drafts:  # neither file is replaced until both are checked
            if embedding_out:
                norms = np.linalg.norm(network.untrained[rows], axis=1)
                unit_length = np.allclose(norms, 1, atol=1e-2)
                model = drop_in_model(backbone, projection, metadata, unit_length)
                pooling = self.settings.pooling or "mean"
                differences.append(
                    check_drop_in(model, backbone, pooling, feeds, embeddings, tolerance)
                )
                drafts.enter_context(replacing(embedding_out)).write_bytes(
                    model.SerializeToString()
                )
                del model
            if threshold is not None:
                metadata["threshold"] = repr(float(threshold))
            metadata |= loss_metadata(vars(self.settings))
            save_classifier(
                out,
                projected(backbone.pooled, projection)[0],
                centres,
                inputs.data.classes,
                metadata,
                check=lambda draft: differences.append(
                    check_parity(draft, feeds, embeddings, best_scores, tolerance)
                ),
            )
        return max(differences)
