"""How many CPU threads arctune, and the libraries that it runs, may use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

from arctune.errors import InputError

# NumPy's BLAS, PyTorch, Arrow and tokenizers each read one of these, once.
_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")
_MOST_THREADS = 4096

# Of the whole process; None leaves the choice to each library.
limit: int | None = None


def usable() -> int:
    return limit or len(os.sched_getaffinity(0))


@contextmanager
def limited(threads: int | None) -> Iterator[None]:
    """Limits the sessions and pools that are made inside, and the libraries first loaded there."""
    global limit
    if threads is None:
        yield
        return
    if not isinstance(threads, Integral) or not 1 <= threads <= _MOST_THREADS:
        raise InputError(f"threads must be from 1 to {_MOST_THREADS}, not {threads!r}.")
    former, variables = limit, {name: os.environ.get(name) for name in _VARIABLES}
    limit = int(threads)
    os.environ.update(dict.fromkeys(_VARIABLES, str(limit)))
    try:
        yield
    finally:
        limit = former
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
