"""Every format gives the model that a clean CSV or folder gives, or a message with the cause."""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import wave
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
import soundfile

import arctune
from arctune.data import ReadOptions, decoding, open_dataset
from arctune.data.checksums import data_checksum
from arctune.data.members import file_bytes, open_file
from arctune.data.overlap import overlap_notes
from arctune.errors import InputError, SetupError
from arctune.utils import threads
from support import training
from support.saving import csv_bytes, folder_of, parquet_bytes, png, rows_of, workbook_of, zip_of

HEIC = Path(__file__).with_name("turned.heic")  # red beside blue, to be turned a quarter clockwise
PHOTOS = {f"{name}/{i}.png": png(10 * n + i) for n, name in enumerate("aéü") for i in range(4)}


def assert_one_model(folder, sources, **options):
    models = set()
    for source in sources:
        out = folder / "out.onnx"
        arctune.finetune(source, out, tune="head", epochs=1, progress=False, **options)
        models.add(out.read_bytes())
        assert len(models) == 1, source


def table_files(folder, rows):
    """The rows, with their header, as a clean CSV and then in every other format."""
    columns = {name: list(cells) for name, *cells in zip(*rows, strict=True)}
    lines = "\n".join(json.dumps(dict(zip(rows[0], row, strict=True))) for row in rows[1:])
    files = {
        "clean.csv": csv_bytes(rows),
        "t.csv.gz": gzip.compress(csv_bytes(rows)),
        "t.csv.bz2": bz2.compress(csv_bytes(rows)),
        "t.jsonl.xz": lzma.compress(lines.encode()),
        "t.parquet": parquet_bytes(columns),
    }
    shards = {
        "data/train-00000-of-00002.parquet": parquet_bytes({k: v[:9] for k, v in columns.items()}),
        "data/train-00001-of-00002.parquet": parquet_bytes(
            {k: v[9:] for k, v in reversed(columns.items())}
        ),
        "README.md": b"# Data",
    }
    messy = [["Survey"], [], *([None, row[0], None, *row[1:]] for row in rows)]
    messy[5] = [cell and str(cell) for cell in messy[5]]
    messy.insert(8, [])
    folder_of(folder, files)
    return [
        *(folder / name for name in files),
        folder_of(folder / "hub", shards),
        zip_of(folder / "hub.zip", shards),
        zip_of(folder / "t.csv.zip", {"t.csv": csv_bytes(rows)}),
        workbook_of(folder / "t.xlsx", {"Sheet1": messy, "Sheet2": []}),
        workbook_of(folder / "t.ods", {"Sheet1": messy}),
    ]


def test_features_give_one_model_and_lose_their_ids(tmp_path):
    x, _ = training.blobs(rows=24, width=3)
    rows = [[i + 1, *row, 7.0 + i % 4] for i, row in enumerate(x.astype(float).round(5).tolist())]
    sources = table_files(tmp_path, [["sample_id", "a", "b", "c", "label"], *rows])
    assert_one_model(tmp_path, sources)
    model = arctune.Classifier(tmp_path / "out.onnx")
    assert model.classes == ["7", "8", "9", "10"]
    assert model.open(sources[0]).columns == ("a", "b", "c")


def test_texts_give_one_model(tmp_path):
    texts, labels = training.sentences(24)
    sources = table_files(tmp_path, [["text", "label"], *zip(texts, labels.tolist(), strict=True)])
    assert_one_model(tmp_path, sources, backbone=training.transformer(tmp_path))


def test_a_column_of_embeddings_gives_the_model_of_its_array(tmp_path):
    x, y = training.blobs(rows=24)
    np.savez(tmp_path / "t.npz", x=x, y=y)
    content = parquet_bytes({"embedding": list(x), "label": y, "__index_level_0__": range(24)})
    folder_of(tmp_path, {"t.parquet": content})
    assert_one_model(tmp_path, [tmp_path / "t.npz", tmp_path / "t.parquet"])


def photo_sources(folder):
    names = ["ü", "a", "é"]
    cells = [{"bytes": content, "path": name[2:]} for name, content in PHOTOS.items()]
    columns = {"image": cells, "label": [names.index(name[0]) for name in PHOTOS]}
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    raw = {"blob": list(PHOTOS.values()), "class": [name[0] for name in PHOTOS]}
    folder_of(folder, {"t.parquet": parquet_bytes(columns, features), "b.pq": parquet_bytes(raw)})
    flat = {f"{number}.png": content for number, content in enumerate(PHOTOS.values())}
    marks = [[f, *(f" {int(n[0] == c)}" for c in names)] for f, n in zip(flat, PHOTOS, strict=True)]
    flat["_classes.csv"] = csv_bytes([["filename", *names], *marks])
    litter = [
        "__MACOSX/My pets/a/._0.png",
        "My pets/.DS_Store",
        "My pets/a/Thumbs.db",
        "README.txt",
        "credits.json",
    ]
    wrapped = {f"My pets/{n}".replace("é", "e\u0301"): c for n, c in reversed(PHOTOS.items())}
    return [
        folder_of(folder / "clean", PHOTOS),
        zip_of(folder / "mac.zip", wrapped | dict.fromkeys(litter, b"litter")),
        folder / "t.parquet",
        folder / "b.pq",
        folder_of(folder / "roboflow", flat) / "_classes.csv",
        folder / "roboflow",
        zip_of(folder / "roboflow.zip", {f"train/{name}": c for name, c in flat.items()}),
    ]


def test_images_give_one_model(tmp_path):
    backbone = training.saved(training.cnn(), tmp_path / "cnn.onnx")
    assert_one_model(tmp_path, photo_sources(tmp_path), backbone=backbone)


def test_a_report_shows_members_and_a_run_resumes_only_on_the_same_ones(tmp_path):
    source, out = zip_of(tmp_path / "t.zip", PHOTOS), tmp_path / "out.onnx"
    backbone = training.saved(training.cnn(), tmp_path / "cnn.onnx")
    options = {"tune": "head", "epochs": 1, "progress": False, "checkpoint": tmp_path / "kept"}
    wrong = zip_of(
        tmp_path / "wrong.zip", {"a/1.png": PHOTOS["é/0.png"], "ü/1.png": PHOTOS["é/0.png"]}
    )
    report = arctune.finetune(source, out, backbone=backbone, eval=wrong, **options)
    assert "data:image/jpeg" in report.to_html()
    assert any("2 of the 2 evaluation rows also occur" in note for note in report.notes)
    zip_of(source, PHOTOS | {"a/3.png": png(99)})
    with pytest.raises(InputError, match="checksum"):
        arctune.finetune(source, out, backbone=backbone, resume=True, **options)


def test_members_are_named_checksummed_and_found_in_other_data(tmp_path):
    clean, *others = map(open_dataset, photo_sources(tmp_path))
    for data in others:
        assert data_checksum(data) == data_checksum(clean)
        assert overlap_notes(data.subset([1]), clean)[0].startswith("1 of the 1 ")
    assert others[0].inputs([4]) == [f"{tmp_path}/mac.zip/My pets/é/0.png"]
    assert others[1].inputs([4]) == [f"{tmp_path}/t.parquet, row 5 (0.png)"]
    again = open_dataset(others[1].inputs([4]), labelled=False)
    assert file_bytes(again.inputs([0])[0]) == PHOTOS["é/0.png"]
    changed = zip_of(tmp_path / "changed.zip", PHOTOS | {"a/3.png": png(99)})
    assert data_checksum(open_dataset(changed)) != data_checksum(clean)


def clip(seed):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(np.random.default_rng(seed).integers(-999, 999, 4000, "i2").tobytes())
    return file.getvalue()


def test_sound_is_read_from_every_place(tmp_path):
    clips = {"no/1.wav": clip(1), "yes/2.wav": clip(2)}
    labels, cells = ["no", "yes"], [{"bytes": c, "path": None} for c in clips.values()]
    tables = {
        "t.csv": csv_bytes([["path", "label"], *zip(clips, labels, strict=True)]),
        "t.parquet": parquet_bytes({"file": list(clips), "audio": cells, "label": labels}),
    }
    folder_of(tmp_path / "d", clips | tables | {"yes/cover.png": png(0)})
    for source in ("d", "d/t.csv", "d/t.parquet", zip_of(tmp_path / "d.zip", clips)):
        data = open_dataset(tmp_path / source)
        assert (data.kind, data.classes) == ("audio", labels)
        assert list(map(file_bytes, data.inputs([0, 1]))) == list(clips.values())
    samples = {"audio": [{"array": [0.5, -0.25] * 2000, "sampling_rate": 8000}], "label": ["no"]}
    data = open_dataset(folder_of(tmp_path / "e", {"t.parquet": parquet_bytes(samples)}))
    values, rate = soundfile.read(open_file(data.inputs([0])[0]))
    assert (values.tolist(), rate) == ([0.5, -0.25] * 2000, 8000)
    for source in (tmp_path / "d/no/1.wav", [tmp_path / "d/no/1.wav"]):
        assert open_dataset(source, labelled=False).kind == "audio"


NAMED = {"stars": {"names": ["bad", "good"], "_type": "ClassLabel"}}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["a", "b"], "stars": [0, -1]}, "row 2: the label is empty"),
        ({"text": ["a", "b"], "stars": [0, 2]}, "row 2: the label 2 is not one of the file's 2"),
        ({"text": ["a", "b"], "stars": [[0], [0, 1]]}, "row 2: .*'bad', 'good'.* several labels"),
        ({"text": ["a", None], "stars": [0, 1]}, "row 2: the text is empty"),
        ({"text": ["a", "b"], "label": [1, float("nan")]}, "row 2: the label is empty"),
        ({"f": [0.5, None], "g": [1, 2], "stars": [0, 1]}, "row 2: 'f' is empty"),
        ({"f": [0.5, float("inf")], "g": [1, 2], "stars": [0, 1]}, "row 2: 'f' is 'inf'"),
        ({"x": [[1.0, 2], [1, None]], "stars": [0, 1]}, r"row 2: 'x\[1\]'"),
        ({"image": [png(0), png(1)[:9]], "stars": [0, 1]}, "row 2: the (file|image)"),
    ],
)
def test_a_bad_cell_of_parquet_is_named_or_skipped(tmp_path, columns, message):
    path = folder_of(tmp_path, {"t.parquet": parquet_bytes(columns, NAMED)}) / "t.parquet"
    with pytest.raises(InputError, match=message):
        open_dataset(path)
    assert len(open_dataset(path, options=ReadOptions(skip_bad_rows=True))) == 1


def test_typed_columns_read_as_their_csv_does(tmp_path):
    columns = {
        "at": np.array([1, 10**18 + 1], "M8[ns]"),
        "took": np.array([1, 2], "m8[ns]"),
        "price": [Decimal("1.250"), Decimal("2")],
        "new": [True, False],
        "label": np.float32([0.1, 7]),
    }
    data = open_dataset(folder_of(tmp_path, {"t.parquet": parquet_bytes(columns)}))
    assert rows_of(data) == [[[1.25, 1], "0.1"], [[2, 0], "7"]]


def test_shards_name_their_rows_and_must_agree(tmp_path):
    shard = parquet_bytes({"text": ["a", "b"], "stars": [1, 0]}, NAMED)
    folder_of(tmp_path, {f"all-0000{i}-of-00003.parquet": shard for i in (0, 1)})
    data = open_dataset(tmp_path)
    assert rows_of(data) == [["a", "good"], ["b", "bad"]] * 2
    assert data.place(2).endswith("00001-of-00003.parquet, row 1")
    assert "read 2 of the 3 shards" in data.notes[0] and all(map(data.reads, tmp_path.iterdir()))
    folder_of(tmp_path, {"all-00002-of-00003.parquet": parquet_bytes({"text": ["a"]})})
    with pytest.raises(InputError, match=r"3\.parquet has the columns 'text', but"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.parquet", b"PAR1\x15 and no more", "damaged, cut short or not Parquet"),
        ("t.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("t.csv.gz", gzip.compress(b"text,label\n" * 99, mtime=0)[:-9], "damaged or cut short"),
        ("t.csv.xz", b"text,label\n", "damaged or cut short"),
        ("t.zip", b"PK\3\4", "damaged or cut short"),
        ("t.xlsx", b"PK\3\4", "damaged, has a password or is no workbook"),
        ("t.tar.gz", gzip.compress(b"x", mtime=0), "unpack it first"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{re.escape(name)} is .*{message}"):
        open_dataset(folder_of(tmp_path, {name: content}) / name)


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ("0,1,1", "several labels are marked: 'person', 'tag'"),
        ("0,0,0", "no class is marked"),
        ("1,0,0", "no class is marked"),
        ("0,2,0", "'person' is '2', and not 0 or 1"),
    ],
)
def test_a_row_of_0_and_1_marks_one_class(tmp_path, marks, message):
    table = f"filename,Unlabeled,person,tag\n1.png,0,1,0\n1.png,0,0.0,1E0\n1.png,{marks}\n"
    path = folder_of(tmp_path, {"1.png": png(0), "t.csv": table.encode()}) / "t.csv"
    with pytest.raises(InputError, match=f"line 4: .*{message}"):
        open_dataset(path)
    assert open_dataset(path, options=ReadOptions(skip_bad_rows=True)).classes == ["person", "tag"]
    assert open_dataset(path, labelled=False).inputs([2]) == [str(tmp_path / "1.png")]


def test_other_columns_of_0_and_1_are_not_classes(tmp_path):
    tables = {
        "a.csv": b"file,label,blurred\n1.png,0,1\n1.png,1,0\n",
        "b.csv": b"fur,wings,animal\n1,0,cat\n0,1,owl\n",
    }
    folder_of(tmp_path, tables | {"1.png": png(0)})
    assert open_dataset(tmp_path / "a.csv").classes == ["0", "1"]
    assert rows_of(open_dataset(tmp_path / "b.csv")) == [[[1, 0], "cat"], [[0, 1], "owl"]]


def test_a_table_of_0_and_1_may_have_other_columns(tmp_path):
    def opened(name, values, **options):
        rows = [["1.png", value, i % 2, 1 - i % 2] for i, value in enumerate(values)]
        table = csv_bytes([["filename", name, "cat", "dog"], *rows])
        folder_of(tmp_path, {"1.png": png(0), "t.csv": table})
        return open_dataset(tmp_path / "t.csv", options=ReadOptions(**options))

    assert opened("width", [640] * 4).classes == opened("url", "abcd").classes == ["cat", "dog"]
    assert opened("label", "aabb").classes == ["a", "b"]
    with pytest.raises(InputError, match="may be in 'site', or marked in 'cat', 'dog'"):
        opened("site", "aabb")
    assert opened("site", "aabb", ignore_columns=["site"]).classes == ["cat", "dog"]


def test_a_limit_on_threads_reaches_the_decoders(monkeypatch):
    import pi_heif
    from PIL import AvifImagePlugin

    monkeypatch.setattr(pi_heif.options, "DECODE_THREADS", 4)
    monkeypatch.setattr(AvifImagePlugin, "DEFAULT_MAX_THREADS", 0)
    with threads.limited(2):
        decoding.load_image(HEIC, "RGB")
    assert pi_heif.options.DECODE_THREADS == AvifImagePlugin.DEFAULT_MAX_THREADS == 1


def test_a_heic_photo_is_upright_and_a_broken_one_is_named(tmp_path):
    pixels = np.asarray(decoding.load_image(HEIC, "RGB"), int)
    assert pixels.shape == (64, 32, 3)
    assert abs(pixels[[8, 56], 16] - [[255, 0, 0], [0, 0, 255]]).max() < 8
    folder_of(tmp_path, {"a/1.HEIC": HEIC.read_bytes(), "b/2.jpg": HEIC.read_bytes()[:60]})
    with pytest.raises(InputError, match=r"2\.jpg: the HEIC image is damaged"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "module", "package"),
    [
        ("t.parquet", "pyarrow.parquet", "pyarrow"),
        ("t.xlsx", "python_calamine", "python-calamine"),
        ("t.heic", "pi_heif", "pi-heif"),
    ],
)
def test_a_missing_extra_gives_its_command(tmp_path, monkeypatch, name, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(decoding.pillow().OPEN, "HEIF", raising=False)
    path = folder_of(tmp_path, {name: HEIC.read_bytes()}) / name
    with pytest.raises(SetupError, match=f"Run `pip install .*'{package}>="):
        open_dataset(path, labelled=False, options=ReadOptions(skip_bad_rows=True))
