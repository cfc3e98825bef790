"""The value at a row's label, as arithmetic on the source's entry there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from arctune.fusion.scope import Scope


@dataclass(frozen=True, eq=False)
class Step:
    op_type: str
    operands: tuple[Step | float, ...] = ()


ENTRY = Step("Identity")
Formula = Step | float


def applied(op_type: str, operands: Sequence[Formula | None]) -> Formula | None:
    """The formula of an op's result. Masks are numbers here, so what they switch off is dropped."""
    known = tuple(operand for operand in operands if operand is not None)
    if len(known) < len(operands):
        return None
    first, last = known[0], known[-1]
    if op_type == "Where":
        return None if isinstance(first, Step) else known[1 if first else 2]
    if op_type == "Mul" and 0 in known:
        return 0.0
    neutral = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}.get(op_type)
    if last == neutral:
        return first
    if op_type == "Div" and isinstance(first, Step) and first.op_type == "Mul":
        rest = [factor for factor in first.operands if factor != last]
        if len(rest) == 1 and not isinstance(last, Step):
            return rest[0]
    if first == neutral and op_type in ("Add", "Mul"):
        return last
    return Step(op_type, known)


def written(scope: Scope, formula: Formula, entries: str) -> str:
    """Adds the nodes that apply a formula to each of `entries`."""
    names = {ENTRY: entries}

    def write(part: Formula) -> str:
        if not isinstance(part, Step):
            return scope.const(part, scope.type(entries))
        if part not in names:
            names[part] = scope.op(part.op_type, *map(write, part.operands))
        return names[part]

    return write(formula)
