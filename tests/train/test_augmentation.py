"""Training images are varied in the step's graph."""

from dataclasses import replace

import numpy as np
import pytest

import arctune
from arctune import runtime
from arctune.data import PreprocessOptions, open_dataset
from arctune.data.modalities.image_augmentation import (
    CHANGES,
    UNCHANGED,
    ImageAugmentation,
    ImageAugmenter,
)
from arctune.data.modalities.images import ImagePreprocessor
from arctune.errors import InputError
from arctune.graph.builder import Builder
from arctune.train.batches import Batches
from arctune.train.distributed.world import Shard
from arctune.train.trainer import Trainer
from support.training import blobs, changed, saved

Image = pytest.importorskip("PIL.Image")

SIDE = 12
ROWS = np.arange(6)


def folder(path, classes):
    for name, images in classes.items():
        (path / name).mkdir(parents=True)
        for number, pixels in enumerate(images):
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
                path / name / f"{number}.png"
            )
    return path


def noise(seed):
    return np.random.default_rng(seed).normal(0, 12, (12, SIDE, SIDE, 3))


@pytest.fixture
def colours(tmp_path):
    tints = {"red": (180, 60, 60), "green": (60, 180, 60), "blue": (60, 60, 180)}
    return folder(tmp_path / "colours", {k: noise(len(k)) + v for k, v in tints.items()})


@pytest.fixture
def lines(tmp_path):
    """A class is the place of a thin line."""
    column = np.arange(SIDE)[:, None]
    return folder(
        tmp_path / "lines", {f"at{x}": noise(x) + 200 * (column == x) for x in range(SIDE)}
    )


def backbone(path, batch="n", dtype=np.float32):
    b, random = Builder(), np.random.default_rng(0)
    x = b.cast(b.input("image", dtype, [batch, 3, SIDE, SIDE]), np.float32)
    for name, shape in (("first", (4, 3, 1, 1)), ("second", (4, 4, 1, 1))):
        x = b.op("Conv", x, b.initializer(name, random.normal(0, 0.3, shape).astype(np.float32)))
        x = b.op("LeakyRelu", x, alpha=0.5)
    x = b.op("ReduceMean", x, [2], keepdims=0)
    return saved(b.to_model([b.op("Flatten", x, out="embedding")]), path / "backbone.onnx")


def preprocessor(layout="NCHW", channels="rgb", dtype="float32"):
    mean = [0.4] if channels == "grey" else [0.3, 0.4, 0.5]
    return ImagePreprocessor("x", dtype, layout, 8, 10, channels, "stretch", 1, "box", mean, [0.25])


def varied(augmenter, data):
    b = Builder()
    augmenter.add_to(b, "batch", takes_bytes=True)
    feeds = augmenter.feeds(data, ROWS, np.random.default_rng(0).random((6, augmenter.draws)))
    return runtime.create_session(b.to_model(["x"])).run(None, feeds)[0], feeds[CHANGES]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("channels", ["bgr", "grey"])
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_a_flip_is_the_usual_input_mirrored(colours, layout, channels, dtype):
    data, images = open_dataset(colours), preprocessor(layout, channels, dtype)
    found, _ = varied(ImageAugmenter(images, replace(UNCHANGED, flip=1)), data)
    expected = np.flip(images.feeds(data, ROWS)["x"], layout.index("W"))
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_crops_and_colour_are_pillows(colours):
    data, images = open_dataset(colours), preprocessor(channels="grey")
    found, changes = varied(ImageAugmenter(images, ImageAugmentation(flip=0)), data)
    for result, pixels, change in zip(found, images.pixels(data, ROWS), changes, strict=True):
        top, down, left, across, brightness, contrast = change.tolist()
        assert 0.3 <= down * across <= 1 and 3 / 4 <= across / down <= 4 / 3
        x, y = left + (1 - across) / 2, top + (1 - down) / 2
        image = Image.fromarray(pixels[..., 0].astype(np.float32))
        crop = np.array(
            image.resize((10, 8), Image.BILINEAR, (x, y, x + 10 * across, y + 8 * down))
        )
        expected = brightness * (crop.mean() + contrast * (crop - crop.mean()))
        np.testing.assert_allclose(result[0], (expected / 255 - 0.4) / 0.25, atol=1e-4)


def tune(data, tmp_path, out="out.onnx", model=None, **settings):
    settings = {
        "tune_weights": "second",
        "epochs": 2,
        "batch_size": 8,
        "validation": 0.25,
    } | settings
    options = PreprocessOptions(image_mean=0.5, image_std=0.5)
    model = model or backbone(tmp_path)
    return arctune.finetune(data, tmp_path / out, backbone=model, preprocess=options, **settings)


def note(report):
    return "".join(text for text in report.notes if "were varied" in text)


def test_changes_that_cost_images_their_class_are_left_out(colours, lines, tmp_path):
    assert "30% to 100% of the area, flips" in note(tune(colours, tmp_path))
    assert "80% to 100% of the area, no flips" in note(tune(lines, tmp_path))


def test_it_is_on_when_the_backbone_trains_or_when_asked(colours, tmp_path):
    plain, usual = tune(colours, tmp_path, augment=False), tune(colours, tmp_path)
    assert not note(plain) and plain.losses != usual.losses
    assert not note(tune(colours, tmp_path, tune_weights=()))
    assert note(tune(colours, tmp_path, tune_weights=(), augment=True))
    with pytest.raises(InputError, match="cannot vary features"):
        arctune.finetune(blobs(), tmp_path / "out.onnx", augment=True)


@pytest.mark.parametrize(
    ("precision", "model"),
    [("float16", {}), ("float32", {"batch": 2}), ("float32", {"dtype": np.uint8})],
    ids=["mixed precision", "fixed batch", "bytes"],
)
def test_only_the_chosen_weights_learn(colours, tmp_path, device, precision, model):
    model = backbone(tmp_path, **model)
    report = tune(colours, tmp_path, model=model, precision=precision, device=device, eval=colours)
    assert report.accuracy == 1 and changed(model, tmp_path / "out.onnx") == {"second"}


def test_resuming_gives_the_same_bits(colours, tmp_path, monkeypatch):
    tune(colours, tmp_path, "whole.onnx")
    save = Trainer.save

    def save_and_stop(self, must=False):
        save(self, must)
        if self.state.step == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "save", save_and_stop)
        tune(colours, tmp_path, checkpoint_seconds=0)
    tune(colours, tmp_path, resume=True)
    assert (tmp_path / "out.onnx").read_bytes() == (tmp_path / "whole.onnx").read_bytes()


def test_ranks_share_out_the_same_changes(colours, tmp_path, monkeypatch):
    seen, windows = [], Batches.windows
    monkeypatch.setattr(Batches, "windows", lambda b, *args: seen.append(b) or windows(b, *args))
    tune(colours, tmp_path)
    whole = next(windows(seen[0], 0, 3, 3))[CHANGES]
    halves = [next(windows(replace(seen[0], shard=Shard(k, 2, 3)), 0, 3, 3)) for k in (0, 1)]
    np.testing.assert_array_equal(np.hstack([half[CHANGES] for half in halves]), whole)
    assert len(np.unique(whole[..., 0])) == 3 * 8
