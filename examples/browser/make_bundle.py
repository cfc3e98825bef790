"""Writes sketches.onnx, a classifier of drawn shapes, and its bundle, beside this file."""

from pathlib import Path

import numpy as np

import arctune
from arctune.autodiff import Builder

SIDE, MARGIN, PEN = 32, 3, 2  # as in pad.js
TURN = np.linspace(0, 2 * np.pi, 25)
SHAPES = {  # each is a list of strokes, with y downwards
    "circle": [np.c_[np.cos(TURN), np.sin(TURN)]],
    "square": [[(-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1)]],
    "triangle": [[(0, -1), (1, 1), (-1, 1), (0, -1)]],
    "cross": [[(-1, -1), (1, 1)], [(1, -1), (-1, 1)]],
    "tick": [[(-1, 0.1), (-0.4, 0.9), (1, -1)]],
}


def draw(strokes: list, random: np.random.Generator) -> np.ndarray:
    """A picture of the strokes by an unsteady hand, as pad.js would give it."""
    lines = []
    for corners in map(np.array, strokes):
        corners = corners + random.normal(0, 0.5 / max(len(corners), 4), corners.shape)
        lines.append(np.linspace(corners[:-1], corners[1:], 150 // len(corners)).reshape(-1, 2))
    points = np.concatenate(lines) @ (np.eye(2) + random.normal(0, 0.1, (2, 2)))
    points -= (points.min(0) + points.max(0)) / 2
    x, y = (points * (SIDE / 2 - MARGIN) / points.max() + SIDE / 2).T
    grid = np.arange(SIDE)[:, None] + 0.5
    distance = np.sqrt(((grid - y)[:, None] ** 2 + (grid - x) ** 2).min(2))
    return np.clip(PEN / 2 + 0.5 - distance, 0, 1).astype(np.float32).ravel()


def write_backbone(path: Path) -> None:
    """How much ink runs in each of 6 directions, in 7 x 7 overlapping cells. It suits any sign."""
    y, x = np.mgrid[-3:4, -3:4]
    angles = np.arange(6).reshape(-1, 1, 1, 1) * np.pi / 6
    filters = np.cos(1.4 * (x * np.cos(angles) + y * np.sin(angles))) * np.exp(-(x**2 + y**2) / 8)
    filters -= filters.mean((2, 3), keepdims=True)
    b = Builder()
    picture = b.op("Reshape", b.input("sketch", np.float32, ["rows", SIDE**2]), [-1, 1, SIDE, SIDE])
    ink = b.op("Relu", b.op("Conv", picture, filters.astype(np.float32), pads=[3] * 4))
    cells = b.op("AveragePool", b.op("Mul", ink, ink), kernel_shape=[8, 8], strides=[4, 4])
    path.write_bytes(b.to_model([b.op("Flatten", b.op("Sqrt", cells))]).SerializeToString())


def main() -> None:
    folder, random = Path(__file__).parent, np.random.default_rng(0)
    backbone, model = folder / "strokes.onnx", folder / "sketches.onnx"
    labels = list(SHAPES) * 100
    pictures = np.stack([draw(SHAPES[label], random) for label in labels])
    write_backbone(backbone)
    arctune.finetune((pictures, labels), model, backbone=backbone, tune="head")
    # A person's drawings count for more than these made-up ones.
    arctune.bundle(model, folder / "bundle", prior_rows=5)


if __name__ == "__main__":
    main()
