"""What a plugin knows about its node. plugins/tensorrt/fields.cc implements the same format."""

import ctypes
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from arctune.errors import InputError
from arctune.runtime import native

FORMAT = 1
NODE_FIELDS = ("plugin_inputs", "plugin_outputs", "plugin_in_place")
_OWN_DEFAULTS = {"plugin_format": FORMAT, **dict.fromkeys(NODE_FIELDS, 0), "plugin_workspace": -1}


@functools.cache
def op_table() -> dict[str, dict[str, Any]]:
    """The library's description of each op, with its `number`."""
    return {op["name"]: op | {"number": i} for i, op in enumerate(native.describe()["ops"])}


def mask_of(flags: Iterable[object]) -> int:
    return sum(bool(flag) << bit for bit, flag in enumerate(flags))


def _set_bits(mask: int) -> list[int]:
    return [bit for bit in range(mask.bit_length()) if mask >> bit & 1]


class Settings:
    """An op's attributes and the adapter's own fields: the defaults, overridden by `fields`."""

    def __init__(self, op: dict[str, Any], fields: Mapping[str, np.ndarray | bytes]) -> None:
        self.op = op
        self.values: dict[str, int | float] = dict(_OWN_DEFAULTS)
        for attribute in op["attributes"]:
            kind = float if attribute["is_real"] else int
            self.values[attribute["name"]] = kind(attribute["default"])
        for name, data in fields.items():
            self._read(name, data)

        if self.values["plugin_outputs"] == 0:
            self.values["plugin_outputs"] = self._required("outputs")
        self.inputs = self._checked_mask("inputs") if self.values["plugin_inputs"] else 0
        self.output_slots = _set_bits(self._checked_mask("outputs"))

        self.attributes = (native.Attribute * len(op["attributes"]))()
        for target, attribute in zip(self.attributes, op["attributes"], strict=True):
            member = "real" if attribute["is_real"] else "integer"
            setattr(target, member, self.values[attribute["name"]])
        native.run("check_attributes", op["number"], self.attributes, error=InputError)

    def input_slots(self, count: int) -> list[int]:
        """The op's index for each of the layer's `count` inputs."""
        slots = _set_bits(self.inputs) or list(range(len(self.op["inputs"])))
        if not 1 <= count <= len(slots) or (self.inputs and count < len(slots)):
            expected = len(slots) if self.inputs else f"1 to {len(slots)}"
            raise self.error("inputs", f"expected {expected}, got {count}")
        return slots[:count]

    def aliased_input(self, output: int) -> int:
        """The layer's input whose memory `output` takes, or -1."""
        if not (self.values["plugin_in_place"] and self.op["updates_state"]):
            return -1
        slot = self.op["outputs"][self.output_slots[output]]["may_share"]
        if not self.inputs:
            return slot
        given = _set_bits(self.inputs)
        return given.index(slot) if slot in given else -1

    def error(self, name: str, problem: str) -> InputError:
        return InputError(f"{self.op['name']}: {name}: {problem}")

    def _read(self, name: str, data: np.ndarray | bytes) -> None:
        if name not in self.values:
            raise self.error(name, "unknown field; upgrade arctune or rebuild the engine")
        is_real = isinstance(self.values[name], float)
        if isinstance(data, bytes):
            # The ONNX parser cuts integers to 32 bits, so larger ones come as decimal text.
            text = data.partition(b"\0")[0]
            number = int(text) if re.fullmatch(rb"-?[0-9]{1,19}", text) else None
            value = None if number is None or ctypes.c_int64(number).value != number else number
        else:
            value = data.item() if data.size == 1 else None
        if value is None or isinstance(value, float) != is_real:
            raise self.error(name, "expected one float" if is_real else "expected one integer")
        if name == "plugin_format" and value != FORMAT:
            raise self.error(
                name, f"expected {FORMAT}, got {value}; upgrade arctune or rebuild the engine"
            )
        self.values[name] = value

    def _required(self, side: str) -> int:
        return mask_of(not tensor["optional"] for tensor in self.op[side])

    def _checked_mask(self, side: str) -> int:
        mask, required = int(self.values[f"plugin_{side}"]), self._required(side)
        count = len(self.op[side])
        if mask >> count or mask & required != required:
            raise self.error(
                f"plugin_{side}",
                f"expected a mask of {count} bits that includes {required}, got {mask}",
            )
        return mask
