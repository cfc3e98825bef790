"""Fine-tune ONNX models where they are deployed."""

from arctune.errors import ArctuneError, InputError, SetupError
from arctune.ops import make_portable
from arctune.runtime import call, library_path, register

__all__ = [
    "ArctuneError",
    "InputError",
    "SetupError",
    "call",
    "library_path",
    "make_portable",
    "register",
]
