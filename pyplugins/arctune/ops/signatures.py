"""Where some tests still look for `arctune.ops.table.OPS`."""

from arctune.ops.table import OPS as SIGNATURES  # noqa: F401
