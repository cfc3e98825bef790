"""Checking that a stored JSON record has the types that its dataclass declares."""

from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints


def check_record(record: Mapping[str, Any], cls: type) -> None:
    """Raises TypeError for a key that is no field of `cls`, or a value of another type."""
    hints = get_type_hints(cls)
    for name, value in record.items():
        if name not in hints:
            raise TypeError(f"{name!r} is not known")
        if not fits(value, hints[name]):
            raise TypeError(f"{name} cannot be {value!r:.80}")


def fits(value: Any, hint: Any) -> bool:
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if origin is UnionType:
        return any(fits(value, part) for part in parts)
    if origin is tuple:
        return fits(value, list) and len(value) == len(parts) and all(map(fits, value, parts))
    if origin in (list, Sequence):
        return type(value) is list and all(fits(item, part) for part in parts for item in value)
    if origin is dict:
        return type(value) is dict and all(fits(x, p) for p in parts[1:] for x in value.values())
    if type(value) is int:
        return origin in (int, float) and abs(value) < 2**63
    return type(value) is origin
