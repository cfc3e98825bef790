"""ONNX Runtime sessions that know the arctune ops."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import onnx

from arctune.errors import InputError, SetupError
from arctune.ops import DOMAIN
from arctune.ops.portable import for_gpu
from arctune.runtime.devices import CUDA_PROVIDER, cuda_index, cuda_obstacle, import_onnxruntime
from arctune.runtime.library import library_path
from arctune.utils import threads as thread_limits

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

_registered: weakref.WeakSet[SessionOptions] = weakref.WeakSet()


def register(options: SessionOptions) -> SessionOptions:
    """Adds the ops to `options`, for every provider that the install supports, and returns it."""
    if not isinstance(options, import_onnxruntime().SessionOptions):
        raise InputError(
            f"register: expected an onnxruntime.SessionOptions, got {type(options).__name__}"
        )
    if options not in _registered:
        options.register_custom_ops_library(library_path("onnxruntime"))
        _registered.add(options)
    return options


def create_session(
    model: onnx.ModelProto | bytes | str | os.PathLike[str],
    device: str = "cpu",
    *,
    kernels: bool = True,
    threads: int | None = None,
    cuda_graph: bool = False,
    tf32: bool = True,
    profile: str | os.PathLike[str] | None = None,
    options: SessionOptions | None = None,
    provider_options: Mapping[str, Any] | None = None,
) -> InferenceSession:
    """Opens a model on "cpu", "cuda" or "cuda:N". It never swaps a GPU for the CPU.

    Args:
        kernels: Register the arctune library. False gives stock ONNX Runtime.
        threads: The CPU threads of one run; by default one for each core.
        cuda_graph: Capture the run in a CUDA graph. The first run then executes three times.
        tf32: Let a GPU round the factors of float32 products to 10 bits, which is faster.
        profile: Record a profile in a file with this prefix; `end_profiling()` returns its name.
        options: Session options to start from. They are changed in place.
        provider_options: More options for the device's provider.
    """
    ort = import_onnxruntime()
    index = cuda_index(device)
    if cuda_graph and index is None:
        raise InputError("cuda_graph needs a CUDA device, got device 'cpu'")
    if threads is not None and threads < 1:
        raise InputError(f"threads must be at least 1, got {threads}")
    if index is not None and isinstance(model, onnx.ModelProto):
        model = for_gpu(model)
    kernels = kernels and _may_use_ops(model)
    if index is not None and (obstacle := cuda_obstacle(index, kernels)):
        raise SetupError(f"Cannot use device {device!r}: {obstacle}.")

    options = options or ort.SessionOptions()
    if threads := threads or options.intra_op_num_threads or thread_limits.limit:
        options.intra_op_num_threads = threads
    if profile is not None:
        options.enable_profiling = True
        options.profile_file_prefix = os.fspath(profile)
    if kernels:
        register(options)

    provider, settings = "CPUExecutionProvider", dict(provider_options or {})
    if index is not None:
        _prepare_for_cuda()
        provider = CUDA_PROVIDER
        settings["device_id"] = index
        if cuda_graph:
            settings["enable_cuda_graph"] = True
        else:  # a convolution is planned again at each change of shape, as from clip to clip
            settings.setdefault("cudnn_conv_algo_search", "HEURISTIC")
        if not tf32:
            settings["use_tf32"] = False
    # ONNX Runtime reads "1" and "0" in every version, "True" and "False" only in some.
    settings = {k: str(int(v) if isinstance(v, bool) else v) for k, v in settings.items()}

    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    # This pass moves a Resize between transposes to channels-last, where the CPU's cubic kernel
    # cannot shrink. A vision transformer's positions are resized so, and fold unless they train.
    skipped = ["TransposeOptimizer_CPUExecutionProvider"] if _has_cubic_resize(model) else []
    session = ort.InferenceSession(
        source, options, [(provider, settings)], enable_fallback=0, disabled_optimizers=skipped
    )
    session.disable_fallback()
    if provider not in session.get_providers():
        raise SetupError(
            f"Cannot use device {device!r}: ONNX Runtime could not load its CUDA provider, most "
            "often for want of the CUDA or cuDNN libraries (its log above names the file). "
            'Run `pip install "onnxruntime-gpu[cuda,cudnn]"`.'
        )
    return session


def _has_cubic_resize(model: object) -> bool:
    nodes = model.graph.node if isinstance(model, onnx.ModelProto) else ()
    return any(n.op_type == "Resize" and any(a.s == b"cubic" for a in n.attribute) for n in nodes)


def _may_use_ops(model: object) -> bool:
    if not isinstance(model, onnx.ModelProto):
        return True
    scopes = (model, *model.functions)
    return any(entry.domain.startswith(DOMAIN) for scope in scopes for entry in scope.opset_import)


@functools.cache
def _prepare_for_cuda() -> None:
    ort = import_onnxruntime()
    ort.preload_dlls()  # the CUDA and cuDNN libraries that pip installed
    # Errors only. A sound CUDA session warns that its provider is no plugin and that shapes are
    # computed on the CPU, and the first warning obeys no session's level.
    ort.set_default_logger_severity(3)
