"""Batches for the trainable part of a network, with the frozen part's results kept on disk."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx

from arctune import runtime
from arctune.data import DiskArray
from arctune.data.augmenter import Augmenter
from arctune.data.inputs import Inputs
from arctune.errors import InputError
from arctune.model.backbone import Backbone
from arctune.runtime.rows import run_rows
from arctune.train.distributed.world import SINGLE_PROCESS, World
from arctune.train.frozen import TOKENS, Partition, partition
from arctune.train.sequences import WholeRows
from arctune.train.views import Feeds, Views
from arctune.utils import threads
from arctune.utils.progress import progress_bar

_BLOCK = 2048  # rows that are embedded, by length, before they are stored


class Examples:
    """The inputs of a backbone's trainable part. Creating it runs the frozen part over the data.

    Training steps take theirs from `augmenter`, if there is one. `feeds` never does.
    """

    def __init__(
        self,
        inputs: Inputs,
        parts: Partition,
        device: str,
        show_progress: bool,
        world: World = SINGLE_PROCESS,
        augmenter: Augmenter | None = None,
    ) -> None:
        self.inputs, self._world, self.augmenter = inputs, world, augmenter
        self._stores: dict[str, DiskArray] = {}
        self._ragged: set[str] = set()
        self._whole: WholeRows | None = None
        if inputs.window and not augmenter:
            windows = Examples(inputs.in_windows(), parts, device, show_progress, world)
            self.augmenter = Views([windows.feeds])
        if parts.frozen is not None and inputs.window:
            session = runtime.create_session(parts.frozen, device)
            self._whole = WholeRows(session, inputs.feeds, len(inputs.data))
        elif parts.frozen is not None:
            self._fill(parts.frozen, device, show_progress)
        cached = self._whole.names if self._whole else self._stores
        self._raw = [v.name for v in parts.trainable.graph.input if v.name not in cached]
        # Tokens per row, where the trainable part still sees tokens.
        sees_tokens = (self._ragged or self._raw) and not inputs.window
        self.lengths = inputs.lengths if sees_tokens else None
        self.buckets: list[int] = []

    def keep_only(self, name: str, values: DiskArray) -> None:
        """From now on, a batch is rows of `values`, which are in the data's order."""
        self._stores, self._ragged, self._raw = {name: values}, set(), []
        self._places, self.lengths = np.arange(len(values)), None
        self.augmenter = self._whole = None

    def feeds(self, rows: np.ndarray, tokens: int | None = None) -> dict[str, np.ndarray]:
        """Texts are padded to `tokens`, or else to the longest."""
        raw = self.inputs.feeds(rows, tokens) if self._raw else {}
        feeds = {name: raw[name] for name in self._raw}
        feeds |= self._whole.feeds(rows) if self._whole else {}
        for name, store in self._stores.items():
            if name not in self._ragged:
                feeds[name] = store[self._places[rows]]
                continue
            assert self.lengths is not None
            steps = np.arange(tokens or self.lengths[rows].max())
            present = steps < self.lengths[rows, None]
            feeds[name] = np.zeros((*present.shape, *store.row_shape), store.dtype)
            feeds[name][present] = store[(self._first_tokens[rows, None] + steps)[present]]
        return feeds

    def step_feeds(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """As `feeds`, with texts padded to the first of `buckets` that holds them, if one does."""
        longest = 0 if self.lengths is None else self.lengths[rows].max()
        return self.feeds(rows, next((size for size in self.buckets if size >= longest), None))

    def embed(self, model: onnx.ModelProto, device: str, show_progress: bool) -> DiskArray:
        """Runs a trainable part over all rows, and returns its output in the data's order."""
        session = runtime.create_session(model, device)
        data, output = self.inputs.data, model.graph.output[0]
        result = DiskArray(np.float32, (output.type.tensor_type.shape.dim[1].dim_value,))
        with progress_bar("Embedding", len(data), "rows", show_progress) as bar:
            for block in data.batches(_BLOCK):
                values = np.empty((block.stop - block.start, *result.row_shape), np.float32)
                batches = self.inputs.batches(np.arange(block.start, block.stop))
                for rows, results in self._results(session, device, self.feeds, batches):
                    values[rows - block.start] = results[0]
                    bar.update(len(rows))
                if not (finite := np.isfinite(values).all(1)).all():
                    place = data.place(block.start + int(finite.argmin()))
                    raise InputError(f"The backbone's embedding of {place} is not finite.")
                result.append(values)
        return result

    def _results(
        self, session: Any, device: str, feeds: Feeds, batches: Iterable[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """While a GPU runs one batch, the next ones are decoded."""
        if device == "cpu" or self._world.size > 1 or threads.usable() == 1:
            return self._world.map(lambda rows: run_rows(session, feeds(rows)), batches)
        ahead = threads.in_turn(lambda rows: (rows, feeds(rows)), batches)
        return ((rows, run_rows(session, fed)) for rows, fed in ahead)

    def _fill(self, model: onnx.ModelProto, device: str, show_progress: bool) -> None:
        session = runtime.create_session(model, device)
        count, lengths = len(self.inputs.data), self.inputs.lengths
        for value in model.graph.output:
            sizes = value.type.tensor_type.shape.dim
            if len(sizes) > 1 and sizes[1].dim_param == TOKENS:
                self._ragged.add(value.name)
        self._places = np.empty(count, np.int64)
        done = 0
        with progress_bar("Frozen part", count, "rows", show_progress) as bar:
            batches = self.inputs.batches()
            for rows, results in self._results(session, device, self.inputs.feeds, batches):
                for value, result in zip(model.graph.output, results, strict=True):
                    if lengths is not None and value.name in self._ragged:
                        result = result[np.arange(result.shape[1]) < lengths[rows, None]]
                    if value.name not in self._stores:
                        self._stores[value.name] = DiskArray(result.dtype, result.shape[1:])
                    self._stores[value.name].append(result)
                self._places[rows] = np.arange(done, done + len(rows))
                done += len(rows)
                bar.update(len(rows))
        if lengths is not None:
            stored = np.sort(lengths).astype(np.int64)
            self._first_tokens = (np.cumsum(stored) - stored)[self._places]


def embed_rows(
    backbone: Backbone,
    width: int,
    inputs: Inputs,
    device: str,
    show_progress: bool,
    world: World = SINGLE_PROCESS,
) -> DiskArray:
    """The untrained backbone's embedding of every row."""
    parts = partition(backbone, [], inputs, width)
    examples = Examples(inputs, parts, device, show_progress, world)
    return examples.embed(parts.trainable, device, show_progress)


def first_batch(inputs: Inputs, cached: bool) -> np.ndarray:
    """Rows that went through the backbone together: in `embed`, or else to be `cached`."""
    count = len(inputs.data)
    return next(inputs.batches(np.arange(count if cached else min(count, _BLOCK))))
