"""Zips and compressed files: their names, and their bounds."""

import gzip
import zipfile

import pytest

from arctune.data import ReadOptions, limits, open_dataset
from arctune.errors import InputError
from support.saving import csv_bytes, folder_of, parquet_bytes, png, workbook_of, zip_of


def unmarked(path, name):
    """A zip whose one folder has these bytes as its name, and no mark of their encoding."""
    zip_of(path, {"Q" * len(name) + "\\1.png": png(0)})
    path.write_bytes(path.read_bytes().replace(b"Q" * len(name) + b"\\", name + b"\\"))
    return path


def test_names_are_read_as_macos_and_windows_write_them(tmp_path):
    path = tmp_path / "t.zip"
    assert open_dataset(unmarked(path, "猫".encode())).classes == ["猫"]
    data = open_dataset(unmarked(path, "Käse på".encode("cp850")))
    assert data.classes == ["Käse på"] and "code page 850" in data.notes[0]
    for name, encoding in (("кошка", "cp866"), ("ねこ", "cp932")):
        with pytest.raises(InputError, match="--encoding"):
            open_dataset(unmarked(path, name.encode(encoding)))
        assert open_dataset(path, options=ReadOptions(encoding=encoding)).classes == [name]


def test_nothing_outside_the_archive_is_written_or_read(tmp_path):
    (place := tmp_path / "in").mkdir()
    with pytest.raises(InputError, match="leads out of it"):
        open_dataset(zip_of(place / "t.zip", {"a/../../1.png": png(0)}))
    assert open_dataset(zip_of(place / "t.zip", {f"{place}/a/1.png": png(0)})).classes == ["a"]
    assert list(tmp_path.rglob("*")) == [place, place / "t.zip"]
    (place / "1.png").write_bytes(png(0))
    for name in ("../1.png", place / "1.png"):
        with pytest.raises(InputError, match="the archive holds no such file"):
            table = csv_bytes([["path", "label"], [name, "a"]])
            open_dataset(zip_of(place / "t.zip", {"t.csv": table}))


def test_nothing_unpacks_without_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 2**16)
    monkeypatch.setattr(limits, "UNPACKED_RATIO", 4)
    long, table = "word " * 6000, b"text,label\n" + b"hello,a\n" * 5000
    files = {
        "t.csv.gz": gzip.compress(table * 2),
        "t.parquet": parquet_bytes({"text": [long] * 7, "label": [1] * 7}),
    }
    listing = b"path,label\n" + b"1.png,a\n" * 999
    for source in (
        *(folder_of(tmp_path, files) / name for name in files),
        zip_of(tmp_path / "large.zip", {"a/1.png": png(0), "zeros": bytes(2**17)}),
        zip_of(tmp_path / "twice.zip", {f"t-00{i}.csv.gz": gzip.compress(table) for i in (1, 2)}),
        zip_of(tmp_path / "again.zip", {"1.png": png(0), "t.csv": listing}),
        workbook_of(tmp_path / "t.xlsx", {"S": [[long + str(i), i] for i in range(9)]}),
    ):
        with pytest.raises(InputError, match=f"{source.name} unpacks to more than 65,536 bytes"):
            open_dataset(source, options=ReadOptions(skip_bad_rows=True))
    with pytest.raises(InputError, match="other than Deflate"):
        open_dataset(zip_of(tmp_path / "t.zip", {"a/1.png": png(0)}, zipfile.ZIP_BZIP2))


def test_a_damaged_member_is_named_or_skipped(tmp_path):
    path = zip_of(tmp_path / "t.zip", {"a/1.png": png(1), "b/2.png": png(2)}, zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes().replace(png(2), png(2)[:-1] + b"?"))
    with pytest.raises(InputError, match=r"t\.zip/b/2\.png: the file is damaged"):
        open_dataset(path)
    data = open_dataset(path, options=ReadOptions(skip_bad_rows=True))
    assert data.classes == ["a"] and data.reads(path)
