"""Users' examples, read from the files they have, and turned into a backbone's inputs."""

from arctune.data.backbones import find_backbone
from arctune.data.dataset import Dataset
from arctune.data.opening import open_dataset
from arctune.data.options import PreprocessOptions, ReadOptions
from arctune.data.preprocessing import backbone_kind, load_preprocessor, make_preprocessor
from arctune.data.preprocessor import Preprocessor
from arctune.data.storage import DiskArray

__all__ = [
    "Dataset",
    "DiskArray",
    "PreprocessOptions",
    "Preprocessor",
    "ReadOptions",
    "backbone_kind",
    "find_backbone",
    "load_preprocessor",
    "make_preprocessor",
    "open_dataset",
]
