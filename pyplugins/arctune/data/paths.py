"""Reading the data at a path: choosing its split, and the reader for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Literal, cast

import numpy as np

from arctune.data.column_names import column_key
from arctune.data.dataset import Dataset, Kind
from arctune.data.label_lists import with_single_labels
from arctune.data.labels import listed, shown
from arctune.data.options import ReadOptions
from arctune.data.readers import arrays, columns, layout
from arctune.data.readers.archives import Entry, Zipped, open_zip, suffix_of
from arctune.data.readers.delimited import single_cells
from arctune.data.readers.folders import children, read_files, visible_files
from arctune.data.readers.formats import Part, open_table, stem_and_format
from arctune.data.readers.layout import Split
from arctune.data.readers.lines import find_encoding, numbered_lines
from arctune.data.readers.media import MEDIA, kind_of_file
from arctune.data.readers.npy import open_npy
from arctune.data.readers.roles import find_roles
from arctune.data.readers.sheets import WORKBOOK_SUFFIXES, Sheet, choose_sheet, open_sheets
from arctune.data.readers.splits import PREDICTION, TEST, TRAINING, VALIDATION
from arctune.data.readers.table import Table
from arctune.data.readers.tabular import table_dataset
from arctune.errors import ArctuneError, InputError

# What the rows are for, which decides the split that is read.
Use = Literal["train", "validation", "test"]

_NPY, _ZIP = b"\x93NUMPY", b"PK"
_ROLES = {"train": [TRAINING], "validation": [VALIDATION, TEST], "test": [TEST, VALIDATION]}
_VALIDATION_NOTE = (
    " Its validation split is never trained on. It is for `arctune threshold`, and is evaluated "
    "where no test split has labels."
)


@dataclass(frozen=True)
class _FilesOf:
    """The files of every split, which are listed only if an output might replace one."""

    parts: Sequence[Path]

    def __iter__(self) -> Iterator[Path]:
        for part in self.parts:
            files = visible_files(part) if part.is_dir() else [part]
            for file in files:
                if file == part or kind_of_file(file.name) or layout.is_table(file):
                    yield Path(str(file))


@dataclass(frozen=True)
class PathReader:
    """`features` names the columns that a model was trained on."""

    kind: Kind | None
    labelled: bool
    options: ReadOptions
    features: Sequence[str]

    def read(self, path: Path, use: Use) -> tuple[Dataset, bool]:
        """The data, and whether it is one of several splits."""
        notes: list[str] = []
        whole, splits = self._opened(path, notes)
        if splits and self._takes_every_file(whole, splits, use):
            data, splits = self._read([whole], notes), []
        elif splits:
            split = self._choose(splits, path, use)
            data = self._read(split.parts, notes, is_split=True)
            data = replace(data, _files=(*data._files, _FilesOf(self._on_disk(splits))))
            others = [each for each in layout.main_group(splits) if each is not split]
            told = use == "train" and any(each.role == VALIDATION for each in others)
            notes.append(
                f"{path}: of the splits {listed([each.name for each in splits])}, read "
                f"{shown(split.name)} (see --split).{_VALIDATION_NOTE * told}"
            )
        elif self.options.split is not None:
            raise InputError(f"--split: {path} holds no splits")
        else:
            data = self._read([whole], notes)
        return replace(data, notes=(*notes, *data.notes))._reading(path), len(splits) > 1

    def held_out(self, path: Path) -> str | None:
        """The name of the split that a model trained on `path` is evaluated on, if any."""
        splits = self._opened(path, [])[1]
        trained = self._choose(splits, path, "train")
        others = [each for each in layout.main_group(splits) if each is not trained]
        found = self._fitting(others, _ROLES["test"], trained)
        return layout.only_split(found, path).name if found else None

    @property
    def _may_be_media(self) -> bool:
        return self.kind is None or self.kind in MEDIA

    def _takes_every_file(self, whole: Part, splits: Sequence[Split], use: Use) -> bool:
        """A folder of images or sound is predicted whole, whatever its subfolders are named."""
        if self.labelled or use == "train" or self.options.split is not None:
            return False
        is_folder = self._may_be_media and not isinstance(whole, Sheet) and whole.is_dir()
        return is_folder and layout.lie_as_files(cast(Entry, whole), splits)

    def _opened(self, path: Path, notes: list[str]) -> tuple[Part, list[Split]]:
        if not path.is_dir() and path.exists() and not path.is_file():
            raise InputError(f"{path} is a pipe or a device; save the data to a file first")
        if path.is_file() and not path.stat().st_size:
            raise InputError(f"{path} is empty")
        whole: Entry = path
        if suffix_of(path) == ".zip" and not path.is_dir():
            whole = self._zip(path, notes)
        if whole.is_dir():
            return whole, layout.find_splits(whole, self._may_be_media)
        if stem_and_format(path)[1] in WORKBOOK_SUFFIXES:
            sheets = open_sheets(path, self.options)
            if splits := layout.sheet_splits(sheets):
                return path, splits
            return choose_sheet(sheets, self.options, notes), []
        return path, []

    def _zip(self, path: Path, notes: list[str]) -> Zipped:
        root = open_zip(path, self.options.encoding)
        notes += root.archive.notes
        return root

    @staticmethod
    def _on_disk(splits: Sequence[Split]) -> list[Path]:
        parts = (part for split in layout.main_group(splits) for part in split.parts)
        return [part.absolute() for part in parts if isinstance(part, Path)]

    def _choose(self, splits: list[Split], path: Path, use: Use) -> Split:
        if self.options.split is not None:
            return layout.split_named(splits, self.options.split, path)
        if len(splits) == 1:
            return splits[0]
        group = layout.main_group(splits)
        train = next((split for split in group if split.role == TRAINING), None)
        roles = _ROLES[use] if self.labelled or use == "train" else [PREDICTION, *_ROLES[use]]
        if found := self._fitting(group, roles, train if self.labelled else None):
            return layout.only_split(found, path)
        wanted = "for training" if use == "train" else "a labelled test or validation split"
        raise InputError(
            f"{path} holds the splits {listed([split.name for split in splits])}, of which none is "
            f"{wanted}; choose one with --split"
        )

    def _fitting(self, splits: list[Split], roles: list[int], train: Split | None) -> list[Split]:
        """The splits of the first role that has any. With `train`, only those with labels."""
        for role in roles:
            found = [split for split in splits if split.role == role]
            if found := [s for s in found if train in (None, s) or self._has_labels(s, train)]:
                return found
        return []

    def _has_labels(self, split: Split, train: Split | None) -> bool:
        """Competitions publish their test data without."""
        assert train is not None
        part, known = (self._resolved(each.parts, [], True)[0] for each in (split, train))
        if not isinstance(part, Sheet) and part.is_dir():
            names = {folder.name for folder in children(part).folders}
            if len(names) == 1:  # such as `unknown`, for loaders that need a class
                return not isinstance(known, Sheet) and (known / names.pop()).is_dir()
            return bool(names)
        if isinstance(part, Path) and suffix_of(part) == ".npy":
            return _labels_beside(part) is not None
        if any(not isinstance(p, Sheet) and (p.is_dir() or _is_array(p)) for p in (part, known)):
            return True
        with open_table(known, self.kind, True, self.options) as table:
            label = find_roles(table, self.kind, True, self.options, self.features).label
        if label is None:
            return True
        with open_table(part, self.kind, False, self.options) as other:
            if not (table.has_header and other.has_header):
                return len(other.names) >= len(table.names)
            return _is_filled(other, table.names[label])

    def _resolved(self, parts: Sequence[Part], notes: list[str], is_split: bool) -> Sequence[Part]:
        """The tables that a folder or a zip stands for, or else its folder of classes."""
        part = parts[0]
        if isinstance(part, Path) and suffix_of(part) == ".zip" and not part.is_dir():
            if len(parts) > 1:
                raise InputError(f"{part} is one of several zips; unpack them into one folder")
            part = self._zip(part, notes)
        if isinstance(part, Sheet) or not part.is_dir():
            return parts
        is_zip = isinstance(part, Zipped) and not part.at
        if is_zip or is_split:
            part = layout.without_wrappers(part, any_name=is_zip)
        if tables := layout.tables_in(part, self.labelled):
            return tables
        return [layout.without_wrappers(part, is_zip, past_tables=True) if is_zip else part]

    def _read(self, parts: Sequence[Part], notes: list[str], is_split: bool = False) -> Dataset:
        given, parts = parts[0], self._resolved(parts, notes, is_split)
        part, options = parts[0], self.options
        if not isinstance(part, Sheet) and (part.is_dir() or kind_of_file(part.name)):
            if self.labelled and part.is_dir():
                self._check_folders_against_tables(part)
            return read_files(part, self.kind, self.labelled, options)
        if is_split or part is not given:
            notes += layout.shard_notes(parts)
        if isinstance(part, Path) and _is_array(part):
            if len(parts) > 1:
                raise InputError(f"{part} is one of several arrays; join them, or give one")
            data = self._read_array(part)
        else:
            labelled = self.labelled and options.labels_file is None
            if is_split and labelled and options.label_column is None:
                _refuse_labels_apart(part)
            tables = self._tables(parts, labelled)
            data = table_dataset(tables, self.kind, labelled, options, self.features)
            if len(parts) > 1:
                data = replace(data, source=f"{part} and {len(parts) - 1:,} more")
            if self.labelled and options.labels_file is not None:
                data = _with_labels_file(data, Path(options.labels_file).expanduser(), options)
        files = [each.absolute() for each in parts if isinstance(each, Path)]
        return with_single_labels(replace(data, _files=(files, *data._files)), options)

    def _check_folders_against_tables(self, folder: Entry) -> None:
        """A subfolder is no class if a table beside it gives its files several labels."""
        for file in filter(layout.is_table, children(folder).files):
            try:
                with open_table(file, self.kind, True, ReadOptions()) as table:
                    mixed = _folder_of_several_labels(table)
            except ArctuneError:  # then it is just another file
                continue
            if mixed:
                raise InputError(
                    f"{file} gives several labels to the files in {shown(mixed)}. Give that table; "
                    "or if the folders are the classes, move it out."
                )

    def _tables(self, parts: Sequence[Part], labelled: bool) -> Iterator[Table]:
        for part in parts:
            with open_table(part, self.kind, labelled, self.options) as table:
                yield table

    def _read_array(self, path: Path) -> Dataset:
        with path.open("rb") as file:
            if file.read(len(_ZIP)) == _ZIP:
                return arrays.read_npz(path, self.labelled, self.options)
        data = arrays.features_dataset(open_npy(path, features=True), str(path))
        if not self.labelled:
            return data
        given = self.options.labels_file
        labels = _labels_beside(path) if given is None else Path(given).expanduser()
        if labels is None:
            raise InputError(
                f"{path} has no labels. Save them beside it as {path.stem}_labels.npy or "
                f"{path.stem}_labels.txt, or name their file with --labels-file."
            )
        return _with_labels_file(data, labels, self.options)


def _folder_of_several_labels(table: Table) -> str | None:
    labels = [i for i, n in enumerate(table.names) if columns.is_named(n, columns.LABEL_NAMES[:2])]
    found: dict[str, set[tuple[int, str]]] = defaultdict(set)
    for row in table.sample:
        for name in (cell for cell in row if isinstance(cell, str) and kind_of_file(cell)):
            folder = PureWindowsPath(name).parent.as_posix()
            found[folder].update((i, str(row[i])) for i in labels if row[i] != "")
    return next((f for f, given in found.items() if f != "." and len(given) > len(labels)), None)


def _refuse_labels_apart(part: Part) -> None:
    """A column of `X_train.csv` would be guessed to hold the labels."""
    if isinstance(part, Sheet):
        return
    stem = stem_and_format(part)[0]
    for other in (part.parent / part.name.replace(stem, name, 1) for name in _label_stems(stem)):
        if other.exists():
            raise InputError(
                f"{part} has its labels apart, in {other.name}; give this file, and that one with "
                "--labels-file"
            )


def _is_filled(table: Table, name: str) -> bool:
    """Whether it has labels under this name, or under another usual one. -1 marks none."""
    same = [i for i, each in enumerate(table.names) if column_key(each) == column_key(name)]
    usual = [
        i for i, each in enumerate(table.names) if columns.is_named(each, columns.LABEL_NAMES[:2])
    ]
    return any(cell != "-1" for index in same or usual for cell in table.column(index))


def _is_array(entry: Entry) -> bool:
    if not isinstance(entry, Path):
        return False
    with entry.open("rb") as file:
        return suffix_of(entry) in (".npz", ".npy") or file.read(len(_NPY)) == _NPY


def _label_stems(stem: str) -> Iterator[str]:
    """`X_train` gives `y_train`."""
    parts = stem.split("_")
    for inputs, labels in (("x", "y"), ("X", "y"), ("X", "Y"), ("features", "labels")):
        if inputs in parts:
            yield "_".join(labels if p == inputs else p for p in parts)


def _labels_beside(path: Path) -> Path | None:
    names = [f"{path.stem}_labels.npy", f"{path.stem}_labels.txt"]
    names += [f"{stem}.npy" for stem in _label_stems(path.stem)]
    return next((file for file in map(path.with_name, names) if file.is_file()), None)


def _with_labels_file(data: Dataset, file: Path, options: ReadOptions) -> Dataset:
    return arrays.with_labels(data, _read_labels(file, options))._reading(file)


def _read_labels(path: Path, options: ReadOptions) -> arrays.Array:
    """Read an `.npy`, or text with one label a line."""
    if path.suffix.lower() == ".npy":
        return open_npy(path)
    with path.open("rb") as file:
        encoding = find_encoding(file, options.encoding)
        lines = numbered_lines(file, str(path), encoding, guessed=options.encoding is None)
        names = list(single_cells(lines))
    if names and columns.is_named(names[0], columns.LABEL_NAMES) and names.count(names[0]) == 1:
        del names[0]
    return np.array(names, np.dtypes.StringDType())
