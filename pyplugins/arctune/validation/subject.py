"""The model under test, with its large weights in a file so that its graph is cheap to copy."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from arctune.data import find_backbone
from arctune.errors import InputError
from arctune.graph import external_data, passes, storage
from arctune.graph.nodes import all_nodes, attribute, described
from arctune.graph.storage import Model
from arctune.graph.weights import byte_size
from arctune.ops import DOMAIN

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
        return external_data.values(tensor, self.folder / "model.onnx")

    def copy(self) -> "Subject":
        return replace(self, model=storage.as_model(self.model))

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
    path = None
    if isinstance(source, str | os.PathLike):
        name, path = os.fspath(source), find_backbone(source)
    model = storage.as_model(path or source, name, weights=False)
    if not model.graph.output:
        raise InputError(f"{name} is not an ONNX model: it has no outputs.")
    with tempfile.TemporaryDirectory(prefix="arctune-validate-") as folder:
        subject = Subject(name, model, Path(folder))
        try:
            _move_weights(model, path, subject.folder / "weights")
            passes.inline(model, lambda function: function.domain != DOMAIN)
            passes.sort(model.graph)
            passes.check_defined(model.graph)
        except InputError as error:
            raise InputError(f"{name} is not a valid model: {error}") from error
        for node in subject.arctune_nodes:
            if attribute(node, "nranks", 1) != 1:
                raise InputError(f"{name}: {described(node)} is sharded; validate runs one rank.")
        yield subject


def _move_weights(model: onnx.ModelProto, source: Path | None, file: Path) -> None:
    large = []
    for tensor in model.graph.initializer:
        if byte_size(tensor) >= _LARGE_BYTES and tensor.data_type != onnx.TensorProto.STRING:
            large.append(tensor)
        else:
            external_data.internalize(tensor, source)
    if large:
        external_data.externalize([(tensor, None) for tensor in large], file, source)
