"""A folder of splits is used as such."""

import json

import numpy as np
import pytest

from arctune import Classifier
from arctune.cli import main
from arctune.data import ReadOptions, open_dataset
from arctune.errors import InputError
from support import training
from support.saving import csv_bytes, folder_of, parquet_bytes, png, zip_of


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("folders", "train", "held"),
    [
        ("test/a train/a dev/a", "train", "test"),
        ("training_set/a valid/a", "training_set", "valid"),
        ("seg_train/seg_train/a seg_test/a seg_pred", "seg_train/seg_train", "seg_test"),
        ("pets/Train/a pets/Test/a", "pets/Train", "pets/Test"),
        ("train2017/a val2017/a extra/a more", "train2017", "val2017"),
        ("train/a val/a test", "train", "val"),
        ("train/a test/unknown", "train", None),
        ("train/a", "train", None),
    ],
)
def test_each_use_has_its_folder(tmp_path, zipped, folders, train, held):
    files = {f"{folder}/1.png": png(0) for folder in folders.split()}
    source = zip_of(tmp_path / "root.zip", files) if zipped else folder_of(tmp_path / "root", files)
    data = open_dataset(source)
    assert (data.source, data.classes) == (f"{source}/{train}", ["a"])
    assert getattr(data.held_out(), "source", None) == (held and f"{source}/{held}")
    assert len(open_dataset(source, labelled=False)) == len(files)
    assert len(open_dataset(source, labelled=False, options=ReadOptions(split="train"))) == 1


@pytest.mark.parametrize("classes", ["cat dog", "bus car train", "invalid valid"])
def test_class_folders_come_before_tables_that_lie_beside_them(tmp_path, classes):
    files = {f"{name}/1.png": png(0) for name in classes.split()}
    tables = dict.fromkeys(("train.csv", "test.csv"), b"text,label\nhi,a\n")
    folder_of(tmp_path, files | tables)
    assert open_dataset(tmp_path).classes == classes.split()
    assert len(open_dataset(tmp_path, labelled=False)) == len(files)
    assert open_dataset(tmp_path, kind="text").classes == ["a"]


def test_a_table_that_contradicts_the_folders_is_refused(tmp_path):
    files = dict.fromkeys(("day1/a.png", "day1/b.png", "day2/c.png"), png(0))
    table = b"file_name,label\nday1/a.png,cat\nday2/c.png,dog\nday1/b.png,"
    folder_of(tmp_path, files | {"metadata.csv": table + b"cat", "broken.xlsx": b"?"})
    assert open_dataset(tmp_path).classes == ["day1", "day2"]
    with pytest.raises(InputError, match=r"metadata\.csv gives several labels to .* 'day1'"):
        open_dataset(folder_of(tmp_path, {"metadata.csv": table + b"dog"}))


@pytest.mark.parametrize(
    ("names", "outcome"),
    [
        ("data.parquet test.parquet", "several tables"),
        ("metadata.csv reviews.csv", "several tables"),
        ("train_100.csv train_500.csv test.csv", "more than one split fits"),
        ("en/train.parquet de/train.parquet", r"tables in folders \('de', 'en'\)"),
        ("X_train.csv y_train.csv X_test.csv y_test.csv", r"labels apart, in y_train\.csv"),
        ("part.0.parquet part.1.parquet", 2),
        ("part-00000-9f1c-ab-c000.snappy.parquet part-00001-9f1c-ab-c000.snappy.parquet", 2),
        ("train_000.csv train_001.csv test.csv", 2),
        ("banner.png data/train-00000-of-00001.parquet data/test-00000-of-00001.parquet", 1),
    ],
)
def test_only_shards_of_one_table_are_joined(tmp_path, names, outcome):
    contents = {".csv": b"text,label\nhi,a\n", ".png": png(0)}
    contents[".parquet"] = parquet_bytes({"text": ["hi"], "label": ["a"]})
    folder_of(tmp_path, {name: contents[name[name.rindex(".") :]] for name in names.split()})
    if isinstance(outcome, int):
        assert len(open_dataset(tmp_path)) == outcome
    else:
        with pytest.raises(InputError, match=outcome):
            open_dataset(tmp_path)


def test_a_test_split_without_labels_is_not_evaluated(tmp_path):
    names = {"label": {"names": ["x", "y"], "_type": "ClassLabel"}}
    files = {
        "hub/train-00000-of-00001.parquet": parquet_bytes({"text": ["a"], "label": [0]}, names),
        "hub/validation-00000-of-00001.parquet": parquet_bytes(
            {"text": ["b"], "label": [1]}, names
        ),
        "hub/test-00000-of-00001.parquet": parquet_bytes({"text": ["c"], "label": [-1]}, names),
        "contest/train.csv": b"id,keyword,text,target\n1,k,a,0\n2,k,b,1\n",
        "contest/test.csv": b"id,keyword,text\n3,k,c\n4,k,d\n",
        "contest/sample_submission.csv": b"id,target\n3,0\n",
    }
    folder_of(tmp_path, files)
    assert open_dataset(tmp_path / "hub").held_out().inputs([0]) == ["b"]
    assert open_dataset(tmp_path / "hub", labelled=False).inputs([0]) == ["c"]
    data = open_dataset(tmp_path / "contest", kind="text")
    assert data.held_out() is None
    with pytest.raises(InputError, match="none is a labelled test or validation split"):
        open_dataset(tmp_path / "contest", like=data)


def test_tables_name_the_files_in_their_folders_and_arrays_find_their_labels(tmp_path):
    table = b"image,label\n1.png,cat\n"
    files = {"train.csv": table, "test.csv": table, "train/1.png": png(0), "test/1.png": png(1)}
    data = open_dataset(folder_of(tmp_path / "a", files))
    assert data.inputs([0]) + data.held_out().inputs([0]) == [
        f"{tmp_path}/a/{name}/1.png" for name in ("train", "test")
    ]
    for name, count in (("train", 3), ("test", 2)):
        np.save(tmp_path / f"X_{name}.npy", np.ones((count, 2)))
        np.save(tmp_path / f"y_{name}.npy", np.arange(count))
    data = open_dataset(tmp_path)
    assert (len(data), len(data.held_out())) == (3, 2)


def test_a_damaged_test_split_matters_only_if_it_is_evaluated(tmp_path):
    data = open_dataset(folder_of(tmp_path, {"train.csv": b"text,label\nhi,a\n", "test.csv": b""}))
    with pytest.raises(InputError, match=r"test\.csv is empty"):
        data.held_out()


def test_an_unclear_split_is_asked_for(tmp_path):
    table = b"text,label\nhi,a\n"
    folder_of(tmp_path, dict.fromkeys(("train1.csv", "train2.csv", "test.csv"), table))
    with pytest.raises(InputError, match=r"'train1\.csv', 'train2\.csv'.*choose with --split"):
        open_dataset(tmp_path)
    assert open_dataset(tmp_path, options=ReadOptions(split="train2")).source.endswith("train2.csv")
    with pytest.raises(InputError, match="has no split 'val'"):
        open_dataset(tmp_path, options=ReadOptions(split="val"))
    with pytest.raises(InputError, match="holds no splits"):
        open_dataset(tmp_path / "test.csv", options=ReadOptions(split="test"))


def test_each_command_takes_its_split(tmp_path, capsys):
    def table(rows, seed, suffix=""):
        x, y = training.blobs(rows, width=3, seed=seed)
        return csv_bytes(
            [[*"abc", "label"], *([*r, n + suffix] for r, n in zip(x, y, strict=True))]
        )

    def run(*words):
        assert not main([*map(str, words), "--quiet"]), capsys.readouterr().err
        return capsys.readouterr()

    files = {"train.csv": table(40, 0), "val.csv": table(20, 1), "test.csv": table(12, 2)}
    data, out, other = folder_of(tmp_path / "d", files), tmp_path / "m.onnx", tmp_path / "o.onnx"
    train = ["finetune", "--tune", "head", "--epochs", 1, "--json", "--train"]
    report = run(*train, data, "--out", out).out
    assert f'"{data}/test.csv"' in report
    assert any("validation split is never trained on" in n for n in json.loads(report)["notes"])
    run(*train, data / "train.csv", "--eval", data / "test.csv", "--out", other)
    assert out.read_bytes() == other.read_bytes()
    assert 'test.csv"' not in run(*train, data, "--eval", data / "val.csv", "--out", other).out
    assert "read 'test.csv'" in run("evaluate", out, data).out
    assert "read 'val.csv'" in run("evaluate", out, data, "--split", "validation").out
    assert run("predict", out, data).out == run("predict", out, data / "test.csv").out
    assert "read 'val.csv'" in run("threshold", out, data, "--out", other).err
    assert "read 'train.csv'" in run("learn", out, data, "--out", other).err
    new = folder_of(tmp_path / "new", {"train.csv": table(8, 3, "+"), "test.csv": table(8, 4, "-")})
    run("enroll", out, new, "--out", other)
    for model in (Classifier(other), Classifier(out).enroll(new, out=tmp_path / "e.onnx")):
        assert model.classes[-1] == "class 3+"
    for name, content in files.items():
        assert main(["predict", str(out), str(data), "--out", str(data / name)])
        assert "already uses" in capsys.readouterr().err and (data / name).read_bytes() == content
