"""Importing the packages that only some data needs."""

from __future__ import annotations

import importlib
from typing import Any

from arctune._extras import install_advice
from arctune.errors import SetupError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SetupError(f"{purpose} needs the module {module}. {install_advice(extra)}") from error
