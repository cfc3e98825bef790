"""A malformed node or call is refused by name, or else computes what the reference does."""

import pytest

from robustness import nodes
from robustness.properties import holds


@pytest.mark.parametrize(("route", "count"), [("direct", 600), ("session", 120)])
def test_shapes_types_attributes_and_values(route, count, device):
    count //= 4 if device == "cuda" else 1
    assert holds(nodes.malformed_calls, count, route, device) >= {"refused", "right", "wild"}


def test_too_few_and_too_many_tensors():
    assert holds(nodes.wrong_arity, 60, "cpu") >= {"refused", "right"}
