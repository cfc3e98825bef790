"""Putting off an interrupt until the work can stop cleanly."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Turns a first Ctrl-C or SIGTERM into an event. A second one acts as usual."""
    interrupted = threading.Event()
    usual: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def defer(*_: object) -> None:
        interrupted.set()
        restore()

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) in (signal.default_int_handler, signal.SIG_DFL):
                usual[number] = signal.signal(number, defer)
    try:
        yield interrupted
    finally:
        restore()
    if interrupted.is_set():
        raise KeyboardInterrupt
