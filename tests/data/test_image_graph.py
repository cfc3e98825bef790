"""The preprocessing in the graph gives the pixels that Pillow does."""

import numpy as np
import onnx
import pytest
from PIL import Image

from arctune.data import open_dataset
from arctune.data.modalities.image_geometry import FILTERS
from arctune.data.modalities.image_graph import add_preprocessing
from arctune.data.modalities.images import ImagePreprocessor
from arctune.graph.builder import Builder
from arctune.runtime import create_session

SIZES = [(1, 1), (3, 50), (14, 14), (28, 21), (40, 30), (33, 57), (97, 4), (125, 211)]
PLAIN = {
    **{"input": "x", "dtype": "float32", "layout": "NCHW", "height": 14, "width": 21},
    **{"channels": "rgb", "crop_fraction": 1.0, "mean": [0.4, 0.5, 0.6], "std": [0.5, 0.25, 1]},
}
SETTINGS = [
    {"fit": "stretch"},
    {"fit": "crop", "crop_fraction": 0.875, "channels": "bgr", "layout": "NHWC"},
    {"fit": "pad", "channels": "grey", "mean": [0.5], "std": [0.5]},
    {"fit": "crop", "resize": [24, 24], "convention": "transformers"},
    {"fit": "crop", "resize": [17, 24], "convention": "timm"},
    {"fit": "pad", "resize": [16, 24], "convention": "timm", "channels": "bgr"},
    {"fit": "stretch", "resize": [11, 26], "convention": "transformers"},
    {"fit": "pad", "dtype": "uint8", "layout": "NHWC", "mean": [0.0], "std": [1 / 255]},
]


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """Noise shows a shift by any part of a pixel."""
    folder, random = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    images = [random.integers(0, 256, (*size, 3), np.uint8) for size in SIZES]
    for number, pixels in enumerate(images):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return images, open_dataset(folder, labelled=False)


@pytest.fixture(autouse=True)
def rows_first(monkeypatch):
    """Which axis Pillow resamples first depends on its version and on the image's shape."""
    resize = Image.Image.resize

    def in_two_passes(image, size, resample, box=None):
        left, top, right, bottom = box or (0, 0, *image.size)
        image = resize(image, (size[0], image.height), resample, (left, 0, right, image.height))
        return resize(image, size, resample, (0, top, size[0], bottom))

    monkeypatch.setattr(Image.Image, "resize", in_two_passes)


@pytest.mark.parametrize("resample", FILTERS)
@pytest.mark.parametrize("changes", SETTINGS, ids=lambda one: "-".join(map(str, one.values())))
def test_pixels_are_within_a_level_of_pillows(noise, changes, resample):
    images, data = noise
    settings, b = ImagePreprocessor(**PLAIN | changes, resample=resample), Builder()
    output = add_preprocessing(b, b.input("pixels", np.uint8, ["n", "h", "w", 3]), settings)
    model = b.to_model([output])
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    session = create_session(model, kernels=False, threads=1)
    expected = settings.feeds(data, np.arange(len(images)))["x"]
    pairs = (np.stack([255 - pixels, pixels]) for pixels in images)
    got = np.stack([session.run(None, {"pixels": pair})[0][1] for pair in pairs])
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    std = np.reshape(settings.std, (-1, 1, 1) if settings.layout == "NCHW" else -1)
    levels = np.abs(got.astype(float) - expected) * std * 255
    assert levels.max() < (1e-3 if resample == "nearest" else 1.001)
    assert levels.mean() < 0.05
