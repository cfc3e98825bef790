"""Progress bars."""

from tqdm import tqdm


def progress_bar(title: str, total: int, unit: str, show: bool, initial: int = 0) -> tqdm:
    """A bar on standard error, where that is a terminal or a notebook."""
    from tqdm.auto import tqdm as bar

    disable = None if show else True
    return bar(desc=title, total=total, initial=initial, unit=f" {unit}", disable=disable)
