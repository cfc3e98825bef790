"""Files of `torch.save`, read without PyTorch.

Such a file is a pickle, which names functions to call. This reader imports and calls none of them:
tensors become descriptions, NumPy's scalars become numbers, and all else an inert `Record`.
"""

import math
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from arctune.errors import InputError

_STORAGES: dict[str, Any] = {
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "BoolStorage": np.bool_,
    "ComplexFloatStorage": np.complex64,
    "ComplexDoubleStorage": np.complex128,
}
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_BLOCK_BYTES = 2**24


@dataclass(frozen=True)
class Stored:
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]


class Record(dict):
    """Stands for an object of the class `kind`. Its items and attributes are its entries."""

    kind = package = ""
    arguments: tuple = ()

    def __new__(cls, *arguments: Any, **_: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __init__(self, *arguments: Any, **_: Any) -> None:
        if self.kind == "OrderedDict" and arguments:
            self.update(arguments[0])

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {"state": state})

    def append(self, item: Any) -> None:
        self[len(self)] = item


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: np.dtype
    size: int


def load(path: Path) -> Any:
    """The saved object, with a `Stored` for each tensor."""
    return _Reader(path).load()


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._storages: dict[str, _Storage] = {}
        self._folder: str | None = None  # inside the zip file
        self._offsets: dict[str, int] = {}  # in the format before PyTorch 1.6

    def load(self) -> Any:
        with self._explaining(), self._path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            return self._load_zip(file) if is_zip else self._load_old(file)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            reason = str(error) or type(error).__name__
            raise InputError(
                f"{self._path} is damaged, or was not written by torch.save: {reason}"
            ) from error

    def _load_zip(self, file: IO[bytes]) -> Any:
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
            self._folder = next((n[:-8] for n in names if n.endswith("/data.pkl")), None)
            if self._folder is None:
                raise ValueError("the archive has no data.pkl")
            order = f"{self._folder}byteorder"
            if order in names and archive.read(order) != b"little":
                raise InputError(f"{self._path} is big-endian. Load and save it again in PyTorch.")
            with archive.open(f"{self._folder}data.pkl") as member:
                return self._unpickle(member)

    def _load_old(self, file: IO[bytes]) -> Any:
        """Five pickles, then each storage's size and elements."""
        if self._unpickle(file) != _OLD_MAGIC:
            raise ValueError("it does not start as one")
        _version, _system, saved, keys = (self._unpickle(file) for _ in range(4))
        position = file.tell()
        for storage in (self._storages[key] for key in keys):
            self._offsets[storage.key] = position + 8
            position += 8 + storage.size * storage.dtype.itemsize
        if position > self._path.stat().st_size:
            raise ValueError("it is cut short")
        return saved

    def _unpickle(self, file: IO[bytes]) -> Any:
        unpickler = _InertUnpickler(file, encoding="latin1")
        unpickler.reader = self
        return unpickler.load()

    def storage(self, kind: Any, key: str, _device: str, size: int, *_: Any) -> _Storage:
        dtype = np.dtype(_STORAGES.get(kind.kind, np.uint8))
        return self._storages.setdefault(key, _Storage(key, dtype, int(size)))

    def tensor(self, storage: _Storage, offset: int, shape: Any, strides: Any, *_: Any) -> Stored:
        shape, strides = tuple(map(int, shape)), tuple(map(int, strides))

        def read() -> np.ndarray:
            with self._explaining():
                flat, step = self._read(storage), storage.dtype.itemsize
                if min((offset, *shape, *strides)) < 0 or math.prod(shape) > len(flat):
                    raise ValueError("a tensor is larger than its storage")
                # NumPy checks that the view stays inside the buffer.
                steps = [stride * step for stride in strides]
                return np.ndarray(shape, storage.dtype, flat.view(np.uint8), offset * step, steps)

        return Stored(shape, storage.dtype, read)

    def _read(self, storage: _Storage) -> np.ndarray:
        if self._folder is None:
            offset = self._offsets[storage.key]
            return np.fromfile(self._path, storage.dtype, storage.size, offset=offset)
        with zipfile.ZipFile(self._path) as archive:
            entry = archive.getinfo(f"{self._folder}data/{storage.key}")
            values, position = np.empty(entry.file_size, np.uint8), 0
            with archive.open(entry) as member:  # reading to the end checks the CRC
                while block := member.read(_BLOCK_BYTES):
                    values[position : position + len(block)] = np.frombuffer(block, np.uint8)
                    position += len(block)
        return values[:position].view(storage.dtype)


class _InertUnpickler(pickle.Unpickler):
    reader: _Reader

    def find_class(self, module: str, name: str) -> Any:
        """Always a new object, so that nothing that the pickle does to it outlasts the reading."""
        package = module.partition(".")[0]
        match package, name:
            case "torch", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: self.reader.tensor(*arguments)
            case "torch", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch", "_rebuild_from_type_v2":
                return lambda rebuild, _type, arguments, _state: rebuild(*arguments)
            case "numpy", "scalar":
                return lambda dtype, data=b"": _number(dtype, data)
        return type("Record", (Record,), {"kind": name, "package": package})

    def persistent_load(self, identity: Any) -> Any:
        kind, *details = identity
        return details[0] if kind == "module" else self.reader.storage(*details)


def _number(dtype: Record, data: Any) -> float | None:
    """Protocol 2 writes bytes as a call that encodes a string."""
    if isinstance(data, Record):
        data = data.arguments[0].encode("latin1") if data.arguments else b""
    code = dtype.arguments[0]
    if code not in ("f4", "f8", "i4", "i8") or not isinstance(data, bytes):
        return None
    return np.frombuffer(data, f"<{code}").item()
