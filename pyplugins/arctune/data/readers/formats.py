"""Opening a table, whatever its format."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import IO

from arctune.data.dataset import Kind
from arctune.data.options import ReadOptions
from arctune.data.readers.archives import COMPRESSIONS, Entry, allowance_of, suffix_of, unpacked
from arctune.data.readers.delimited import has_known_header, read_delimited, within_width
from arctune.data.readers.json_lines import read_json
from arctune.data.readers.lines import WINDOWS_1252, find_encoding, numbered_lines
from arctune.data.readers.media import MEDIA
from arctune.data.readers.nested import HOW_TO_SAVE
from arctune.data.readers.parquet import read_parquet
from arctune.data.readers.sheets import WORKBOOK_SUFFIXES, Sheet, choose_sheet, open_sheets
from arctune.data.readers.table import Table, take_sample
from arctune.errors import InputError

Part = Entry | Sheet

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", *_JSON_SUFFIXES, *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES)
_ARCHIVE = "an archive of a kind that is not read; unpack it first, or make it a zip"
_PICKLE = "a pickle, which is never loaded; save the arrays with numpy.savez"
_YAML = f"YAML, which is not read; save it as JSON Lines: {HOW_TO_SAVE}"
_RASA = f"a Rasa file of intents, which is read only as JSON; or save it with {HOW_TO_SAVE}"
_RASA_LINE = re.compile(r"nlu:\s*$|\s*- intent: |## intent:")
_UNREAD_FORMATS = {
    **dict.fromkeys((".yaml", ".yml"), _YAML),
    **dict.fromkeys((".tgz", ".zst", ".tar", ".7z", ".rar"), _ARCHIVE),
    **dict.fromkeys((".zip", ".npy", ".npz", *COMPRESSIONS), "packed twice; unpack it first"),
    **dict.fromkeys((".pkl", ".pickle", ".pt", ".pth", ".joblib"), _PICKLE),
    **dict.fromkeys((".arrow", ".feather"), "an Arrow table; save it as Parquet"),
    ".numbers": "a Numbers document; export it to Excel or CSV",
}


def stem_and_format(entry: Entry) -> tuple[str, str]:
    """`train.csv.gz` gives `train` and `.csv`."""
    name = PurePosixPath(entry.name)
    name = PurePosixPath(name.stem) if suffix_of(entry) in COMPRESSIONS else name
    return name.stem, name.suffix.lower()


@contextmanager
def open_table(
    part: Part, kind: Kind | None, labelled: bool, options: ReadOptions
) -> Iterator[Table]:
    """The rows can be read until the context ends."""
    notes: list[str] = []
    if not isinstance(part, Sheet) and stem_and_format(part)[1] in WORKBOOK_SUFFIXES:
        part = choose_sheet(open_sheets(part, options), options, notes)
    if isinstance(part, Sheet):
        table = part.table(options)
        table.notes[:0] = notes
        yield _placed(table, part.book.entry)
        return
    suffix = stem_and_format(part)[1]
    if suffix in _UNREAD_FORMATS:
        raise InputError(f"{part} is {_UNREAD_FORMATS[suffix]}")
    with unpacked(part) as file:
        if not (start := file.read(5)):
            raise InputError(f"{part} is empty")
        if suffix in PARQUET_SUFFIXES or start == b"PAR1\x15":
            yield _placed(read_parquet(file, str(part), allowance_of(part)), part)
        else:
            yield _placed(_read_text(file, str(part), suffix, kind, labelled, options), part)


def _placed(table: Table, entry: Entry) -> Table:
    folder = (entry.absolute() if isinstance(entry, Path) else entry).parent
    stem = stem_and_format(entry)[0]
    table.folders = [folder, *(folder / name for name in (stem, f"{stem}_images", "images"))]
    return table


def _read_text(
    file: IO[bytes],
    source: str,
    suffix: str,
    kind: Kind | None,
    labelled: bool,
    options: ReadOptions,
) -> Table:
    encoding = find_encoding(file, options.encoding)
    lines = numbered_lines(file, source, encoding, guessed=options.encoding is None)
    lines = within_width(lines, source, options)
    sample = take_sample(lines)
    opening = "".join("".join(line[:99] for _, line in sample[:99]).split())[:3]
    lines = chain(sample, lines)
    if labelled and any(_RASA_LINE.match(line) for _, line in sample[:5]):
        raise InputError(f"{source} is {_RASA}")
    if suffix in _JSON_SUFFIXES or opening.startswith(('{"', '[{"')):
        table = read_json(lines, source)
    elif suffix == ".txt" and not labelled and kind != "features" and _is_plain(sample, options):
        table = _one_column(lines, source, "path" if kind in MEDIA else "text")
    else:
        table = read_delimited(lines, source, options)
    if encoding == WINDOWS_1252 and options.encoding is None:
        table.notes.append(f"{source} is not UTF-8; read it as Windows-1252 (see --encoding).")
    return table


def _is_plain(sample: list[tuple[int, str]], options: ReadOptions) -> bool:
    """Whether each line is one input. Excel also gives its tables the suffix .txt."""
    return not (options.input_column or options.delimiter or has_known_header(sample, options))


def _one_column(lines: Iterator[tuple[int, str]], source: str, name: str) -> Table:
    filled = ((number, line.strip()) for number, line in lines if line.strip())
    sample = take_sample(filled)
    if not sample:
        raise InputError(f"{source} is empty")
    rows = ((number, [line]) for number, line in chain(sample, filled))
    return Table(source, [name], [[line] for _, line in sample], rows)
