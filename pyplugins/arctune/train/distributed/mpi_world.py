"""The ranks of an MPI job: their start, their exchanges on the host, and their end."""

import itertools
import math
import os
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from arctune.errors import ArctuneError, InputError, SetupError
from arctune.runtime import ProcessGroup, devices
from arctune.runtime.collectives import import_mpi, wait
from arctune.train.distributed.watchdog import Watchdog, abort
from arctune.train.distributed.world import RING_ID, SINGLE_PROCESS, Ask, T, U, World
from arctune.utils import threads

TIMEOUT = 300.0
_FAILURE_SECONDS = 3.0  # for the other ranks to meet an error too
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def launched_ranks() -> int:
    """How many processes mpiexec or srun started, by their variables. It does not load MPI."""
    sizes = (os.environ.get(name, "") for name in _SIZE_VARIABLES)
    return next((int(size) for size in sizes if size.isdecimal()), 1)


@contextmanager
def sharded(communicator: Any = None, timeout: float = TIMEOUT) -> Iterator[World]:
    """Yields the `team` for `finetune`, and stops all ranks if one fails inside the block.

    An error that all ranks meet is raised on each. Any other is printed, and aborts the job.

    Args:
        communicator: An mpi4py communicator; by default all ranks of the job.
        timeout: The seconds that a rank waits for the others before it aborts the job.
    """
    if not 0 < timeout < math.inf:
        raise InputError(f"The ranks' timeout must be above 0 and finite, not {timeout!r}.")
    if communicator is None:
        communicator = import_mpi().COMM_WORLD
        if communicator.size == 1 < launched_ranks():
            raise SetupError(
                f"{launched_ranks()} processes were started, but MPI sees each one alone. Use the "
                "mpiexec of the MPI that mpi4py loads, or give srun --mpi=pmi2 or --mpi=pmix."
            )
    if communicator.size == 1:
        yield SINGLE_PROCESS
        return
    world = MpiWorld(communicator, timeout)
    try:
        yield world
        world.all_gather(None, "at the end")
    except BaseException as error:
        shared = world.fail(error)
        world.close()
        if shared is error:
            raise
        raise shared from error
    world.close()


class MpiWorld(World):
    def __init__(self, communicator: Any, timeout: float) -> None:
        self._mpi = mpi = import_mpi()
        if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
            raise SetupError("Sharded training needs an MPI with MPI_THREAD_MULTIPLE.")
        self.rank, self.size = communicator.rank, communicator.size
        self._world, self._failures = communicator.Dup(), communicator.Dup()
        self._watchdog = Watchdog(communicator, timeout)
        self._group: ProcessGroup | None = None
        self._device = ""

        host, cores = mpi.Get_processor_name(), os.sched_getaffinity(0)
        places = self.all_gather((host, cores), "at the start")
        self._local_rank = sum(name == host for name, _ in places[: self.rank])
        sharing = sum(name == host and bool(cores & theirs) for name, theirs in places)
        self._former_limit = threads.limit
        threads.limit = threads.limit or max(1, len(cores) // sharing)

    def open_device(self, device: str) -> str:
        if str(device).startswith("tensorrt"):
            raise InputError("Sharded training runs on cpu or cuda, not on tensorrt.")
        gpu = devices.cuda_index(device)
        self.require_same({"the device": device.partition(":")[0]})
        if device == "cuda" and (gpus := devices.count_gpus()[0]):
            gpu = self._local_rank % gpus
            device = f"cuda:{gpu}"
        if gpu is not None and (obstacle := devices.cuda_obstacle(gpu)):
            raise SetupError(f"Cannot use device {device!r}: {obstacle}.")
        if any(self.all_gather(device != self._device, "at the start")):
            with self.waiting("to connect the ranks"):
                if self._group:
                    self._group.close()
                self._group, self._device = ProcessGroup(RING_ID, device, self._world), device
        return device

    def waiting(self, where: str) -> AbstractContextManager[None]:
        return self._watchdog.waiting(where)

    def all_gather(self, value: T, where: str) -> list[T]:
        with self.waiting(where):
            wait(self._world.Ibarrier())
            return self._world.allgather(value)

    def any(self, *flags: bool) -> list[bool]:
        counts = np.array(flags, np.int32)
        with self.waiting("between steps"):
            wait(self._world.Iallreduce(self._mpi.IN_PLACE, counts))
        return (counts > 0).tolist()

    def serve(self, function: Callable[[Ask], T], answer: Callable[[Any], Any], where: str) -> T:
        def announce(ended: bool = False, value: Any = None) -> tuple[bool, Any]:
            with self._watchdog.waiting(where, patient=self.rank > 0):
                wait(self._world.Ibarrier())
                return self._world.bcast((ended, value))

        def reply(question: Any) -> list[Any]:
            own = _result_or_error(answer, question)
            with self.waiting(where):
                wait(self._world.Ibarrier())
                return self._world.gather(own)

        def ask(question: Any) -> list[Any]:
            announce(False, question)
            return list(map(_unless_error, reply(question)))

        self.all_gather(None, where)
        if self.rank == 0:
            announce(True, value := _result_or_error(function, ask))
            return _unless_error(value)
        while True:
            ended, value = announce()
            if ended:
                return _unless_error(value)
            reply(value)

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[tuple[T, U]]:
        remaining = iter(items)
        while turn := list(itertools.islice(remaining, self.size)):
            own = function(turn[self.rank]) if self.rank < len(turn) else None
            results: list[Any] = self.all_gather(own, "while the backbone reads the data")
            yield from zip(turn, results, strict=False)

    def fail(self, error: BaseException) -> BaseException:
        """Returns the error to raise if all ranks have failed. Otherwise it aborts the job."""
        message = _describe(error)
        everyone = self._failures.Ibarrier()
        deadline = time.monotonic() + _FAILURE_SECONDS + self.rank / self.size
        while not everyone.Test():
            if time.monotonic() > deadline:
                abort(self._world, f"Rank {self.rank} stopped the job: {message}")
            time.sleep(0.01)
        with self.waiting("after an error"):
            messages = self._failures.allgather(message)
        if len(set(messages)) == 1 or isinstance(error, KeyboardInterrupt):
            return error
        distinct = dict.fromkeys(messages)
        return ArctuneError("\n".join(f"Rank {messages.index(text)}: {text}" for text in distinct))

    def close(self) -> None:
        threads.limit = self._former_limit
        if self._group:
            with self.waiting("to disconnect the ranks"):
                self._group.close()
        self._watchdog.stop()
        self._world.Free()
        self._failures.Free()


def _result_or_error(function: Callable[[T], U], argument: T) -> U | ArctuneError:
    try:
        return function(argument)
    except ArctuneError as error:
        return error


def _unless_error(value: T | ArctuneError) -> T:
    if isinstance(value, ArctuneError):
        raise value
    return value


def _describe(error: BaseException) -> str:
    if isinstance(error, ArctuneError | OSError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return f"Interrupted. {error}"
    if isinstance(error, MemoryError):
        return f"Out of memory. {error}"
    return "".join(traceback.format_exception(error))
