"""Progress bars."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

Progress = Callable[[int], object]
"""Is told how much more is done, as a bar's `update` is."""

_SHORT_SECONDS = 1.0
_showing = ContextVar("showing", default=False)


def no_progress(_: int) -> None:
    pass


@contextmanager
def showing_phases(show: bool) -> Iterator[None]:
    """Lets `long_phase` draw, however deep in the work it is called."""
    token = _showing.set(show)
    try:
        yield
    finally:
        _showing.reset(token)


def long_phase(title: str, total: int, unit: str) -> tqdm:
    """A bar that appears only if the work takes a while, as it does on large data."""
    return progress_bar(title, total, unit, _showing.get(), delay=_SHORT_SECONDS, leave=False)


def tracked(parts: Iterable[slice], title: str, rows: int) -> Iterator[slice]:
    """Yields the parts of so many rows, under a `long_phase`."""
    with long_phase(title, rows, "rows") as bar:
        for part in parts:
            yield part
            bar.update(part.stop - part.start)


def progress_bar(
    title: str, total: int, unit: str, show: bool, initial: int = 0, **options: Any
) -> tqdm:
    """A bar on standard error, where that is a terminal or a notebook."""
    from tqdm.auto import tqdm as bar

    disable = None if show else True
    return bar(
        desc=title, total=total, initial=initial, unit=f" {unit}", disable=disable, **options
    )
