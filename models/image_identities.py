"""Trains a CNN on folders of images, and verifies identities that it never saw.

FOLDER holds group/identity/image, such as Omniglot's alphabet/character/drawing, or just
identity/image. The last groups, or identities, are held out for the test.
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import arctune
from arctune.autodiff import Builder
from arctune.data import Dataset, PreprocessOptions, open_dataset
from arctune.report import Report

SIDE = 32
CHANNELS = (32, 32, 64, 64)
PIXELS = PreprocessOptions(image_mean=1.0, image_std=0.25)  # white paper becomes 0
SETTINGS: dict[str, Any] = {
    "tune": "all",
    "epochs": 15,
    "augment": False,
    "dropout": 0.0,
    "batch_size": 32,
    "scale": 16.0,
    "margin": 0.2,
    "backbone_rate": 0.01,
    "projection_rate": 0.004,
    "learning_rate": 0.025,
    "validation": 0.0,
}


def small_cnn(seed: int) -> onnx.ModelProto:
    """Four untrained blocks of Conv, Relu and MaxPool, for grey images."""
    b, random = Builder(), np.random.default_rng(seed)
    x, inputs = b.input("image", np.float32, ["batch", 1, SIDE, SIDE]), 1
    for block, outputs in enumerate(CHANNELS):
        kernel = random.normal(0, math.sqrt(2 / (9 * inputs)), (outputs, inputs, 3, 3))
        weight = b.initializer(f"block{block}.weight", kernel.astype(np.float32))
        bias = b.initializer(f"block{block}.bias", np.zeros(outputs, np.float32))
        x = b.op("Relu", b.op("Conv", x, weight, bias, pads=[1, 1, 1, 1]))
        x, inputs = b.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), outputs
    return b.to_model([b.op("Flatten", x, out="embedding")])


def split_groups(data: Dataset, held_out: float = 0.4) -> tuple[Dataset, Dataset]:
    """The images of the first groups, and those of the last."""
    assert data.labels is not None
    _, groups = np.unique([name.partition("/")[0] for name in data.classes], return_inverse=True)
    is_test = groups[data.labels] >= round((1 - held_out) * (groups.max() + 1))
    return data.subset(np.flatnonzero(~is_test)), data.subset(np.flatnonzero(is_test))


def run(train: Dataset, test: Dataset, out: Path, device: str = "cpu", seed: int = 0) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        backbone = Path(folder) / "cnn.onnx"
        onnx.save(small_cnn(seed), backbone)
        options = {"eval": test, "preprocess": PIXELS, "device": device, "seed": seed}
        return arctune.finetune(train, out, backbone=backbone, **options, **SETTINGS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--out", type=Path, default=Path("identities.onnx"))
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        parts = split_groups(open_dataset(args.folder, kind="images"))
        print(run(*parts, args.out, args.device, args.seed).to_text())
    except arctune.ArctuneError as error:
        raise SystemExit(str(error)) from None
