"""Workbooks as people save them."""

import zipfile
from datetime import date, datetime

import pytest

from arctune.data import ReadOptions, open_dataset
from arctune.errors import InputError
from support.saving import rows_of, workbook_of, zip_of

TABLE = [["text", "label"], ["hi", "greet"], ["bye", "leave"]]


def read(path, **options):
    return rows_of(open_dataset(path, options=ReadOptions(**options)))


@pytest.mark.parametrize("name", ["t.xlsx", "t.ods"])
def test_numbers_as_text_and_dates(tmp_path, name):
    rows = [
        [],
        [],
        [None, "Exported", 2024],
        [None, "Day", "Width", "Height", "Class"],
        [None, date(2024, 1, 31), 1.25, "0,5", 7.0],
        [None, datetime(2024, 2, 1, 9), " 2 ", 0.125, "7"],
        [None, date(2024, 2, 2), 3, "1.250,5", date(2020, 1, 2)],
    ]
    data = open_dataset(workbook_of(tmp_path / name, {"Data": rows}))
    assert rows_of(data) == [[[1.25, 0.5], "7"], [[2, 0.125], "7"], [[3, 1250.5], "2020-01-02"]]
    assert data.place(0) == f"{tmp_path / name}, sheet 'Data', row 5"


def test_a_merged_label_counts_for_each_of_its_rows(tmp_path):
    rows = [[], *([None, *row] for row in [*TABLE[:2], ["hello"], TABLE[2]])]
    path = workbook_of(tmp_path / "t.xlsx", {"S": rows}, lambda b: b["S"].merge_cells("C3:C4"))
    assert read(path) == [TABLE[1], ["hello", "greet"], TABLE[2]]


def test_a_header_may_take_two_rows(tmp_path):
    def merge(book):
        book["S"].merge_cells("B2:C2")
        book["S"].merge_cells("D2:D3")

    rows = [["Survey"], [None, "Input", None, "label"], [None, "text", "language"]]
    rows += [[None, text, "en", label] for text, label in TABLE[1:]]
    assert read(workbook_of(tmp_path / "t.xlsx", {"S": rows}, merge)) == TABLE[1:]


def test_a_formula_counts_by_its_saved_value(tmp_path):
    rows = [["a", "double", "label"], [1.5, "=A2*2", "x"], [2.5, "=A3*2", "y"]]
    path = workbook_of(tmp_path / "t.xlsx", {"S": rows})
    with pytest.raises(InputError, match="never calculated, and 'double' has no values"):
        read(path)
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    sheet = files[name := "xl/worksheets/sheet1.xml"].replace(b"<v />", b"<v></v>")
    sheet = sheet.replace(b"<v/>", b"<v></v>").replace(b"<v></v>", b"<v>3</v>", 1)
    zip_of(path, files | {name: sheet.replace(b"<v></v>", b"<v>5</v>")})
    assert read(path) == [[[1.5, 3], "x"], [[2.5, 5], "y"]]
    failed = sheet.replace(b"<v></v>", b"<v>#DIV/0!</v>").replace(b'r="B3"', b'r="B3" t="e"')
    with pytest.raises(InputError, match=r"row 3: 'double' is empty \(a formula that gave an err"):
        read(zip_of(path, files | {name: failed}))


def test_the_sheet_is_found_or_asked_for(tmp_path):
    def hide(book):
        book["Old"].sheet_state = "hidden"

    sheets = {"Notes": [["Ask before sharing"]], "Old": TABLE[:2], "New": TABLE}
    path = workbook_of(tmp_path / "t.xlsx", sheets, hide)
    assert read(path) == TABLE[1:] and read(path, sheet="old") == TABLE[1:2]
    with pytest.raises(InputError, match="'Notes', 'Old', 'New'; choose one with --sheet"):
        read(workbook_of(path, sheets))
    assert read(path, sheet="3") == TABLE[1:]
    with pytest.raises(InputError, match="no sheet 'Newer'; it has 'Notes'"):
        read(path, sheet="Newer")


def test_sheets_may_be_splits(tmp_path):
    data = open_dataset(workbook_of(tmp_path / "t.xlsx", {"Test": TABLE[:2], "Train": TABLE}))
    assert rows_of(data) == TABLE[1:] and rows_of(data.held_out()) == TABLE[1:2]


def test_a_cell_in_the_far_corner_is_refused(tmp_path):
    path = workbook_of(tmp_path / "t.xlsx", {"S": TABLE}, lambda b: b["S"].cell(2**20, 2**14, "x"))
    with pytest.raises(InputError, match=r"past the limit .* far from the table"):
        read(path)
