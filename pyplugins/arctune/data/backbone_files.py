"""The files that a run may read with a backbone, which no output may replace."""

from dataclasses import dataclass
from pathlib import Path

from arctune.data.backbones import Location
from arctune.utils.files import same_file

_SETTINGS = ("*config*.json", "*token*.json", "modules.json")
_WEIGHTS = ("*.safetensors", "pytorch_model.bin")  # of sentence-transformers' modules


@dataclass(frozen=True)
class FilesBeside:
    """A source for `check_destinations`: what comes with a model's file, or lies in a folder."""

    location: Location | None

    def reads(self, path: Path) -> bool:
        if self.location is None or not path.exists():
            return False
        given = Path(self.location).expanduser().absolute()
        folder = given if given.is_dir() else given.parent
        folder = folder.parent if folder.name == "onnx" else folder
        patterns = [start + name for start in ("", "onnx/", "[0-9]*_*/") for name in _SETTINGS]
        patterns += [f"[0-9]*_*/{name}" for name in _WEIGHTS]
        files = (file for pattern in patterns for file in folder.glob(pattern))
        return any(same_file(path, file) for file in files)
