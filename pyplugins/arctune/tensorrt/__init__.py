"""Building and running TensorRT engines that contain arctune ops.

Importing this package needs neither TensorRT nor pycuda.
"""

from arctune.tensorrt.build import build_engine
from arctune.tensorrt.engine import load_engine, save_engine
from arctune.tensorrt.model import prepare_model
from arctune.tensorrt.provider import provider_options
from arctune.tensorrt.registry import register
from arctune.tensorrt.runner import Runner

__all__ = [
    "Runner",
    "build_engine",
    "load_engine",
    "prepare_model",
    "provider_options",
    "register",
    "save_engine",
]
