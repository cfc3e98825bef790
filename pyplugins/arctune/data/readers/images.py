"""Image files: decoding them as a viewer shows them, and folders of them by class."""

from __future__ import annotations

import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from arctune.data.dataset import Dataset
from arctune.data.labels import LabelCollector, listed, shown
from arctune.data.limits import MAX_IMAGE_PIXELS
from arctune.data.options import ReadOptions
from arctune.data.readers.table import BadRows
from arctune.data.storage import DiskStrings
from arctune.errors import InputError
from arctune.utils.extras import import_extra

IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffixes in (
        "jpg jpeg jpe jfif png bmp gif tif tiff webp",
        "pbm pgm ppm pnm avif heic heif",
    )
    for suffix in suffixes.split()
)
# Pillow reads more, among them EPS, for which it runs another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_SYSTEM_FILES = frozenset({"__macosx", "@eadir", "thumbs.db", "desktop.ini", "$recycle.bin"})
_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_SPLITS = frozenset({"train", "training", "test", "testing", "val", "valid", "validation", "eval"})


def pillow(module: str = "Image") -> Any:
    return import_extra(f"PIL.{module}", "image", "Reading images")


@contextmanager
def _opened(path: Path | str) -> Iterator[Any]:
    library = pillow()
    library.init()
    too_large = f"the image is past the limit of {MAX_IMAGE_PIXELS:,} pixels"
    try:
        with library.open(path, formats=[f for f in _FORMATS if f in library.OPEN]) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise InputError(too_large)
            yield image
    except library.DecompressionBombError:
        raise InputError(too_large) from None
    except library.UnidentifiedImageError:
        formats = ", ".join(_FORMATS)
        raise InputError(f"the file is damaged, or in none of the formats {formats}") from None
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise errors of many types
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"the image cannot be read ({reason})") from None


def check_image(path: Path | str, decode: bool) -> None:
    """Check the header, and with `decode` the pixels too."""
    with warnings.catch_warnings(action="ignore"):
        if decode:
            load_image(path, "RGB")
        else:
            with _opened(path):
                pass


def _upright(image: Any) -> Any:
    """As in a viewer, EXIF data that is damaged turns nothing, and does not spoil the pixels."""
    image.load()
    try:
        turn = _TURNS.get(image.getexif().get(_ORIENTATION_TAG))
    except (SyntaxError, ValueError, TypeError, struct.error):
        turn = None
    return image if turn is None else image.transpose(pillow().Transpose[turn])


def load_image(path: Path | str, mode: str) -> Any:
    """Decode an image upright, over white, with 8 bits a channel, in mode "RGB" or "L"."""
    library = pillow()
    with _opened(path) as stored:
        image = _upright(stored)
        if image.mode.startswith("I") or image.mode == "F":
            white = 1.0 if image.mode == "F" else 65535.0
            levels = np.nan_to_num(np.asarray(image, np.float32)) * (255 / white)
            image = library.fromarray(levels.round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            backdrop = library.new("RGBA", image.size, "white")
            image = library.alpha_composite(backdrop, image.convert("RGBA"))
        return image.convert(mode)


def _visible_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Walk in name order, following links but not round a loop."""
    real = folder.resolve()
    if real in above:
        return
    with os.scandir(folder) as entries:
        found = sorted((entry.name, entry.is_dir()) for entry in entries)
    for name, is_folder in found:
        if name.startswith(".") or name.lower() in _SYSTEM_FILES:
            continue
        if is_folder:
            yield from _visible_files(folder / name, (*above, real))
        else:
            yield folder / name


def read_images(source: Path, labelled: bool, options: ReadOptions) -> Dataset:
    """Read a folder, where an image's class is the path of its own folder, or one image."""
    paths, skipped = DiskStrings(), DiskStrings()
    collector, bad = LabelCollector(), BadRows(options)
    others, first_other = 0, ""
    for path in _visible_files(source) if source.is_dir() else [source]:
        if path.suffix.lower() not in IMAGE_SUFFIXES:
            others, first_other = others + 1, first_other or str(path.relative_to(source))
            continue
        try:
            check_image(path, decode=options.skip_bad_rows)
            if labelled:
                folders = path.relative_to(source).parts[:-1]
                if not folders:
                    raise InputError("the image has no class; put it in a folder named for one")
                collector.add("/".join(folders))
        except InputError as error:
            bad.add(str(path), error)
            skipped.append(str(path))
            continue
        paths.append(str(path))
    paths.flush()
    skipped.flush()
    notes = bad.notes()
    if others:
        notes.append(
            f"{source}: files that are not images: {others:,}, such as {shown(first_other)}."
        )
    if not len(paths):
        raise InputError(" ".join([f"{source} holds no usable images.", *notes]))
    classes, labels = collector.finish()
    tops = sorted({name.partition("/")[0] for name in classes})
    if len(tops) > 1 and {top.lower() for top in tops} <= _SPLITS and "/" in classes[0]:
        raise InputError(f"{source} holds the splits {listed(tops)}; give one of those folders")
    return Dataset(
        source=str(source),
        kind="images",
        classes=classes,
        labels=labels if labelled else None,
        notes=tuple(notes),
        _files=(paths, skipped),
        _count=len(paths),
        _read=paths.__getitem__,
        _place=lambda row: paths[np.array([row])][0],
    )
