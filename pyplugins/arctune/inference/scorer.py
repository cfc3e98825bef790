"""Finding each row's best classes, in bounded memory. Of classes that tie, the lower wins."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx

from arctune import runtime
from arctune.data import DiskArray
from arctune.data.inputs import Inputs
from arctune.errors import InputError
from arctune.graph.corrections import has_corrections
from arctune.graph.storage import LARGEST_BYTES
from arctune.model.top_head import has_no_backbone, split_head
from arctune.report.similarity import BLOCK_VALUES, Embeddings, unit_rows
from arctune.runtime.gallery import MOST_SCORES, Best, Gallery, on_kernel, top_classes
from arctune.runtime.rows import run_rows
from arctune.utils.progress import Progress, no_progress, progress_bar

FEWEST_SEARCHED = 4096  # centres, from which a search is faster than all the scores
_BLOCK_ROWS = 2048


class Scored(NamedTuple):
    """Consecutive rows' best classes and scores, as [rows, top], and their unit embeddings."""

    classes: np.ndarray
    scores: np.ndarray
    embeddings: np.ndarray


class Searchable(Protocol):
    def search(self, rows: np.ndarray, top: int) -> Best: ...


class Searcher(NamedTuple):
    """An exported model with a search for its head. `session` runs `SplitHead.front`."""

    session: Any
    gallery: Searchable


def open_searcher(
    path: Path, centres: int, device: str, threads: int | None = None
) -> Searcher | None:
    """None for a model that is run whole: few centres, a head of another form, or no kernel."""
    head = split_head(path) if centres >= FEWEST_SEARCHED and on_kernel(device) else None
    if head is None or head.front.ByteSize() > LARGEST_BYTES:
        return None
    session = open_front(head.front, device, threads)  # first, as centres can do without room
    gallery = Gallery(head.centres, device, unit=head.centres.dtype == np.float32, threads=threads)
    return Searcher(session, gallery)


def open_front(front: onnx.ModelProto, device: str, threads: int | None = None) -> Any:
    options = runtime.import_onnxruntime().SessionOptions()
    # Threads that spin after the embedder's run would take the search's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # TF32 would save a projection no time, and reorder close classes.
    exact = has_no_backbone(front) or has_corrections(front.graph)
    return open_session(front, device, threads, exact=exact, options=options)


def open_session(
    model: onnx.ModelProto | Path,
    device: str,
    threads: int | None,
    *,
    exact: bool,
    options: Any = None,
) -> Any:
    """Corrections need `exact`: their slope multiplies the rounding of a GPU's TF32 products."""
    return runtime.create_session(
        model, device, kernels=False, threads=threads, tf32=not exact, options=options
    )


def _with_corrections(best: Best, corrections: Best) -> Best:
    """A class has the highest of its scores, of which there may be several."""
    top = best[0].shape[1]
    classes, scores = (np.hstack(pair) for pair in zip(best, corrections, strict=True))
    order = np.lexsort([-scores, classes])
    classes, scores = (np.take_along_axis(each, order, 1) for each in (classes, scores))
    scores[:, 1:][classes[:, 1:] == classes[:, :-1]] = -np.inf
    places, scores = top_classes(scores, top)
    return np.take_along_axis(classes, places, 1), scores


def score_inputs(
    session: Any,
    inputs: Inputs,
    centres: int,
    top: int = 1,
    *,
    progress: bool = False,
    title: str = "Classifying",
    name: object = "The model",
    singly: bool = False,
) -> Iterator[Scored]:
    """Runs an exported model, which has `centres` centres in all, on the rows in order.

    Args:
        session: Of the whole model, or a `Searcher`.
        top: With 0, the session is an embedder: its one output is scaled to unit length.
        name: The model, in messages.
        singly: Runs one row at a time, for a model whose rows affect each other.
    """
    data = inputs.data
    session, gallery = session if isinstance(session, Searcher) else (session, None)
    outputs = ["embedding", "scores"] if top and not gallery else None
    most_rows = 1 if singly else _BLOCK_ROWS if gallery else MOST_SCORES // centres
    # Even a hidden bar takes a tenth of one row's time on a GPU.
    with progress_bar(title, len(data), "rows", True) if progress else nullcontext() as bar:
        for block in data.batches(max(1, min(_BLOCK_ROWS, MOST_SCORES // (8 * top or 1)))):
            size = block.stop - block.start
            classes, scores = np.empty((size, top), np.int64), np.empty((size, top), np.float32)
            embeddings, corrections = np.empty((size, 0), np.float32), []
            for rows in inputs.batches(np.arange(block.start, block.stop), most_rows):
                places, feeds = rows - block.start, inputs.feeds(rows)
                try:
                    results = run_rows(session, feeds, outputs)
                except Exception as error:  # ONNX Runtime's errors have no common base
                    raise InputError(f"{name} does not run on this data: {error}") from error
                if not embeddings.size:
                    embeddings = np.empty((size, results[0].shape[1]), np.float32)
                embeddings[places] = results[0]
                if gallery and results[1:]:
                    corrections.append((places, (results[1], results[2])))
                elif top and not gallery:
                    classes[places], scores[places] = top_classes(results[1], top)
                if bar is not None:
                    bar.update(len(rows))
            if not (finite := np.isfinite(embeddings).all(axis=1)).all():
                place = data.place(block.start + int(finite.argmin()))
                raise InputError(f"The model's embedding of {place} is not finite.")
            if gallery:
                classes, scores = gallery.search(embeddings, top)
            for places, own in corrections:
                best = classes[places], scores[places]
                classes[places], scores[places] = _with_corrections(best, own)
            if not np.isfinite(scores).all():
                raise InputError(f"{name} is damaged: its scores are not finite.")
            yield Scored(classes, scores, embeddings if top else unit_rows(embeddings))


def gather(
    blocks: Iterator[Scored], width: int, keep: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, DiskArray]:
    """Each row's best class and its score, and the embeddings of all rows or of a mask's."""
    classes, scores = [np.empty(0, np.int64)], [np.empty(0, np.float32)]
    kept, rows = DiskArray(np.float32, (width,)), slice(0, 0)
    for block in blocks:
        rows = slice(rows.stop, rows.stop + len(block.classes))
        classes.append(block.classes[:, 0])
        scores.append(block.scores[:, 0])
        kept.append(block.embeddings if keep is None else block.embeddings[keep[rows]])
    return np.concatenate(classes), np.concatenate(scores), kept


def score_embeddings(
    embeddings: Embeddings,
    centres: np.ndarray,
    top: int = 1,
    device: str = "cpu",
    done: Progress = no_progress,
) -> Best:
    """Each row's best classes, and the cosines to their nearest centres, as [rows, top].

    `centres` is [classes, sub-centres, width]. Neither they nor the rows need be of unit length.
    """
    gallery, step = Gallery(centres, device), max(1, BLOCK_VALUES // max(top, centres.shape[2]))
    starts = range(0, len(embeddings) or 1, step)
    found = [gallery.search(unit_rows(embeddings[s : s + step]), top, done) for s in starts]
    return np.concatenate([best[0] for best in found]), np.concatenate([best[1] for best in found])
