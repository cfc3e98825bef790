"""Augmentation where the CPU cannot run a vision transformer's frozen part in every step."""

import gc
import weakref

import numpy as np
import pytest

import arctune
from arctune.data import PreprocessOptions, open_dataset
from arctune.data.inputs import Inputs
from arctune.data.modalities.image_augmentation import ImageAugmenter
from arctune.graph.builder import Builder
from arctune.train import plan
from arctune.train.examples import Examples
from arctune.train.training import Training
from arctune.train.views import VariedInputs, Views
from support.training import saved
from train.test_augmentation import SIDE, folder, noise, preprocessor
from train.test_checkpoints import interrupt

BLOCKS, ROWS, WIDTH = 12, 36, 3 * SIDE
BLOCK = 2 * SIDE * WIDTH * (WIDTH + SIDE)  # multiply-adds


def network(attends=True):
    """Each line of the image is a token."""
    b, random = Builder(), np.random.default_rng(0)
    x = b.op("Transpose", b.input("image", np.float32, ["n", 3, SIDE, SIDE]), perm=[0, 2, 1, 3])
    x = b.op("Reshape", x, [0, SIDE, WIDTH])

    def dense(x, name):
        matrix = random.normal(0, 0.02, (WIDTH, WIDTH)).astype(np.float32)
        return b.op("MatMul", x, b.initializer(name, matrix))

    x = dense(x, "tokens")
    for block in range(BLOCKS):
        y = dense(x, f"first{block}")
        if attends:
            scores = b.op("MatMul", y, b.op("Transpose", y, perm=[0, 2, 1]))
            x = y = b.op("Add", x, b.op("MatMul", b.op("Softmax", scores), y))
        x = b.op("Add", x, dense(b.op("Tanh", y), f"second{block}"))
    return b.to_model([b.op("ReduceMean", x, [1], keepdims=0, out="embedding")])


@pytest.fixture
def photos(tmp_path):
    """The tints are too faint for the class means to be always right."""
    tints = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1)}
    return folder(tmp_path / "photos", {k: noise(len(k)) + 120 + v for k, v in tints.items()})


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """The budget is 20 passes over the rows."""
    monkeypatch.setattr(plan, "_CPU", plan._Processor(20 * ROWS * BLOCKS * BLOCK, 0, 1e9))
    return {
        "backbone": saved(network(), tmp_path / "net.onnx"),
        "preprocess": PreprocessOptions(image_mean=0.5, image_std=0.5),
    }


def test_each_row_comes_from_the_view_that_it_drew():
    views = Views([lambda rows, view=view: {"x": 10 * rows + view} for view in range(4)])
    draws = np.array([[0.99], [0.0], [0.5], [0.1], [0.8]])
    assert views.feeds(None, np.array([4, 2, 7, 1, 4]), draws)["x"].tolist() == [43, 20, 72, 10, 43]


def test_a_view_of_a_row_is_the_same_in_any_batch(photos):
    images = preprocessor()
    plain, rows = Inputs(open_dataset(photos), images, network()), np.array([3, 20, 7])
    first, second = (VariedInputs(plain, ImageAugmenter(images), [seed]) for seed in (0, 1))
    (together,), (alone,) = first.feeds(rows).values(), first.feeds(rows[1:2]).values()
    np.testing.assert_allclose(together[1:2], alone, atol=1e-6)
    for other in (plain, second):
        (value,) = other.feeds(rows).values()
        assert value.shape == together.shape and abs(value - together).max((1, 2, 3)).min() > 0.01


@pytest.mark.parametrize(
    ("more", "views", "untried"),
    [
        ({}, 8, "the earlier blocks"),
        ({"effort": 0.45}, 4, "the earlier blocks"),
        ({"effort": 0.3}, 0, "the earlier blocks and augmentation"),
        ({"augment": False}, 0, "the earlier blocks"),
        ({"effort": 4}, 0, None),
    ],
)
def test_the_budget_decides_how_many_views_are_stored(
    photos, tmp_path, monkeypatch, settings, more, views, untried
):
    filled, fill = [], Examples._fill
    monkeypatch.setattr(Examples, "_fill", lambda *a: filled.append(1) or fill(*a))
    report = arctune.finetune(photos, tmp_path / "out.onnx", **settings, **more)
    assert report.facts.get("untried") == untried
    assert any(f" {views} fixed views" in note for note in report.notes) == bool(views)
    assert len(filled) == (views or bool(untried))


def test_with_views_epochs_come_before_a_second_block(photos, tmp_path, settings):
    """The budget would also buy about 28 epochs of two blocks."""
    report = arctune.finetune(photos, tmp_path / "out.onnx", **settings, effort=1.7)
    assert report.facts["tune"] == "last:1" and report.facts["epochs"] >= 60


def test_the_views_files_go_when_the_run_ends(photos, tmp_path, monkeypatch, settings):
    stores, fill = [], Examples._fill

    def watched(self, *arguments):
        fill(self, *arguments)
        stores.extend(map(weakref.ref, self._stores.values()))

    monkeypatch.setattr(Examples, "_fill", watched)
    gc.disable()
    try:
        arctune.finetune(photos, tmp_path / "out.onnx", **settings)
        assert len(stores) == 8 and not any(store() for store in stores)
    finally:
        gc.enable()


def test_a_network_without_attention_trains_more_blocks_instead(photos, tmp_path, settings):
    settings["backbone"] = saved(network(attends=False), tmp_path / "plain.onnx")
    report = arctune.finetune(photos, tmp_path / "out.onnx", **settings, effort=0.6)
    assert report.facts["untried"] == "the earlier blocks and augmentation"


def test_resuming_gives_the_same_bits(photos, tmp_path, monkeypatch, settings):
    out, steps, load = tmp_path / "out.onnx", [], Views.feeds
    with monkeypatch.context() as patch:
        patch.setattr(Views, "feeds", lambda *a: steps.append(1) or load(*a))
        expected = arctune.finetune(photos, out, **settings)
    unbroken = out.read_bytes()
    assert steps and expected.facts["kept"].startswith("backbone last")
    path = interrupt(monkeypatch, 520, photos, out, **settings)
    assert arctune.train.checkpoint.Checkpoint.load(path).progress["current"] == 1
    assert arctune.finetune(photos, out, **settings, resume=True).losses == expected.losses
    assert out.read_bytes() == unbroken


@pytest.mark.parametrize(
    ("tune", "epochs", "haste"), [("last:3", 2, 25 / 6), ("last:3", 250, 2), ("all", 2, 1)]
)
def test_a_short_run_of_the_last_blocks_takes_larger_steps(
    photos, tmp_path, monkeypatch, settings, tune, epochs, haste
):
    """Three blocks have 6 of the 25 matrices, and 250 epochs are half of a long run."""
    drifts = []
    monkeypatch.setattr(Training, "_probe", lambda _, __, drift: drifts.append(drift) or 1e-4)
    given = {"tune": tune, "epochs": epochs, "batch_size": 18, "validation": 0, "augment": False}
    arctune.finetune(photos, tmp_path / "out.onnx", **settings, **given)
    assert drifts == pytest.approx([0.01 * haste**1.5], rel=1e-3)
