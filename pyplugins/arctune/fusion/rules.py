"""Probes that know all the rules."""

from collections.abc import Iterator, Sequence

from arctune.fusion import arithmetic_rules, indexing_rules
from arctune.fusion.probe import Probe, ProbeSetup, by_value
from arctune.fusion.scope import Scope

RULES = arithmetic_rules.RULES | indexing_rules.RULES
BY_VALUE = by_value(RULES)


def probes(
    scope: Scope, setup: ProbeSetup, names: Sequence[str], kind: str, ignored: int | None = None
) -> Iterator[Probe]:
    """One probe; or two if a range 0, 1, 2... could count either the rows or the classes."""
    probe = Probe(RULES, scope, setup, names, kind, ignored, ranges_count_rows=True)
    yield probe
    if probe.sites.sizes.count(probe.sites.classes) > 1:
        yield Probe(RULES, scope, setup, names, kind, ignored, ranges_count_rows=False)
