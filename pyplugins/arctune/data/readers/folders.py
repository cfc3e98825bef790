"""Folders of images or sound files, by class."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from arctune.data.dataset import Dataset, Kind
from arctune.data.labels import LabelCollector, shown
from arctune.data.members import FileRows
from arctune.data.options import ReadOptions
from arctune.data.readers.archives import Entry, Zipped, as_row
from arctune.data.readers.media import MEDIA, kind_of_file
from arctune.data.readers.splits import check_class_folders
from arctune.data.readers.table import BadRows
from arctune.data.storage import DiskStrings
from arctune.errors import InputError

_SYSTEM_FILES = frozenset(
    {"__macosx", "icon\r", "@eadir", "thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin"}
)


def _visible(folder: Entry) -> list[tuple[str, bool]]:
    """Names in order, and whether each is a folder's. `~$` marks the lock of an open workbook."""
    if isinstance(folder, Zipped):
        found = [(name, (folder / name).is_dir()) for name in folder.archive.folders[folder.at]]
    else:
        with os.scandir(folder) as entries:
            found = [(entry.name, entry.is_dir()) for entry in entries]
    return sorted(
        (name, is_folder)
        for name, is_folder in found
        if not name.startswith((".", "~$")) and name.lower() not in _SYSTEM_FILES
    )


@dataclass(frozen=True)
class Listing:
    """What is directly in a folder. Of its images and sound files, only the first."""

    folders: list[Entry]
    files: list[Entry]


def children(folder: Entry) -> Listing:
    found = _visible(folder)
    files = [name for name, is_folder in found if not is_folder]
    media = next(([name] for name in files if kind_of_file(name)), [])
    return Listing(
        [folder / name for name, is_folder in found if is_folder],
        [folder / name for name in (*media, *(n for n in files if not kind_of_file(n)))],
    )


def _walk(
    folder: Entry, below: str = "", above: tuple[Entry, ...] = ()
) -> Iterator[tuple[Entry, str]]:
    """Yield files and their folders' paths, in name order, following links but not round a loop."""
    real = folder.resolve() if isinstance(folder, Path) else folder
    if real in above:
        return
    for name, is_folder in _visible(folder):
        if is_folder:
            yield from _walk(folder / name, f"{below}{name}/", (*above, real))
        else:
            yield folder / name, below


def visible_files(folder: Entry) -> Iterator[Entry]:
    return (file for file, _ in _walk(folder))


def read_files(source: Entry, kind: Kind | None, labelled: bool, options: ReadOptions) -> Dataset:
    """Read a folder, where a file's class is the path of its own folder, or one file."""
    found = visible_files(source) if source.is_dir() else [source]
    counts = Counter(filter(None, (kind_of_file(path.name) for path in found)))
    if kind is None or kind not in (counts or MEDIA):
        kind = max(MEDIA, key=counts.__getitem__)
    medium = MEDIA[kind]
    rows, skipped = FileRows(), DiskStrings()
    collector, bad = LabelCollector(), BadRows(options)
    others, first_other = 0, ""
    for path, folder in _walk(source) if source.is_dir() else [(source, "")]:
        if kind_of_file(path.name) != kind:
            others, first_other = others + 1, first_other or folder + path.name
            continue
        try:
            medium.check(row := as_row(path), options.skip_bad_rows)
            if labelled and not folder:
                raise InputError(f"the {medium.one} has no class; put it in a folder named for one")
            if labelled:
                collector.add(folder[:-1])
        except InputError as error:
            bad.add(str(path), error)
            skipped.append(str(path))
            continue
        rows.append(row)
    rows.flush()
    skipped.flush()
    notes = bad.notes()
    if others:
        notes.append(
            f"{source}: files that are not {medium.many}: {others:,}, such as {shown(first_other)}."
        )
    if not len(rows):
        raise InputError(" ".join([f"{source} holds no usable {medium.many}.", *notes]))
    classes, labels = collector.finish()
    check_class_folders(Path(str(source)), classes)
    return Dataset(
        source=str(source),
        kind=kind,
        classes=classes,
        labels=labels if labelled else None,
        notes=tuple(notes),
        _files=(rows.names, skipped),
        _count=len(rows),
        _read=rows.__getitem__,
        _place=lambda row: rows.names[np.array([row])][0],
    )
