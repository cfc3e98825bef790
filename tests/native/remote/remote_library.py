"""Sends the CPU kernel calls of this process to runner.cc, which may run under an emulator.

Only the kernels are emulated, so the op tests run unchanged and at nearly their usual speed. Both
sides must be 64-bit and little-endian, and then lay out arctune.h's structures alike.
"""

import ctypes
import math
import mmap
import os
import struct
import subprocess
import threading
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_void_p
from pathlib import Path

from onnx import helper

from arctune.ops.table import OPS
from arctune.runtime import native
from arctune.runtime.group import _Group

NULL, BYTES, GATHER, SUM = range(4)
NCCL_BYTES, NCCL_FLOAT32, NCCL_SUM = 0, 7, 0
ROOM = 2**32
ALIGNMENT = 256
GUARD = b"\xff" * ALIGNMENT


def size_of(tensor):
    return math.prod(tensor.shape[: tensor.rank]) * type_of(tensor).itemsize


def type_of(tensor):
    return helper.tensor_dtype_to_np_dtype(tensor.type)


def merged_spans(tensors):
    """The stretches of memory that the tensors cover. Those that overlap here do so there."""
    spans = []
    for start, end in sorted((x.data, x.data + size_of(x)) for x in tensors if x.type and x.data):
        if spans and start <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([start, end])
    return spans


class RemoteLibrary:
    """Each public method stands for the function of that name in arctune.h."""

    def __init__(self, command, log: Path):
        self._ops, self._log = {op.number: op for op in OPS.values()}, log
        self._groups, self._lock = {}, threading.Lock()
        file = os.memfd_create("arctune-tensors")
        os.ftruncate(file, ROOM)
        self._memory = mmap.mmap(file, ROOM)
        self._runner = subprocess.Popen(
            [*command, str(file)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[file]
        )
        os.close(file)
        (self._base,) = struct.unpack("q", self._reply())
        self._used = 0

    def install(self):
        """Sessions stay on this process's own library, so settings go to both."""
        functions = native._functions()

        def forwarded(name, local):
            def function(*arguments):
                with self._lock:
                    self._used = 0
                    message = getattr(self, name)(*arguments)
                return message or (local and local(*arguments))

            return function

        for name in ("describe", "run_cpu"):
            functions[name] = forwarded(name, None)
        for name in ("select_isa", "set_threshold", "set_group"):
            functions[name] = forwarded(name, functions[name])

    def describe(self):
        return self._ask("describe")

    def select_isa(self, name):
        return self._ask("select_isa", self._place(name + b"\0"))

    def set_threshold(self, name, value):
        return self._ask("set_threshold", self._place(name + b"\0"), value)

    def set_group(self, ring_id, pointer):
        if pointer is None:
            return self._ask("set_group", ring_id)
        group = bytes(ctypes.cast(pointer, POINTER(_Group)).contents)
        self._groups[ring_id] = _Group.from_buffer_copy(group)
        return self._ask("set_group", ring_id, self._place(group))

    def run_cpu(self, call, threads):
        op = self._ops[call.op]
        values = call.attributes[: len(op.attributes)]
        op = op.expanded({name: x.integer for name, x in zip(op.attributes, values, strict=True)})
        inputs, outputs = call.inputs[: len(op.inputs)], call.outputs[: len(op.outputs)]
        spans = [
            (start, end, self._place(GUARD + ctypes.string_at(start, end - start) + GUARD, start))
            for start, end in merged_spans([*inputs, *outputs])
        ]

        def moved(tensor):
            if not tensor.type:
                return bytes(tensor)
            shape = self._place(struct.pack(f"{tensor.rank}q", *tensor.shape[: tensor.rank]))
            data = tensor.data or 0
            places = (at + len(GUARD) + data - a for a, b, at in spans if a <= data <= b)
            return struct.pack("qiiq", next(places, 0), tensor.type, tensor.rank, shape)

        lists = [self._place(b"".join(map(moved, tensors))) for tensors in (inputs, outputs)]
        attributes = self._place(b"".join(map(bytes, values)))
        request = self._place(struct.pack("iqqq", call.op, *lists, attributes))
        message = self._ask("run_cpu", request, threads)

        for start, end, at in spans:
            after = self._memory[at - self._base : at - self._base + end - start + 2 * len(GUARD)]
            assert after.startswith(GUARD) and after.endswith(GUARD), "a kernel wrote out of bounds"
            if (data := after[len(GUARD) : -len(GUARD)]) != ctypes.string_at(start, end - start):
                ctypes.memmove(start, data, len(data))
        if message is None:
            first = [x.grouped for x in op.inputs.values()].index(op.variadic)
            with self._log.open("a") as log:
                log.write(f"{op.name} {type_of(inputs[first])}\n")
        return message

    def _place(self, data, aligned_like=0):
        """Copies bytes to the shared memory, and returns their address in the runner."""
        start = (self._used // ALIGNMENT + 1) * ALIGNMENT + aligned_like % ALIGNMENT
        self._used = start + len(data)
        self._memory[start : self._used] = data
        return self._base + start

    def _ask(self, function, first=0, second=0):
        self._send(struct.pack("16sqq", function.encode(), first, second))
        return self._reply()

    def _send(self, data):
        self._runner.stdin.write(data)
        self._runner.stdin.flush()

    def _reply(self):
        while header := self._runner.stdout.read(24):
            kind, size, ring_id = struct.unpack("qqq", header)
            data = self._runner.stdout.read(size)
            if kind in (NULL, BYTES):
                return data if kind == BYTES else None
            self._exchange(kind, self._groups[ring_id], data)
        raise RuntimeError(f"the runner ended with status {self._runner.wait()}")

    def _exchange(self, kind, group, own):
        if kind == GATHER:
            address, counts = group.cpu.all_gather, (len(own), NCCL_BYTES)
            result = ctypes.create_string_buffer(len(own) * group.size)
        else:
            address, counts = group.cpu.all_reduce, (len(own) // 4, NCCL_FLOAT32, NCCL_SUM)
            result = ctypes.create_string_buffer(len(own))
        types = [c_void_p, c_void_p, c_size_t, *[c_int] * (len(counts) - 1), c_void_p, c_void_p]
        status = CFUNCTYPE(c_int, *types)(address)(own, result, *counts, None, None)
        self._send(struct.pack("i", status) + result.raw)
