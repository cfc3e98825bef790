"""No file is lost or mixed with another when a model is replaced."""

import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from arctune import Classifier, InputError
from arctune.cli import main
from arctune.data.modalities.features import FeaturePreprocessor
from arctune.graph import storage
from arctune.model.backbone import identity_model
from arctune.model.export import save_classifier
from arctune.utils.files import replacing
from support.training import transformer

ROWS = np.eye(600, dtype="f")  # wide enough for the centres to count as large
NAMES = ["a", "b", "c"]


def save(path="m.onnx", order=(0, 1, 2)):
    """In any order, row 0 is of class a, row 1 of b and row 2 of c."""
    metadata = FeaturePreprocessor("x", "float32", (600,)).metadata()
    names = [NAMES[number] for number in order]
    save_classifier(Path(path), identity_model((600,)), ROWS[list(order)], names, metadata)


def labels(model):
    model = model if isinstance(model, Classifier) else Classifier(model)
    return [one.label for one in model.predict(ROWS[:3])]


def files():
    return sorted(path.name for path in Path().iterdir())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def external(monkeypatch):
    monkeypatch.setattr(storage, "LARGEST_BYTES", 5000)


@pytest.fixture(params=["one file", "external data"])
def model(request, folder):
    if request.param == "external data":
        request.getfixturevalue("external")
    save()
    return Classifier("m.onnx")


def test_an_open_classifier_stays_the_model_that_was_opened(model):
    save(order=(2, 0, 1))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(labels, [model] * 3)) == [NAMES] * 3
    assert model.classes == model.with_threshold(0.5, out="copy.onnx").classes == NAMES
    reopened = pickle.loads(pickle.dumps(model))
    assert labels("copy.onnx") == labels(reopened) == NAMES and reopened.classes == ["c", "a", "b"]


def test_a_file_that_was_written_over_is_refused():
    save(), save("other.onnx", (2, 0, 1))
    model = Classifier("m.onnx")
    shutil.copyfile("other.onnx", "m.onnx")
    with pytest.raises(InputError, match="Open it again"):
        labels(model)


def test_a_stream_outlasts_an_update_of_its_classifier(model):
    stream = model.stream(ROWS[:3])
    first = next(stream)
    model.enroll(remove=["a"], out="m.onnx")
    assert [one.label for one in (first, *stream)] == NAMES and model.classes == ["b", "c"]


def test_updates_in_threads_all_take_effect_and_leave_no_litter(model):
    def update(number):
        if number == 5:
            return Classifier("m.onnx").with_threshold(0.25, out="m.onnx")
        assert labels("m.onnx") == NAMES
        return model.enroll((ROWS[[number]], [f"new {number}"]), out="m.onnx")

    count = len(files())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(update, range(3, 12)))
    final = Classifier("m.onnx")
    assert (len(final.classes), final.threshold, len(files())) == (11, 0.25, count)


def test_updates_in_processes_all_take_effect():
    save()
    runs = []
    for number in (3, 4):
        np.savez(f"{number}.npz", x=ROWS[[number] * 3000], y=[number] * 3000)
        command = f"-m arctune enroll m.onnx {number}.npz --out m.onnx"
        runs.append(subprocess.Popen([sys.executable, *command.split()]))
    assert [run.wait() for run in runs] == [0, 0]
    assert sorted(Classifier("m.onnx").classes) == ["3", "4", *NAMES]


@pytest.mark.usefixtures("external")
@pytest.mark.parametrize("nested", [False, True], ids=["direct", "in a draft"])
def test_the_model_and_its_data_are_a_pair_at_every_moment(monkeypatch, nested):
    save()
    seen = []

    def watched(step):
        def then_look(*arguments, **options):
            step(*arguments, **options)
            seen.append((labels("m.onnx"), Classifier("m.onnx").classes[0]))

        return then_look

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        if nested:
            with replacing(Path("m.onnx")) as draft:
                save(draft, (2, 0, 1))
        else:
            save(order=(2, 0, 1))
    assert all(found == NAMES for found, _ in seen) and {first for _, first in seen} == {"a", "c"}
    assert len(files()) == 2


@pytest.mark.usefixtures("external")
@pytest.mark.parametrize("keep", [shutil.copy, os.rename, os.link])
def test_a_copied_or_renamed_model_keeps_its_data(keep):
    for number, order in enumerate([(0, 1, 2), (2, 0, 1), (1, 2, 0)]):
        save(order=order)
        keep("m.onnx", f"backup {number}")
    assert [labels(f"backup {number}") for number in range(3)] == [NAMES] * 3


@pytest.mark.usefixtures("external")
def test_only_a_models_own_data_is_cleared_away():
    Path("m.onnx.data").write_text("the user's")
    Path("m.onnx.0123456789abcdef.data").write_text("left by a killed run")
    save(), save(order=(2, 0, 1))
    assert Path("m.onnx.data").read_text() == "the user's" and len(files()) == 3
    assert labels("m.onnx") == NAMES


def test_a_model_is_updated_through_a_link(model):
    Path("links").mkdir()
    Path("links/current.onnx").symlink_to("../m.onnx")
    linked = Classifier("links/current.onnx")
    Classifier("links/current.onnx").enroll((ROWS[[3]], ["d"]), out="links/current.onnx")
    assert labels(linked) == labels("links/current.onnx") == NAMES
    assert Classifier("m.onnx").classes == [*NAMES, "d"]


@pytest.mark.usefixtures("external")
@pytest.mark.parametrize(
    "command",
    [
        "predict m.onnx x.npy --out m.onnx.data",
        "predict m.onnx x.npy --embeddings soft",
        "predict m.onnx x.npy --embeddings hard",
        "predict m.onnx x.npy --out p --embeddings ./p",
        "evaluate m.onnx x.npy --report x_labels.npy",
        "evaluate m.onnx x.npy --labels-file y.txt --report y.txt",
        "enroll m.onnx x.npy --out x_labels.npy",
        "enroll m.onnx --remove a --out m.onnx.data",
        "threshold m.onnx x.npy --out x_labels.npy",
        "threshold m.onnx --clear --out m.onnx.data",
        "build-engine m.onnx --out m.onnx.data",
        "optimize m.onnx --out m.onnx.data",
        "import-head x.npy --out hard",
        "import-head x.npy --backbone m.onnx --out m.onnx.data",
    ],
)
def test_no_output_replaces_a_file_that_the_run_reads(command, capsys):
    save(), np.save("x.npy", ROWS[:3]), np.save("x_labels.npy", NAMES)
    Path("y.txt").write_text("a\nb\nc\n")
    Path("soft").symlink_to("x.npy"), Path("hard").hardlink_to("x.npy")
    before = {name: Path(name).read_bytes() for name in files()}
    assert main(command.split()) == 1 and "Cannot write" in capsys.readouterr().err
    assert before == {name: Path(name).read_bytes() for name in files()}


def test_python_calls_do_not_replace_what_they_read_either(capsys):
    pytest.importorskip("tokenizers", reason="needs the text extra")
    save(), np.save("x.npy", ROWS[:3, :16]), np.save("new.npy", ROWS[3:5])
    np.save("new_labels.npy", ["d", "e"])
    model = Classifier("m.onnx")
    for data in ("new.npy", model.open("new.npy")):
        with pytest.raises(InputError, match="already uses"):
            model.enroll(data, out="new_labels.npy")
    transformer(Path()).rename("backbone.onnx")
    command = "import-head x.npy --backbone backbone.onnx --out tokenizer.json"
    assert main(command.split()) == 1 and "already uses" in capsys.readouterr().err
