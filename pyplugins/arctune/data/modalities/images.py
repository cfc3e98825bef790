"""Resizing and normalising images for a model."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnx

from arctune.data.backbones import Location, ModelFiles
from arctune.data.dataset import Dataset, Rows
from arctune.data.decoding import load_image, pillow
from arctune.data.limits import MAX_IMAGE_SIDE
from arctune.data.modalities.options import PreprocessOptions
from arctune.data.model_inputs import ModelInput, only_input
from arctune.data.preprocessor import Preprocessor
from arctune.data.records import fits
from arctune.data.repeat_cache import RepeatCache
from arctune.data.storage import row_indices
from arctune.errors import InputError

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_USUAL_SIDE = 224
# In the order of Pillow's numbers, which Hugging Face's settings use.
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
# The types of the numbers that Hugging Face and timm save beside a model.
_SIZE, _LEVELS = int | tuple[int, int] | dict[str, int | None], float | list[float]
_PUBLISHED_TYPES: dict[str, dict[str, Any]] = {
    "preprocessor_config.json": {
        "size": _SIZE,
        "crop_size": _SIZE,
        "image_mean": _LEVELS,
        "image_std": _LEVELS,
        "rescale_factor": float,
        "crop_pct": float,
        "resample": int,
    },
    "config.json": {
        "input_size": tuple[int, int, int],
        "mean": _LEVELS,
        "std": _LEVELS,
        "crop_pct": float,
    },
}
_MAX_THREADS = 16
_PART_VALUES = 2**17  # what one thread prepares at a time


@dataclass
class ImagePreprocessor(Preprocessor):
    """value = (pixel / 255 - mean) / std, for each channel in the order of `channels`.

    `fit` is "stretch"; "pad", which centres the whole image on black; or "crop", which scales the
    image to cover the size divided by `crop_fraction`, and keeps the centre.
    """

    kind = "images"

    input: str
    dtype: str
    layout: str
    height: int
    width: int
    channels: str
    fit: str
    crop_fraction: float
    resample: str
    mean: Sequence[float]
    std: Sequence[float]

    def __post_init__(self) -> None:
        self._caches: WeakKeyDictionary[Dataset, RepeatCache] = WeakKeyDictionary()
        count = 1 if self.channels == "grey" else 3
        checks = (
            (self.channels in ("rgb", "bgr", "grey"), "--image-channels must be rgb, bgr or grey"),
            (self.fit in ("stretch", "crop", "pad"), "--image-fit must be stretch, crop or pad"),
            (
                0 < self.height <= MAX_IMAGE_SIDE and 0 < self.width <= MAX_IMAGE_SIDE,
                f"--image-size must be from 1 to {MAX_IMAGE_SIDE} on each side",
            ),
            (
                {len(self.mean), len(self.std)} <= {1, count},
                f"--image-mean and --image-std take one value, or one for each of {count} channels",
            ),
            (
                all(abs(value) <= 1e9 for value in [*self.mean, *self.std])
                and min(self.std, default=0) >= 1e-9,
                "--image-mean must be finite, and --image-std above 0 (from 1e-9 to 1e9)",
            ),
            (
                self.resample in _FILTERS and 0.1 <= self.crop_fraction <= 1,
                "the image settings have an unknown filter or a crop outside 0.1 to 1",
            ),
        )
        for passed, message in checks:
            if not passed:
                raise InputError(message)

    @classmethod
    def for_model(
        cls,
        model: onnx.ModelProto,
        backbone: Location | None,
        options: PreprocessOptions,
        recorded: Preprocessor | None,
    ) -> ImagePreprocessor:
        """Options come first, then the model's own shape and record, then the files beside it."""
        value = only_input(model, "images")
        layout, count, fixed = image_layout(value)
        known: dict[str, Any]
        if isinstance(recorded, ImagePreprocessor):
            known = asdict(recorded) | {"size": (recorded.height, recorded.width)}
        else:
            known = {} if backbone is None else _published_settings(ModelFiles(backbone))
        given = {
            "size": options.image_size,
            "mean": options.image_mean,
            "std": options.image_std,
            "fit": options.image_fit,
            "channels": options.image_channels,
        }
        known |= {key: setting for key, setting in given.items() if setting is not None}
        channels = known.get("channels", "grey" if count == 1 else "rgb")
        if count is not None and (count == 1) != (channels == "grey"):
            raise InputError(f"the model takes {count} channels, which cannot be {channels}")

        notes = []
        size = np.broadcast_to(known.get("size", _USUAL_SIDE), 2).tolist()
        height, width = fixed[0] or size[0], fixed[1] or size[1]
        if options.image_size is not None and [height, width] != size:
            raise InputError(f"--image-size: the model takes only {height}x{width} images")
        if "size" not in known and None in fixed:
            notes.append(f"Assumed images of {height}x{width} pixels; see --image-size.")
        usual = {"mean": (0.5,), "std": (0.5,)} if channels == "grey" else _IMAGENET
        if value.dtype.kind in "iu":
            known |= {"mean": 0.0, "std": 1 / 255}
        elif "mean" not in known and "std" not in known:
            known |= {key: v[::-1] if channels == "bgr" else v for key, v in usual.items()}
            notes.append(
                f"Assumed {channels} pixels with mean {list(known['mean'])} and std "
                f"{list(known['std'])}; if the backbone differs, give --image-mean and --image-std."
            )
        preprocessor = cls(
            input=value.name,
            dtype=value.dtype.name,
            layout=layout,
            height=height,
            width=width,
            channels=channels,
            fit=known.get("fit", "stretch"),
            crop_fraction=known.get("crop_fraction", 1.0),
            resample=known.get("resample", "bilinear"),
            mean=np.atleast_1d(known.get("mean", 0.0)).astype(float).tolist(),
            std=np.atleast_1d(known.get("std", 1.0)).astype(float).tolist(),
        )
        preprocessor.notes = tuple(notes)
        return preprocessor

    def _pixels(self, path: str) -> np.ndarray:
        try:
            image = load_image(path, "L" if self.channels == "grey" else "RGB")
        except InputError as error:
            raise InputError(f"{path}: {error}. Mend it, or give --skip-bad-rows.") from None
        size, resample = (self.width, self.height), _FILTERS.index(self.resample)
        scales = (self.width / image.width, self.height / image.height)
        if self.fit == "crop":
            scale = max(scales) / self.crop_fraction
            left = max(0.0, (image.width - self.width / scale) / 2)
            top = max(0.0, (image.height - self.height / scale) / 2)
            image = image.resize(
                size, resample, (left, top, image.width - left, image.height - top)
            )
        elif self.fit == "pad":
            inner = [max(1, round(side * min(scales))) for side in image.size]
            whole, image = image.resize(inner, resample), pillow().new(image.mode, size)
            image.paste(whole, ((self.width - inner[0]) // 2, (self.height - inner[1]) // 2))
        else:
            image = image.resize(size, resample)
        pixels = np.asarray(image).reshape(self.height, self.width, -1)
        return pixels[..., ::-1] if self.channels == "bgr" else pixels

    def _feeds(self, data: Dataset, rows: Rows, length: int | None) -> dict[str, np.ndarray]:
        indices, count = row_indices(rows, len(data)), 1 if self.channels == "grey" else 3
        shape, first = (self.height, self.width, count), self.layout == "NCHW"
        if data not in self._caches:
            self._caches[data] = RepeatCache(len(data), np.uint8, shape)
        cache = self._caches[data]
        batch = np.empty((len(indices), *(np.roll(shape, 1) if first else shape)), self.dtype)
        axes = (-1, 1, 1) if first else (-1,)
        mean, std = (np.array(v, np.float32).reshape(axes) for v in (self.mean, self.std))

        def decode(chosen: np.ndarray) -> np.ndarray:
            return np.stack([self._pixels(path) for path in data.inputs(chosen)])

        def fill(part: slice) -> None:
            values = cache.get(indices[part], decode)
            values = np.ascontiguousarray(values.transpose(0, 3, 1, 2)) if first else values
            integers = batch.dtype.kind in "iu"
            batch[part] = values if integers else (values / np.float32(255) - mean) / std

        step = max(1, _PART_VALUES // math.prod(shape))
        parts = [slice(start, start + step) for start in range(0, len(indices), step)]
        with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
            list((pool.map if len(parts) > 1 else map)(fill, parts))
        return {self.input: batch}

    def _description(self) -> dict[str, Any]:
        return asdict(self)


def image_layout(value: ModelInput) -> tuple[str, int | None, tuple[int | None, ...]]:
    """Return the layout, the number of channels and (height, width)."""
    shape = value.shape or (None,) * 4
    if len(shape) == 4:
        if shape[1] in (1, 3):
            return "NCHW", shape[1], shape[2:]
        if shape[3] in (1, 3):
            return "NHWC", shape[3], shape[1:3]
        if shape[1] is None:
            return "NCHW", None, shape[2:]
    raise InputError(
        f"the data holds images, but the model's input {value.name!r} has the shape "
        f"{[size or 'any' for size in shape]}; expected four axes with 1 or 3 channels"
    )


def _published_settings(files: ModelFiles) -> dict[str, Any]:
    name, convert = "preprocessor_config.json", _transformers_settings
    if not (config := files.config(name)):
        name, convert = "config.json", _timm_settings
        config = files.config(name).get("pretrained_cfg") or {}
    try:
        if not isinstance(config, dict):
            raise ValueError("pretrained_cfg is not an object")
        for key, expected in _PUBLISHED_TYPES[name].items():
            if config.get(key) is None:
                config.pop(key, None)
            elif not fits(config[key], expected):
                raise ValueError(f"{key} cannot be {config[key]!r:.80}")
        return convert(config) if config else {}
    except (LookupError, ValueError, ArithmeticError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"cannot follow the image settings in {name} of {files.name}: {reason}"
        ) from error


def _timm_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {
        "size": config["input_size"][1:],
        "mean": config["mean"],
        "std": config["std"],
        "fit": "stretch" if config.get("crop_mode") == "squash" else "crop",
        "crop_fraction": config.get("crop_pct", 0.875),
        "resample": config.get("interpolation", "bicubic"),
    }


def _transformers_settings(config: dict[str, Any]) -> dict[str, Any]:
    def sides(size: Any) -> tuple[int, int]:
        if not isinstance(size, dict):
            return (size[0], size[1]) if isinstance(size, list) else (size, size)
        size = {key: side for key, side in size.items() if side is not None}
        edge = size.get("shortest_edge")
        return (edge, edge) if edge else (size["height"], size["width"])

    # Their value is (pixel * factor - mean) / std; ours starts from pixel / 255.
    factor = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    if not 1e-6 <= factor <= 1e6:
        raise ValueError(f"rescale_factor cannot be {config['rescale_factor']}")
    if not 0 <= config.get("resample", 2) < len(_FILTERS):
        raise ValueError(f"resample cannot be {config['resample']}")
    normalise = config.get("do_normalize", True)
    settings: dict[str, Any] = {"resample": _FILTERS[config.get("resample", 2)]}
    for key, neutral in (("mean", 0.0), ("std", 1.0)):
        values = config.get(f"image_{key}", neutral) if normalise else neutral
        settings[key] = np.divide(values, round(factor, 6)).tolist()
    if config.get("do_flip_channel_order"):
        settings["channels"] = "bgr"
    if size := config.get("size"):
        settings["size"] = sides(size)
        if config.get("crop_size") and config.get("do_center_crop", True):
            crop = sides(config["crop_size"])
            fraction = min(1.0, crop[0] / settings["size"][0])
            settings |= {"size": crop, "fit": "crop", "crop_fraction": fraction}
        elif config.get("crop_pct") and settings["size"][0] < 384:  # ConvNeXt's own rule
            settings |= {"fit": "crop", "crop_fraction": config["crop_pct"]}
    return settings
