"""The steps that `finetune --device tensorrt` makes of backbones, up to their engines."""

from types import SimpleNamespace

import numpy as np
import pytest

import arctune
from arctune import InputError
from arctune.data.modalities.image_augmentation import CHANGES, PIXELS, ImageAugmenter
from arctune.graph.builder import Builder
from arctune.ops import DOMAIN
from arctune.train import job, preparation, runners
from autodiff.harness import run
from support.training import _Layers, saved, sentences, stripes, transformer
from trt.networks import build

pytestmark = pytest.mark.usefixtures("builder")


class ReachedTheGpu(BaseException):
    pass


@pytest.fixture
def first_step(monkeypatch, tmp_path):
    """Goes as far as a machine with no GPU can, and returns the step and its inputs' ranges."""

    def stop(model, buffers, device, capture, shapes):
        raise ReachedTheGpu(model, shapes)

    monkeypatch.setattr(preparation, "session_device", lambda device: "cpu")
    monkeypatch.setattr(runners, "open_executor", stop)

    def reach(data, backbone, **settings):
        settings = {"device": "tensorrt", "batch_size": 16, "refit": False, **settings}
        with pytest.raises(ReachedTheGpu) as stopped:
            arctune.finetune(data, tmp_path / "out.onnx", backbone=backbone, **settings)
        return stopped.value.args

    return reach


def resnet(folder):
    b = _Layers()

    def conv(x, name, channels, size, stride=1):
        kernel = b.weight(f"{name}.weight", 8, channels, size, size, gain=0.2)
        x = b.op("Conv", x, kernel, pads=[size // 2] * 4, strides=[stride] * 2)
        parts = ("gain", "bias", "mean", "variance")
        statistics = (b.initializer(f"{name}.{part}", np.full(8, 0.5, "f")) for part in parts)
        return b.op("BatchNormalization", x, *statistics)

    x = b.op("Relu", conv(b.input("image", "f", ["n", 3, 8, 8]), "stem", 3, 3))
    x = b.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    inner = conv(b.op("Relu", conv(x, "a", 8, 3, stride=2)), "b", 8, 3)
    x = b.op("Relu", b.op("Add", conv(x, "shortcut", 8, 1, stride=2), inner))
    return saved(b.to_model([b.op("Flatten", b.op("GlobalAveragePool", x))]), folder / "net.onnx")


@pytest.mark.parametrize(
    ("network", "settings", "optimiser"),
    [
        (resnet, {"tune": "all"}, "AdamW"),
        (resnet, {"tune": "all", "precision": "float16", "optimiser": "adagrad"}, "Adagrad"),
        (resnet, {"tune": "lora:2"}, "AdamW"),
        (transformer, {"tune": "all"}, "SparseAdamW"),
        (transformer, {"tune": "all", "accumulate": 2, "precision": "float16"}, "AdamW"),
        (transformer, {"tune": "last:1"}, "AdamW"),
        (transformer, {"tune": "lora:2"}, "AdamW"),
    ],
)
def test_a_backbone_s_step_builds(first_step, tmp_path, network, settings, optimiser):
    data = stripes() if network is resnet else sentences()
    model, shapes = first_step(data, network(tmp_path), **settings)
    lengths = {tuple(shape[1] for shape in bounds[::2]) for bounds in shapes.values()}
    assert lengths == (set() if network is resnet else {(2, 9)})
    ours = sorted(node.op_type for node in model.graph.node if node.domain == DOMAIN)
    assert optimiser in ours
    assert sorted(build(model, shapes)[1]) == ours


def test_what_cannot_be_built_is_named_before_any_row_is_embedded(
    first_step, monkeypatch, tmp_path
):
    b = Builder()
    image = b.input("image", "f", ["n", 3, 8, 8])
    x = b.op("MatMul", b.op("Flatten", image), b.initializer("w", np.eye(192, 3, dtype="f")))
    backbone = b.to_model([b.op("Add", x, b.op("Det", image, name="odd one"))])
    monkeypatch.setattr(job, "embed_untrained", None)
    with pytest.raises(InputError, match=r"(?s)node 'odd one' \(Det\).*--device cuda"):
        first_step(stripes(), saved(backbone, tmp_path / "net.onnx"), tune="all")


def test_the_augmenter_s_form_for_tensorrt_builds_and_is_the_same():
    images = SimpleNamespace(input="x", dtype="float32", layout="NCHW", mean=[0.5], std=[0.2])
    images.pixel_shape = (224, 200, 3)
    augmenter, random = ImageAugmenter(images), np.random.default_rng(0)
    pixels = random.integers(256, size=(2, *images.pixel_shape))
    changes, results = augmenter._changes(random.random((2, augmenter.draws))), []
    for dtype in (np.uint8, np.float32):
        augmenter.add_to(b := Builder(), 2, takes_bytes=dtype is np.uint8)
        results += run(b.to_model(["x"]), {PIXELS: pixels.astype(dtype), CHANGES: changes})
    np.testing.assert_allclose(*results, atol=1e-5)
    assert build(b.to_model(["x"]))[2] == [((2, 3, 224, 200), "FLOAT")]
