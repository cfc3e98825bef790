"""Finding the cosines, the scale and the margins from which a loss's logits are made."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from arctune.fusion import cosines, formulas
from arctune.fusion.probe import MOST_NODES, Probe, probe_setup
from arctune.fusion.rules import BY_VALUE, probes
from arctune.fusion.scope import FLOATS, HALVES, Scope
from arctune.fusion.sites import ANGLES, OTHER, TARGET, Field, NotUnderstood
from arctune.graph.nodes import op_of

# The largest difference in a cosine that counts as rounding, by the type of the source.
_ROUNDING: dict[int, float] = {
    TensorProto.DOUBLE: 1e-12,
    TensorProto.FLOAT: 5e-7,
    TensorProto.FLOAT16: 1e-3,
    TensorProto.BFLOAT16: 8e-3,
}
_MOST_SOURCES = 40


@dataclass(frozen=True)
class Margin:
    """logits = scale * source, with the target's entry at cos(margin1 θ + margin2) - margin3."""

    source: str
    scale: float = 1.0
    margin1: float = 1.0
    margin2: float = 0.0
    margin3: float = 0.0
    clamp: tuple[float, float] | None = None  # of the target's cosine, within [-1, 1]
    formula: formulas.Step | None = None  # of a target that no margins describe
    assumes_cosines: bool = False
    label_uses: frozenset[str] = frozenset()
    replaces: frozenset[str] = frozenset()

    @property
    def is_angular(self) -> bool:
        return (self.margin1, self.margin2) != (1, 0)

    @property
    def moves_target(self) -> bool:
        return self.is_angular or self.margin3 != 0 or self.formula is not None

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("margin1", "margin2", "margin3", "scale")}

    def of(self, cosine: np.ndarray) -> np.ndarray:
        if not self.is_angular:
            return cosine - self.margin3
        angle = np.arccos(np.clip(cosine, *self.clamp or (-1, 1)))
        return np.cos(self.margin1 * angle + self.margin2) - self.margin3


class Verdict(NamedTuple):
    """The best reading of the logits; and why a margin that they seem to have is not in it."""

    margin: Margin
    obstacle: str | None = None
    is_variant: bool = False  # a known loss that is not ours, to be left whole


def find_margin(
    scope: Scope, logits: str, axis: int, label: str, ignored: int | None, tail: Collection[int]
) -> Verdict:
    """`tail` holds the ids of the nodes that take the loss of `logits`."""
    nodes = scope.upstream([logits], BY_VALUE, [label], MOST_NODES)
    labelled = {label}
    for node in nodes:
        if not labelled.isdisjoint(node.input):
            labelled.update(node.output)
    names = dict.fromkeys(name for node in nodes for name in node.input if name)
    sources = [name for name in names if _may_be_source(scope, name, logits, axis)]

    leaves = {name for name in sources if op_of(scope.producer(name)) not in BY_VALUE}

    best, obstacle = Margin(logits), None
    for source in reversed(sources[-_MOST_SOURCES:]):  # nearest first
        if leaves & _read_by(scope, logits, [source, label]) - {source}:
            continue  # Another tensor of this size goes into the logits.
        setup = probe_setup(scope, source, axis, label, logits)
        setup = setup or probe_setup(scope, source, axis, None, logits)
        if setup is None:
            continue
        is_before_margin = logits in labelled and source not in labelled
        for probe in probes(scope, setup, [logits], "margin", ignored):
            try:
                margin = _read(probe, logits, tail)
            except NotUnderstood as error:
                if is_before_margin and (variant := _variant(probe)):
                    return Verdict(Margin(logits), variant, is_variant=True)
                if is_before_margin and not obstacle:
                    obstacle = f"it {error}"
            else:
                best = max(margin, best, key=_merit)
                break
    if best.moves_target or best.source not in labelled:
        return Verdict(best)
    steps = sorted({op_of(scope.producer(name)) for name in leaves} - {""})
    made_from = f": it takes in what {' and '.join(steps)} gives" if steps else ""
    return Verdict(best, obstacle or f"it is not one margin on one tensor of cosines{made_from}")


def _read_by(scope: Scope, name: str, given: Collection[str]) -> set[str]:
    nodes = scope.upstream([name], BY_VALUE, given, MOST_NODES)
    return {each for node in nodes for each in node.input}


def _merit(margin: Margin) -> tuple[bool, ...]:
    return margin.moves_target, not margin.formula, not margin.assumes_cosines, not margin.clamp


def _may_be_source(scope: Scope, name: str, logits: str, axis: int) -> bool:
    shape, wanted = scope.shape(name), scope.shape(logits)
    if scope.type(name) not in FLOATS or not shape or scope.is_constant(name):
        return False
    return len(shape) == len(wanted or shape) > axis and shape[axis] != 1


def _read(probe: Probe, logits: str, tail: Collection[int]) -> Margin:
    scope, sites, source = probe.scope, probe.sites, probe.setup.source
    field = probe.field(logits)
    is_whole = field.tags == sites.tags and probe.shape(logits) == sites.sizes
    if not is_whole or "source" not in field.follows or "index" in field.follows:
        raise NotUnderstood("is not one margin on one tensor of cosines")
    values, given = np.broadcast_to(field.samples, sites.entries.shape), sites.entries[OTHER]
    clear = (np.abs(given) > 0.5) & (np.abs(sites.entries) < 0.9).all(0)
    scale = float(np.float32(np.median(values[OTHER, clear] / given[clear])))
    if not 0 < scale < math.inf:
        raise NotUnderstood("changes the other classes' cosines")
    values, rounding = values / scale, _ROUNDING[scope.type(source)]

    inside = (np.abs(sites.entries) <= 1).all(0)
    matters = inside if cosines.are_cosines(scope, source) else np.ones_like(inside)
    if (
        "label" in field.follows
    ):  # With the root or the angle of a number past 1, a row has no loss.
        matters = inside | (matters & ~np.isnan(values).any(0))
    differs = matters & ~_agree(values[OTHER], given, given, rounding)
    if differs.any():
        beyond = "" if differs[inside].any() else f" beyond [-1, 1], where '{source}' may be"
        raise NotUnderstood(f"changes the other classes' cosines{beyond}")

    margin = _target(probe, field, Margin(source, scale), values[TARGET], matters)
    probe.check_unshared(logits, tail)
    return replace(
        margin, label_uses=frozenset(probe.label_uses), replaces=probe.same_shaped(logits)
    )


def _target(
    probe: Probe, logits: Field, plain: Margin, targets: np.ndarray, matters: np.ndarray
) -> Margin:
    """The margins that give these targets; or else the formula that does."""
    scope, given = probe.scope, probe.sites.entries[TARGET]
    rounding = _ROUNDING[scope.type(plain.source)]
    is_input = scope.producer(cosines.origin(scope, plain.source)) is None
    for margin in _fits(plain, targets, probe.clamps, rounding):
        differs = matters & ~_agree_with(margin, targets, given, rounding)
        if not differs.any():
            return margin
        is_angle_sum = (
            margin.margin1 == 1 and margin.is_angular
        )  # It has a meaning for cosines only.
        if is_input and is_angle_sum and not differs[np.abs(given) <= 1].any():
            return replace(margin, assumes_cosines=True)
    formula = formulas.applied("Div", [logits.steps, plain.scale])
    if scope.type(plain.source) in HALVES or not isinstance(formula, formulas.Step):
        raise NotUnderstood("moves the target by something other than cos(m1 θ + m2) - m3")
    return replace(plain, formula=formula)


def _agree(got: np.ndarray, a: np.ndarray, b: np.ndarray, rounding: float) -> np.ndarray:
    """Where `got` lies between a and b, but for rounding."""
    slack = rounding * np.maximum(1, np.abs(a))
    return (got >= np.minimum(a, b) - slack) & (got <= np.maximum(a, b) + slack)


def _agree_with(margin: Margin, got: np.ndarray, cosine: np.ndarray, rounding: float) -> np.ndarray:
    # The angle is steep at ±1, where a floor under 1 - c² is worth far less than a step of c.
    near = np.clip(cosine, -1 + rounding / 128, 1 - rounding / 128) if margin.is_angular else cosine
    return _agree(got, margin.of(cosine), margin.of(near), rounding)


def _fits(
    plain: Margin, targets: np.ndarray, clamps: list[tuple[float, float]], rounding: float
) -> list[Margin]:
    """Margins that might give these targets, the simplest first."""

    def stored(value: float, usual: float = 0.0) -> float:
        return usual if abs(value - usual) <= rounding / 4 else float(np.float32(value))

    middle = slice(256, len(ANGLES) - 256)  # clear of any clamp
    angles, moved = ANGLES[middle], targets[middle]
    if not np.isfinite(moved).all():
        return []
    fits = [replace(plain, margin3=stored(np.median(np.cos(angles) - moved)))]

    # Differences of a cosine with frequency m satisfy d[i - k] + d[i + k] = 2 cos(m k h) d[i].
    k = 64
    d = moved[k:] - moved[:-k]
    centre, around = d[k:-k], d[: -2 * k] + d[2 * k :]
    if not centre.any():
        return fits
    ratio = np.clip(around @ centre / (2 * centre @ centre), -1, 1)
    margin1 = stored(math.acos(ratio) / (k * ANGLES[1]), usual=1.0)
    basis = np.stack([np.cos(margin1 * angles), -np.sin(margin1 * angles), -np.ones_like(angles)])
    cos, sin, margin3 = np.linalg.lstsq(basis.T, moved)[0]
    angular = replace(
        plain, margin1=margin1, margin2=stored(math.atan2(sin, cos)), margin3=stored(margin3)
    )
    tight = [(low, high) for low, high in clamps if low < -0.9 and high > 0.9]
    clamped = [replace(angular, clamp=(max(low, -1), min(high, 1))) for low, high in tight]
    return [*fits, angular, *clamped] if angular.is_angular else fits


def _variant(probe: Probe) -> str | None:
    """Names a margin that changes formula at some cosine."""
    for branch in probe.branches:
        if (switches := _switches(branch)) is None:
            continue
        if len(switches) > 1 or not set(np.unique(branch.samples)) <= {0, 1}:
            return "it continues piecewise past π, as SphereFace does; arctune's margin does not"
        if abs(switches[0]) < 0.002:
            return "it is an easy margin, applied only to positive cosines; arctune's is not"
        if switches[0] < 0:
            return (
                f"it has a fallback past π: below a cosine of {switches[0]:.2f} it changes "
                "formula, and arctune's margin does not"
            )
    return None


def _switches(branch: Field) -> np.ndarray | None:
    """The target's cosines at which a branch changes sides."""
    sides = branch.at(TARGET).reshape(-1)[: len(ANGLES)]
    switches = np.cos(ANGLES[1:-1][sides[1:-1] != sides[:-2]]) if len(sides) > 1 else np.empty(0)
    return switches if 0 < len(switches) <= 16 else None
