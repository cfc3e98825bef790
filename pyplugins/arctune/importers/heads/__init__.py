"""Class centres that another library trained, as a classifier."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from arctune.data import PreprocessOptions
from arctune.errors import InputError
from arctune.importers.heads import conventions
from arctune.importers.heads.class_names import class_names
from arctune.importers.heads.conventions import INSIGHTFACE
from arctune.importers.heads.embedder import Embedder
from arctune.importers.heads.finding import COLUMNS, ROWS, Found, find_centres
from arctune.model.export import loss_metadata, save_classifier
from arctune.model.sources import backbone_files, check_not_backbone
from arctune.utils.files import check_destinations

__all__ = ["import_head"]

Location = str | PathLike[str]


def import_head(
    checkpoint: Location,
    out: Location,
    *,
    backbone: Location | None = None,
    classes: Location | Iterable[Any] | None = None,
    trained_with: str | None = None,
    margin: float | Sequence[float] | None = None,
    scale: float | None = None,
    temperature: float | None = None,
    sub_centres: int | None = None,
    key: str | None = None,
    layout: str | None = None,
    embedding: str | None = None,
    pooling: str | None = None,
    preprocess: PreprocessOptions | None = None,
) -> dict[str, Any]:
    """Writes a classifier like those of `finetune`, and returns what was read and recorded.

    Args:
        checkpoint: A PyTorch, safetensors or NumPy file, or InsightFace's folder of ranks' files.
        backbone: The ONNX model that makes the embeddings. Without one, the input is embeddings.
        classes: The names in the centres' order: a list, a text or JSON file, or the folder that
            torchvision's ImageFolder read. By default they are numbered from 0.
        trained_with: "insightface", or the name of a pytorch-metric-learning loss.
        margin, scale, temperature, sub_centres: As they were given to that loss.
        key: The tensor that holds the centres, where the file does not make it plain.
        layout: "classes-by-width" or "width-by-classes", likewise.
        embedding, pooling, preprocess: How to use the backbone, as in `finetune`.
    """
    path, destination = Path(checkpoint).expanduser(), Path(out).expanduser()
    if layout not in (None, ROWS, COLUMNS):
        raise InputError(f"layout must be {ROWS} or {COLUMNS}, not {layout!r}.")
    if pooling not in (None, "mean", "first", "max", "last"):
        raise InputError(f"pooling must be mean, first, max or last, not {pooling!r}.")
    if backbone is None and embedding:
        raise InputError("embedding needs a backbone.")
    found = find_centres(path, key)
    sources = [*found.paths, classes, *backbone_files(backbone, preprocess)]
    check_destinations([destination], sources)
    check_not_backbone([destination], backbone)

    given = {"margin": margin, "scale": scale, "temperature": temperature}
    loss, arguments = _loss(found, trained_with, {**given, "sub_centres": sub_centres})
    converted, each = conventions.convert(loss, arguments), arguments["sub_centres"]
    names = None if classes is None else class_names(classes)
    embedder = None
    if backbone is not None:
        options = _insightface_pixels(preprocess) if loss == INSIGHTFACE else preprocess
        embedder = Embedder.of_backbone(backbone, embedding, pooling, options)
    layout = layout or (loss and (ROWS if loss == INSIGHTFACE else COLUMNS))
    layout = _settle_layout(found, layout, embedder.width if embedder else None, names, each)

    centres = found.read(layout)
    embedder = embedder or Embedder.of_vectors(centres.shape[1])
    names = names or [str(number) for number in range(len(centres) // each)]
    metadata = embedder.metadata | loss_metadata(converted.settings)
    save_classifier(destination, embedder.model, centres, names, metadata)
    return {
        "source": str(found),
        "trained_with": loss,
        "classes": len(names),
        "sub_centres": each,
        "width": embedder.width,
        **{name: converted.settings.get(name) for name in ("loss", "margin", "scale")},
        "notes": [*converted.notes, *embedder.notes],
    }


def _loss(found: Found, named: str | None, given: dict[str, Any]) -> tuple[str | None, dict]:
    """What the user says comes first, then what the file shows."""
    shown, stored = conventions.pickled_loss(found.first, found.key)
    shown = INSIGHTFACE if found.from_insightface else shown
    if named and shown and named != shown:
        raise InputError(f"{found} was trained with {shown}, not with {named}.")
    given = stored | {name: value for name, value in given.items() if value is not None}
    if not isinstance(given.get("sub_centres", 1), Integral):
        raise InputError(f"sub_centres must be a whole number, not {given['sub_centres']!r}.")
    return named or shown, conventions.arguments_of(named or shown, given)


def _insightface_pixels(options: PreprocessOptions | None) -> PreprocessOptions:
    """arcface_torch maps RGB pixels to [-1, 1]."""
    options = options or PreprocessOptions()
    if options.image_mean is not None or options.image_std is not None:
        return options
    return replace(options, image_mean=0.5, image_std=0.5)


def _settle_layout(
    found: Found, known: str | None, width: int | None, names: list[str] | None, each: int
) -> str:
    """The one layout that agrees with all that is known. A tensor's name proves nothing."""
    objections = {}
    for layout, (count, size) in {ROWS: found.shape, COLUMNS: found.shape[::-1]}.items():
        if width is not None and size != width:
            objections[layout] = (
                f"centres of width {size}, but the backbone's embedding has {width}"
            )
        elif count % each:
            objections[layout] = f"{count:,} centres, which is no multiple of {each} sub-centres"
        elif names is not None and count != each * len(names):
            objections[layout] = f"{count // each:,} classes, but there are {len(names):,} names"
    considered = [known] if known else [ROWS, COLUMNS]
    fitting = [layout for layout in considered if layout not in objections]
    if len(fitting) == 1:
        return fitting[0]
    subject = f"{found} has the shape {list(found.shape)}"
    if fitting:
        raise InputError(
            f"{subject}, and either axis could be the classes. Give --trained-with, or --layout "
            f"{ROWS} or {COLUMNS}."
        )
    readings = " ".join(f"As {layout}, it holds {objections[layout]}." for layout in considered)
    raise InputError(f"{subject}. {readings}")
