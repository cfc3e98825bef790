"""What the tests share."""

import os
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]


def _find_shared() -> Path:
    if override := os.environ.get("ARCTUNE_SHARED"):
        return Path(override)
    inside = REPOSITORY / "shared"
    return inside if inside.is_dir() else REPOSITORY.parent / "shared"


SHARED = _find_shared()
