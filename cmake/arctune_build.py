"""The build backend: scikit-build-core, plus NVIDIA's nvcc packages where CUDA lacks a compiler."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import (  # noqa: F401
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

Settings = dict[str, str | list[str]] | None

# The first release of CUDA 13, since its programs run on every driver from 580 on.
TOOLKIT = "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*"
TOOLKIT_FOLDER = "nvidia/cu13"
OLDEST_DRIVER = 580
OLDEST_GPU = 7.5


def _cmake_value(name: str, settings: Settings) -> str | None:
    """A CMake variable, from the environment or from any of the ways to define one."""
    given = [f"{key}={value}" for key, value in (settings or {}).items()]
    given += [os.environ.get(key, "") for key in ("CMAKE_ARGS", "SKBUILD_CMAKE_DEFINE")]
    match = re.search(rf"{name}(?::\w+)?=([^\s;]*)", " ".join(given))
    return os.environ.get(name) or (match[1] if match else None)


def _has_usable_gpu() -> bool:
    query = ["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    gpus = re.findall(r"^(\d+\.\d), (\d+)", listing, re.MULTILINE)
    return any(float(gpu) >= OLDEST_GPU and int(driver) >= OLDEST_DRIVER for gpu, driver in gpus)


def _has_nvcc(settings: Settings) -> bool:
    if os.environ.get("CUDACXX") or _cmake_value("CMAKE_CUDA_COMPILER", settings):
        return True
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    return bool(shutil.which("nvcc")) or any(Path(h, "bin/nvcc").is_file() for h in homes if h)


def _needs_toolkit(settings: Settings) -> bool:
    if _has_nvcc(settings):
        return False
    named = _cmake_value("CMAKE_CUDA_ARCHITECTURES", settings)
    return _has_usable_gpu() if named is None else named.upper() not in {"", "0", "OFF", "FALSE"}


def _use_toolkit(settings: Settings) -> None:
    if not _needs_toolkit(settings):
        return
    for root in (Path(entry, TOOLKIT_FOLDER) for entry in sys.path):
        if (root / "bin/nvcc").is_file():
            os.environ["CUDA_HOME"] = str(root)
            # nvcc looks in lib64, which these packages lack.
            folders = [str(root / "lib"), os.environ.get("LIBRARY_PATH")]
            os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
            return


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    toolkit = [TOOLKIT] if _needs_toolkit(config_settings) else []
    return build.get_requires_for_build_wheel(config_settings) + toolkit


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    toolkit = [TOOLKIT] if _needs_toolkit(config_settings) else []
    return build.get_requires_for_build_editable(config_settings) + toolkit


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    _use_toolkit(config_settings)
    return build.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    _use_toolkit(config_settings)
    return build.build_editable(wheel_directory, config_settings, metadata_directory)
