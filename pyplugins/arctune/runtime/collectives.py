"""MPI and NCCL as the collectives of plugins/core/arctune.h. Neither is loaded until it is used."""

import ctypes
import os
import sys
import time
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from arctune.errors import SetupError
from arctune.utils.extras import install_advice

_NCCL_FILE = "libnccl.so.2"
_SPIN_SECONDS = 0.2


class Collectives(ctypes.Structure):
    _fields_ = tuple(
        (name, c_void_p) for name in ("communicator", "all_gather", "all_reduce", "error_string")
    )


def import_mpi() -> Any:
    """Returns `mpi4py.MPI`, which starts MPI, or says how to install it."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise SetupError(
            f"Cannot load MPI: {str(error).splitlines()[0]}. {install_advice('mpi')}"
        ) from error
    return MPI


def wait(request: Any) -> None:
    """MPI's own wait spins, and would take the core from a rank that is still working."""
    started = time.monotonic()
    while not request.Test():
        if time.monotonic() - started < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(0.0005)


def _table(communicator: Any, *functions: Any) -> Collectives:
    return Collectives(communicator, *(ctypes.cast(function, c_void_p) for function in functions))


class MpiCollectives:
    """Calls back into mpi4py, so the library works with any MPI that mpi4py does."""

    def __init__(self, communicator: Any) -> None:
        self._mpi, self._communicator = import_mpi(), communicator.Dup()
        self._error = ctypes.create_string_buffer(512)
        head, tail = (c_int, c_void_p, c_void_p, c_size_t, c_int), (c_void_p, c_void_p)
        self._callbacks = (
            CFUNCTYPE(*head, *tail)(self._guarded(self._gather)),
            CFUNCTYPE(*head, c_int, *tail)(self._guarded(self._sum)),
            CFUNCTYPE(c_void_p, c_int)(lambda _: ctypes.addressof(self._error)),
        )
        self.table = _table(None, *self._callbacks)

    def close(self) -> None:
        self._communicator.Free()

    def _guarded(self, start: Callable[[int, int, int], Any]) -> Callable[..., int]:
        def callback(own: int, result: int, count: int, *_: object) -> int:
            try:
                wait(start(own, result, count))
            except BaseException as error:  # nothing may unwind through the kernel
                self._error.value = (str(error) or repr(error)).encode(errors="replace")[:511]
                return 1
            return 0

        return callback

    def _view(self, address: int, size: int, datatype: Any) -> list[Any]:
        return [(ctypes.c_char * size).from_address(address), datatype]

    def _gather(self, own: int, result: int, size: int) -> Any:
        byte, ranks = self._mpi.BYTE, self._communicator.size
        return self._communicator.Iallgather(
            self._view(own, size, byte), self._view(result, size * ranks, byte)
        )

    def _sum(self, own: int, result: int, count: int) -> Any:
        source, total = (self._view(at, 4 * count, self._mpi.FLOAT) for at in (own, result))
        return self._communicator.Iallreduce(self._mpi.IN_PLACE if own == result else source, total)


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class NcclCollectives:
    """An NCCL communicator on one GPU. MPI only introduces the ranks to each other."""

    def __init__(self, communicator: Any, gpu: int) -> None:
        self._nccl = nccl = _load_nccl()
        nccl.ncclGetErrorString.restype = nccl.ncclGetLastError.restype = c_char_p
        nccl.ncclCommInitRank.argtypes = [POINTER(c_void_p), c_int, _UniqueId, c_int]
        _make_current(gpu)
        name, self._handle = _UniqueId(), c_void_p()
        if communicator.rank == 0:
            self._check(nccl.ncclGetUniqueId(byref(name)))
        name = _UniqueId.from_buffer_copy(communicator.bcast(bytes(name)))
        ranks, rank = communicator.size, communicator.rank
        self._check(nccl.ncclCommInitRank(byref(self._handle), ranks, name, rank))
        functions = nccl.ncclAllGather, nccl.ncclAllReduce, nccl.ncclGetErrorString
        self.table = _table(self._handle, *functions)

    def close(self) -> None:
        self._check(self._nccl.ncclCommDestroy(self._handle))

    def _check(self, status: int) -> None:
        if status:
            texts = self._nccl.ncclGetErrorString(status), self._nccl.ncclGetLastError(None)
            reason = b". ".join(filter(None, texts)).decode(errors="replace").strip()
            raise SetupError(f"NCCL failed: {reason}. Each rank needs a GPU of its own.")


def _load_nccl() -> ctypes.CDLL:
    """NVIDIA's wheel, else the system's library."""
    wheels = (Path(folder, "nvidia/nccl/lib", _NCCL_FILE) for folder in sys.path)
    try:
        return ctypes.CDLL(str(next(filter(Path.is_file, wheels), _NCCL_FILE)))
    except OSError as error:
        raise SetupError(
            f"Cannot load NCCL: {error}. Run `pip install nvidia-nccl-cu13`, or "
            "`nvidia-nccl-cu12` for CUDA 12."
        ) from error


def _make_current(gpu: int) -> None:
    """NCCL takes the calling thread's GPU."""
    driver, device, context = ctypes.CDLL("libcuda.so.1"), c_int(), c_void_p()
    if status := (
        driver.cuInit(0)
        or driver.cuDeviceGet(byref(device), gpu)
        or driver.cuDevicePrimaryCtxRetain(byref(context), device)
        or driver.cuCtxSetCurrent(context)
    ):
        raise SetupError(f"Cannot use GPU {gpu}: the NVIDIA driver reports error {status}.")
