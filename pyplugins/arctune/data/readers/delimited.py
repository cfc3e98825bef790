"""CSV and TSV: finding the delimiter and the header, and splitting rows into cells."""

from __future__ import annotations

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

from arctune.data.column_names import column_key
from arctune.data.labels import listed, shown
from arctune.data.limits import MAX_FEATURES, MAX_LINE_CHARACTERS, MAX_TEXT_CHARACTERS, check_width
from arctune.data.options import ReadOptions
from arctune.data.readers import columns
from arctune.data.readers.numbers import is_number, mostly_numbers
from arctune.data.readers.table import Row, Table, take_sample
from arctune.errors import InputError

Record = tuple[int, list[str]]

# In order of preference where two fit equally: commas also occur in text and in numbers.
_DELIMITERS = "\t;|,"
_ONE_COLUMN = "\x1f"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')
_TITLE_ROWS = 20
# A quote that is still open after this many characters opened no cell.
_QUOTED_CHARACTERS = 4 * MAX_TEXT_CHARACTERS
_INPUT_NAMES = (
    *columns.TEXT_NAMES,
    *columns.IMAGE_NAMES,
    *columns.AUDIO_NAMES,
    *columns.VECTOR_NAMES,
)


def _records(lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[Record]:
    """Split lines into stripped cells, leaving out blank rows.

    A quote that opens no well-formed cell is plain text, so it cannot swallow the rows below.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    parse = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    mark = re.escape(delimiter)
    padding = re.compile(rf'(?<=")[^\S\n{mark}]++(?=[{mark}\n]|$)')
    source = iter(lines)
    put_back: deque[tuple[int, str]] = deque()

    def pull() -> tuple[int, str] | None:
        return put_back.popleft() if put_back else next(source, None)

    def feed(taken: list[tuple[int, str]]) -> Iterator[str]:
        """The lines of one record, without the spaces after quotes that strict parsing refuses."""
        size = 0
        yield padding.sub("", taken[0][1])
        while size <= _QUOTED_CHARACTERS and (more := pull()):
            taken.append(more)
            size += len(more[1])
            yield padding.sub("", more[1])

    for first in iter(pull, None):
        taken, quoted = [first], True
        if '"' in first[1]:
            try:
                next(parse(feed(taken), strict=True))
            except csv.Error:
                put_back.extendleft(reversed(taken[1:]))
                taken, quoted = [first], False
        texts = (text for _, text in taken)
        reader = parse(texts, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE)
        cells = [cell.strip() for cell in next(reader, ())]
        if any(cells):
            yield first[0], cells


def single_cells(lines: Iterable[tuple[int, str]]) -> Iterator[str]:
    """The cells of a table that has one column."""
    return (" ".join(cells) for _, cells in _records(lines, _ONE_COLUMN))


def within_width(
    lines: Iterable[tuple[int, str]], source: str, options: ReadOptions
) -> Iterator[tuple[int, str]]:
    """Pass lines on, but refuse a table that is too wide before its columns are looked into."""
    for number, line in lines:
        if number <= _TITLE_ROWS and len(line) > MAX_FEATURES:
            for mark in {*_DELIMITERS, " ", options.delimiter or " "}:
                cells = line.strip().split(mark)
                middle = [cell.strip('" ') for cell in cells[len(cells) // 2 :][:9]]
                if len(cells) > MAX_FEATURES and mostly_numbers(middle):
                    label = options.labels_file is None
                    others = label + len(options.ignore_columns) + cells.count("")
                    check_width(len(cells) - others, source)
        yield number, line


def _roles(cells: Sequence[str], options: ReadOptions) -> list[int]:
    """The cells that name an input column and a label column: none, one or both."""
    keys = [column_key(cell) for cell in cells]
    found = []
    for wanted, tiers in (
        (options.input_column, _INPUT_NAMES),
        (options.label_column, columns.LABEL_NAMES),
    ):
        by_name = wanted is not None and not wanted.isdecimal()
        names = {column_key(wanted or "")} if by_name else frozenset().union(*tiers)
        found += [i for i, key in enumerate(keys) if key in names][:1]
    return found


def has_known_header(sample: Sequence[tuple[int, str]], options: ReadOptions) -> bool:
    """Whether a line near the top names both an input column and a label column."""
    return any(
        len(_roles(cells, options)) == 2
        for delimiter in _DELIMITERS
        for _, cells in _records(sample[:_TITLE_ROWS], delimiter)
    )


def names_columns(rows: Sequence[list[str]], options: ReadOptions) -> int:
    """How many of an input column and a label column a row near the top names."""
    return max(len(_roles(cells, options)) for cells in rows[:_TITLE_ROWS])


def _usual(counts: Iterable[int]) -> int:
    """The most frequent count; the larger of two that tie."""
    return max(Counter(counts).items(), key=lambda item: (item[1], item[0]))[0]


def _find_delimiter(sample: Sequence[tuple[int, str]], options: ReadOptions) -> str:
    def fit(delimiter: str) -> tuple[int, float]:
        rows = [cells for _, cells in _records(sample, delimiter)]
        named = (len(_roles(cells, options)) for cells in rows[:_TITLE_ROWS] if len(cells) > 1)
        widths = [len(cells) for cells in rows if len(cells) > 1]
        share = widths.count(_usual(widths)) / len(rows) if widths else 0.0
        roles = max(named, default=0)
        return (roles, share) if share >= 0.5 or roles == 2 else (0, 0.0)

    fits = {delimiter: fit(delimiter) for delimiter in _DELIMITERS}
    best = max(fits, key=fits.__getitem__)
    first = next((cells[0] for _, cells in _records(sample, _ONE_COLUMN)), "")
    if not fits[best][1] or (not fits[best][0] and columns.is_named(first, _INPUT_NAMES)):
        return _ONE_COLUMN
    return best


def _is_spaced(sample: Sequence[tuple[int, str]]) -> bool:
    """Whether these are rows of numbers between spaces, as `numpy.savetxt` writes them."""
    rows = [cells for _, line in sample[-10:] if (cells := line.split()) and cells[0] != "#"]
    one_width = len({len(cells) for cells in rows}) == 1
    return one_width and len(rows[-1]) > 1 and all(map(mostly_numbers, rows[1:] or rows))


def _first_table_row(rows: Sequence[list[str]], options: ReadOptions) -> int:
    """Count the title rows: those above a known header, or much emptier than the table's."""
    filled = _usual(sum(map(bool, cells)) for cells in rows)
    for index, cells in enumerate(rows[:_TITLE_ROWS] if options.header is not False else ()):
        roles, count = len(_roles(cells, options)), sum(map(bool, cells))
        if roles == 2 or (roles and index == 0 and count >= max(2, filled - 1)):
            return index
    top = rows[:_TITLE_ROWS]
    full = [2 * sum(map(bool, cells)) > filled and len(cells) >= filled for cells in top]
    numeric = [any(map(is_number, cells)) for cells in top]
    first = full.index(True) if any(full) else 0
    if numeric[first : first + 2] == [False, True] and any(full):
        return first  # a header above numbers, though the title may hold a year
    return next((i for i in range(len(top)) if numeric[i] or full[i]), 0)


def _is_header(rows: Sequence[list[str]], source: str, options: ReadOptions) -> bool:
    first = rows[0]
    below = [[row[i] for row in rows[1:] if i < len(row) and row[i]] for i in range(len(first))]
    roles = _roles(first, options)
    if len(roles) == 2 or any(first[i] not in below[i] for i in roles):
        return True
    counted = [cell for cell in first if is_number(cell)]
    if len(counted) > 1 and counted == [str(i) for i in range(len(counted))]:
        return True  # pandas names columns 0, 1, 2, ...
    numeric = [i for i, cells in enumerate(below) if mostly_numbers(cells)]
    if numeric:
        return 2 * sum(is_number(first[i]) for i in numeric) < len(numeric)
    if len(first) == 1 or any(cell in cells for cell, cells in zip(first, below, strict=True)):
        return False
    raise InputError(
        f"{source}: is the first row ({listed(first)}) a header? Say so with --header or "
        "--no-header, or name the columns with --input-column and --label-column."
    )


def _checked(records: Iterable[Record], names: list[str], has_header: bool) -> Iterator[Row]:
    width = len(names)
    for number, cells in records:
        if has_header and cells[:width] == names:
            continue  # the header again, where files were joined
        if any(cells[width:]):
            problem = f"there are {len(cells)} cells where {width} were expected"
            yield number, InputError(f"{problem}; a cell that holds the delimiter must be quoted")
        else:
            yield number, cells[:width] + [""] * (width - len(cells))


def read_delimited(lines: Iterator[tuple[int, str]], source: str, options: ReadOptions) -> Table:
    sample = take_sample(lines)
    delimiter = "\t" if options.delimiter in ("tab", "\\t") else options.delimiter
    if sample and (hint := _EXCEL_HINT.fullmatch(sample[0][1])):
        delimiter, sample = delimiter or hint[1], sample[1:]
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(f"--delimiter must be one character or 'tab', not {shown(delimiter)}")
    delimiter = delimiter or _find_delimiter(sample, options)
    every_line: Iterable[tuple[int, str]] = chain(sample, lines)
    if delimiter == _ONE_COLUMN and _is_spaced(sample):
        every_line = ((n, "\t".join(line.removeprefix("#").split())) for n, line in every_line)
        delimiter = "\t"

    records = _records(every_line, delimiter)
    last_line = sample[-1][0] if sample else 0
    head = []
    for record in records:
        head.append(record)
        if record[0] >= last_line:
            break
    table = table_of(head, records, source, options, "line")
    table.delimiter = delimiter
    return table


def table_of(
    head: list[Record], records: Iterator[Record], source: str, options: ReadOptions, unit: str
) -> Table:
    """Find the title and the header among the first records."""
    if not head:
        raise InputError(f"{source} is empty")
    titles = _first_table_row([cells for _, cells in head], options)
    notes = [f"{source}: the table starts on {unit} {head[titles][0]}."] * bool(titles)
    head = head[titles:]
    rows = [cells for _, cells in head]
    has_header = _is_header(rows, source, options) if options.header is None else options.header
    if has_header:
        names = head.pop(0)[1]
        if head and _usual(len(cells) for _, cells in head) == len(names) + 1:
            # R writes row names with no header cell; other tools end each row with a delimiter.
            firsts = [cells[0] for _, cells in head]
            if all(cells[-1] for _, cells in head) and all(map(str.isdecimal, firsts)):
                names = ["", *names]
    else:
        names = [f"column {i + 1}" for i in range(_usual(map(len, rows)))]
    return Table(
        source=source,
        names=names,
        sample=[row for _, row in _checked(head, names, has_header) if isinstance(row, list)],
        rows=_checked(chain(head, records), names, has_header),
        has_header=has_header,
        unit=unit,
        notes=notes,
    )
