"""Ends the job when a rank keeps the others waiting, and says which one."""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import numpy as np

from arctune.report import printable

_QUESTION, _ANSWER = 1, 2
_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 2.0
_ABORT_SECONDS = 1.0


def abort(communicator: Any, message: str, status: int = 1) -> NoReturn:
    """Stops all ranks."""
    with suppress(OSError):
        lines = "\n".join(map(printable, message.strip().splitlines()))
        print("arctune:", lines, file=sys.stderr, flush=True)
    time.sleep(0.2)  # the launcher drops output that it has not passed on
    # Abort waits for a launcher that a broken network may hide. This timer needs no GIL.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    faulthandler.dump_traceback_later(_ABORT_SECONDS, exit=True, file=nowhere)
    communicator.Abort(status)
    raise SystemExit(status)


class Watchdog:
    """Ranks count the waits that they enter. One that times out asks the others for their counts:
    whoever has a lower one, or gives none, is the cause.
    """

    def __init__(self, communicator: Any, timeout: float) -> None:
        self._communicator, self._timeout = communicator.Dup(), timeout
        self._count = 0
        self._wait: tuple[int, float, str, bool] | None = None
        self._sent: list[Any] = []
        self._unread = np.zeros(communicator.size, np.int64)  # summed over ranks, each one's mail
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    @contextmanager
    def waiting(self, where: str, patient: bool = False) -> Iterator[None]:
        """A patient wait lasts for as long as rank 0's process answers."""
        self._count += 1
        self._wait = (self._count, time.monotonic(), where, patient)
        try:
            yield
        finally:
            self._wait = None

    def stop(self) -> None:
        """All ranks call it. It takes the last messages, which MPI would complain of."""
        self._stopped.set()
        self._thread.join()
        for _ in range(self._communicator.allreduce(self._unread)[self._communicator.rank]):
            self._communicator.recv()
        for request in self._sent:
            request.Wait()
        self._communicator.Free()

    def _watch(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            self._answer()
            if (wait := self._wait) is None:
                continue
            count, since, where, patient = wait
            if patient:
                if time.monotonic() - since > _ANSWER_SECONDS:
                    self._probe_first(count, where)
            elif time.monotonic() - since > self._timeout:
                self._investigate(count, where)

    def _is_in(self, count: int) -> bool:
        return (wait := self._wait) is not None and wait[0] == count

    def _answer(self) -> None:
        for asker in self._receive(_QUESTION):
            self._send((self._communicator.rank, self._count), asker, _ANSWER)
        self._sent = [request for request in self._sent if not request.Test()]

    def _send(self, value: object, rank: int, tag: int) -> None:
        self._sent.append(self._communicator.isend(value, rank, tag))
        self._unread[rank] += 1

    def _receive(self, tag: int) -> Iterator[Any]:
        while message := self._communicator.improbe(tag=tag):
            self._unread[self._communicator.rank] -= 1
            yield message.recv()

    def _ask(self, ranks: set[int], seconds: float) -> dict[int, int]:
        """The counts of those that answer in time."""
        own, deadline = self._communicator.rank, time.monotonic() + seconds
        counts: dict[int, int] = {}
        for rank in ranks:
            self._send(own, rank, _QUESTION)
        while len(counts) < len(ranks) and time.monotonic() < deadline:
            if self._stopped.wait(_POLL_SECONDS):
                break
            self._answer()
            counts.update(self._receive(_ANSWER))
        return counts

    def _probe_first(self, count: int, where: str) -> None:
        if not self._ask({0}, self._timeout) and self._is_in(count):
            self._end(self._communicator.rank - 1, "rank 0 does not answer", where)

    def _investigate(self, count: int, where: str) -> None:
        own = self._communicator.rank
        others = set(range(self._communicator.size)) - {own}
        counts = self._ask(others, _ANSWER_SECONDS)
        if not self._is_in(count):
            return
        causes = [f"rank {rank} does not answer" for rank in sorted(others - set(counts))]
        causes += [f"rank {rank} has not got there" for rank in counts if counts[rank] < count]
        ahead = sum(rank < own and theirs >= count for rank, theirs in counts.items())
        cause = ", ".join(causes) or "all ranks are there, so a device or the network is stuck"
        self._end(ahead, cause, where)

    def _end(self, ranks_ahead: int, cause: str, where: str) -> None:
        """The first of the waiting ranks speaks. The others do only if it fails to."""
        if ranks_ahead and self._stopped.wait(_ANSWER_SECONDS):
            return
        abort(
            self._communicator,
            f"Stopped after waiting {self._timeout:g} s {where}: {cause}. --resume goes on from "
            "the last checkpoint, and --rank-timeout allows more time.",
        )
