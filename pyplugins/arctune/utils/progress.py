"""Progress bars."""

from collections.abc import Callable

from tqdm import tqdm

Progress = Callable[[int], object]
"""Is told how much more is done, as a bar's `update` is."""

_SHORT_SECONDS = 1.0


def no_progress(_: int) -> None:
    pass


def long_phase(title: str, total: int, unit: str, show: bool) -> tqdm:
    """A bar that appears only if the work takes a while, as it does for many classes."""
    return progress_bar(title, total, unit, show, delay=_SHORT_SECONDS)


def progress_bar(
    title: str, total: int, unit: str, show: bool, initial: int = 0, delay: float = 0
) -> tqdm:
    """A bar on standard error, where that is a terminal or a notebook."""
    from tqdm.auto import tqdm as bar

    disable = None if show else True
    return bar(
        desc=title, total=total, initial=initial, unit=f" {unit}", disable=disable, delay=delay
    )
