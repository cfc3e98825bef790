"""Ids, times and copies of the label are not features; measurements are."""

import csv

import numpy as np
import pytest
from sklearn import datasets

import arctune
from arctune.data import ReadOptions, open_dataset
from arctune.errors import InputError

N = 300
RNG = np.random.default_rng(0)
ROW, Y = np.arange(N), np.arange(N) // 100
X = RNG.normal(size=(N, 2)) + 3 * np.eye(3, 2)[Y]
SHUFFLED = RNG.permutation(N)
GAPS = np.cumsum(RNG.integers(1, 900, N))


def write(path, columns, header=True):
    with path.open("w", newline="") as file:
        rows = zip(*(np.asarray(values).tolist() for values in columns.values()), strict=True)
        csv.writer(file).writerows([list(columns)] * header + list(rows))
    return path


def table(path, extra, rows=ROW, header=True):
    columns = {**extra, "a": X[:, 0], "b": X[:, 1], "species": np.array(["oak", "elm", "ash"])[Y]}
    return write(path, {name: values[rows] for name, values in columns.items()}, header)


@pytest.mark.parametrize(
    ("name", "values", "rows"),
    [
        ("v", ROW + 1, ROW),
        ("v", ROW, ROW[::-1]),
        ("v", 5000 + 10 * ROW, SHUFFLED[:150]),
        ("v", ROW % 100, ROW),
        ("v", 10_000 * Y + ROW % 100, SHUFFLED),
        ("v", ROW + 1, np.repeat(SHUFFLED, 1 + (ROW < 5))),
        ("v", ROW // 50, ROW[::50]),
        ("PatientID", GAPS // 5000, SHUFFLED),
        ("subject", ROW // 7, SHUFFLED),
        ("ticket_no", GAPS, ROW),
        ("order_number", GAPS, SHUFFLED),
        ("InvoiceNo", GAPS, np.repeat(SHUFFLED, 1 + (ROW < 5))),
        ("orderid", GAPS, SHUFFLED),
        ("v", 1_700_000_000 + GAPS, ROW),
        ("v", 1.7e12 + 1000.5 * GAPS, ROW),
        ("v", 20240101 + ROW // 11, ROW),
        ("created_at", 1_700_000_000 + GAPS, SHUFFLED),
        ("timestamp", GAPS / 7, SHUFFLED),
        ("v", (Y + 1) % 3, SHUFFLED),
        ("species_code", 7 * Y + 10, SHUFFLED),
        ("is_oak", (Y == 0) * 1, SHUFFLED),
    ],
)
def test_what_is_plainly_no_feature_is_left_out(tmp_path, name, values, rows):
    path = table(tmp_path / "t.csv", {name: values}, rows)
    data = open_dataset(path)
    assert data.columns == ("a", "b") and name in data.notes[0]
    assert np.array_equal(data.inputs(slice(None)), X[rows].astype(np.float32))
    assert open_dataset(path, options=ReadOptions(keep_columns=[name])).columns == (name, "a", "b")


@pytest.mark.parametrize(
    ("extra", "rows"),
    [
        ({"v": GAPS}, ROW),
        ({"ref": GAPS}, SHUFFLED),
        ({"ref": GAPS + 10**6 * (ROW % 2)}, SHUFFLED),
        ({"order_number": GAPS[ROW // 4]}, SHUFFLED),
        ({"v": ROW / 50}, ROW),
        ({"v": ROW // 5}, ROW),
        ({"time": GAPS / 7}, ROW),
        ({"v": 45000 + GAPS / 999}, ROW),
        ({"day": 45000 + GAPS / 999}, SHUFFLED),
        ({"v": 1_700_000_000 + GAPS}, SHUFFLED),
        ({"v": RNG.integers(10**8, 10**9, N)}, ROW),
        ({"legs": np.array([2, 4, 8])[Y]}, SHUFFLED),
        ({"old_label": np.where(ROW % 40, Y, 0)}, SHUFFLED),
        ({"p": Y == 0, "q": Y == 1, "r": Y == 2}, SHUFFLED),
    ],
)
def test_what_is_ambiguous_is_refused_and_either_flag_settles_it(tmp_path, extra, rows):
    path, names = table(tmp_path / "t.csv", extra, rows), list(extra)
    with pytest.raises(InputError, match=f"'{names[0]}'.*--ignore-columns.*--keep-columns"):
        open_dataset(path)
    assert open_dataset(path, options=ReadOptions(ignore_columns=names)).columns == ("a", "b")
    assert open_dataset(path, options=ReadOptions(keep_columns=names)).columns == (*names, "a", "b")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("length", np.sort(RNG.normal(50, 9, N))),
        ("age", np.sort(RNG.integers(18, 80, N))),
        ("price", RNG.integers(100_000, 900_000, N)),
        ("rooms", np.where(RNG.random(N) < 0.9, Y, RNG.integers(3, size=N))),
        ("evergreen", (Y == 1) * 1),
        ("refractive_index", RNG.normal(1.5, 0.01, N)),
        ("num_samples", RNG.integers(50, size=N)),
        ("reaction_time", RNG.integers(200, 900, N)),
        ("lipid", RNG.integers(50, size=N)),
        ("level", ROW % 5),
        ("grams", RNG.normal(500_000 + 150_000 * Y, 50_000).round()),
        ("price_index", GAPS[SHUFFLED]),
        ("centroid", GAPS[SHUFFLED]),
        ("atomic_number", RNG.integers(1, 90, N)),
    ],
)
def test_measurements_stay(tmp_path, name, values):
    data = open_dataset(table(tmp_path / "t.csv", {name: values}))
    assert (data.columns, data.notes) == ((name, "a", "b"), ())


@pytest.mark.parametrize("name", ["iris", "wine", "digits", "breast_cancer"])
def test_published_tables_keep_every_column(tmp_path, name):
    known = getattr(datasets, f"load_{name}")()
    few = np.concatenate([np.flatnonzero(known.target == k)[:3] for k in set(known.target)])
    for rows in (slice(None), np.argsort(known.data[:, 3]), few):
        columns = dict(zip(map(str, known.feature_names), known.data[rows].T, strict=True))
        data = open_dataset(write(tmp_path / "t.csv", {**columns, "target": known.target[rows]}))
        assert data.columns == tuple(columns)


def test_four_rows_are_too_few_to_show_a_copy(tmp_path):
    columns = {"class": [1, 3, 1, 3], "fare": [80, 7, 71, 8], "survived": [1, 0, 1, 0]}
    options = ReadOptions(label_column="survived")
    assert open_dataset(write(tmp_path / "t.csv", columns), options=options).row_shape == (2,)


def test_a_data_frame_is_judged_like_a_file():
    class Frame(np.ndarray):
        columns = ("n", "a", "b")

    frame = np.c_[ROW, X].view(Frame)
    assert open_dataset((frame, Y)).columns == ("a", "b")
    data = open_dataset((frame, Y), options=ReadOptions(ignore_columns=["a"]))
    assert np.array_equal(data.inputs(ROW), X[:, 1:].astype(np.float32))


def test_without_a_header_the_column_is_refused_by_position(tmp_path):
    path = table(tmp_path / "t.csv", {"v": ROW}, header=False)
    with pytest.raises(InputError, match="--ignore-columns '1'"):
        open_dataset(path)
    assert open_dataset(path, options=ReadOptions(ignore_columns=["1"])).row_shape == (2,)
    assert open_dataset(path, options=ReadOptions(keep_columns=["1"])).row_shape == (3,)


def test_other_files_follow_the_training_data(tmp_path):
    train = open_dataset(table(tmp_path / "train.csv", {"n": ROW, "v": Y + ROW % 2}))
    assert train.columns == ("v", "a", "b")
    wanted = np.c_[Y, X].astype(np.float32)
    test = table(tmp_path / "test.csv", {"v": Y})
    assert np.array_equal(open_dataset(test).like(train).inputs(ROW), wanted)
    test = table(tmp_path / "test.csv", {"n": GAPS, "v": Y})
    assert np.array_equal(open_dataset(test, like=train).inputs(ROW), wanted)


def test_a_model_that_was_trained_on_an_id_still_gets_it(tmp_path):
    path, out = table(tmp_path / "t.csv", {"sample_id": ROW}), tmp_path / "m.onnx"
    arctune.finetune(path, out, read=ReadOptions(keep_columns=["sample_id"]), epochs=1)
    model = arctune.Classifier(out)
    wanted = [one.scores for one in model.predict(np.c_[ROW, X])]
    for source in (path, open_dataset(path)):
        assert [one.scores for one in model.predict(source)] == wanted
