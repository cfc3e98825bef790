"""The ways to run a whole model."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from arctune import runtime, tensorrt
from arctune.errors import ArctuneError, InputError, SetupError
from arctune.ops import DOMAIN, make_portable
from arctune.ops.table import OPS
from arctune.runtime import devices, native
from arctune.tensorrt.build import without_tf32
from arctune.tensorrt.module import import_tensorrt, release
from arctune.tensorrt.runner import UnsupportedTensorError
from arctune.validation.operators import graph_of
from arctune.validation.results import Status
from arctune.validation.sessions import (
    open_session,
    reason_of,
    run_session,
    without_cudnn_log,
)
from arctune.validation.subject import Subject, described
from arctune.validation.tensors import Values

NAMES = ("portable", "cpu", "cuda", "tensorrt")
# How the kernels refuse a wrong type, shape or attribute, which the reference does not check.
_REFUSAL = re.compile(rf"\b(?:{'|'.join(OPS)}): \w+: expected .*")


class NotRun(Exception):
    """A back end gave no results."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status: Status = status


@dataclass(frozen=True)
class Backend:
    subject: Subject
    execute: Callable[[Subject, Values], Values]
    account: str
    gpu: bool = False
    kernels: bool = True

    def run(self, feeds: Values, exposed: Values | None = None) -> Values:
        """The outputs, and the tensors named in `exposed`, whose values show their types."""
        subject = self.subject.copy() if exposed else self.subject
        outputs = subject.outputs
        for name, like in (exposed or {}).items():
            if name not in outputs:
                value = subject.model.graph.output.add(name=name)
                if isinstance(like, np.ndarray) and like.dtype.kind != "U":
                    kind = onnx.helper.np_dtype_to_tensor_dtype(like.dtype)
                    value.type.tensor_type.elem_type = kind
        return self.execute(subject, feeds)

    def run_node(self, node: onnx.NodeProto, inputs: Values) -> Values:
        """The outputs of a node as a model of its own."""
        subject = self.subject.copy()
        subject.model.graph.CopyFrom(graph_of(node, inputs))
        return self.execute(subject, inputs)


def open_backend(name: str, subject: Subject) -> Backend:
    """`name` is one of NAMES, perhaps with the number of a GPU. Raises NotRun."""
    kind, _, number = name.partition(":")
    device, kernels = f"cuda:{number or 0}", bool(subject.arctune_nodes)
    try:
        if kind == "tensorrt":
            return _tensorrt(subject, device)
        version = f"ONNX Runtime {runtime.import_onnxruntime().__version__}"
        if kind == "portable":
            return _portable(subject, version)
        if kind == "cpu":
            isa = f", arctune's {native.describe()['isa']} kernels" if kernels else ""
            return Backend(subject, _in_runtime("cpu", kernels), version + isa)
        if obstacle := devices.cuda_obstacle(int(number or 0), kernels):
            raise SetupError(obstacle)
        return Backend(subject, _in_runtime(device, kernels), f"{version}, TF32 off", gpu=True)
    except (SetupError, ImportError, AttributeError) as error:  # The last two: a broken install.
        raise NotRun("absent", reason_of(error)) from error


def _in_runtime(device: str, kernels: bool) -> Callable[[Subject, Values], Values]:
    def execute(subject: Subject, feeds: Values) -> Values:
        try:
            with subject.file() as path:
                session = open_session(path, device, kernels)
            runtime.clear_fault()
            with contextlib.nullcontext() if device == "cpu" else without_cudnn_log():
                results = run_session(session, feeds)
            runtime.raise_fault()
        except SetupError as error:
            raise NotRun("absent", reason_of(error)) from error
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class.
            if kernels and (refusal := _REFUSAL.search(str(error))):
                raise InputError(f"{subject.name} is not a valid model: {refusal[0]}") from error
            lacks_kernel = type(error).__name__ == "NotImplemented"
            raise NotRun("unsupported" if lacks_kernel else "failed", reason_of(error)) from error
        return results

    return execute


def _portable(subject: Subject, version: str) -> Backend:
    """Stock ONNX Runtime on the bodies in the file, and on new ones for the ops that have none."""
    if not (nodes := subject.arctune_nodes):
        raise NotRun("skipped", "the model has no arctune nodes, so this is the same run as cpu")
    stored = {f.name: f for f in subject.model.functions if f.domain == DOMAIN}
    for node in nodes:  # ONNX Runtime would end the process.
        if node.op_type in stored and len(node.output) != len(stored[node.op_type].output):
            reason = f"{described(node)} and its stored body differ in their number of outputs"
            raise NotRun("failed", f"{reason}; arctune.make_portable mends that")
    account = "the bodies in the file"
    if missing := sorted({node.op_type for node in nodes} - stored.keys()):
        try:
            model = make_portable(subject.model)
        except InputError as error:
            raise NotRun("unsupported", reason_of(error)) from error
        for function in model.functions:
            if function.domain == DOMAIN and function.name in stored:
                function.CopyFrom(stored[function.name])
        subject = replace(subject, model=model)
        account = f"the file's bodies, and new ones as it has none for {', '.join(missing)}"
        account = account if stored else "new bodies, as the file has none and needs the library"
    return Backend(subject, _in_runtime("cpu", False), f"stock {version}, {account}", kernels=False)


def try_own_layers(device: str) -> None:
    """An engine with no plugin tells an install that cannot work from a model that cannot."""
    text = '<ir_version: 8, opset_import: ["": 18]> g (float[2] x) => (float[2] y) {y = Neg(x)}'
    engine = tensorrt.build_engine(onnx.parser.parse_model(text), {}, configure=without_tf32)
    tensorrt.Runner(engine, device).run({"x": np.ones(2, np.float32)})


def _tensorrt(subject: Subject, device: str) -> Backend:
    trt = import_tensorrt()

    def build(model: Any, feeds: Values) -> bytes:
        shapes = {name: np.shape(x) for name, x in feeds.items() if np.ndim(x)}
        return tensorrt.build_engine(model, shapes, configure=without_tf32)

    def execute(subject: Subject, feeds: Values) -> Values:
        if extra := feeds.keys() - {value.name for value in subject.inputs}:
            raise NotRun("unsupported", f"an engine cannot replace the weight {min(extra)!r}")
        try:
            with subject.file() as path:
                runner = tensorrt.Runner(build(path, feeds), device)
        except ArctuneError as error:
            raise NotRun("unsupported", reason_of(error)) from error
        try:
            return runner.run(feeds)
        except UnsupportedTensorError as error:
            raise NotRun("unsupported", reason_of(error)) from error
        except ArctuneError as error:
            raise NotRun("failed", reason_of(error)) from error

    try:
        try_own_layers(device)
        if subject.arctune_nodes:
            native.run("check_cuda", devices.cuda_index(device))
    except ArctuneError as error:
        raise SetupError(f"{release(trt)} runs no engine here: {error}") from error
    return Backend(subject, execute, f"{release(trt)}, TF32 off", gpu=True)
