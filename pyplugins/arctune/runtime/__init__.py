"""Finding the native libraries, and running the ops in ONNX Runtime or directly."""

from arctune.runtime._call import call
from arctune.runtime._device_array import DeviceArray
from arctune.runtime._devices import available_devices, import_onnxruntime
from arctune.runtime._faults import clear_fault, raise_fault
from arctune.runtime._group import ProcessGroup
from arctune.runtime._library import library_path
from arctune.runtime._session import create_session, register

__all__ = [
    "DeviceArray",
    "ProcessGroup",
    "available_devices",
    "call",
    "clear_fault",
    "create_session",
    "import_onnxruntime",
    "library_path",
    "raise_fault",
    "register",
]
