"""Bad labels and indices that CUDA kernels met, which they can only record."""

from arctune.errors import InputError, SetupError
from arctune.runtime import native


def _take_fault() -> str | None:
    try:
        return native.ask("take_fault")
    except SetupError:  # With no library, no kernel has run.
        return None


def clear_fault() -> None:
    """Forgets any recorded fault."""
    _take_fault()


def raise_fault() -> None:
    """Raises InputError for a recorded fault, and clears it. Call it after a run has finished."""
    if fault := _take_fault():
        raise InputError(fault)
