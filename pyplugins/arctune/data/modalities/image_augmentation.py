"""Random crops, flips and colour for training images, computed in the step's graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from arctune.data.augmenter import Augmenter
from arctune.data.dataset import Dataset
from arctune.graph.builder import Builder
from arctune.graph.symbolic import Dim

PIXELS = "arctune.pixels"
CHANGES = "arctune.changes"  # [rows, 6]: y's start and stride, x's, brightness and contrast


class Images(Protocol):
    """What is needed of an `ImagePreprocessor`."""

    input: str
    dtype: str
    layout: str
    mean: Sequence[float]
    std: Sequence[float]

    @property
    def pixel_shape(self) -> tuple[int, int, int]: ...

    def pixels(self, data: Dataset, rows: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True, kw_only=True)
class ImageAugmentation:
    """How much images vary.

    Attributes:
        area: The least share of the image that a crop keeps.
        aspect: A crop's aspect ratio is the image's, times 1 / aspect to aspect.
        flip: The chance of a horizontal flip.
        brightness: Pixels are multiplied by 1 - brightness to 1 + brightness.
        contrast: So are their distances from the image's mean.
        mild_area: With `mild_aspect`, for where strong crops cost images their class.
        flip_retention: The least share of their likeness to their class that mirrored images keep.
        crop_retention: The same for strong crops.
    """

    area: float = 0.3
    aspect: float = 4 / 3
    flip: float = 0.5
    brightness: float = 0.25
    contrast: float = 0.2
    mild_area: float = 0.8
    mild_aspect: float = 1.1
    # Under ResNet-18, product photos keep 0.99 and 0.96, and handwritten characters 0.96 and 0.90.
    flip_retention: float = 0.975
    crop_retention: float = 0.93


UNCHANGED = ImageAugmentation(area=1, aspect=1, flip=0, brightness=0, contrast=0)


@dataclass(frozen=True)
class ImageAugmenter(Augmenter):
    """A crop is rows @ image @ columns, with the two matrices of bilinear interpolation."""

    draws = 7

    images: Images
    strength: ImageAugmentation = ImageAugmentation()

    def feeds(self, data: Dataset, rows: np.ndarray, draws: np.ndarray) -> dict[str, np.ndarray]:
        return {PIXELS: self.images.pixels(data, rows), CHANGES: self._changes(draws)}

    def add_to(self, b: Builder, batch: Dim, takes_bytes: bool) -> None:
        images = self.images
        height, width, count = images.pixel_shape
        x = b.input(PIXELS, np.uint8 if takes_bytes else np.float32, [batch, *images.pixel_shape])
        changes = b.reshape(b.input(CHANGES, np.float32, [batch, 6]), [batch, 6, 1])
        top, down, left, across, brightness, contrast = b.multi(
            "Split", [changes], 6, axis=1, num_outputs=6
        )
        x, rows = b.cast(x, np.float32), _interpolation(b, top, down, (height, 1))
        if takes_bytes:
            x = b.op("MatMul", rows, b.reshape(x, [batch, height, width * count]))
            x = b.op("Transpose", b.reshape(x, [batch, height, width, count]), perm=[0, 3, 1, 2])
        else:  # for TensorRT, whose compiler fails on a transpose between the two products
            planes = b.op("Transpose", x, perm=[0, 3, 1, 2])
            x = b.op("MatMul", b.op("Unsqueeze", rows, [1]), planes)
        x = b.reshape(x, [batch, count * height, width])
        x = b.op("MatMul", x, _interpolation(b, left, across, (1, width)))

        # brightness * (mean + contrast * (x - mean))
        gain = b.op("Mul", brightness, contrast)
        offset = b.op("Mul", b.op("ReduceMean", x, [1, 2]), b.op("Sub", brightness, gain))
        x = b.op("Clip", b.op("Add", b.op("Mul", x, gain), offset), 0.0, 255.0)

        x = b.reshape(x, [batch, count, height, width])
        if np.dtype(images.dtype).kind in "iu":
            x = b.cast(b.op("Round", x), np.int32)
        else:
            mean, std = (np.reshape(v, (-1, 1, 1)) for v in (images.mean, images.std))
            x = b.op("Mul", x, b.const(1 / (255 * std), np.float32))
            x = b.op("Sub", x, b.const(mean / std, np.float32))
        if images.layout == "NHWC":
            x = b.op("Transpose", x, perm=[0, 2, 3, 1])
        b.op("Identity", b.cast(x, images.dtype), out=images.input)

    def made_safe(self, retention: Callable[[Augmenter], float]) -> ImageAugmenter:
        def kept(**changes: float) -> float:
            return retention(ImageAugmenter(self.images, replace(UNCHANGED, **changes)))

        safe = self.strength
        if safe.flip and kept(flip=1) < safe.flip_retention:
            safe = replace(safe, flip=0)
        strong = safe.area < safe.mild_area
        if strong and kept(area=safe.area, aspect=safe.aspect) < safe.crop_retention:
            safe = replace(safe, area=safe.mild_area, aspect=safe.mild_aspect)
        return replace(self, strength=safe)

    def describe(self) -> str:
        used = self.strength
        return (
            f"Training images were varied: crops of {used.area:.0%} to 100% of the area, "
            f"{'' if used.flip else 'no '}flips, brightness by {used.brightness:.0%} and contrast "
            f"by {used.contrast:.0%} (--no-augment)."
        )

    def _changes(self, draws: np.ndarray) -> np.ndarray:
        used, (height, width, _) = self.strength, self.images.pixel_shape
        size, shape, y, x, mirror, brightness, contrast = draws.T
        area = used.area + (1 - used.area) * size
        aspect = np.minimum(used.aspect, 1 / area) ** (2 * shape - 1)  # so that the crop fits
        down, across = np.sqrt(area / aspect), np.sqrt(area * aspect)
        # The first pixel's centre, where the image's own are at whole numbers.
        top = y * (1 - down) * height + (down - 1) / 2
        left = x * (1 - across) * width + (across - 1) / 2
        flipped = mirror < used.flip
        columns = (
            *(top, down),
            *(left + flipped * across * (width - 1), np.where(flipped, -across, across)),
            1 + used.brightness * (2 * brightness - 1),
            1 + used.contrast * (2 * contrast - 1),
        )
        return np.stack(columns, 1).astype(np.float32)


def _interpolation(b: Builder, start: str, stride: str, shape: tuple[int, int]) -> str:
    """max(0, 1 - |start + stride * i - j|). The result's pixel i runs along `shape`."""
    pixels = np.arange(max(shape), dtype=np.float32).reshape(shape)
    places = b.op("Add", start, b.op("Mul", stride, pixels))
    places = b.op("Clip", places, 0.0, pixels.size - 1.0)
    return b.op("Relu", b.op("Sub", 1.0, b.op("Abs", b.op("Sub", places, pixels.T))))
