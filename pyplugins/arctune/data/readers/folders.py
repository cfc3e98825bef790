"""Folders of images or sound files, by class."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from arctune.data.dataset import Dataset, Kind
from arctune.data.labels import LabelCollector, shown
from arctune.data.options import ReadOptions
from arctune.data.readers.media import MEDIA, kind_of_file
from arctune.data.readers.splits import check_class_folders
from arctune.data.readers.table import BadRows
from arctune.data.storage import DiskStrings
from arctune.errors import InputError

_SYSTEM_FILES = frozenset({"__macosx", "@eadir", "thumbs.db", "desktop.ini", "$recycle.bin"})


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


def read_files(source: Path, kind: Kind | None, labelled: bool, options: ReadOptions) -> Dataset:
    """Read a folder, where a file's class is the path of its own folder, or one file."""
    found = _visible_files(source) if source.is_dir() else [source]
    counts = Counter(filter(None, (kind_of_file(path.name) for path in found)))
    if kind is None or kind not in (counts or MEDIA):
        kind = max(MEDIA, key=counts.__getitem__)
    medium = MEDIA[kind]
    paths, skipped = DiskStrings(), DiskStrings()
    collector, bad = LabelCollector(), BadRows(options)
    others, first_other = 0, ""
    for path in _visible_files(source) if source.is_dir() else [source]:
        if kind_of_file(path.name) != kind:
            others, first_other = others + 1, first_other or str(path.relative_to(source))
            continue
        try:
            medium.check(str(path), options.skip_bad_rows)
            if labelled:
                folders = path.relative_to(source).parts[:-1]
                if not folders:
                    raise InputError(
                        f"the {medium.one} has no class; put it in a folder named for one"
                    )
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
            f"{source}: files that are not {medium.many}: {others:,}, such as {shown(first_other)}."
        )
    if not len(paths):
        raise InputError(" ".join([f"{source} holds no usable {medium.many}.", *notes]))
    classes, labels = collector.finish()
    check_class_folders(source, classes)
    return Dataset(
        source=str(source),
        kind=kind,
        classes=classes,
        labels=labels if labelled else None,
        notes=tuple(notes),
        _files=(paths, skipped),
        _count=len(paths),
        _read=paths.__getitem__,
        _place=lambda row: paths[np.array([row])][0],
    )
