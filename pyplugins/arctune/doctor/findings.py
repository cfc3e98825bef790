"""One line of the doctor's report, and what all checks share."""

import re
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal

Facts = dict[str, Any]


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "problem", "warning", "absent", "untested"]
    detail: str
    fix: str | None = None


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", version)[:2]))
