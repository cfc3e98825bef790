"""The model under test, with its large weights in a file so that its graph is cheap to copy."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from arctune.data import find_backbone
from arctune.errors import InputError
from arctune.graph.nodes import attribute, qualified, reads, subgraphs
from arctune.ops import DOMAIN
from arctune.ops.portable import _inline, _keep
from arctune.ops.portable.graphs import all_nodes

Model = onnx.ModelProto | str | os.PathLike[str]

_LARGE_BYTES = 2**20


@dataclass(frozen=True)
class Subject:
    name: str
    model: onnx.ModelProto
    folder: Path  # holds the large weights

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        """The inputs that have no default."""
        graph = self.model.graph
        weights = {tensor.name for tensor in graph.initializer}
        return [value for value in graph.input if value.name not in weights]

    @property
    def outputs(self) -> list[str]:
        return list(dict.fromkeys(value.name for value in self.model.graph.output))

    @property
    def arctune_nodes(self) -> list[onnx.NodeProto]:
        return [node for node in all_nodes(self.model.graph.node) if node.domain == DOMAIN]

    def weight(self, tensor: onnx.TensorProto) -> np.ndarray:
        copy = onnx.TensorProto()  # reading external data writes it into the message
        copy.CopyFrom(tensor)
        return numpy_helper.to_array(copy, str(self.folder))

    def copy(self) -> "Subject":
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        return replace(self, model=model)

    @contextmanager
    def file(self) -> Iterator[Path]:
        """The model as a file beside its weights."""
        with tempfile.NamedTemporaryFile(suffix=".onnx", dir=self.folder) as file:
            file.write(self.model.SerializeToString())
            file.flush()
            yield Path(file.name)


@contextmanager
def open_subject(source: Model, name: str = "the model") -> Iterator[Subject]:
    """Reads a model, with its nodes in order and all functions but the portable bodies inlined."""
    model = onnx.ModelProto()
    if isinstance(source, onnx.ModelProto):
        model.CopyFrom(source)
    elif isinstance(source, str | os.PathLike):
        name, model = os.fspath(source), _read(find_backbone(source))
    else:
        raise InputError(f"{name}: expected an ONNX model or its path, got {type(source).__name__}")
    if not model.graph.output:
        raise InputError(f"{name} is not an ONNX model, or has no outputs.")
    with tempfile.TemporaryDirectory(prefix="arctune-validate-") as folder:
        _move_weights(model, name, Path(folder))
        try:
            subject = Subject(name, _inlined(model), Path(folder))
            _sort(subject.model.graph, set())
        except (ValueError, TypeError, RuntimeError, onnx.checker.ValidationError) as error:
            raise InputError(f"{name} is not a valid model: {error}") from error
        for node in subject.arctune_nodes:
            if attribute(node, "nranks", 1) != 1:
                raise InputError(f"{name}: {described(node)} is sharded; validate runs one rank.")
        yield subject


def described(node: onnx.NodeProto) -> str:
    op, output = qualified(node.op_type, node.domain), next(filter(None, node.output), "")
    return f"node {node.name!r} ({op})" if node.name else f"the {op} node that makes {output!r}"


def _read(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load(path, format="protobuf")
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    except (DecodeError, ValueError, TypeError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path} is not a whole ONNX model: {error}") from error


def _move_weights(model: onnx.ModelProto, name: str, folder: Path) -> None:
    with (folder / "weights").open("wb") as file:
        for tensor in model.graph.initializer:
            if external_data_helper.uses_external_data(tensor):
                raise InputError(f"{name} has weights in other files. Give its path instead.")
            if len(data := tensor.raw_data) >= _LARGE_BYTES:
                file.write(bytes(-file.tell() % 4096))
                external_data_helper.set_external_data(tensor, "weights", file.tell(), len(data))
                file.write(data)
                tensor.ClearField("raw_data")


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    if others := [function for function in model.functions if function.domain != DOMAIN]:
        bodies = [function for function in model.functions if function.domain == DOMAIN]
        model = _inline(model, others)
        _keep(model.functions, lambda function: function.domain != DOMAIN)
        model.functions.extend(bodies)
    return model


def _sort(graph: onnx.GraphProto, outer: set[str]) -> None:
    """Puts each node after those that it reads, which not every exporter does."""
    known = outer | {value.name for value in (*graph.input, *graph.initializer)}
    known |= {sparse.values.name for sparse in graph.sparse_initializer}
    waiting, order = list(range(len(graph.node))), list[int]()
    while waiting:
        before = len(order)
        for position in waiting:
            if known.issuperset(reads(node := graph.node[position])):
                for inner in subgraphs(node):
                    _sort(inner, known)
                known.update(node.output)
                order.append(position)
        if len(order) == before:
            node = graph.node[waiting[0]]
            missing = next(name for name in reads(node) if name not in known)
            raise ValueError(f"{described(node)} reads {missing!r}, which nothing gives it.")
        waiting = sorted(set(waiting) - set(order))
    if missing_outputs := [value.name for value in graph.output if value.name not in known]:
        raise ValueError(f"no node makes the output {missing_outputs[0]!r}.")
    if not all(isinstance(name, str) for name in known):  # Protobuf then gives bytes
        raise ValueError("a tensor's name is not UTF-8.")
    if order != sorted(order):
        nodes = [onnx.NodeProto.FromString(graph.node[i].SerializeToString()) for i in order]
        del graph.node[:]
        graph.node.extend(nodes)
