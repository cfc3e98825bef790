"""Fine-tune ONNX models where they are deployed."""

import importlib
from typing import TYPE_CHECKING, Any

from arctune.errors import ArctuneError, InputError, SetupError
from arctune.utils import telemetry as _telemetry

if TYPE_CHECKING:
    from arctune import tensorrt
    from arctune.device.bundling import bundle
    from arctune.device.learner import Learner
    from arctune.device.unbundling import unbundle
    from arctune.fusion import optimize
    from arctune.importers.heads import import_head
    from arctune.importers.paddle import import_paddle
    from arctune.inference import Classifier
    from arctune.inference.quantizing import quantize
    from arctune.ops import make_portable
    from arctune.runtime import call, library_path, register
    from arctune.train.distributed.mpi_world import sharded
    from arctune.train.job import finetune
    from arctune.validation import validate

__all__ = [
    "ArctuneError",
    "Classifier",
    "InputError",
    "Learner",
    "SetupError",
    "bundle",
    "call",
    "finetune",
    "import_head",
    "import_paddle",
    "library_path",
    "make_portable",
    "optimize",
    "quantize",
    "register",
    "sharded",
    "tensorrt",
    "unbundle",
    "validate",
]

# Loaded on first use: those who only register the ops never pay for the trainer, and `--threads` is
# read before NumPy starts its own.
_PACKAGES = ("ops", "runtime", "tensorrt")
_LAZY = {
    "Classifier": "arctune.inference",
    "call": "arctune.runtime",
    "Learner": "arctune.device.learner",
    "bundle": "arctune.device.bundling",
    "finetune": "arctune.train.job",
    "import_head": "arctune.importers.heads",
    "import_paddle": "arctune.importers.paddle",
    "library_path": "arctune.runtime",
    "make_portable": "arctune.ops",
    "optimize": "arctune.fusion",
    "register": "arctune.runtime",
    "quantize": "arctune.inference.quantizing",
    "sharded": "arctune.train.distributed.mpi_world",
    "unbundle": "arctune.device.unbundling",
    "validate": "arctune.validation",
}

_telemetry.disable_telemetry()


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name in _PACKAGES:
            return importlib.import_module(f"arctune.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'arctune' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)
