"""NVIDIA's libraries from pip, which lie where the dynamic loader does not look."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Sequence
from pathlib import Path


def load_library(name: str, folders: Sequence[str]) -> ctypes.CDLL:
    """Loads it from the first of these folders in site-packages, or else from the library path.

    Whatever asks for that name afterwards gets this copy. Raises OSError.
    """
    paths = (Path(root, folder, name) for root in sys.path for folder in folders)
    return ctypes.CDLL(str(next(filter(Path.is_file, paths), name)))


@functools.cache
def load_cublas() -> None:
    """For the fused head's kernels, which open cuBLAS by name and say so if there is none."""
    for major, folder in ((13, "nvidia/cu13/lib"), (12, "nvidia/cublas/lib")):
        with contextlib.suppress(OSError):
            load_library(f"libcublas.so.{major}", [folder])
            return
