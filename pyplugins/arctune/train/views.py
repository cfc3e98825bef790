"""Training rows in a few fixed forms, whose results from the frozen part can be kept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from arctune import runtime
from arctune.data import Dataset
from arctune.data.augmenter import Augmenter
from arctune.data.inputs import Inputs
from arctune.graph.builder import Builder
from arctune.graph.symbolic import Dim

Feeds = Callable[[np.ndarray], dict[str, np.ndarray]]


@dataclass(frozen=True)
class Views(Augmenter):
    """Gives the step each row from one of `sources`, at random."""

    draws = 1

    sources: Sequence[Feeds]

    def add_to(self, b: Builder, batch: Dim, takes_bytes: bool) -> None:
        for name, value in self.sources[0](np.arange(1)).items():
            b.input(name, value.dtype, [batch, *value.shape[1:]])

    def feeds(self, data: Dataset, rows: np.ndarray, draws: np.ndarray) -> dict[str, np.ndarray]:
        picked = (draws[:, 0] * len(self.sources)).astype(np.int64)
        parts = [self.sources[view](rows[picked == view]) for view in np.unique(picked).tolist()]
        if len(parts) == 1:  # as with every batch of windows
            return parts[0]
        places = np.argsort(np.argsort(picked, kind="stable"))
        return {name: np.concatenate([part[name] for part in parts])[places] for name in parts[0]}

    def made_safe(self, retention: Callable[[Augmenter], float]) -> Augmenter:
        return self

    def describe(self) -> str:
        return f"The backbone's trial had {len(self.sources)} fixed views of each row."


class VariedInputs(Inputs):
    """Each row is changed by `augmenter`, in the one way that `seed` decides."""

    def __init__(self, plain: Inputs, augmenter: Augmenter, seed: Sequence[int]) -> None:
        vars(self).update(vars(plain))
        self._augmenter, self._names, b = augmenter, list(plain.sample()), Builder()
        self._draws = np.random.default_rng(seed).random((len(self.data), augmenter.draws))
        augmenter.add_to(b, "batch", takes_bytes=True)
        self._session = runtime.create_session(b.to_model(self._names), threads=1)

    def feeds(self, rows: np.ndarray, tokens: int | None = None) -> dict[str, np.ndarray]:
        given = self._augmenter.feeds(self.data, rows, self._draws[rows])
        return dict(zip(self._names, self._session.run(None, given), strict=True))
