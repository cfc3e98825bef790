"""Running a model forward on any number of rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def run_rows(
    session: Any, feeds: Mapping[str, np.ndarray], outputs: list[str] | None = None
) -> list[np.ndarray]:
    """Runs a session on the feeds that it takes, in pieces if its batch size is fixed."""
    inputs = session.get_inputs()
    feeds = {value.name: feeds[value.name] for value in inputs}
    rows, size = len(feeds[inputs[0].name]), next(iter(inputs[0].shape), None)
    if not isinstance(size, int) or size in (rows, -1):
        return session.run(outputs, feeds)
    pieces = [
        session.run(outputs, {name: value[chosen] for name, value in feeds.items()})
        for chosen in (np.arange(start, start + size) % rows for start in range(0, rows, size))
    ]
    return [np.concatenate(results)[:rows] for results in zip(*pieces, strict=True)]
