"""Scores rows with the weights as they are on the device."""

from collections.abc import Collection

import numpy as np
import onnx

from arctune.graph.builder import Builder
from arctune.graph.edits import unit_rows
from arctune.model.backbone import fixed_batch
from arctune.model.export import CENTRES, class_scores, row_norms
from arctune.train.distributed.team import ALONE, Team
from arctune.train.examples import Examples
from arctune.train.executor import Executor, OrtExecutor, session_device

MOST_SCORES = 2**25  # in one forward pass
_NORMS = "arctune.norms"


class Scorer:
    """The forward pass of a step, in float32."""

    def __init__(
        self,
        network: onnx.ModelProto,
        weights: Collection[str],
        centres_shape: tuple[int, ...],
        classes: int,
        device: str,
        team: Team = ALONE,
    ) -> None:
        self._classes, self._team = classes, team
        b = Builder(network)
        for name in weights:
            if name != CENTRES:
                b.promote(name)
        embedding = unit_rows(b, network.graph.output[0].name)
        b.input(CENTRES, np.float32, centres_shape)
        # Dividing the products by the norms spares a normalised copy of the centres.
        # They come from the host, as the GPU's reductions stop at 2^31 elements.
        norms = b.input(_NORMS, np.float32, centres_shape[:1])
        cosines = b.op("Div", b.op("Gemm", embedding, CENTRES, transB=1), norms)
        scores = class_scores(b, cosines, classes)
        best = [b.op("ArgMax", scores, axis=1, keepdims=0)]
        best.append(b.op("ReduceMax", scores, [1], keepdims=0))
        self._outputs = [*best, embedding]
        self._weights = weights
        self._fixed = fixed_batch(network)
        self._most_rows = self._fixed or max(1, MOST_SCORES // centres_shape[0])
        self._executor = OrtExecutor(b.to_model(self._outputs), {}, session_device(device))

    def score(self, source: Executor, examples: Examples, rows: np.ndarray) -> list[np.ndarray]:
        """Each row's best class, its score, and the unit embedding, in the order of `rows`."""
        self._executor.borrow(source, self._weights)
        self._executor.write(_NORMS, row_norms(source.read(CENTRES)))
        seen, pieces = [], []
        for batch in examples.inputs.batches(rows, self._most_rows):
            for name, value in examples.feeds(np.resize(batch, self._fixed or len(batch))).items():
                self._executor.write(name, value)
            pieces.append([result[: len(batch)] for result in self._executor.run()])
            seen.append(batch)
        places = np.argsort(np.concatenate(seen))[np.argsort(np.argsort(rows))]
        best, scores, embeddings = (np.concatenate(x)[places] for x in zip(*pieces, strict=True))
        return [*self._over_ranks(best, scores), embeddings]

    def _over_ranks(self, best: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From each row's best among this rank's classes to its best among all."""
        everyones = self._team.gather((self._classes, best, scores), "to score rows")
        counts, best, scores = map(np.array, zip(*everyones, strict=True))
        winners, rows = scores.argmax(0), np.arange(scores.shape[1])
        return (np.cumsum(counts) - counts)[winners] + best[winners, rows], scores[winners, rows]
