"""Other libraries' losses, in the terms of `arctune finetune`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from arctune.errors import InputError
from arctune.importers.heads.contents import Contents, dotted

INSIGHTFACE = "insightface"
# The arguments of each loss, with the defaults of pytorch-metric-learning's constructors.
# InsightFace's margins differ from one of its configurations to the next.
LOSSES: dict[str, dict[str, Any]] = {
    INSIGHTFACE: {"margin": None, "scale": 64.0},
    "ArcFaceLoss": {"margin": 28.6, "scale": 64.0},
    "SubCenterArcFaceLoss": {"margin": 28.6, "scale": 64.0, "sub_centres": 3},
    "CosFaceLoss": {"margin": 0.35, "scale": 64.0},
    "SphereFaceLoss": {"margin": 4, "scale": 1.0},
    "NormalizedSoftmaxLoss": {"temperature": 0.05},
}
_IN_DEGREES = ("ArcFaceLoss", "SubCenterArcFaceLoss")


@dataclass(frozen=True)
class Converted:
    """`settings` holds those of `loss`, `margin` and `scale` that carry over."""

    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def pickled_loss(contents: Contents, key: str) -> tuple[str | None, dict[str, Any]]:
    """The class and the arguments of the loss that owns `key`, if the whole object was saved."""
    owner = key.rpartition(".")[0]
    name = contents.losses.get(owner)
    if name == "LargeMarginSoftmaxLoss":
        raise InputError(
            "LargeMarginSoftmaxLoss ranks classes by the length of their weights as well as by "
            "angle, so a cosine head would predict other classes."
        )
    if name not in LOSSES:
        return None, {}
    stored = {
        x: contents.numbers.get(dotted(owner, x.replace("tres", "ters"))) for x in LOSSES[name]
    }
    if name in _IN_DEGREES and stored["margin"] is not None:  # the object keeps radians
        stored["margin"] = math.degrees(stored["margin"])
    return name, {argument: value for argument, value in stored.items() if value is not None}


def arguments_of(name: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """The loss's arguments, checked and with their defaults."""
    if name is not None and name not in LOSSES:
        raise InputError(f"trained_with must be one of {', '.join(LOSSES)}, not {name!r}.")
    defaults = LOSSES.get(name or "", {})
    for argument, value in given.items():
        if argument not in defaults and (name is not None or argument != "sub_centres"):
            if name is None:
                raise InputError(f"What {argument} means depends on the loss. Give --trained-with.")
            if (name, argument) != (INSIGHTFACE, "sub_centres"):
                raise InputError(f"{name} has no {argument}.")
        values = list(value) if argument == "margin" and isinstance(value, Sequence) else [value]
        count = 3 if (name, argument) == (INSIGHTFACE, "margin") else 1
        if len(values) != count or not all(isinstance(x, Real) for x in values):
            expected = "its margin_list, such as 1 0.5 0" if count == 3 else "one number"
            raise InputError(f"The {argument} of {name or 'a head'} is {expected}, not {value!r}.")
        if not all(0 <= x < math.inf for x in values) or (argument != "margin" and not values[0]):
            least = "at least 0" if argument == "margin" else "above 0"
            raise InputError(f"{argument} must be finite and {least}, not {value!r}.")
        given = given | {argument: values if count > 1 else values[0]}
    return {"sub_centres": 1} | defaults | given


def convert(name: str | None, arguments: dict[str, Any]) -> Converted:
    margin, scale = arguments.get("margin"), arguments.get("scale")
    if name is None:
        return Converted(notes=["No loss is recorded; --trained-with names the one that was used."])
    if name == INSIGHTFACE:
        return _insightface(margin, scale)
    if name == "NormalizedSoftmaxLoss":
        return Converted(_settings("softmax", 0, 1 / arguments["temperature"]))
    if name == "CosFaceLoss":
        return Converted(_settings("cosface", margin, scale))
    if name == "SphereFaceLoss":
        note = (
            "SphereFaceLoss's margin and scale do not carry over: it scales by the embedding's "
            "length, and has a fallback past 180° that a margin as large as its own needs."
        )
        return Converted(
            {"loss": "sphereface" if int(arguments["margin"]) > 1 else "softmax"}, [note]
        )
    degrees, notes = arguments["margin"], []
    if 0 < degrees < 1:
        notes.append(
            f"{name} reads its margin as degrees, so {degrees:g} is very small. If you meant "
            f"radians, that is {math.degrees(degrees):.1f}."
        )
    return Converted(_settings("arcface", math.radians(degrees), scale), notes)


def _insightface(margins: Any, scale: Any) -> Converted:
    """As its CombinedMarginLoss chooses, which never combines them."""
    if margins is None:
        note = "No loss is recorded; --margin takes the run's margin_list, such as 1 0.5 0."
        return Converted({"scale": scale}, [note])
    multiplier, angle, cosine = margins
    if cosine > 0:
        dropped = "InsightFace ignores the first two margins when the third is above 0."
        notes = [] if (multiplier, angle) == (1, 0) else [dropped]
        return Converted(_settings("cosface", cosine, scale), notes)
    if multiplier != 1:
        raise InputError(f"InsightFace cannot train with the margin_list {tuple(margins)}.")
    return Converted(_settings("arcface", angle, scale))


def _settings(loss: str, margin: Any, scale: Any) -> dict[str, Any]:
    return {"loss": loss, "margin": float(margin), "scale": float(scale)}
