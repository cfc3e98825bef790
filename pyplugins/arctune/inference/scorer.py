"""Finding each row's best classes, in bounded memory. Of classes that tie, the lower wins."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx

from arctune import runtime
from arctune.data import DiskArray
from arctune.data.inputs import Inputs
from arctune.errors import InputError
from arctune.graph.builder import Builder
from arctune.model.export import nearest_centres, row_norms
from arctune.report.similarity import Embeddings, unit_rows
from arctune.runtime.rows import run_rows
from arctune.utils.progress import progress_bar

MOST_SCORES = 2**25  # in one forward pass
_BLOCK_ROWS = 2048


class Scored(NamedTuple):
    """Consecutive rows' best classes and scores, as [rows, top], and their unit embeddings."""

    classes: np.ndarray
    scores: np.ndarray
    embeddings: np.ndarray


def top_classes(scores: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns of each row's `top` highest scores, the best first, and those scores."""
    if top == 1:
        best = scores.argmax(axis=1, keepdims=True)
    else:
        best = np.empty((len(scores), top), np.int64)
        for found, row in zip(best, scores, strict=True):
            candidates = np.flatnonzero(~(row < np.partition(row, -top)[-top]))
            found[:] = candidates[np.argsort(-row[candidates], kind="stable")[:top]]
    return best, np.take_along_axis(scores, best, axis=1)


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
        top: With 0, the session is an embedder: its one output is scaled to unit length.
        name: The model, in messages.
        singly: Runs one row at a time, for a model whose rows affect each other.
    """
    data = inputs.data
    outputs = ["embedding", "scores"] if top else None
    most_rows = 1 if singly else MOST_SCORES // centres
    with progress_bar(title, len(data), "rows", progress) as bar:
        for block in data.batches(max(1, min(_BLOCK_ROWS, MOST_SCORES // (8 * top or 1)))):
            size = block.stop - block.start
            classes, scores = np.empty((size, top), np.int64), np.empty((size, top), np.float32)
            embeddings = np.empty((size, 0), np.float32)
            for rows in inputs.batches(np.arange(block.start, block.stop), most_rows):
                places, feeds = rows - block.start, inputs.feeds(rows)
                try:
                    results = run_rows(session, feeds, outputs)
                except Exception as error:  # ONNX Runtime's errors have no common base
                    raise InputError(f"{name} does not run on this data: {error}") from error
                if not embeddings.size:
                    embeddings = np.empty((size, results[0].shape[1]), np.float32)
                embeddings[places] = results[0]
                if top:
                    classes[places], scores[places] = top_classes(results[1], top)
                bar.update(len(rows))
            if not (finite := np.isfinite(embeddings).all(axis=1)).all():
                place = data.place(block.start + int(finite.argmin()))
                raise InputError(f"The model's embedding of {place} is not finite.")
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
    embeddings: Embeddings, centres: np.ndarray, top: int = 1, device: str = "cpu"
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's best classes, and the cosines to their nearest centres, as [rows, top].

    `centres` is [classes, sub-centres, width]. Neither they nor the rows need be of unit length.
    """
    count, each, width = centres.shape
    top = min(top, count)
    session = runtime.create_session(_cosine_model(each, width, top == 1), device, kernels=False)
    classes = np.zeros((len(embeddings), top), np.int64)
    scores = np.full((len(embeddings), top), -np.inf, np.float32)
    most_rows = max(1, min(_BLOCK_ROWS, MOST_SCORES // (8 * top)))
    step = max(top, MOST_SCORES // (each * max(_BLOCK_ROWS, width)))
    for first in range(0, count, step):
        block = np.asarray(centres[first : first + step], np.float32).reshape(-1, width)
        feeds = {"centres": block / row_norms(block)[:, None]}
        for start in range(0, len(embeddings), most_rows):
            rows = slice(start, start + most_rows)
            found = session.run(None, feeds | {"rows": unit_rows(embeddings[rows])})
            best, values = found if top == 1 else top_classes(found[0], min(top, found[0].shape[1]))
            # The earlier blocks' classes come first, and so win a tie.
            places, scores[rows] = top_classes(np.hstack([scores[rows], values]), top)
            classes[rows] = np.take_along_axis(np.hstack([classes[rows], first + best]), places, 1)
    return classes, scores


def _cosine_model(each: int, width: int, best_only: bool) -> onnx.ModelProto:
    """All the classes' scores, or else the best class and its score, which is less to copy."""
    b = Builder()
    rows = b.input("rows", np.float32, ["rows", width])
    scores = b.op("Gemm", rows, b.input("centres", np.float32, ["centres", width]), transB=1)
    if best_only:
        return b.to_model(add_best_class(b, scores, each))
    return b.to_model([nearest_centres(b, scores, each)])


def add_best_class(b: Builder, cosines: str, sub_centres: int) -> list[str]:
    """Each row's best class and its score, as [rows, 1], from the cosines to all centres."""
    scores = nearest_centres(b, cosines, sub_centres)
    return [b.op("ArgMax", scores, axis=1), b.op("ReduceMax", scores, [1])]
