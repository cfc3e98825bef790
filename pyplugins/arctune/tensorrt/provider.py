"""Options for ONNX Runtime's TensorRT provider."""

import os

from arctune.runtime import library_path
from arctune.tensorrt.profiles import Shapes, shape_bounds


def provider_options(
    shapes: Shapes | None = None, *, cache: str | os.PathLike[str] | None = None
) -> dict[str, str]:
    """Options with which "TensorrtExecutionProvider" runs arctune nodes as plugins.

    The session also needs `arctune.register`, from which ONNX Runtime learns the ops.

    Args:
        shapes: For each dynamic input, one shape or the (smallest, usual, largest). Without it,
            the provider builds again whenever a shape leaves the range that it has seen.
        cache: A folder that keeps the engines between sessions.
    """
    options = {"trt_extra_plugin_lib_paths": library_path("tensorrt")}
    if shapes:
        bounds = {name: shape_bounds(name, value) for name, value in shapes.items()}
        for position, kind in enumerate(("min", "opt", "max")):
            options[f"trt_profile_{kind}_shapes"] = ",".join(
                f"{name}:{'x'.join(map(str, three[position]))}" for name, three in bounds.items()
            )
    if cache is not None:
        options |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": os.fspath(cache)}
    return options
