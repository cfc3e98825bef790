"""Fine-tune ONNX models where they are deployed."""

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


def __getattr__(name: str) -> Any:
    """Loads the trainer on first use: those who only register the ops never pay for it."""
    if name == "finetune":
        from arctune.train.job import finetune

        return finetune
    if name == "sharded":
        from arctune.train.sharding.mpi_team import sharded

        return sharded
    if name == "optimize":
        from arctune.convert.fusion import optimize

        return optimize
    if name == "validate":
        from arctune.convert.validation import validate

        return validate
    if name == "import_head":
        from arctune.convert.centres import import_head

        return import_head
    if name == "import_paddle":
        from arctune.convert.paddle import import_paddle

        return import_paddle
    if name == "Classifier":
        from arctune.inference import Classifier

        return Classifier
    raise AttributeError(f"module 'arctune' has no attribute {name!r}")
