"""What is done to an input before the model sees it, as recorded and in words."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from arctune.data.labels import listed
from arctune.data.preprocessor import METADATA_KEY, Preprocessor

_FITS = {
    "stretch": "stretched",
    "crop": "scaled, and the centre cut out",
    "pad": "scaled and padded",
}


def preprocessing_record(preprocessor: Preprocessor) -> dict[str, Any]:
    """The record that the model's file holds."""
    return dict(json.loads(preprocessor.metadata()[METADATA_KEY]))


def described(record: Mapping[str, Any]) -> list[tuple[str, str]]:
    if record["kind"] == "text":
        rows = [("texts", f"cut after {record['max_length']:,} tokens")]
        return rows + [("prefix", f'"{record.get("prefix")}"')] * ("prefix" in record)
    if record["kind"] == "images":
        return _images(record)
    shape = " x ".join(str(size or "any") for size in record["shape"])
    rows = [("features", f"{shape} values, as {record['dtype']}")]
    return rows + ([("columns", listed(record["columns"], 8))] if record.get("columns") else [])


def _images(record: Mapping[str, Any]) -> list[tuple[str, str]]:
    fit = f"{_FITS[record['fit']]} ({record['resample']})"
    if resize := record.get("resize"):
        verb = {"stretch": "stretched to", "crop": "scaled to cover", "pad": "scaled to fit"}
        fit = f"{verb[record['fit']]} {resize[0]} x {resize[1]} ({record['resample']}), centred"
    elif record["crop_fraction"] != 1:
        fit += f", keeping {record['crop_fraction']:.1%} of the side"
    rows = [
        (
            "images",
            f"{record['height']} x {record['width']} (height x width), {record['channels']}",
        ),
        ("resizing", fit),
        ("mean", _numbers(record["mean"])),
        ("std", _numbers(record["std"])),
    ]
    levels = record.get("levels", {})
    return rows + [(f"{name} black, white", _numbers(pair)) for name, pair in levels.items()]


def _numbers(values: Sequence[float]) -> str:
    return ", ".join(f"{value:.5g}" for value in values)
