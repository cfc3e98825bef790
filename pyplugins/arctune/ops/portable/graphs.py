"""Where some modules still look for `arctune.graph.nodes.all_nodes`."""

from arctune.graph.nodes import all_nodes  # noqa: F401
