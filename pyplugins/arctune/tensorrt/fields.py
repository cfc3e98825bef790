"""What a plugin knows about its node. plugins/tensorrt/fields.cc implements the same format."""

import ctypes
import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from arctune.errors import InputError
from arctune.graph.nodes import attributes, keep
from arctune.ops.description import Op
from arctune.ops.node import plugin_attributes
from arctune.ops.table import OPS
from arctune.runtime import native

FORMAT = 1
# Before 10.15, the parser takes a node that is named like a standard op for that op.
ALIASES = {"Softmax": "ArctuneSoftmax"}
INTEGERS = "plugin_integers"  # "name=value,...", for those that the parser cuts to 32 bits
NODE_FIELDS = ("plugin_inputs", "plugin_outputs", "plugin_in_place")
_OWN_DEFAULTS = {"plugin_format": FORMAT, **dict.fromkeys(NODE_FIELDS, 0), "plugin_workspace": -1}


def _mask_of(flags: Iterable[object]) -> int:
    return sum(bool(flag) << bit for bit, flag in enumerate(flags))


def plugin_table() -> dict[str, Op]:
    """Each plugin's name, and its op."""
    return OPS | {ALIASES[name]: op for name, op in OPS.items() if name in ALIASES}


def plugin_op(node: onnx.NodeProto) -> Op:
    if node.op_type not in (table := plugin_table()):
        raise InputError(
            f"This arctune has no op {node.op_type!r}; its ops are {', '.join(OPS)}. "
            "Upgrade arctune."
        )
    return table[node.op_type]


def complete_node(node: onnx.NodeProto) -> None:
    """Gives a node of any origin what `arctune.ops` writes for TensorRT. It stays a valid one."""
    op, given = plugin_op(node), attributes(node)
    values = op.defaults | {name: given[name] for name in op.attributes if name in given}
    # The parser warns about every field that is left out, so the defaults are written too.
    own = {INTEGERS: ""} | plugin_attributes(op.expanded(values), node.output, values)
    if "plugin_inputs" in given:  # It was prepared before, and its gaps are closed.
        own.pop("plugin_outputs", None)
    _set(node, {name: value for name, value in values.items() if name not in given} | own)


def prepare_node(node: onnx.NodeProto, in_place: bool) -> None:
    """Also says in attributes which tensors the node has, and closes its gaps."""
    complete_node(node)
    given = attributes(node)
    op = plugin_op(node).expanded(given)
    if not op.cuda_kernel:
        raise InputError(f"{op.name} has no CUDA kernel, so TensorRT cannot run it as a plugin.")
    values = {"plugin_in_place": int(in_place and op.updates_state)}
    if "plugin_inputs" not in given:
        op.check_names(_trimmed(node.input), _trimmed(node.output))
        for side, names in (("inputs", node.input), ("outputs", node.output)):
            values[f"plugin_{side}"] = 0 if op.variadic else _mask_of(names)
            names[:] = [name for name in names if name]
    _set(node, values)
    node.op_type = ALIASES.get(op.name, op.name)


def _set(node: onnx.NodeProto, values: Mapping[str, Any]) -> None:
    keep(node.attribute, lambda attribute: attribute.name not in values)
    node.attribute.extend(helper.make_attribute(*item) for item in values.items())
    node.attribute.sort(key=lambda attribute: attribute.name)


def _trimmed(names: Iterable[str]) -> list[str]:
    return list(itertools.dropwhile(lambda name: not name, reversed([*names])))[::-1]


def _slots(mask: int, count: int) -> list[int]:
    """The positions of the mask's bits, or all `count` positions if it is 0."""
    return [bit for bit in range(count) if mask >> bit & 1 or not mask]


class Settings:
    """An op's attributes and the adapter's own fields: the defaults, overridden by `fields`."""

    def __init__(self, op: Op, fields: Mapping[str, np.ndarray | bytes]) -> None:
        self.op = op
        self.values: dict[str, int | float] = dict(_OWN_DEFAULTS)
        for name, default in op.defaults.items():
            self.values[name] = (
                float(np.float32(default)) if isinstance(default, float) else default
            )
        for name, data in fields.items():
            if name != INTEGERS:
                self._read(name, data)
        self._widen(fields.get(INTEGERS, b""))
        self.attributes = native.attributes_of(op, self.values)
        native.run("check_attributes", native.op_number(op.name), self.attributes, error=InputError)
        self.op = op.expanded(self.values)

        if self.values["plugin_outputs"] == 0:
            self.values["plugin_outputs"] = self._required("outputs")
        self.inputs = self._checked_mask("inputs") if self.values["plugin_inputs"] else 0
        self.output_slots = _slots(self._checked_mask("outputs"), len(self.op.outputs))
        self._input_slots = _slots(self.inputs, len(self.op.inputs))

    def input_slots(self, count: int) -> list[int]:
        """The op's index for each of the layer's `count` inputs."""
        most, exact = len(self._input_slots), self.inputs or self.op.variadic
        if not 1 <= count <= most or (exact and count < most):
            expected = most if exact else f"1 to {most}"
            raise self.op.error("inputs", f"expected {expected}, got {count}")
        return self._input_slots[:count]

    def input_names(self, count: int) -> list[str]:
        names = list(self.op.inputs)
        return [names[slot] for slot in self.input_slots(count)]

    @functools.cached_property
    def output_names(self) -> list[str]:
        names = list(self.op.outputs)
        return [names[slot] for slot in self.output_slots]

    def aliased_input(self, output: int) -> int:
        """The layer's input whose memory `output` takes, or -1."""
        if not (self.values["plugin_in_place"] and self.op.updates_state):
            return -1
        shared = self.op.outputs[self.output_names[output]].may_share
        given = self.input_names(len(self._input_slots))
        return given.index(shared) if shared in given else -1

    def _widen(self, text: np.ndarray | bytes) -> None:
        if not isinstance(text, bytes):
            raise self.op.error(INTEGERS, "expected text")
        for entry in filter(None, text.partition(b"\0")[0].split(b",")):
            key, _, number = entry.partition(b"=")
            name = key.decode(errors="replace")
            cut = self.values.get(name, 0)
            self._read(name, number)
            if (self.values[name] - int(cut)) % 2**32:
                raise self.op.error(name, f"differs from its value in {INTEGERS}")

    def _read(self, name: str, data: np.ndarray | bytes) -> None:
        if name not in self.values:
            raise self.op.error(name, "unknown field; upgrade arctune or rebuild the engine")
        is_real = isinstance(self.values[name], float)
        if isinstance(data, bytes):
            text = data.partition(b"\0")[0]
            number = int(text) if re.fullmatch(rb"-?[0-9]{1,19}", text) else None
            value = None if number is None or ctypes.c_int64(number).value != number else number
        else:
            value = data.item() if data.size == 1 else None
        if value is None or isinstance(value, float) != is_real:
            raise self.op.error(name, "expected one float" if is_real else "expected one integer")
        if name == "plugin_format" and value != FORMAT:
            raise self.op.error(
                name, f"expected {FORMAT}, got {value}; upgrade arctune or rebuild the engine"
            )
        self.values[name] = value

    def _masked(self, side: str) -> list[str]:
        """A variadic op skips no tensor, and may have more than a mask has bits."""
        return [] if self.op.variadic else list(getattr(self.op, side))

    def _required(self, side: str) -> int:
        return _mask_of(name not in self.op.optional for name in self._masked(side))

    def _checked_mask(self, side: str) -> int:
        mask, required = int(self.values[f"plugin_{side}"]), self._required(side)
        count = len(self._masked(side))
        if mask >> count or mask & required != required:
            raise self.op.error(
                f"plugin_{side}",
                f"expected a mask of {count} bits that includes {required}, got {mask}",
            )
        return mask
