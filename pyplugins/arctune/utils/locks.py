"""Making the writers of a file wait for each other, across threads and processes."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_held: set[tuple[int, int, int, int]] = set()  # process, thread, device and inode


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other writers from replacing `path` until the block has ended, or has replaced it.

    Readers never wait. The lock is on the file itself, so it leaves nothing behind and ends with
    the process. A thread may take it again, and a file that does not exist needs none.
    """
    while path.exists() and os.access(path, os.R_OK):
        writable = path.is_file() and os.access(path, os.W_OK)  # NFS locks only such a file
        descriptor = os.open(path, os.O_RDWR if writable else os.O_RDONLY | os.O_NONBLOCK)
        status = os.fstat(descriptor)
        key = (os.getpid(), threading.get_ident(), status.st_dev, status.st_ino)
        if key in _held:
            os.close(descriptor)
            break
        try:
            _held.add(key)
            _flock(descriptor, fcntl.LOCK_EX)
            if path.exists() and os.path.samestat(status, path.stat()):  # else it was replaced
                yield
                return
        finally:
            _held.discard(key)
            _flock(descriptor, fcntl.LOCK_UN)  # a forked child may still hold the descriptor
            os.close(descriptor)
    yield


def _flock(descriptor: int, operation: int) -> None:
    with suppress(OSError):  # some file systems have no locks
        fcntl.flock(descriptor, operation)
