"""What a folder, a zip or a workbook holds: splits, tables, or files by class."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from arctune.data.labels import listed, shown
from arctune.data.readers.archives import Entry
from arctune.data.readers.folders import Listing, children, visible_files
from arctune.data.readers.formats import PARQUET_SUFFIXES, TABLE_SUFFIXES, Part, stem_and_format
from arctune.data.readers.media import kind_of_file
from arctune.data.readers.sheets import Sheet
from arctune.data.readers.splits import PREDICTION, TRAINING, is_filler, parse_split
from arctune.errors import InputError

# A bare number must be padded: `train_100` and `train_500` may be samples of one table.
_SHARD = re.compile(r"[-_.](?:(\d+)-of-(\d+)(?:-[0-9a-f]+)?|(?:part|shard)[-_]?\d+|0\d{2,})$")
# The counters and hashes by which Spark, Dask, Arrow and DuckDB name the parts of a table.
_SERIAL = re.compile(r"[0-9a-f-]*\d[0-9a-f-]*")
# What describes a data set, and is no table of examples.
_PAPERWORK = re.compile(
    r"dataset.?(infos?|dict|metadata)|state|croissant|(sample.?)?submission|pred(iction)?s?",
    re.IGNORECASE,
)
_LABELS_ALONE = {"y", "label", "labels"}
_DEEPEST = 8


@dataclass(frozen=True)
class Split:
    """`parts` is one folder, file or sheet, or the shards of one table."""

    name: str
    role: int
    rest: tuple[str, ...]
    parts: Sequence[Part]


def is_table(file: Entry, others: Sequence[str] = ()) -> bool:
    stem, suffix = stem_and_format(file)
    return suffix in (*TABLE_SUFFIXES, *others) and not _PAPERWORK.fullmatch(stem)


def _tables(listing: Listing, others: Sequence[str] = ()) -> list[Entry]:
    return [file for file in listing.files if is_table(file, others)]


def _has_table(folder: Entry) -> bool:
    return any(map(is_table, visible_files(folder)))


def _has_media(listing: Listing) -> bool:
    return any(kind_of_file(file.name) for file in listing.files)


def _holds_media(folder: Entry) -> bool:
    return any(kind_of_file(file.name) for file in visible_files(folder))


def _has_depth(folder: Entry) -> bool:
    """Whether it holds folders or tables, as a class's folder does not."""
    listing = children(folder)
    return bool(listing.folders or _tables(listing))


def _wrapped(listing: Listing, past_tables: bool = False) -> Entry | None:
    """The one folder that holds everything but such files as a README."""
    if len(listing.folders) == 1 and not _has_media(listing):
        return listing.folders[0] if past_tables or not _tables(listing) else None
    return None


def without_wrappers(folder: Entry, any_name: bool, past_tables: bool = False) -> Entry:
    """Step into folders that only wrap the data, as in `seg_train/seg_train/cat`.

    Unless `any_name`, only names such as `train` and `images` count. The last is a class.
    """
    for _ in range(_DEEPEST):
        inner = _wrapped(children(folder), past_tables)
        if inner is None or not (any_name or is_filler(inner.name) or parse_split(inner.name)):
            break
        if not _has_depth(inner):
            break
        folder = inner
    return folder


def _splits_of(named: dict[str, list[Part]]) -> list[Split]:
    splits = []
    for name, parts in named.items():
        is_file = not isinstance(parts[0], Sheet) and not parts[0].is_dir()
        parsed = parse_split(name.partition(".")[0] if is_file else name)
        if parsed and _LABELS_ALONE.isdisjoint(parsed[1]):
            splits.append(Split(name, *parsed, parts))
    return sorted(splits, key=lambda split: (split.role, split.name))


def main_group(splits: Sequence[Split]) -> list[Split]:
    """The splits that differ only in their role, as `seg_train` and `seg_test` do."""
    groups = defaultdict(list)
    for split in splits:
        groups[split.rest].append(split)
    whole = [rest for rest, group in groups.items() if len({s.role for s in group}) > 1]
    if () in whole:
        return groups[()]
    return [split for rest in whole for split in groups[rest]]


def sheet_splits(sheets: Sequence[Sheet]) -> list[Split]:
    splits = _splits_of({sheet.name: [sheet] for sheet in sheets})
    return splits if main_group(splits) else []


def _are_classes(folders: Sequence[Entry], tables: Sequence[Split]) -> bool:
    """Whether several folders of files lie beside the tables, and are not named for them."""
    taken = {split.role for split in tables}
    roles = {f: (parse_split(f.name) or [None])[0] for f in folders if not is_filler(f.name)}
    found = [role for f, role in roles.items() if role not in taken and _holds_media(f)]
    return len(found) > 1 and None in found


def _splits_in(listing: Listing, media: bool) -> list[Split]:
    files: dict[str, list[Part]] = defaultdict(list)
    for file in _tables(listing, (".txt", ".npz", ".npy", ".zip")):
        stem, suffix = stem_and_format(file)
        files[_SHARD.sub("", stem) + suffix].append(file)
    tables = _splits_of(files)
    if media and tables and _are_classes(listing.folders, tables):
        tables = []
    folders = _splits_of({folder.name: [folder] for folder in listing.folders})
    # A table comes before a folder of its name, and that before a list of paths or a zip.
    weak = [split for split in tables if split.name.endswith((".txt", ".zip"))]
    splits = [split for split in tables if split not in weak]
    lists_only = bool(listing.folders) and not folders
    for others in (folders, [] if lists_only else weak):
        taken = {(split.role, split.rest) for split in splits}
        splits += [split for split in others if (split.role, split.rest) not in taken]
    splits.sort(key=lambda split: split.role)
    group = main_group(splits)
    as_folders = [listing.folders[0].parent / split.name for split in group if split in folders]
    if group and (
        len(as_folders) < len(group)
        or 2 * len(group) > len(listing.folders)
        or any(map(_has_depth, as_folders))
    ):
        return splits
    if not len(splits) == 1 == len(listing.folders) + len(files) or splits[0].rest:
        return []
    is_split = files or (splits[0].role == TRAINING and _has_depth(listing.folders[0]))
    return splits if is_split and not _has_media(listing) else []


def find_splits(folder: Entry, media: bool) -> list[Split]:
    """The splits in a folder, or in the folders that it wraps. Empty if it holds none.

    `media` says whether the inputs may be images or sound.
    """
    for _ in range(_DEEPEST):
        listing = children(folder)
        if splits := _splits_in(listing, media):
            return splits
        if len(listing.folders) != 1 or _tables(listing):
            break
        folder = listing.folders[0]
    return []


def lie_as_files(folder: Entry, splits: Sequence[Split]) -> bool:
    """Whether the splits' images or sound are files of the folder, and not packed in others."""
    packed = (*PARQUET_SUFFIXES, ".zip")
    return not any(split.name.endswith(packed) for split in splits) and _holds_media(folder)


def split_named(splits: Sequence[Split], wanted: str, source: object) -> Split:
    """By its name, or by its role: `val` also finds `validation.csv`."""
    key, parsed = wanted.casefold(), parse_split(wanted)
    for found in (
        [s for s in splits if key in (s.name.casefold(), s.name.casefold().partition(".")[0])],
        [s for s in main_group(splits) or splits if parsed == (s.role, ())],
    ):
        if found:
            return only_split(found, source)
    names = listed([split.name for split in splits])
    raise InputError(f"{source} has no split {shown(wanted)}; it has {names}")


def only_split(found: Sequence[Split], source: object) -> Split:
    if len(found) > 1:
        flag = "--split" if found[0].role in (TRAINING, PREDICTION) else "--split or --eval"
        names = listed([split.name for split in found])
        raise InputError(f"{source}: more than one split fits ({names}); choose with {flag}")
    return found[0]


def tables_in(folder: Entry, labelled: bool) -> list[Entry]:
    """The table that a folder stands for, or its shards. Empty if its files go by their folders."""
    listing = children(folder)
    has_media = _holds_media(folder)
    if not has_media and (inner := _wrapped(listing)) is not None:
        return tables_in(inner, labelled)
    if not has_media and listing.folders and all("=" in inner.name for inner in listing.folders):
        key = shown(listing.folders[0].name.partition("=")[0])
        raise InputError(f"{folder} is partitioned by {key}; save the table with that as a column")
    has_classes = not all(is_filler(f.name) or parse_split(f.name) for f in listing.folders)
    tables = _tables(listing, () if has_media else (".txt",) * (not _tables(listing)))
    if has_media and (has_classes or not labelled):
        return []
    if has_media:
        tables = [t for t in tables if stem_and_format(t)[0] in ("_classes", "metadata")] or tables
    elif not tables and (inside := [f.name for f in listing.folders if _has_table(f)]):
        raise InputError(f"{folder} has its tables in folders ({listed(inside)}); give one of them")
    named = [stem_and_format(table) for table in tables]
    if all(suffix == ".txt" for _, suffix in named) and (listing.folders or len(named) > 1):
        return []
    wholes = {((_SERIAL if s in PARQUET_SUFFIXES else _SHARD).sub("", n), s) for n, s in named}
    if len(wholes) > 1:
        names = listed([table.name for table in tables])
        raise InputError(f"{folder} holds several tables ({names}); give one of them")
    return tables


def shard_notes(parts: Sequence[Part]) -> list[str]:
    found = None if isinstance(parts[0], Sheet) else _SHARD.search(stem_and_format(parts[0])[0])
    if found and found[2] and len(parts) != int(found[2]):
        return [f"{parts[0]}: read {len(parts):,} of the {int(found[2]):,} shards that it names."]
    return []
