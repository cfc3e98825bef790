"""Takes arctune's ops out of a Paddle program, and leaves a program that paddle2onnx can read."""

from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from onnx import TensorProto

from arctune.errors import InputError
from arctune.importers.paddle import pir
from arctune.importers.paddle.nodes import CONVERTERS, Taken
from arctune.importers.paddle.pir import Op, Value

# For the variants whose names end in "_": the operand that each result overwrites.
_OVERWRITES = {"adagrad": (0, 2, 4), "softmax": (0,), "cross_entropy_with_softmax": (0,)}


@dataclass
class Pieces:
    """`rest` has an input for each result of a `taken` op, and an output for each operand."""

    rest: dict[str, Any]
    taken: list[Taken] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: dict[str, Value] = field(default_factory=dict)
    weights: dict[str, Value] = field(default_factory=dict)
    updated: dict[str, Value] = field(default_factory=dict)  # weights' values after a run


def cut(document: dict[str, Any]) -> Pieces:
    """`document` is changed in place."""
    block = pir.outer_block(document)
    cutter = _Cutter(Pieces(document), block["ops"])
    for op in block["ops"]:
        cutter.visit(op)
    block["ops"] = cutter.finish()
    return cutter.pieces


class _Cutter:
    def __init__(self, pieces: Pieces, ops: list[Op]) -> None:
        self.pieces = pieces
        every_op = [inner for op in ops for inner in pir.with_nested(op)]
        self._results = {result["%"]: result for op in every_op for result in pir.results(op)}
        self._fresh_numbers = count(max(self._results, default=0) + 1)
        self._kept: list[Op] = []
        self._named: dict[int, Value] = {}  # values that the ONNX graph has by name
        self._weight_names: dict[int, str] = {}
        self._fetches: list[Op] = []
        self._overwritten: dict[int, int] = {}
        self._inputs: list[tuple[int, Value]] = []
        self._outputs: list[tuple[int, str, Value]] = []

    def visit(self, op: Op) -> None:
        for inner in pir.with_nested(op):
            self._keep_one_axis(inner)
            for operand in inner.get("I", ()):
                while operand["%"] in self._overwritten:
                    operand["%"] = self._overwritten[operand["%"]]
        if op["#"] == pir.PARAMETER:
            self._add_weight(op["A"][3], op["O"])
            return
        kind, attributes = pir.kind_of(op), pir.attributes(op)
        if kind == "data" and any(flag["D"] for flag in attributes.get("persistable") or ()):
            self._add_weight(attributes["name"], op["O"][0])  # an optimizer's state
        elif kind in ("data", "feed"):
            value = Value.of(attributes["name"], op["O"][0])
            self._inputs.append((attributes.get("col", 0), self._add_input(value, op["O"][0]["%"])))
        elif kind in ("fetch", "shadow_output"):
            name = attributes.get("name") or attributes["output_name"]
            self._outputs.append((attributes.get("col", 0), name, self._value(op["I"][0]["%"])))
        elif kind == "set_parameter":
            self.pieces.updated[attributes["parameter_name"]] = self._value(op["I"][0]["%"])
        elif kind == "assign_out_" and op["I"][1]["%"] in self._weight_names:
            source, weight = (operand["%"] for operand in op["I"])
            self._overwrite(weight, source)
            self._overwritten[op["O"][0]["%"]] = source
        elif kind.removesuffix("_") in CONVERTERS and self._has_axes(op):
            self._take(op, kind, attributes)
        else:
            self._kept.append(op)

    def finish(self) -> list[Op]:
        if not self._outputs:
            raise InputError(
                "The program has no outputs, like one that paddle.static.save wrote for training. "
                "Save it with paddle.jit.save or paddle.static.save_inference_model."
            )
        self.pieces.inputs = [value for _, value in sorted(self._inputs, key=lambda x: x[0])]
        self.pieces.outputs = {
            n: value for _, n, value in sorted(self._outputs, key=lambda x: x[0])
        }
        if not self._fetches:  # paddle2onnx needs an output
            self._fetch(next(iter(self._named)))
        return self._kept + self._fetches

    def _keep_one_axis(self, op: Op) -> None:
        """In programs from before Paddle had scalars, x[0] of a vector has the shape [1].

        paddle2onnx would make a scalar of it, and go on to treat that as a vector.
        """
        if pir.kind_of(op) == "slice" and op["O"][0]["TT"]["D"][1] == [1]:
            dropped = next(entry["AT"] for entry in op["A"] if entry["N"] == "decrease_axis")
            source = self._results.get(op["I"][0]["%"])
            if source and len(dropped["D"]) == len(source["TT"]["D"][1]):
                del dropped["D"][0]

    def _has_axes(self, op: Op) -> bool:
        return bool(Value.of(op["#"], self._results[op["I"][0]["%"]]).shape)

    def _add_weight(self, name: str, result: dict[str, Any]) -> None:
        value, number = Value.of(name, result), result["%"]
        self.pieces.weights[name] = self._named[number] = value
        self._weight_names[number] = name
        self._kept.append(pir.parameter_op(value, number))

    def _add_input(self, value: Value, number: int) -> Value:
        self._named[number] = value
        self._kept.append(pir.input_op(value, number))
        return value

    def _value(self, number: int) -> Value:
        if number not in self._named:
            self._named[number] = self._fetch(number)
        return self._named[number]

    def _fetch(self, number: int) -> Value:
        value = Value.of(f"paddle.{number}.fetched", self._results[number])
        column = len(self._fetches)
        self._fetches.append(pir.output_op(value, number, next(self._fresh_numbers), column))
        return value

    def _take(self, op: Op, kind: str, attributes: dict[str, Any]) -> None:
        numbers = [operand["%"] for operand in op["I"]]
        operands = [self._operand(number) for number in numbers]
        results: list[Value | None] = []
        for position, result in enumerate(op["O"]):
            if result["TT"]["#"] == "NULL":
                results.append(None)
                continue
            value = Value.of(f"paddle.{result['%']}", result)
            if kind == "shuffle_batch" and position > 0:  # the program states x's type for these
                value = replace(value, element_type=TensorProto.INT64)
            results.append(self._add_input(value, result["%"]))
        self.pieces.taken.append(Taken(kind.removesuffix("_"), operands, results, attributes))

        places = _OVERWRITES.get(kind[:-1], ()) if kind.endswith("_") else ()
        for place, result, new in zip(places, op["O"], results, strict=False):
            if new and numbers[place]:
                self._overwrite(numbers[place], result["%"])

    def _overwrite(self, old: int, new: int) -> None:
        """Later ops that read `old` get `new`."""
        if old != new:
            self._overwritten[old] = new
        if name := self._weight_names.get(old):
            self._weight_names[new], self.pieces.updated[name] = name, self._value(new)

    def _operand(self, number: int) -> Value | None:
        """None for an optional operand that is left out, and for the empty seed that says so."""
        if not number:
            return None
        if Value.of(f"value {number}", self._results[number]).shape == [0]:
            return None
        return self._value(number)
