"""Fine-tune ONNX models where they are deployed."""

import importlib
from typing import TYPE_CHECKING, Any

from arctune import tensorrt
from arctune.errors import ArctuneError, InputError, SetupError
from arctune.ops import make_portable
from arctune.runtime import call, library_path, register

if TYPE_CHECKING:
    from arctune.convert.centres import import_head
    from arctune.convert.fusion import optimize
    from arctune.convert.paddle import import_paddle
    from arctune.convert.validation import validate
    from arctune.inference import Classifier
    from arctune.train.job import finetune
    from arctune.train.sharding.mpi_team import sharded

__all__ = [
    "ArctuneError",
    "Classifier",
    "InputError",
    "SetupError",
    "call",
    "finetune",
    "import_head",
    "import_paddle",
    "library_path",
    "make_portable",
    "optimize",
    "register",
    "sharded",
    "tensorrt",
    "validate",
]

# Loaded on first use: those who only register the ops never pay for the trainer.
_LAZY = {
    "Classifier": "arctune.inference",
    "finetune": "arctune.train.job",
    "import_head": "arctune.convert.centres",
    "import_paddle": "arctune.convert.paddle",
    "optimize": "arctune.convert.fusion",
    "sharded": "arctune.train.sharding.mpi_team",
    "validate": "arctune.convert.validation",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'arctune' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)
