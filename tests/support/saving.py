"""The same rows, saved in each format that is read."""

import csv
import io
import json
import zipfile

import numpy as np
from PIL import Image


def rows_of(data):
    """Each row's input and the name of its class."""
    inputs = data.inputs(slice(None))
    inputs = inputs.tolist() if data.kind == "features" else inputs
    return [[each, data.classes[label]] for each, label in zip(inputs, data.labels, strict=True)]


def png(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def csv_bytes(rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode()


def parquet_bytes(columns, features=None):
    import pyarrow as pa
    import pyarrow.parquet as pq

    described = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    pq.write_table(pa.table(columns, metadata=described), file := io.BytesIO(), row_group_size=7)
    return file.getvalue()


def folder_of(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def zip_of(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def workbook_of(path, sheets, edit=None):
    """An .xlsx or .ods of {name: rows}. `edit` is given openpyxl's workbook before it is saved."""
    if path.suffix == ".ods":
        return _open_document(path, sheets)
    from openpyxl import Workbook

    book = Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if edit:
        edit(book)
    book.save(path)
    return path


def _open_document(path, sheets):
    from odf.opendocument import OpenDocumentSpreadsheet
    from odf.table import Table, TableCell, TableRow
    from odf.text import P

    document = OpenDocumentSpreadsheet()
    for name, rows in sheets.items():
        document.spreadsheet.addElement(table := Table(name=name))
        for row in rows:
            table.addElement(line := TableRow())
            for value in row:
                cell = TableCell()
                if isinstance(value, str):
                    cell = TableCell(valuetype="string")
                    cell.addElement(P(text=value))
                elif isinstance(value, int | float):
                    cell = TableCell(valuetype="float", value=value)
                elif value is not None:
                    cell = TableCell(valuetype="date", datevalue=value.isoformat())
                line.addElement(cell)
            line.addElement(TableCell(numbercolumnsrepeated=1000))  # as LibreOffice pads
    document.save(str(path))
    return path
