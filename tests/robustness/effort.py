"""`ARCTUNE_TEST_EFFORT=100` gives each property test a hundred times its seeds."""

import os

EFFORT = int(os.environ.get("ARCTUNE_TEST_EFFORT", "1"))


def seeds(count):
    return range(count * EFFORT)
