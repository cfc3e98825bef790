"""Finding the native libraries, and running the ops in ONNX Runtime or directly."""

from arctune.runtime.device_array import DeviceArray
from arctune.runtime.devices import available_devices, import_onnxruntime
from arctune.runtime.direct import call
from arctune.runtime.faults import clear_fault, raise_fault
from arctune.runtime.group import ProcessGroup
from arctune.runtime.library import library_path
from arctune.runtime.session import create_session, register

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
