"""Splits, lists of labels and nested files are read, or refused, for what they are."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

from arctune.data import ReadOptions, open_dataset
from arctune.errors import InputError


def names(data):
    return [data.classes[label] for label in data.labels]


def tree(root, folders):
    for folder in folders.split():
        (root / folder).mkdir(parents=True)
        Image.new("RGB", (2, 2)).save(root / folder / "1.png")
    return root


def test_splits_below_the_classes_are_refused(tmp_path):
    with pytest.raises(InputError, match="splits first, as in train/cat"):
        open_dataset(tree(tmp_path, "cat/train cat/test dog/train dog/test"))


@pytest.mark.parametrize(
    "folders",
    [
        "bus car train",
        "bus/red car/red train/red",
        "air/plane land/train/steam",
        "test_tube train",
        "bus car ship test train",
    ],
)
def test_a_class_may_be_named_train(tmp_path, folders):
    assert open_dataset(tree(tmp_path, folders)).classes == folders.split()


def labelled(tmp_path, labels, **options):
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *(("hello", label) for label in labels)])
    return open_dataset(tmp_path / "t.csv", options=ReadOptions(**options))


LISTS = ["['a', 'b']", '["a","b"]', "('a', 'b')", "{'a', 'b'}", "['a' 'b']", "[a, b]", "{a,b}"]
LISTS += ["[1, 2]", "[1 2]", 'c("a", "b")', "[np.str_('a'), np.str_('b')]", "a|b", "a, b", "b;a"]


@pytest.mark.parametrize("cell", LISTS)
def test_several_labels_are_refused(tmp_path, cell):
    with pytest.raises(InputError, match=r"line 3: .*several labels.*--whole-labels"):
        labelled(tmp_path, ["a", cell, "b"])
    assert names(labelled(tmp_path, ["a", cell, "b"], skip_bad_rows=True)) == ["a", "b"]
    assert names(labelled(tmp_path, ["a", cell, "b"], whole_labels=True)) == ["a", cell, "b"]
    with pytest.raises(InputError, match="several labels"):
        open_dataset((np.eye(3), ["a", cell, "b"]))


def test_a_list_of_one_is_that_label(tmp_path):
    data = labelled(tmp_path, ["['a']", "a", '("a",)', "{'b, c'}", "[3]", '["it\'s"]'])
    assert names(data) == ["a", "a", "a", "b, c", "3", "it's"]
    assert data.with_classes(["['a']"]).labels[:3].tolist() == [0, 0, 0]


def test_names_with_commas_and_brackets_stay(tmp_path):
    labels = ["Paris", "Paris, Texas", "tench, Tinca tinca", "[UNK]", "(1)", "(0, 10]", "a|b", "|"]
    assert names(labelled(tmp_path, labels)) == labels


@pytest.mark.parametrize(
    "labels",
    [
        ["cat", "cat;dog", "cat;owl"],
        ["cat,dog", "dog,owl", "cat,owl"],
        ["cat|dog", "dog|owl", "owl"],
        ["a, b, c", "b, d", "a, c, d", "e"],
    ],
)
def test_sets_of_tags_are_refused_though_some_never_occur_alone(tmp_path, labels):
    with pytest.raises(InputError, match=r"several labels.*--whole-labels"):
        labelled(tmp_path, labels)
    assert names(labelled(tmp_path, labels, whole_labels=True)) == labels


@pytest.mark.parametrize(
    "labels",
    [
        ["Smith, John", "Smith, Mary", "Jones, John"],
        ["Smith, James", "James, Mary", "Jones, John", "Jones, Ann", "Lee, Ann"],
        ["food|fruit", "food|meat", "food|meat|beef", "drink|tea", "other"],
        ["Texas, USA", "Austin, Texas, USA", "Ohio, USA"],
    ],
)
def test_parts_that_keep_their_position_make_names(tmp_path, labels):
    assert names(labelled(tmp_path, labels)) == labels


GROUPS = {"train": ["book a seat", "next one"], "greet": ["hi"]}
PAIRS = [[text, label] for label, texts in GROUPS.items() for text in texts]
ROWS = [{"text": text, "intent": label, "entities": []} for text, label in PAIRS]
INTENTS = [{"tag": k, "patterns": texts, "responses": ["ok"]} for k, texts in GROUPS.items()]
COLUMNS = dict(zip(("text", "label"), zip(*PAIRS, strict=True), strict=True))


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [
        GROUPS,
        PAIRS,
        [pair[::-1] for pair in PAIRS],
        INTENTS,
        COLUMNS,
        {name: dict(enumerate(cells)) for name, cells in COLUMNS.items()},
        {"intents": [*INTENTS, {"tag": "none", "patterns": []}]},
        {"intents": GROUPS},
        {"intents": [{"intent": k, "text": v, "responses": []} for k, v in GROUPS.items()]},
        {"intents": [{"name": k, "examples": [{"text": t} for t in v]} for k, v in GROUPS.items()]},
        {label: {"patterns": texts} for label, texts in GROUPS.items()},
        {"rasa_nlu_data": {"regex_features": [{"name": "zip"}], "common_examples": ROWS}},
        {"version": 1, "data": ROWS},
        {"train": PAIRS},
    ],
)
def test_nested_intents_are_read(tmp_path, document, indent):
    (tmp_path / "t.json").write_text(json.dumps(document, indent=indent))
    data = open_dataset(tmp_path / "t.json")
    assert list(map(list, zip(data.inputs(slice(None)), names(data), strict=True))) == PAIRS


def test_a_list_of_numbers_is_one_example_whatever_its_key(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"samples": [1, 2], "label": "a"}\n' * 2)
    assert open_dataset(tmp_path / "t.jsonl").inputs([1]).tolist() == [[1, 2]]


RASA = 'version: "3.1"\nnlu:\n- intent: greet\n  examples: |\n    - hi\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "clinc.json",
            json.dumps(dict.fromkeys(("oos_val", "val", "train", "oos_test", "test"), PAIRS)),
            "the splits 'train', 'val', 'test'. Save each",
        ),
        ("t.json", json.dumps({"a": {"b": [{}]}, "c": {"d": 1}}), "nested JSON.*'a', 'c'"),
        ("t.json", "// ours\n" + json.dumps(GROUPS, indent=1), "nor JSON: .*line 1"),
        ("nlu.yml", RASA, "is YAML.*JSON Lines"),
        ("nlu.txt", RASA, "a Rasa file"),
        ("nlu.md", "## intent:greet\n- hi\n", "a Rasa file"),
    ],
    ids=lambda value: value[:12],
)
def test_other_nested_files_are_refused_for_what_they_are(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path / name)
