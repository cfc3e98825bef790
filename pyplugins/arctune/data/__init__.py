"""Users' examples, read from the files they have, and turned into a backbone's inputs."""

from arctune.data.dataset import Dataset
from arctune.data.opening import open_dataset
from arctune.data.options import ReadOptions
from arctune.data.storage import DiskArray

__all__ = ["Dataset", "DiskArray", "ReadOptions", "open_dataset"]
