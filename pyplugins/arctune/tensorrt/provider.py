"""Options for ONNX Runtime's TensorRT provider."""

import ctypes
import importlib
import os
import re
from importlib import metadata
from pathlib import Path

from arctune.errors import SetupError
from arctune.runtime import import_onnxruntime, library_path
from arctune.runtime.cuda_libraries import load_library
from arctune.tensorrt.fields import ALIASES
from arctune.tensorrt.profiles import Shapes, shape_bounds

PROVIDER = "TensorrtExecutionProvider"
_PIP_FOLDER = "tensorrt_libs"
_PREFERS_PLUGINS = (10, 15)  # from which a node's plugin_namespace outweighs a standard op's name


def provider_options(
    shapes: Shapes | None = None, *, cache: str | os.PathLike[str] | None = None
) -> dict[str, str]:
    """Options with which "TensorrtExecutionProvider" runs arctune nodes as plugins.

    The session also needs `arctune.register`, from which ONNX Runtime learns the ops. This loads
    the TensorRT that the provider is built for, and raises SetupError if there is none.

    Args:
        shapes: For each dynamic input, one shape or the (smallest, usual, largest). Without it,
            the provider builds again whenever a shape leaves the range that it has seen.
        cache: A folder that keeps the engines between sessions.
    """
    options = {"trt_extra_plugin_lib_paths": library_path("tensorrt")}
    if (version := load_for_provider()) and version < _PREFERS_PLUGINS:
        options["trt_op_types_to_exclude"] = ",".join(ALIASES)
    if shapes:
        bounds = {name: shape_bounds(name, value) for name, value in shapes.items()}
        for position, kind in enumerate(("min", "opt", "max")):
            options[f"trt_profile_{kind}_shapes"] = ",".join(
                f"{name}:{'x'.join(map(str, three[position]))}" for name, three in bounds.items()
            )
    if cache is not None:
        options |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": os.fspath(cache)}
    return options


def provider_libraries() -> list[str]:
    """The TensorRT libraries that the provider opens by name; none if there is no provider."""
    ort = import_onnxruntime()
    file = Path(ort.__path__[0], "capi", "libonnxruntime_providers_tensorrt.so")
    if PROVIDER not in ort.get_available_providers() or not file.is_file():
        return []
    names = re.findall(rb"libnv(?:infer|infer_plugin|onnxparser)\.so\.[0-9]+", file.read_bytes())
    return sorted({name.decode() for name in names})  # libnvinfer first: the others need it


def provider_requirement() -> str:
    """What pip takes to install those libraries."""
    major = int(provider_libraries()[0].rpartition(".")[2])
    cuda = str(getattr(import_onnxruntime(), "cuda_version", "")).partition(".")[0]
    return f"tensorrt{f'-cu{cuda}' if cuda else ''}>={major}{'.3' * (major == 10)},<{major + 1}"


def load_for_provider() -> tuple[int, int] | None:
    """Loads the provider's libraries, without which it falls back. Returns TensorRT's version."""
    if not (names := provider_libraries()):
        return None
    ort = import_onnxruntime()
    try:
        core, *_ = [load_library(name, [_PIP_FOLDER]) for name in names]
        version = version_of(core)
        problem = f"{names[0]} is older than TensorRT 10.3" if version < (10, 3) else None
    except OSError as error:
        problem = str(error)
    if problem:
        raise SetupError(
            f"The TensorRT provider of ONNX Runtime {ort.__version__} needs {names[0]}, and cannot "
            f"use any other: {problem}. Run `{_mending()}`."
        )
    if _PIP_FOLDER in core._name:  # Importing it loads the builder's resources too.
        importlib.import_module(_PIP_FOLDER)
    ort.preload_dlls()
    return version


def version_of(library: ctypes.CDLL) -> tuple[int, int]:
    return divmod(library.getInferLibVersion() // 100, 100)


def installed_packages() -> list[str]:
    """Those of the full TensorRT. Their builds for each CUDA share the same folders."""
    names = {each.name for each in metadata.distributions()}
    pattern = r"tensorrt([-_]cu[0-9]+)?([-_](libs|bindings))?"
    return sorted(name for name in names if re.fullmatch(pattern, name or ""))


def _mending() -> str:
    install, old = f'pip install "{provider_requirement()}"', " ".join(installed_packages())
    return f"pip uninstall -y {old} && {install}" if old else install
