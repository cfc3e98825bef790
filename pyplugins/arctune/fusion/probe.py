"""Works out what a piece of a graph computes from a source tensor and the labels."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from arctune.errors import InputError
from arctune.fusion.formulas import ENTRY
from arctune.fusion.scope import FLOATS, Scope
from arctune.fusion.sites import Field, NotUnderstood, Sites, Tag
from arctune.graph import symbolic
from arctune.graph.nodes import attribute, op_of
from arctune.graph.shape_inference import Inference

Rules = Mapping[str, Callable[["Probe", NodeProto, str], Field]]
"""For each op type, what gives the field of a node's output."""

MOST_NODES = 200
# Dynamic sizes take these values, which no constant or product of others is likely to have.
_STAND_INS = (10007, 10009, 10037, 10039, 10061, 10067, 10069, 10079, 10091, 10093)


class ProbeSetup(NamedTuple):
    """A source with classes along `axis`, and its labels, with a number for each dynamic size."""

    source: str
    axis: int
    label: str | None
    sizes: dict[str, int]


def probe_setup(
    scope: Scope, source: str, axis: int, label: str | None, like: str | None = None
) -> ProbeSetup | None:
    """None unless there is one label for each row. `like` is known to have the source's shape."""
    shape = scope.shape(source)
    if shape is None or not 0 <= axis < len(shape) <= len(_STAND_INS):
        return None
    same = [[size] for size in shape]
    if like and (other := scope.shape(like)) is not None:
        if len(other) != len(shape):
            return None
        for sizes, size in zip(same, other, strict=True):
            if sizes != [1] or isinstance(size, int):
                sizes.append(size)
    if label:
        rows = [sizes for a, sizes in enumerate(same) if a != axis and 1 not in sizes]
        stated = scope.shape(label)
        if stated is None or len(rows) != sum(size != 1 for size in stated):
            return None
        for sizes, size in zip(rows, (size for size in stated if size != 1), strict=True):
            sizes.append(size)
    numbers: dict[str, int] = {}
    for a, (sizes, stand_in) in enumerate(zip(same, _STAND_INS, strict=False)):
        fixed = {numbers.get(size) if isinstance(size, str) else size for size in sizes} - {None}
        number = fixed.pop() if fixed else stand_in
        if fixed or number is None or number < (2 if a == axis else 1):
            return None
        if number == 1 and set(sizes) != {1}:  # it may be broadcast
            return None
        numbers.update((size, number) for size in sizes if isinstance(size, str))
    return ProbeSetup(source, axis, label, numbers)


def by_value(rules: Rules) -> frozenset[str]:
    """The ops through which a probe follows values, rather than only their shapes."""
    return frozenset({*rules, "Constant", "Mod", "ReduceProd"}) - {"Shape", "Size"}


class Probe:
    """The values `names` as sampled fields, and notes on how they came about."""

    def __init__(
        self,
        rules: Rules,
        scope: Scope,
        setup: ProbeSetup,
        names: Sequence[str],
        kind: str,
        ignored: int | None,
        ranges_count_rows: bool,
    ) -> None:
        self.scope, self.setup, self.ignored = scope, setup, ignored
        self.label_uses: set[str] = set()  # of "index", "flat", "one_hot", "equal" and "test"
        self.branches: list[Field] = []  # comparisons, and roundings, that depend on the source
        self.clamps: list[tuple[float, float]] = []
        self._rules, self._ranges_count_rows = rules, ranges_count_rows
        self._known = Inference(scope.opsets, scope.tensors)
        self._fields: dict[str, Field | NotUnderstood] = {}
        self._sized: set[str] = set()  # values that follow from a dynamic size

        source, axis, label, _ = setup
        self._declare(source)
        understood = {*by_value(rules), "Shape", "Size"}
        self.nodes = scope.upstream(names, understood, (source, label or source), MOST_NODES)
        numbers = {scope.scalar(name) for node in self.nodes for name in filter(None, node.input)}
        constants = sorted(number for number in numbers if number and abs(number) < 1e30)
        self.sites = Sites(self.shape(source), axis, kind, constants)
        self._fields[source] = Field(
            self.sites.entries, self.sites.tags, frozenset({"source"}), ENTRY
        )
        if label:
            self._declare(label)
            rows = iter(self.sites.rows)
            tags = tuple((next(rows),) if size > 1 else () for size in self.shape(label))
            self._fields[label] = Field(self.sites.label, tags, frozenset({"label", "index"}))
        self._producers = {name: node for node in self.nodes for name in node.output}
        for node in self.nodes:
            self._infer(node)

    def field(self, name: str) -> Field:
        if name not in self._fields:
            try:
                with np.errstate(all="ignore"):
                    self._fields[name] = self._checked(name, self._compute(name))
            except NotUnderstood as error:
                self._fields[name] = error
            except (IndexError, ValueError):  # as from an axis that its input does not have
                self._fields[name] = NotUnderstood(f"has a node that does not fit, at '{name}'")
        result = self._fields[name]
        if isinstance(result, NotUnderstood):
            raise result
        return result

    def fields(self, names: Iterable[str]) -> list[Field]:
        """Tries all before it fails, so that the notes cover all that can be understood."""
        names = list(names)
        for name in names:
            self.find(name)
        return [self.field(name) for name in names]

    def find(self, name: str) -> Field | None:
        try:
            return self.field(name)
        except NotUnderstood:
            return None

    def shape(self, name: str) -> tuple[int, ...]:
        shape = self._known.info[name].shape if name in self._known.info else None
        sizes = tuple(size for size in shape or () if isinstance(size, int))
        if sizes != shape or 0 in sizes:
            raise NotUnderstood(f"has no known shape at '{name}'")
        return sizes

    def type(self, name: str) -> int:
        return self._known.info[name].element_type

    def integers(self, name: str) -> list[int]:
        entries = self._known.entries(name)
        if entries is None or not symbolic.is_concrete(entries.flat):
            raise NotUnderstood(f"depends on '{name}', which is known only at run time")
        return list(entries.flat)

    def counting(self, size: int) -> Field:
        """The vector 0, 1, 2..."""
        sites = self.sites
        if size == 1:
            return Field(np.zeros((), np.int64), ((),))
        axes = (*sites.rows, sites.axis) if self._ranges_count_rows else (sites.axis, *sites.rows)
        for axis in axes:
            if sites.sizes[axis] == size:
                return Field(sites.positions[axis], ((axis,),), frozenset({"index"}))
        raise NotUnderstood("counts something other than rows or classes")

    def is_dynamic(self, size: int) -> bool:
        return any(size % stand_in == 0 for stand_in in _STAND_INS)

    def check_unshared(self, result: str, tail: Collection[int] = ()) -> None:
        """Fusing gains nothing if other nodes still need the large tensors on the way to `result`.

        `tail` holds the ids of the nodes after `result` that go too; without any, it stays.
        """
        inner = {*map(id, self.nodes), *tail}
        for name in self._producers:
            user = self.scope.other_user(name, inner) if tail or name != result else None
            if user and self._intermediates(name):
                raise NotUnderstood(f"shares '{name}' with {user}, so that is computed anyway")

    def same_shaped(self, result: str) -> frozenset[str]:
        """The values on the way to `result` whose shape the source can stand in for."""
        names = self._intermediates(result)
        return frozenset(name for name in names if self.shape(name) == self.sites.sizes)

    def _intermediates(self, result: str) -> list[str]:
        """The values on the way to `result` that are as large as the source and depend on it."""
        given = (self.setup.source, self.setup.label or "")
        nodes = self.scope.upstream([result], by_value(self._rules), given, MOST_NODES)
        return [name for node in nodes for name in node.output if self._is_large(name)]

    def _is_large(self, name: str) -> bool:
        field = self._fields.get(name)
        return (
            isinstance(field, Field)
            and "source" in field.follows
            and self.sites.has_classes(field.tags)
        )

    def _declare(self, name: str) -> None:
        element_type, shape = self.scope.info(name)
        sizes = None if shape is None else [self._number(size) for size in shape]
        self._known.declare(name, element_type, sizes)

    def _number(self, size: symbolic.Dim) -> symbolic.Dim:
        if size in self.setup.sizes:
            return self.setup.sizes[str(size)]
        number, names = symbolic.factors(size)
        if not names.keys() <= self.setup.sizes.keys():
            return size
        return number * math.prod(self.setup.sizes[name] for name in names.elements())

    def _infer(self, node: NodeProto) -> None:
        for name in node.input:
            if name and name not in self._known.info:
                self._declare(name)
        name = node.output[0]
        if op_of(node) == "Constant":
            self._declare(name)
            return
        if op_of(node) == "NonZero" and (size := self._count(node.input[0])):
            self._known.declare(name, TensorProto.INT64, [len(self.shape(node.input[0])), size])
            return
        try:
            self._known.add(node, strict=True)
        except InputError:
            for name in node.output:  # The sizes that stand in do not fit this node.
                self._known.declare(name, self.scope.type(name) if name else 0, None)
            return
        follows_shape = op_of(node) in ("Shape", "Size") or not self._sized.isdisjoint(node.input)
        if follows_shape and self.scope.constant(name) is None:
            self._sized.add(name)

    def _count(self, mask: str) -> int:
        """The number of rows, which is what NonZero finds in the only masks that are understood."""
        return self.sites.size(self.sites.rows) if self.find(mask) else 0

    def _compute(self, name: str) -> Field:
        node = self._producers.get(name)
        if name in self._known.folded:
            entries = np.array(self.integers(name)).reshape(self.shape(name))
            try:
                field = self._of_array(name, entries)
            except NotUnderstood:
                if op_of(node) not in self._rules:
                    raise
            else:
                is_sized = name in self._sized and not field.follows
                return field._replace(follows=frozenset({"size"})) if is_sized else field
        if node is None or op_of(node) == "Constant":
            if (array := self.scope.constant(name)) is None:
                raise NotUnderstood(f"depends on '{name}', which is known only at run time")
            return self._of_array(name, array)
        if op_of(node) not in self._rules:
            raise NotUnderstood(f"goes through {node.op_type}")
        if attribute(node, "noop_with_empty_axes") and not any(node.input[1:]):
            raise NotUnderstood(f"goes through {node.op_type}")
        return self._rules[op_of(node)](self, node, name)

    def _of_array(self, name: str, array: np.ndarray) -> Field:
        flat = array.reshape(-1)
        if array.dtype.kind not in "OSU" and flat.size:
            tags: tuple[Tag, ...] = ((),) * array.ndim
            dtype = np.int64 if array.dtype.kind in "iub" else np.float64
            if flat[0] == flat[-1] and (flat == flat[0]).all():
                return Field(np.asarray(flat[0]).astype(dtype), tags)
            varies = [a for a in range(array.ndim) if array.shape[a] > 1 and _steps(array, a)]
            for axis in varies:
                if (np.moveaxis(array, axis, -1) == np.arange(array.shape[axis])).all():
                    field = self.counting(array.shape[axis])
                    return field._replace(tags=(*tags[:axis], *field.tags, *tags[axis + 1 :]))
        raise NotUnderstood(f"depends on the constant '{name}', whose values differ")

    def _checked(self, name: str, field: Field) -> Field:
        tags = [tag for tag in field.tags if tag]
        axes = [axis for tag in tags for axis in tag]
        if len(set(axes)) < len(axes) or len(field.tags) != len(self.shape(name)):
            raise NotUnderstood("mixes rows with each other")
        if "size" in field.follows and self.type(name) in FLOATS:
            raise NotUnderstood("depends on a dynamic size")
        return field


def _steps(array: np.ndarray, axis: int) -> bool:
    """Whether it starts with 0, 1 along the axis: a quick test that most weights fail."""
    second = tuple(int(a == axis) for a in range(array.ndim))
    return bool(array.flat[0] == 0 and array[second] == 1)
