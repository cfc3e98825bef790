"""Deciding what each column of a table is for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from arctune.data.column_names import column_key
from arctune.data.dataset import Kind
from arctune.data.labels import listed, shown
from arctune.data.options import ReadOptions
from arctune.data.readers import columns
from arctune.data.readers.media import MEDIA, Embedded, kind_of_file
from arctune.data.readers.numbers import is_number, meant_as_numbers
from arctune.data.readers.one_hot import mark_of
from arctune.data.readers.table import Table
from arctune.errors import InputError


@dataclass(frozen=True)
class ColumnRoles:
    """`packed` features are one column of lists; otherwise each input column is one number."""

    kind: Kind
    inputs: Sequence[int]
    label: int | None
    packed: bool = False
    class_columns: Sequence[int] = ()  # of 0 and 1, in place of `label`


def vector_items(cell: Any) -> list[Any] | None:
    """The items of a JSON list, or of a list that was printed into a cell."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        return cell[1:-1].replace(",", " ").split()
    return cell if isinstance(cell, list) else None


def _is_vector(cell: Any) -> bool:
    return any(is_number(str(item)) for item in (vector_items(cell) or ())[:9])


def _is_file(kind: Kind, cell: Any) -> bool:
    if isinstance(cell, Embedded):
        return cell.kind == kind
    return isinstance(cell, str) and kind_of_file(cell) == kind


class _Finder:
    def __init__(self, table: Table, options: ReadOptions) -> None:
        self.table = table
        ignored = {self.named(name) for name in options.ignore_columns}
        self.kept = {self.named(name) for name in options.keep_columns}
        self.free = [
            i
            for i, name in enumerate(table.names)
            if i not in ignored and ((table.has_header and name) or table.column(i))
        ]

    def named(self, name: str) -> int:
        return columns.named_column(self.table.names, name, self.table.source)

    def take(self, index: int | None) -> int | None:
        if index in self.free:
            self.free.remove(index)
        return index

    def take_all(self, wanted: Sequence[str]) -> list[int]:
        """Take the columns of these names, or none if any of them is not to be had."""
        found = columns.known_columns(self.table.names, wanted) if self.table.has_header else []
        taken = set(found)
        if not taken.issubset(self.free):
            return []
        self.free = [i for i in self.free if i not in taken]
        return found

    def obvious(
        self, among: Sequence[int], usual: Sequence[frozenset[str]], flag: str
    ) -> int | None:
        return columns.obvious_column(self.table.names, among, usual, self.table.source, flag)

    def holding(self, test: Callable[[Any], bool]) -> list[int]:
        samples = {i: self.table.column(i)[:9] for i in self.free}
        return [i for i, cells in samples.items() if 2 * sum(map(test, cells)) > len(cells)]

    def medium(self) -> Kind | None:
        return next((kind for kind in MEDIA if self.holding(partial(_is_file, kind))), None)

    def numeric(self) -> list[int]:
        return [i for i in self.free if meant_as_numbers(self.table.column(i))]

    def is_id(self, index: int) -> bool:
        name = self.table.names[index]
        return index not in self.kept and (not name or columns.is_named(name, columns.ID_NAMES))

    def guess_label(self, inputs_settled: bool) -> int | None:
        """The one column that is left, or the one whose values repeat."""
        left = [i for i in self.free if not self.is_id(i)]
        if inputs_settled and len(left) == 1:
            return left[0]
        numeric, vectors = set(self.numeric()), self.holding(_is_vector)
        if len(left) > 2 and len(numeric.intersection(left)) >= len(left) - 1:
            return next((i for i in left if i not in numeric and i not in vectors), None)
        repeating = list(filter(self.repeats, left))
        return repeating[0] if len(repeating) == 1 and len(left) > 1 else None

    def class_columns(self, given: int | None, labelled: bool) -> list[int]:
        """The columns of 0 and 1 beside the files or the texts, if no other may hold the labels."""
        table = self.table
        marks = self.holding(lambda cell: mark_of(cell) is not None) if table.has_header else []
        marks = [i for i in marks if table.names[i]]
        if len(marks) < 2:
            return []
        rest = [i for i in sorted(set(self.free).difference(marks)) if not self.is_id(i)]
        numeric = set(self.numeric())
        if given is None:
            inputs = [i for kind in MEDIA for i in self.holding(partial(_is_file, kind))]
            words = [i for i in rest if i not in numeric]
            inputs = inputs or self.named_like(words, columns.TEXT_NAMES)
            if not inputs:
                return []
            rest = [i for i in rest if i not in inputs]
        single = sum(sum(bool(mark_of(row[i])) for i in marks) == 1 for row in table.sample)
        is_one_hot = single >= 0.9 * len(table.sample)
        if self.named_like(marks, columns.LABEL_NAMES[:2]) and (len(marks) == 2 or not is_one_hot):
            return []  # a label of 0 or 1, beside other such facts
        if rest and (not is_one_hot or self.named_like(rest, columns.LABEL_NAMES)):
            return []
        sizes = [i for i in rest if i in numeric and len(set(map(str, table.column(i)))) == 1]
        rivals = [table.names[i] for i in rest if self.repeats(i) and i not in sizes]
        if labelled and rivals:
            raise InputError(
                f"{table.source}: the labels may be in {listed(rivals)}, or marked in "
                f"{listed([table.names[i] for i in marks])}. Name one of the former with "
                "--label-column, or leave them out with --ignore-columns."
            )
        return marks

    def named_like(self, among: Sequence[int], usual: Sequence[frozenset[str]]) -> list[int]:
        return [i for i in among if columns.is_named(self.table.names[i], usual)]

    def repeats(self, index: int) -> bool:
        cells = list(map(str, self.table.column(index)))
        return len(set(cells)) < 0.8 * len(cells)

    def unclear(self, what: str, flag: str) -> InputError:
        return InputError(
            f"{self.table.source}: cannot tell which column holds {what} among "
            f"{listed(self.table.names)}. Give its name or position with {flag}."
        )

    def single_input(self, kind: Kind | None) -> int | None:
        """Find the column of texts, files or vectors; None where features are columns."""
        numeric = set(self.numeric())
        files = self.holding(lambda cell: isinstance(cell, Embedded))
        unfit = numeric.union(files)
        words = [i for i in self.free if i not in unfit and not self.is_id(i)]
        choices: dict[Kind, tuple[list[int], Sequence[frozenset[str]]]] = {
            "features": (self.holding(_is_vector), columns.VECTOR_NAMES),
            **{k: (self.holding(partial(_is_file, k)), m.column_names) for k, m in MEDIA.items()},
            "text": (words, columns.TEXT_NAMES),
        }
        if kind is None:
            numbers = sum(not self.is_id(i) for i in numeric)
            named = self.named_like(words, columns.TEXT_NAMES)
            wide = not files and numbers > (2 * len(words) if named or self.medium() else 0)
            kind = self.medium() or "text"
            kind = "features" if wide or choices["features"][0] else kind
        among, usual = choices[kind]
        if kind == "features" and not among:
            return None
        # A file's name may stand beside the file itself.
        among = [i for i in among if i in files] or among
        found = self.obvious(among, usual, "--input-column")
        if found is None and len(among) == 1:
            found = among[0]
        if found is None and kind == "text":
            found = self.obvious(self.free, usual, "--input-column")
        if found is None:
            raise self.unclear(f"the {kind}", "--input-column")
        return found


def _single_column(finder: _Finder, index: int | None, kind: Kind | None) -> ColumnRoles:
    if index is None:
        raise finder.unclear("the inputs", "--input-column")
    finder.free = [index]
    packed = kind in (None, "features") and bool(finder.holding(_is_vector))
    found = "features" if packed else finder.medium() or "text"
    return ColumnRoles(kind or found, [index], None, packed)


def find_roles(
    table: Table, kind: Kind | None, labelled: bool, options: ReadOptions, features: Sequence[str]
) -> ColumnRoles:
    """Find the inputs and labels, and add a note to the table for each guess.

    `features` names the columns that a model was trained on, which then need no guess.
    """
    finder, names = _Finder(table, options), table.names
    given, label = (
        None if name is None else finder.take(finder.named(name))
        for name in (options.input_column, options.label_column)
    )
    known = finder.take_all(features) if given is None else []
    offered = set(finder.free)
    if given is not None and given == label:
        raise InputError(f"{table.source}: the inputs and the labels cannot be the same column")
    marks = finder.class_columns(given, labelled) if label is None and kind != "features" else []
    if marks and not known:
        finder.free = sorted(set(finder.free).difference(marks))
        classes = listed([names[i] for i in marks])
        table.notes += [f"{table.source}: took the columns {classes} as the classes."] * labelled
        if given is None:
            given = finder.single_input(kind or finder.medium() or "text")
        roles = _single_column(finder, given, kind)
        return replace(roles, class_columns=marks if labelled else ())
    if label is None:
        usual = finder.named_like(finder.free, columns.LABEL_NAMES)
        usual = [i for i in usual if i not in finder.kept]
        if {"x", "y"} <= {column_key(names[i]) for i in finder.numeric()}:
            usual = [i for i in usual if column_key(names[i]) != "y"]  # a coordinate
        if labelled:
            label = finder.obvious(usual, columns.LABEL_NAMES, "--label-column")
            label = (
                finder.take(table.label) if label is None and table.label in finder.free else label
            )
        else:
            offered.difference_update(usual)
        for index in usual:
            finder.take(index)
    if label is None and labelled:
        texts = finder.named_like(finder.free, columns.TEXT_NAMES[:1])
        label = finder.take(finder.guess_label(given is not None or bool(known)))
        if label is None and len(texts) == 1 and len(finder.free) == 2:
            label = finder.take(next(i for i in finder.free if i not in texts))
        if label is None or label in texts or finder.is_id(label):
            raise finder.unclear("the labels", "--label-column")
        table.notes.append(f"{table.source}: took {shown(names[label])} as the labels.")

    label = label if labelled else None
    if known:
        return ColumnRoles("features", known, label)

    single = finder.single_input(kind) if given is None else given
    if single is not None:
        return replace(_single_column(finder, single, kind), label=label)
    numeric = set(finder.numeric())
    numeric |= finder.kept
    inputs = [i for i in finder.free if i in numeric and not finder.is_id(i)]
    if not inputs:
        raise InputError(
            f"{table.source} has no columns of numbers among {listed(names)}. "
            "Texts, images and sound need a --backbone that takes them."
        )
    if left_out := sorted(offered.difference(inputs, [label])):
        unused = listed([names[i] or f"column {i + 1}" for i in left_out])
        table.notes.append(f"{table.source}: not used as features: {unused}.")
    return ColumnRoles("features", inputs, label)
