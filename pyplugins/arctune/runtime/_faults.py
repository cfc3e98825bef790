"""Bad labels and indices that CUDA kernels met, which they can only record."""


def clear_fault() -> None:
    """Forgets any recorded fault."""


def raise_fault() -> None:
    """Raises InputError for a recorded fault, and clears it. Call it after a run has finished."""
