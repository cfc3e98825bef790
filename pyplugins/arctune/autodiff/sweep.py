"""The reverse sweep."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx

from arctune.autodiff.registry import RULES, Call, NoRuleError
from arctune.autodiff.rules.common import FLOAT_TYPES, non_negative, zeros
from arctune.errors import InputError
from arctune.graph.builder import Builder, UnknownShapeError
from arctune.graph.nodes import attribute, qualified, reads


class SparseGradient(NamedTuple):
    """A table's gradient as SparseAdagrad takes it. Rows may repeat; their values then add."""

    rows: str  # int64 [K]
    values: str  # [K, ...]


def carriers(node: onnx.NodeProto) -> list[str]:
    """The values to which a node passes a gradient, or would if it had a rule."""
    op = qualified(node.op_type, node.domain)
    if op == "Cast" and attribute(node, "to") not in FLOAT_TYPES:
        return []
    positions = RULES[op].inputs if op in RULES else None
    if positions is None:
        return reads(node)
    return [name for position, name in enumerate(node.input) if name and position in positions]


def active_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], sources: Iterable[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes, last first, and the values that lie between `sources` and `outputs`."""
    varying = set(sources)
    downstream = []
    for node in nodes:
        if not varying.isdisjoint(carriers(node)):
            downstream.append(node)
            varying.update(node.output)
    values = varying.intersection(outputs)
    active = []
    for node in reversed(downstream):
        if not values.isdisjoint(node.output):
            active.append(node)
            values.update(varying.intersection(carriers(node)))
    return active, values


def apply_rule(
    b: Builder,
    node: onnx.NodeProto,
    grads: Sequence[str | None],
    active: Collection[str],
    device: str,
) -> Iterator[tuple[str, str]]:
    """Adds a node's gradient nodes, and yields each active input with its gradient."""
    op = qualified(node.op_type, node.domain)
    if op not in RULES:
        raise NoRuleError(op)
    rule, positions = RULES[op]
    wanted = [
        position
        for position, name in enumerate(node.input)
        if name in active and (positions is None or position in positions)
    ]
    try:
        results = rule(b, Call(node, grads, wanted, device))
    except (NoRuleError, UnknownShapeError) as error:
        raise NoRuleError(f"{op} ({error})") from error
    if isinstance(results, str):
        raise InputError(f"the rule for {op} must return a list, with one gradient per input")
    for position in wanted:
        if position < len(results) and (gradient := results[position]) is not None:
            _conform(b, gradient, node.input[position], f"the rule for {op}")
            yield node.input[position], gradient


def gradients(
    b: Builder,
    seeds: Mapping[str, str],
    wrt: Sequence[str],
    *,
    sparse: bool | Collection[str] = False,
    device: str = "cpu",
) -> dict[str, str | SparseGradient]:
    """Adds the nodes that compute gradients, and returns the gradient of each value in `wrt`.

    `seeds` maps values to their own gradients. `sparse` names the tables (True: all) that get a
    `SparseGradient` if they are only read by Gather on axis 0. `device` picks the formulations
    that suit it. A value on which no seed depends gets zeros. Two gradients may be the same value.
    """
    for name in wrt:
        if b.info(name).element_type not in FLOAT_TYPES:
            raise InputError(f"'{name}' is {b.dtype(name)}; only floating point has a gradient")
    for name, seed in seeds.items():
        _conform(b, seed, name, "the seed")
    nodes, active = active_nodes(b.nodes, seeds, wrt)
    tables = _tables(b, nodes, set(wrt if sparse is True else sparse or ()) & set(wrt) - set(seeds))
    terms = {name: [seed] for name, seed in seeds.items()}
    lookups: dict[str, list[SparseGradient]] = {}
    missing: set[str] = set()

    def total(name: str) -> str | None:
        if name not in terms:
            return None
        terms[name] = [reduce(lambda left, right: b.op("Add", left, right), terms[name])]
        return terms[name][0]

    for node in nodes:
        grads = [total(name) for name in node.output]
        if grads[0] is not None and node.input and node.input[0] in tables:
            lookups.setdefault(node.input[0], []).append(_lookup_gradient(b, node, grads[0]))
        elif any(grads):
            try:
                for name, gradient in apply_rule(b, node, grads, active, device.split(":")[0]):
                    terms.setdefault(name, []).append(gradient)
            except NoRuleError as error:
                missing.add(str(error))
                # Carry on, so that the error lists every such op.
                for name in active.intersection(carriers(node)):
                    terms.setdefault(name, [name])
    if missing:
        raise NoRuleError(
            f"no gradient rule for: {', '.join(sorted(missing))}. Train only the weights that "
            "come after these ops, or add rules with arctune.autodiff.register_rule."
        )

    results: dict[str, str | SparseGradient] = {}
    for name in wrt:
        if name in lookups:
            results[name] = _joined(b, lookups[name])
        else:
            results[name] = total(name) or zeros(b, b.shape(name), b.dtype(name))
    return results


def _conform(b: Builder, gradient: str, value: str, source: str) -> None:
    """Checks that a gradient has its value's type and shape, and records that it has."""
    got, expected = b.info(gradient), b.info(value)
    fits = got.element_type == expected.element_type or not all((got[0], expected[0]))
    if got.shape is not None and expected.shape is not None:
        fits &= len(got.shape) == len(expected.shape) and all(
            have == want or isinstance(have, str) or isinstance(want, str)
            for have, want in zip(got.shape, expected.shape, strict=True)
        )
    if not fits:
        raise InputError(
            f"{source} gives '{value}', which is {b.dtype(value)} {expected.shape}, "
            f"a gradient that is {b.dtype(gradient)} {got.shape}"
        )
    given = gradient in b.initializers or gradient in b.inputs
    if expected.element_type and expected.shape is not None and not given:
        b.declare(gradient, b.dtype(value), expected.shape)


def _tables(b: Builder, nodes: Iterable[onnx.NodeProto], candidates: set[str]) -> set[str]:
    """The candidates whose whole gradient comes from looking up rows."""
    tables = candidates.intersection([*b.inputs, *b.initializers])
    for node in nodes:
        if qualified(node.op_type, node.domain) != "Gather" or attribute(node, "axis", 0) != 0:
            tables.difference_update(carriers(node))
    return tables


def _lookup_gradient(b: Builder, node: onnx.NodeProto, dy: str) -> SparseGradient:
    table, indices = node.input
    shape = b.shape(table)
    rows = b.reshape(b.cast(indices, np.int64), [-1])
    return SparseGradient(non_negative(b, rows, shape[0]), b.reshape(dy, [-1, *shape[1:]]))


def _joined(b: Builder, parts: Sequence[SparseGradient]) -> SparseGradient:
    if len(parts) == 1:
        return parts[0]
    return SparseGradient(*(b.op("Concat", *side, axis=0) for side in zip(*parts, strict=True)))
