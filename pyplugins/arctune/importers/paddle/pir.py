"""Paddle 3's program format: JSON with "#" for a kind, "%" for a value's number, and the keys
I(nputs), O(utputs), A(ttributes), TT (type) and D(ata).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from onnx import TensorProto

from arctune.errors import InputError

Op = dict[str, Any]

PARAMETER = "p"
# ONNX's element type -> its name in a tensor's type, and in a dtype attribute
_TYPES: dict[int, tuple[str, str]] = {
    TensorProto.FLOAT: ("0.t_f32", "float32"),
    TensorProto.DOUBLE: ("0.t_f64", "float64"),
    TensorProto.FLOAT16: ("0.t_f16", "float16"),
    TensorProto.BFLOAT16: ("0.t_bf16", "bfloat16"),
    TensorProto.INT64: ("0.t_i64", "int64"),
    TensorProto.INT32: ("0.t_i32", "int32"),
    TensorProto.INT16: ("0.t_i16", "int16"),
    TensorProto.INT8: ("0.t_i8", "int8"),
    TensorProto.UINT8: ("0.t_ui8", "uint8"),
    TensorProto.BOOL: ("0.t_bool", "bool"),
}
_ELEMENT_TYPES = {names[0]: element_type for element_type, names in _TYPES.items()}


@dataclass(frozen=True)
class Value:
    """A dense tensor of the program, with its name in the ONNX graph."""

    name: str
    element_type: int
    shape: list[int | None]

    @classmethod
    def of(cls, name: str, result: dict[str, Any]) -> "Value":
        kind, details = result["TT"]["#"], result["TT"].get("D")
        if kind != "0.t_dtensor" or details[0]["#"] not in _ELEMENT_TYPES:
            kind = details[0]["#"] if kind == "0.t_dtensor" else kind
            raise InputError(f"{name!r} has Paddle's type {kind}; expected a dense real tensor.")
        shape = [None if size < 0 else size for size in details[1]]
        return cls(name, _ELEMENT_TYPES[details[0]["#"]], shape)

    @property
    def sizes(self) -> list[int]:
        return [-1 if size is None else size for size in self.shape]

    def result(self, number: int) -> dict[str, Any]:
        details = [{"#": _TYPES[self.element_type][0]}, self.sizes, "NCHW", [], 0]
        return {"%": number, "TT": {"#": "0.t_dtensor", "D": details}}


def outer_block(document: dict[str, Any]) -> dict[str, Any]:
    return document["program"]["regions"][0]["blocks"][0]


def kind_of(op: Op) -> str:
    """The op's name without its dialect."""
    return op["#"].rpartition(".")[2]


def attributes(op: Op) -> dict[str, Any]:
    return {entry["N"]: entry["AT"].get("D") for entry in (*op.get("A", ()), *op.get("OA", ()))}


def results(op: Op) -> list[dict[str, Any]]:
    return [op["O"]] if op["#"] == PARAMETER else op.get("O", [])


def with_nested(op: Op) -> Iterator[Op]:
    """The op, and those in the blocks of its branches or its loop."""
    yield op
    for region in op.get("regions", ()):
        for block in region.get("blocks", ()):
            for inner in block.get("ops", ()):
                yield from with_nested(inner)


def parameter_op(value: Value, number: int) -> Op:
    fields = {"A": [0, 1, 1, value.name], "DA": [], "OA": [1, 0, 1], "QA": []}
    return {"#": PARAMETER, "O": value.result(number), **fields}


def input_op(value: Value, number: int) -> Op:
    return _op(
        "1.data",
        [],
        value.result(number),
        name=("0.a_str", value.name),
        shape=("1.a_intarray", value.sizes),
        dtype=("1.a_dtype", _TYPES[value.element_type][1]),
        place=("1.a_place", [0, 0, ""]),
    )


def output_op(value: Value, source: int, number: int, column: int) -> Op:
    named = {"name": ("0.a_str", value.name), "col": ("0.a_i32", column)}
    return _op("1.fetch", [source], value.result(number), **named)


def _op(kind: str, operands: list[int], result: dict[str, Any], **named: tuple[str, Any]) -> Op:
    entries = [{"N": name, "AT": {"#": code, "D": data}} for name, (code, data) in named.items()]
    return {"#": kind, "A": entries, "I": [{"%": n} for n in operands], "O": [result], "OA": []}
