"""Finding the native libraries."""

import os
from pathlib import Path

import arctune
from arctune.errors import InputError, SetupError

_FILES = {"onnxruntime": "libarctune.so", "tensorrt": "libarctune_tensorrt.so"}
_REMEDIES = {
    "onnxruntime": "Reinstall arctune with pip, or run `make` in its source tree.",
    "tensorrt": "Point TENSORRT_ROOT at the TensorRT SDK and reinstall arctune.",
}


def library_path(kind: str = "onnxruntime") -> str:
    """The path of the "onnxruntime" or the "tensorrt" library.

    $ARCTUNE_LIBRARY_DIR, when set, names the folder to take it from.
    """
    if kind not in _FILES:
        raise InputError(f"library_path: kind must be 'onnxruntime' or 'tensorrt', got {kind!r}")
    override = os.environ.get("ARCTUNE_LIBRARY_DIR")
    # An editable install spreads the package over the source tree and site-packages.
    folders = [Path(override)] if override else [Path(root, "lib") for root in arctune.__path__]
    for folder in folders:
        if (path := folder / _FILES[kind]).is_file():
            return str(path.resolve())
    remedy = "Correct or unset ARCTUNE_LIBRARY_DIR." if override else _REMEDIES[kind]
    places = " or ".join(map(str, folders))
    raise SetupError(f"{_FILES[kind]} is not in {places}. {remedy}")
