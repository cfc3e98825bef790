"""What is done to an input before the model sees it, as recorded and in words."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from arctune.data.modalities import MODALITIES
from arctune.data.preprocessor import METADATA_KEY, Preprocessor


def preprocessing_record(preprocessor: Preprocessor) -> dict[str, Any]:
    """The record that the model's file holds."""
    return dict(json.loads(preprocessor.metadata()[METADATA_KEY]))


def described(record: Mapping[str, Any]) -> list[tuple[str, str]]:
    return MODALITIES[record["kind"]].described(record)
