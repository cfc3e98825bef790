"""What the settings that transformers and timm save beside a model do to an image."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from arctune.data.backbones import ModelFiles
from arctune.data.modalities.image_geometry import FILTERS
from arctune.data.records import fits
from arctune.errors import InputError

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}

_SIZE, _LEVELS = int | tuple[int, int] | dict[str, int | None], float | list[float]
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("size", "crop_size"), _SIZE),
    **dict.fromkeys(("image_mean", "image_std", "mean", "std"), _LEVELS),
    **dict.fromkeys(("rescale_factor", "crop_pct"), float),
    **dict.fromkeys(("interpolation", "crop_mode"), str),
    "resample": int,
    "input_size": tuple[int, int, int],
}

# What each of transformers' classes takes for a key that the file lacks. A size that is one number
# is the shortest edge, or with `default_to_square` both sides.
_HALF = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {f"image_{key}": values for key, values in IMAGENET.items()}
_OPENAI = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_SQUARE = {"size": 224, "default_to_square": True, "resample": 3}
_CROPPED = {"size": 224, "crop_size": 224, "do_center_crop": True, "resample": 3}
_CLASSES: dict[str, dict[str, Any]] = {
    "beit": _SQUARE | _HALF | {"crop_size": 224},
    "bit": _CROPPED | _OPENAI,
    "blip": _SQUARE | _OPENAI | {"size": 384},
    "chineseclip": _CROPPED | _OPENAI,
    "clip": _CROPPED | _OPENAI,
    "convnext": _HALF | {"size": 384, "crop_pct": 0.875, "resample": 3},
    "deit": _SQUARE | _CROPPED | _HALF | {"size": 256},
    "dinov3vit": _SQUARE | _IMAGENET | {"resample": 2},
    "efficientnet": _SQUARE | _HALF | {"size": 346, "crop_size": 289, "include_top": True},
    "flava": _SQUARE | _CROPPED | _OPENAI,
    "levit": _CROPPED | _IMAGENET,
    "mobilenetv1": _CROPPED | _HALF | {"size": 256, "resample": 2},
    "mobilenetv2": _CROPPED | _HALF | {"size": 256, "resample": 2},
    "mobilevit": _CROPPED | {"crop_size": 256, "do_flip_channel_order": True},
    "poolformer": _CROPPED | _IMAGENET | {"crop_pct": 0.9},
    "pvt": _SQUARE | _IMAGENET,
    "segformer": _SQUARE | _IMAGENET | {"size": 512, "resample": 2},
    "siglip": _HALF | {"size": (224, 224), "resample": 3},
    "vit": _SQUARE | _HALF | {"resample": 2},
}
# The types of model that use another's class.
_BORROWERS = {
    "beit": ("data2vecvision",),
    "bit": ("dinov2", "focalnet", "hiera", "pixio"),
    "clip": ("aimv2", "aimv2visionmodel", "altclip", "clipvisionmodel", "groupvit", "metaclip2"),
    "convnext": ("convnextv2", "cvt", "regnet", "resnet"),
    "mobilevit": ("mobilevitv2",),
    "pvt": ("pvtv2",),
    "siglip": ("siglipvisionmodel",),
    "vit": ("dinat", "ijepa", "swiftformer", "swin", "swinv2", "vitmae", "vitmsn"),
}
_FOLLOWED_STEPS = {
    *("do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb"),
    *("do_flip_channel_order", "do_flip_channels", "do_reduce_labels"),
}
_OTHER_GEOMETRY = ("keep_aspect_ratio", "size_divisor", "max_size", "max_num_patches")


def published_settings(files: ModelFiles) -> dict[str, Any]:
    """Return fields of `ImagePreprocessor`, with `size` for the height and width.

    Where the resizing cannot be followed, `obstacle` says why.
    """
    name, config = "processor_config.json", files.config("processor_config.json")
    if not (config := config.get("image_processor", {})):
        name, config = "preprocessor_config.json", files.config("preprocessor_config.json")
    try:
        if config:
            config = _checked(config)
            if "data_config" in config:  # transformers' wrapper around timm
                return _timm_settings(_checked(config["data_config"]))
            return _transformers_settings(config, _class_of(config, files))
        name, config = "config.json", files.config("config.json")
        if (
            "architecture" not in config or "pretrained_cfg" in config
        ):  # timm's first files are flat
            config = config.get("pretrained_cfg") or {}
        return _timm_settings(_checked(config)) if config else {}
    except InputError:
        raise
    except (LookupError, ValueError, ArithmeticError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"cannot follow the image settings in {name} of {files.name}: {reason}"
        ) from error


def _checked(config: Any) -> dict[str, Any]:
    if not isinstance(config, dict):
        raise ValueError("they are not an object")
    config = {key: value for key, value in config.items() if value is not None}
    for key, expected in _TYPES.items():
        if key in config and not fits(config[key], expected):
            raise ValueError(f"{key} cannot be {config[key]!r:.80}")
    return config


def _timm_settings(config: dict[str, Any]) -> dict[str, Any]:
    size, fraction = config.get("input_size", (3, 224, 224))[1:], config.get("crop_pct") or 0.875
    return {
        "size": size,
        "resize": [int(side / fraction) for side in size],
        "crop_fraction": fraction,
        "fit": {"squash": "stretch", "border": "pad"}.get(config.get("crop_mode", ""), "crop"),
        "convention": "timm",
        "resample": config.get("interpolation") or "bicubic",
        **{key: config.get(key) or usual for key, usual in IMAGENET.items()},
    }


def _class_of(config: dict[str, Any], files: ModelFiles) -> str:
    """Such as "mobilenetv2", from the processor's name or else from the type of the model."""
    name = config.get("image_processor_type") or config.get("feature_extractor_type")
    name = name or files.config("config.json").get("model_type") or ""
    name = re.sub(r"(ImageProcessor|FeatureExtractor).*|[_-]", "", str(name)).lower()
    return next((lender for lender, types in _BORROWERS.items() if name in types), name)


def _transformers_settings(config: dict[str, Any], family: str) -> dict[str, Any]:
    if family in _CLASSES:
        config = _CLASSES[family] | config
    else:
        cropped = config.get("do_center_crop", "crop_size" in config)
        config = {"do_center_crop": cropped, "default_to_square": not cropped} | config
        if "crop_pct" in config and not cropped:
            family, config["default_to_square"] = "convnext", False
    if not 0 <= config.get("resample", 2) < len(FILTERS):
        raise ValueError(f"resample cannot be {config['resample']}")
    settings = {"resample": FILTERS[config.get("resample", 2)]}
    if config.get("do_flip_channel_order"):
        settings["channels"] = "bgr"
    return settings | _normalisation(config, family) | _geometry(config, family)


def _normalisation(config: dict[str, Any], family: str) -> dict[str, Any]:
    """Their value is (pixel * factor - offset - mean) / std; ours starts from pixel / 255."""
    rescales = config.get("do_rescale", True)
    factor = round(255 * config.get("rescale_factor", 1 / 255), 6) if rescales else 255
    if not 1e-6 <= factor <= 1e6:
        raise ValueError(f"rescale_factor cannot be {config['rescale_factor']}")
    mean, std = config.get("image_mean"), config.get("image_std")
    if family == "mobilevit" or not config.get("do_normalize", True):
        mean, std = 0.0, 1.0
    if family == "efficientnet":
        mean = np.add(mean or 0.0, bool(rescales and config.get("rescale_offset")))
        std = np.multiply(std or 0.0, config["image_std"] if config["include_top"] else 1)
    found = {"mean": mean, "std": std}
    return {key: np.divide(v, factor).tolist() for key, v in found.items() if v is not None}


def _geometry(config: dict[str, Any], family: str) -> dict[str, Any]:
    crops = config.get("do_center_crop") and family != "segformer"
    crop = _sides(config["crop_size"], True)[0] if crops else None
    if not config.get("do_resize", True) or "size" not in config:
        return {"size": crop, "obstacle": "crop without resizing"} if crop else {}
    resize, keeps_aspect = _sides(config["size"], config.get("default_to_square", False))
    if resize is None:
        return {"obstacle": f"give the size as {config['size']}"}
    if family == "clip" and config.get("use_square_size"):
        resize, keeps_aspect = [224, 224], False

    fraction = None
    if family == "convnext":
        if crop not in (None, resize):
            return {"size": crop, "obstacle": "crop twice"}
        crop, keeps_aspect = resize, keeps_aspect and resize[0] < 384
        fraction = config["crop_pct"] if keeps_aspect else 1.0
    elif family == "poolformer":
        fraction, keeps_aspect = config["crop_pct"], resize[0] == resize[1]
    elif family == "levit" and keeps_aspect:
        resize = [int(256 / 224 * side) for side in resize]
    if fraction is not None:
        resize = [int(side / fraction) for side in resize]

    size = crop or resize
    steps = [key for key in config if key.startswith("do_") and key not in _FOLLOWED_STEPS]
    if others := [key for key in (*steps, *_OTHER_GEOMETRY) if config.get(key)]:
        return {"size": size, "obstacle": f"ask for {others[0]}"}
    if family == "perceiver":
        return {"size": resize, "obstacle": "crop before resizing"}
    if keeps_aspect and not crop:
        return {"size": size, "obstacle": "give each image a shape of its own"}
    return {
        "size": size,
        "resize": resize,
        "crop_fraction": config["crop_pct"]
        if family == "convnext" and keeps_aspect
        else size[0] / resize[0],
        "fit": "crop" if keeps_aspect else "stretch",
        "convention": "transformers",
    }


def _sides(size: Any, square: bool) -> tuple[list[int] | None, bool]:
    """Return [height, width], or None for a form with no one size; and if it is a shortest edge."""
    if isinstance(size, int):
        return [size, size], not square
    if not isinstance(size, dict):
        return list(size), False
    size = {key: side for key, side in size.items() if side is not None}
    if size.keys() == {"shortest_edge"}:
        return [size["shortest_edge"]] * 2, True
    return [size["height"], size["width"]] if size.keys() == {"height", "width"} else None, False
