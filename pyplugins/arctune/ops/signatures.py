"""Each op's tensors and attributes, for the code that must work without the native library."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from arctune.errors import InputError

_FLAGS = {"soft_label", "detach_margin"}
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Signature:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    optional: frozenset[str]
    attributes: Mapping[str, int | float]
    """The defaults, whose Python types are the attributes' types."""


def _signature(tensors: str, **attributes: int | float) -> Signature:
    inputs, outputs = (tuple(side.replace("?", "").split()) for side in tensors.split("->"))
    optional = frozenset(name[:-1] for name in tensors.split() if name.endswith("?"))
    return Signature(inputs, outputs, optional, attributes)


_LABELS = {"soft_label": 0, "ignore_index": -100}
_MARGINS = {"margin1": 1.0, "margin2": 0.5, "margin3": 0.0, "scale": 64.0, "ignore_index": -100}
_SHARD = {"rank": 0, "nranks": 1, "ring_id": 0, "class_offset": 0}
_HEAD = _MARGINS | {"detach_margin": 0, "products": 10}
_MARGINS |= _SHARD
_UPDATE = "Grad Moment LearningRate GradScale? MasterParam? -> ParamOut MomentOut MasterParamOut?"

SIGNATURES = {
    "Softmax": _signature("X -> Y", axis=-1),
    "SoftmaxGrad": _signature("Y dY -> dX", axis=-1),
    "CrossEntropy": _signature("X Label -> Loss", **_LABELS),
    "CrossEntropyGrad": _signature("X Label dLoss -> dX", **_LABELS),
    "MarginCrossEntropy": _signature("Logits Label -> Loss Softmax?", **_MARGINS),
    "MarginCrossEntropyGrad": _signature(
        "Logits Label dLoss -> dLogits Loss?", **_MARGINS, detach_margin=0
    ),
    "ShuffleBatch": _signature("X Seed? -> Out ShuffleIdx SeedOut", startup_seed=0),
    "ShuffleBatchGrad": _signature("dOut ShuffleIdx -> dX"),
    "Adagrad": _signature(f"Param {_UPDATE}", epsilon=1e-6),
    "SparseAdagrad": _signature(f"Param Rows {_UPDATE}", epsilon=1e-6),
    "MarginHead": _signature(
        "Embeddings Centres Label dLoss Rows? -> Loss dEmbeddings LogSum SquaredNorm?",
        **_HEAD,
        **_SHARD,
    ),
    "MarginHeadAdagrad": _signature(
        "Centres Moment Embeddings Label dLoss LogSum LearningRate GradScale? Rows? "
        "-> CentresOut MomentOut",
        **_HEAD,
        epsilon=1e-6,
        **_SHARD,
    ),
    "AllReduce": _signature("X -> Y", nranks=1, ring_id=0),
}


def signature_of(op_type: str) -> Signature:
    if op_type not in SIGNATURES:
        raise InputError(f"arctune has no op {op_type!r}; its ops are {', '.join(SIGNATURES)}")
    return SIGNATURES[op_type]


def typed_attributes(op_type: str, attributes: Mapping[str, Any]) -> dict[str, int | float]:
    """Checks the names and types, and gives each value the type that the op declares."""
    defaults = signature_of(op_type).attributes
    typed: dict[str, int | float] = {}
    for name, value in attributes.items():
        if name not in defaults:
            known = ", ".join(defaults) or "none"
            raise InputError(f"{op_type}: unknown attribute {name!r}; its attributes: {known}")
        if isinstance(defaults[name], float):
            if not isinstance(value, numbers.Real):
                raise InputError(f"{op_type}: {name}: expected a number, got {value!r}")
            typed[name] = float(value)
        elif isinstance(value, numbers.Integral | np.bool_) and -(2**63) <= int(value) < 2**63:
            typed[name] = int(value)
        else:
            raise InputError(f"{op_type}: {name}: expected a 64-bit integer, got {value!r}")
    return typed


def check_attribute_values(op_type: str, attributes: Mapping[str, int | float]) -> None:
    """Rejects the values that the kernels reject whatever the tensors are."""
    for name, value in attributes.items():
        if isinstance(value, float) and not abs(value) <= _LARGEST_FLOAT:
            expected = "a finite number"
        elif name == "epsilon" and value < 0:
            expected = "at least 0"
        elif name in _FLAGS and value not in (0, 1):
            expected = "0 or 1"
        elif name == "products" and value not in (1, 10, 16):
            expected = "1 (float32), 10 (float16) or 16 (bfloat16)"
        else:
            continue
        raise InputError(f"{op_type}: {name}: expected {expected}, got {value}")


def check_tensor_names(op_type: str, inputs: list[str], outputs: list[str]) -> None:
    """Checks that a node names every required tensor, and no more than the op has."""
    signature = signature_of(op_type)
    named = set()
    for kind, formals, actuals in (
        ("inputs", signature.inputs, inputs),
        ("outputs", signature.outputs, outputs),
    ):
        if len(actuals) > len(formals):
            expected = f"at most {len(formals)} {kind} ({', '.join(formals)})"
            raise InputError(f"{op_type}: expected {expected}, got {len(actuals)}")
        named |= {formal for formal, actual in zip(formals, actuals, strict=False) if actual}
        for formal in formals:
            if formal not in named | signature.optional:
                raise InputError(f"{op_type}: {formal}: expected a tensor, got none")
    if "MasterParamOut" in named and "MasterParam" not in named:
        raise InputError(f"{op_type}: MasterParamOut: expected the input MasterParam, got none")
