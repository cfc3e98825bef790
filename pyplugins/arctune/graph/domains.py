"""What the graph layer is told about ops that ONNX does not define."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx import ModelProto, NodeProto

from arctune.errors import InputError
from arctune.graph.symbolic import Entry

TensorType = tuple[int, Sequence[Entry] | None]
"""An element type, 0 if unknown, and sizes, None if even the rank is unknown."""


@dataclass(frozen=True)
class Domain:
    """A family of ops.

    Attributes:
        version: What a model with its nodes imports.
        make_node: Takes an op type, input names, output names and attributes, and checks them.
        output_types: Takes a node and the types of its inputs, of which a skipped one is
            `(0, None)`. Outputs past the end of its result are unknown.
    """

    version: int
    make_node: Callable[..., NodeProto]
    output_types: Callable[[NodeProto, Sequence[TensorType]], Sequence[TensorType]]


DOMAINS: dict[str, Domain] = {}


def register(name: str, domain: Domain) -> None:
    DOMAINS[name] = domain


def add_import(model: ModelProto, name: str) -> None:
    """Makes a model import a registered domain, and refuses another version of it."""
    version = DOMAINS[name].version
    entry = next((entry for entry in model.opset_import if entry.domain == name), None)
    if entry is None:
        model.opset_import.add(domain=name, version=version)
    elif entry.version != version:
        raise InputError(
            f"The model imports version {entry.version} of {name}; this release has {version}."
        )
