"""Fine-tune ONNX models where they are deployed."""

from arctune.errors import ArctuneError, InputError, SetupError
from arctune.runtime import library_path, register

__all__ = ["ArctuneError", "InputError", "SetupError", "library_path", "register"]
