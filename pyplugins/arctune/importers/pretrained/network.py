"""What the exporter needs to know of a PyTorch model, whichever library it comes from."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Inputs:
    """A batch to trace with, others of other sizes to check with, and each input's free axes."""

    traced: Tensors
    checked: list[Tensors]
    axes: dict[str, dict[int, str]]


@dataclass(frozen=True)
class Network:
    """`run` computes named outputs with `module`. `inputs` are tried in turn, the freest first."""

    module: torch.nn.Module
    run: Callable[[Tensors], Tensors]
    inputs: list[Inputs]


def summary(error: BaseException) -> str:
    """One line on the first cause. PyTorch's exporter wraps it in pages of advice."""
    if isinstance(error, pickle.UnpicklingError):  # PyTorch's message suggests running the file
        return "a file of its weights is damaged, or holds more than tensors"
    while error.__cause__:
        error = error.__cause__
    lines = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip().splitlines()
    return ": ".join([type(error).__name__, *lines[:1]])[:300]
