"""Columns that tell a row's class only within their own file: ids, times, copies of the label.

A column that is plainly one of these is left out. One that could as well be a measurement is
refused, so that the user decides.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from arctune.data.column_names import column_key, name_words
from arctune.data.dataset import Dataset
from arctune.data.labels import listed, shown
from arctune.data.options import ReadOptions
from arctune.data.readers.columns import LABEL_NAMES, is_named, named_column
from arctune.errors import InputError

# Columns are judged on runs of rows from all over the file, with this many values in all.
_SAMPLE_VALUES, _SAMPLE_ROWS, _RUNS = 2**20, 2**14, 32
# A pattern counts when its chance is below exp(-_EVIDENCE), over all of the columns.
_EVIDENCE = 7
_FEWEST_ROWS = 8
_FEWEST_DISTINCT = 20  # fewer measurements often all differ

_ID_WORDS = frozenset({"id", "ids", "uid", "uuid", "guid"})
_NUMBER_WORDS = frozenset({"no", "nr", "num", "number", "idx", "index", "key", "serial", "seq"})
# `orderid` and `invoiceno`, but not `lipid`, `centroid`, `amino` or `wavenumber`.
_JOINED_NUMBER = re.compile(r".{3,}(id|no|nr|num|number)")
_PLAIN_WORD = re.compile(r".*((ac|lip|flu|liqu|sol|val|hum|rap|gr|pa|b|[lnr]o)id|ino|wavenumber)")
_RECORD_WORDS = frozenset(
    {"row", "record", "sample", "subject", "patient", "participant", "customer", "user", "session"}
)
_DATE_WORDS = frozenset({"timestamp", "datetime", "date", "unixtime"})
_TIME_WORDS = _DATE_WORDS | {"time", "ts", "epoch", "at", "created", "updated", "elapsed"}
_DAY_WORDS = frozenset({"date", "day", "dob", "when", "datum", "fecha", "jour"})
_CODE_WORDS = frozenset({"label", "class", "category", "target", "code", "encoded", "enc", "y"})

# What the columns are, whether that is certain, and which columns.
Finding = tuple[str, bool, np.ndarray]


class _Sample:
    def __init__(self, data: Dataset) -> None:
        assert data.labels is not None
        width = data.row_shape[0]
        run = max(1, min(_SAMPLE_ROWS, _SAMPLE_VALUES // width) // _RUNS)
        starts = np.linspace(0, max(0, len(data) - run), _RUNS).astype(np.int64)
        rows = np.unique(starts[:, None] + np.arange(min(run, len(data))))
        rows = np.arange(len(data)) if len(data) <= run * _RUNS else rows
        self.values = data.inputs(rows).astype(np.float64)
        _, self.firsts, self.labels = np.unique(data.labels[rows], True, True)
        self.evidence = _EVIDENCE + math.log(width)
        # The log of the number of ways to deal the rows to the classes.
        sizes = np.bincount(self.labels)
        self.ways = math.lgamma(len(rows) + 1) - sum(math.lgamma(size + 1) for size in sizes)
        self.low, self.high = self.values.min(0), self.values.max(0)
        self.whole = (self.values % 1 == 0).all(0)
        steps = np.diff(self.values, axis=0)
        self.ordered = ((steps >= 0).all(0) | (steps <= 0).all(0)) & (len(rows) >= _FEWEST_ROWS)
        self.steps = steps[np.diff(rows) == 1]
        self.words = [name_words(name) for name in data.columns] or [[]] * width

    def named(self, test: Callable[[list[str]], object]) -> np.ndarray:
        return np.array([bool(words and test(words)) for words in self.words])


def _is_id_name(words: list[str]) -> bool:
    if words[0] in _ID_WORDS or words[-1] in _ID_WORDS:
        return True
    stem = "".join(word for word in words if word not in _NUMBER_WORDS)
    numbered = words[-1] in _NUMBER_WORDS or len(words) == 1
    return numbered and stem.removesuffix("id") in _RECORD_WORDS


def _is_number_name(words: list[str]) -> bool:
    """An index is as often a measure, such as that of air quality."""
    last = words[-1]
    joined = _JOINED_NUMBER.fullmatch(last) and not _PLAIN_WORD.fullmatch(last)
    return bool(joined) or last in _NUMBER_WORDS - {"index"}


def _sorts_classes(s: _Sample, column: int) -> bool:
    """Whether sorting by the column leaves about one run of each class, and not by chance.

    n rows of k classes can form r runs in at most C(n - 1, r - 1) k^r ways.
    """
    labels, classes = s.labels[np.argsort(s.values[:, column], kind="stable")], len(s.firsts)
    runs = 1 + np.count_nonzero(np.diff(labels))
    if runs > 2 * classes:
        return False
    ways = math.log(math.comb(len(labels) - 1, runs - 1)) + runs * math.log(classes)
    return bool(s.ways - ways >= s.evidence)


def _avoids_repeats(values: np.ndarray, groups: np.ndarray, evidence: float) -> np.ndarray:
    """Whether values repeat within groups far less than any independent draws from their range.

    n draws from r values make at least n (n - 1) / 2r equal pairs on average. The two
    draws that set the range are not counted.
    """
    gaps = np.diff(np.sort(values, axis=0), axis=0)
    unit = np.where(gaps > 0, gaps, np.inf).min(0, initial=np.inf)
    expected, repeats = np.zeros((2, values.shape[1]))
    for group in np.flatnonzero(np.bincount(groups) > 1):
        part = np.sort(values[groups == group], axis=0)
        expected += math.comb(len(part) - 2, 2) / ((part[-1] - part[0]) / unit + 1)
        repeats += (part[1:] == part[:-1]).sum(0)
    return (repeats <= len(values) / 10) & (expected >= evidence + 8 * repeats)


def _ids(s: _Sample) -> Iterator[Finding]:
    yield "an id", True, s.whole & s.named(_is_id_name)
    rows, steps = len(s.values), s.steps
    even = counts = np.zeros(len(s.low), bool)
    if len(steps) >= _FEWEST_ROWS - 1:
        step = np.median(steps, axis=0)
        # A counter may start again, as for each recording.
        even = (step != 0) & ((np.abs(steps - step) <= np.abs(step) / 50).mean(0) >= 0.93)
        counts = even & s.ordered
    if len(steps) >= 4:
        counts = counts | ((steps == 1).all(0) & np.isin(s.low, (0, 1)))
    if rows >= _FEWEST_ROWS:
        counts = counts | (np.diff(np.sort(s.values, axis=0), axis=0) == 1).all(0)
    for groups in (np.zeros(rows, np.int64), s.labels):
        counts = counts | _avoids_repeats(s.values, groups, s.evidence)
    yield "a row counter", True, s.whole & counts
    yield "a row counter or a clock", False, even | counts

    rising = s.whole & s.ordered & (np.diff(s.values, axis=0) != 0).all(0)
    yield "an id", True, rising & s.named(lambda words: words[-1] in _NUMBER_WORDS)
    count = 1 + np.count_nonzero(np.diff(np.sort(s.values, axis=0), axis=0), axis=0)
    many, numbered = s.whole & (count >= _FEWEST_DISTINCT), s.named(_is_number_name)
    distinct = many & (count >= 0.95 * rows)  # a few rows may have been entered twice
    yield "an id", True, distinct & numbered
    by_class = distinct | (many & numbered)
    by_class[by_class] = [_sorts_classes(s, i) for i in np.flatnonzero(by_class).tolist()]
    yield "an id that was given out class by class", False, by_class
    digits = np.floor(np.log10(np.maximum([s.low, s.high], 1)))
    long = (digits[0] >= 7) & (digits[0] == digits[1]) & (rows >= _FEWEST_ROWS)
    yield "an id or a timestamp", False, long | (rising & (rows >= _FEWEST_DISTINCT))
    blocks = np.zeros(len(s.low), bool)
    for column in np.flatnonzero(s.whole & s.ordered):
        sizes = np.unique(s.values[:, column], return_counts=True)[1]
        blocks[column] = len(sizes) >= 10 and sizes.min() == sizes.max() > 1
    yield "the id of a group of rows", False, blocks


def _times(s: _Sample) -> Iterator[Finding]:
    def within(low: float, high: float, units: Sequence[float]) -> np.ndarray:
        return np.any([(s.low >= low * unit) & (s.high < high * unit) for unit in units], axis=0)

    # Unix time from 1995 to 2040 in seconds to nanoseconds; 20240131, with or without the hour.
    stamps = within(8e8, 2.2e9, (1, 1e3, 1e6, 1e9)) | within(1995e4, 2040e4, (1, 1e2, 1e4, 1e6))
    spreadsheet_days = within(36526, 51136, (1,))
    timed = s.named(lambda words: words[-1] in _TIME_WORDS or words[0] in _TIME_WORDS)
    dated = s.named(lambda words: words[-1] in _DATE_WORDS or words[0] == "timestamp")
    yield "a timestamp", True, dated | (stamps & s.ordered) | (timed & (stamps | spreadsheet_days))
    timed |= s.named(lambda words: words == ["t"])
    daily = spreadsheet_days & s.named(lambda words: _DAY_WORDS.intersection(words))
    yield "a timestamp", False, daily | (s.ordered & (timed | spreadsheet_days))


def _copies(s: _Sample, label_column: str, class_names: Sequence[str]) -> Iterator[Finding]:
    sizes = np.bincount(s.labels)
    by_class = s.values[s.firsts]
    fixed = (s.values == by_class[s.labels]).all(0)
    if fixed.all() or len(sizes) > len(s.labels) / 2:
        return  # each class is one row, or copies of it
    label = set(name_words(label_column))
    classes = {column_key(name) for name in class_names if not name.isdecimal()}
    of_label = s.named(lambda words: label and label.issubset(words))
    coded = s.named(lambda w: _CODE_WORDS.intersection(w) or is_named(w[0], LABEL_NAMES))
    of_class = s.named(lambda words: classes.intersection(["".join(words), "".join(words[1:])]))
    # A name lowers the evidence that is needed.
    yield "a copy of the label", True, fixed & (of_label | (coded & (s.ways >= _EVIDENCE / 2)))
    if s.ways < s.evidence:
        return

    # A code that is named for the label may have missed a few corrections to it.
    near = np.zeros(len(fixed), bool)
    for column in np.flatnonzero((of_label | coded) & s.whole):
        pairs, counts = np.unique(np.c_[s.labels, s.values[:, column]], False, False, True, 0)
        usual = counts > sizes[pairs[:, 0].astype(np.int64)] / 2
        distinct = len(set(pairs[usual, 1])) == len(sizes)
        near[column] = distinct and counts[usual].sum() >= 0.9 * len(s.labels)
    gaps = np.diff(np.sort(by_class, axis=0), axis=0)
    numbered = (gaps == 1).all(0) & np.isin(s.low, (0, 1)) & (len(sizes) > 2)
    yield "a copy of the label", True, fixed & (numbered | of_class)
    yield "a copy of the label", False, near | (fixed & (gaps > 0).all(0))
    one_hot = fixed & np.isin(by_class, (0, 1)).all(0) & (by_class.sum(0) == 1)
    marked = by_class[:, one_hot].any(1).sum()
    yield "a one-hot copy of the label", False, one_hot & (marked >= max(2, len(sizes) - 1))


def without_leaks(data: Dataset, options: ReadOptions) -> Dataset:
    """Leave out or refuse such columns of a labelled table, but for those the user keeps."""
    table = data._table
    if table is None or data.labels is None or not data.row_shape[0]:
        return data
    sample = _Sample(data)
    taken = np.array(range(len(table.positions)) if data._taken is None else data._taken)
    positions = np.array(table.positions)[taken]
    names = [table.names[i] for i in positions]
    undecided = sample.low < sample.high
    keep = [named_column(table.names, wanted, data.source) for wanted in options.keep_columns]
    undecided &= ~np.isin(positions, keep)
    findings = [*_times(sample), *_copies(sample, table.label, data.classes), *_ids(sample)]
    kept, notes = np.ones(len(names), bool), []
    for what, certain, found in sorted(findings, key=lambda finding: not finding[1]):
        columns = np.flatnonzero(found & undecided).tolist()
        if not columns:
            continue
        undecided[columns] = kept[columns] = False
        # Without a header, a model could not record which columns it left out.
        if not (certain and data.columns and kept.any()):
            flag = ",".join(
                names[i] if data.columns else str(positions[i] + 1) for i in columns[:20]
            )
            raise InputError(
                f"{data.source}: {listed([names[i] for i in columns])} may be {what}, which would "
                "score well here and fail on new rows. Leave it out with --ignore-columns "
                f"{shown(flag, 300)}, or if it is a real feature give --keep-columns "
                f"{shown(flag, 300)}."
            )
        notes.append(
            f"{data.source}: not used as features: {listed([names[i] for i in columns])} "
            f"({what}; see --keep-columns)."
        )
    if not notes:
        return data
    data = data._taking(taken[kept].tolist())
    return replace(data, notes=(*data.notes, *notes))
