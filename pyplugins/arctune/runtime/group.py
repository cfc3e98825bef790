"""The process groups that sharded ops name by `ring_id`."""

import ctypes
from numbers import Integral
from typing import Any, Self

from arctune.errors import InputError, SetupError
from arctune.runtime import native
from arctune.runtime.collectives import Collectives, MpiCollectives, NcclCollectives, import_mpi
from arctune.runtime.devices import cuda_index


class _Group(ctypes.Structure):
    _fields_ = (
        ("rank", ctypes.c_int32),
        ("size", ctypes.c_int32),
        ("cpu", Collectives),
        ("cuda", Collectives),
    )


# The library holds their addresses, so they stay alive until they are closed.
_open: dict[int, list[MpiCollectives | NcclCollectives]] = {}


class ProcessGroup:
    """Makes the ranks of an MPI communicator the group that `ring_id` names, until it is closed.

    All ranks open it together, and then run the same sharded ops in the same order.

    Args:
        ring_id: The number that the ops' attribute of this name refers to.
        device: "cpu" for MPI alone. "cuda" or "cuda:N" adds NCCL, on that GPU.
        communicator: An mpi4py communicator; by default all ranks of the job.
    """

    def __init__(self, ring_id: int = 0, device: str = "cpu", communicator: Any = None) -> None:
        if not isinstance(ring_id, Integral) or not 0 <= ring_id < 2**63:
            raise InputError(f"ring_id: expected a whole number of at least 0, got {ring_id!r}")
        if ring_id in _open:
            raise InputError(f"ring_id {ring_id} already names a group")
        gpu = cuda_index(device)
        if gpu is not None and (obstacle := native.ask("check_cuda", gpu)):
            raise SetupError(f"Cannot use device {device!r}: {obstacle}")
        communicator = import_mpi().COMM_WORLD if communicator is None else communicator
        self.ring_id: int = int(ring_id)
        self.rank: int = communicator.rank
        self.size: int = communicator.size
        self._parts: list[MpiCollectives | NcclCollectives] = [MpiCollectives(communicator)]
        if gpu is not None:
            self._parts.append(NcclCollectives(communicator, gpu))
        group = _Group(self.rank, self.size, *(part.table for part in self._parts))
        native.run("set_group", self.ring_id, ctypes.byref(group), error=InputError)
        _open[self.ring_id] = self._parts

    def attributes(self, class_offset: int) -> dict[str, int]:
        """Those of a margin op on this rank, whose classes start at `class_offset`."""
        place = {"rank": self.rank, "nranks": self.size, "ring_id": self.ring_id}
        return {**place, "class_offset": class_offset}

    def close(self) -> None:
        """All ranks call it, once no op is using the group."""
        if self._parts:
            native.run("set_group", self.ring_id, None)
            del _open[self.ring_id]
        while self._parts:
            self._parts.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
